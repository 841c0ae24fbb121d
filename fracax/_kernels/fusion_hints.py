"""Trivial operations, rewritten to control XLA's fusion, scheduling and buffer allocation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from fracax._utils import validation
from fracax._utils.sharding import get_shard_count_multiple

# Smaller leaves are not serialized.
_MIN_SERIALIZED_SIZE = 1 << 18
# The live range of a leaf's temporary buffer, in operations.
_BARRIERS_PER_LEAF = 3


@jax.jit
def fuse_copy(source: jax.Array, fused_output: jax.Array, count: jax.Array) -> jax.Array:
    """Returns `jnp.copy(source)`, written on a GPU by the kernel that computes `fused_output`.

    With `terminal="previous"`, a step reads and overwrites both the parameters and their stored
    copy. Given a standalone copy, XLA first duplicates every parameter into a temporary buffer,
    which costs three more passes over memory.

    `fused_output` has the shape of `source`, and `count` is any non-negative integer.
    """

    def make_opaque_true() -> jax.Array:
        return count >= 0  # Always true, but the compiler cannot prove it.

    def make_constant_true() -> jax.Array:
        return (count >= 0) | True  # The compiler folds this and removes the `where`.

    always_true = lax.platform_dependent(
        cuda=make_opaque_true, rocm=make_opaque_true, default=make_constant_true
    )
    return jnp.where(always_true, source, fused_output.real.astype(source.dtype))


def materialize_scalar(value: ArrayLike) -> jax.Array:
    """Returns `value`, computed once. Otherwise XLA compiles its expression into every leaf."""
    materialized: jax.Array = lax.optimization_barrier(jnp.asarray(value))  # type: ignore[no-untyped-call]
    return materialized


def serialize_leaves(tree: optax.Params) -> optax.Params:
    """Returns `tree` with dependencies that make a CPU process its large leaves sequentially.

    XLA's CPU backend schedules every operation as soon as its inputs are ready, so the temporary
    buffers of all leaves are live at once and each is a new allocation. Here each large leaf is
    multiplied by a 1 that depends on the previous leaf's 1, so the leaves share one buffer.
    """
    one = jnp.ones((), jnp.float32)

    def add_barriers(x: jax.Array) -> jax.Array:
        for _ in range(_BARRIERS_PER_LEAF):
            x = lax.optimization_barrier(abs(x))  # type: ignore[no-untyped-call]
        return x

    def add_dependency(leaf: jax.Array) -> jax.Array:
        nonlocal one
        if not validation.is_traced(leaf) or not isinstance(leaf.size, int):
            return leaf
        if leaf.size < _MIN_SERIALIZED_SIZE or leaf.dtype != one.dtype:
            return leaf
        one = lax.platform_dependent(one, cpu=add_barriers, default=lambda x: x)
        dependent_leaf: jax.Array = leaf * one
        return dependent_leaf

    return jax.tree.map(add_dependency, tree)


def multiply_in_fusible_order(
    scalar: jax.Array, x: jax.Array, y: jax.Array, is_output: bool
) -> jax.Array:
    """Returns `scalar * x * y`. `is_output` is whether the optimizer reads the product directly."""
    if is_output:
        # XLA's CPU backend materializes a value with several consumers, unless its last operation
        # has a single array operand.
        return x * y * scalar
    # In this order, leaves of equal shape share one compiled loop even if `scalar` is traced.
    return scalar * x * y


def select_bit_exact(predicate: jax.Array, on_true: jax.Array, on_false: jax.Array) -> jax.Array:
    """`lax.select` on a scalar predicate that preserves every bit and that XLA fuses on a CPU.

    It is not differentiable, so the caller must define the derivative.
    """
    if jnp.iscomplexobj(on_true):
        return lax.select(predicate, on_true, on_false)
    result: jax.Array = lax.platform_dependent(
        predicate, on_true, on_false, cpu=_select_as_integers, default=lax.select
    )
    return result


def _select_as_integers(predicate: jax.Array, on_true: jax.Array, on_false: jax.Array) -> jax.Array:
    # The CPU backend upcasts 16-bit floats to select between them, which alters subnormals and
    # NaNs. The final bitcast also has a single array operand, so XLA does not materialize it.
    integer_dtype = np.dtype(f"int{8 * on_true.dtype.itemsize}")
    true_bits = lax.bitcast_convert_type(on_true, integer_dtype)
    false_bits = lax.bitcast_convert_type(on_false, integer_dtype)
    return lax.bitcast_convert_type(lax.select(predicate, true_bits, false_bits), on_true.dtype)


class RecomputableAdam(optax.GradientTransformation):  # type: ignore[misc]
    """Marks a variant of `optax.scale_by_adam` whose `update` is pure, and safe to call twice."""


def recompute_direction(
    direction: optax.Updates,
    inner: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
) -> optax.Updates:
    """Returns the value of `direction`, the output of `inner.update(grads, state)`.

    XLA's CPU compiler materializes any quotient that two loops read. Recomputing it in each loop
    is faster and saves a parameter-sized buffer. Only a `RecomputableAdam` is recomputed.
    """
    if not (isinstance(inner, RecomputableAdam) and validation.is_traced(state.count)):
        return direction
    if any(get_shard_count_multiple(leaf) > 1 for leaf in jax.tree.leaves(direction)):
        return direction  # On several devices the reductions materialize their inputs anyway.

    def recompute_on_cpu() -> optax.Updates:
        # The barrier prevents common subexpression elimination from merging the two computations.
        count = lax.optimization_barrier(state.count)  # type: ignore[no-untyped-call]
        recomputed, _ = inner.update(grads, state._replace(count=count))
        return recomputed

    return lax.platform_dependent(cpu=recompute_on_cpu, default=lambda: direction)
