"""Makes a fractional derivative the exact identity when a traced order equals 1."""

import jax

from fracax._kernels.fusion_hints import select_bit_exact

type _SelectArguments = tuple[jax.Array, jax.Array, jax.Array]


def bypass_at_order_one(
    is_order_one: jax.Array | None, update: jax.Array, transformed: jax.Array
) -> jax.Array:
    """Returns `update` bit for bit if `is_order_one`, and otherwise `transformed`.

    At nu=1 the two differ only by rounding. The derivative is always that of `transformed`,
    because `update` does not depend on nu. `is_order_one` is None if nu is statically not 1.
    """
    if is_order_one is None:
        return transformed
    return _select_primal(is_order_one, update, transformed)


@jax.custom_jvp
def _select_primal(is_order_one: jax.Array, update: jax.Array, transformed: jax.Array) -> jax.Array:
    return select_bit_exact(is_order_one, update, transformed)


@_select_primal.defjvp
def _compute_select_jvp(
    primals: _SelectArguments, tangents: _SelectArguments
) -> tuple[jax.Array, jax.Array]:
    _, _, transformed_tangent = tangents
    return _select_primal(*primals), transformed_tangent
