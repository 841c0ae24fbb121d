"""The Grünwald-Letnikov filter, h_t = Σ c_k · exp(−tempering · k) · g_(t−k)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from fracax._kernels.reductions import compute_weighted_sum
from fracax._transforms.order_one import bypass_at_order_one
from fracax._utils import validation
from fracax._utils.dtypes import get_compute_dtype, upcast_leaf
from fracax._utils.flax_metadata import annotate_leading_axis
from fracax._utils.schedules import evaluate_order
from fracax._utils.sharding import shard_like
from fracax._utils.types import KeyPath

MAX_HISTORY = 10_000


class GrunwaldLetnikovState(NamedTuple):
    """The state of `scale_by_grunwald_letnikov`.

    Attributes:
        count: The number of updates so far.
        slot: The index in the ring buffers at which the next gradient is stored.
        gradients: For each parameter, a ring buffer of its last `history` gradients, along a new
            leading axis. Each new gradient overwrites the oldest in place.
    """

    count: jax.Array  # type: ignore[assignment]
    slot: jax.Array
    gradients: optax.Updates


def _compute_coefficients(nu: jax.Array, tempering: jax.Array, history: int) -> jax.Array:
    """Returns c_k · exp(−tempering · k) for k < history; c_0 = 1, c_k = c_(k−1) · (1 − ν/k)."""
    lags = jnp.arange(history, dtype=nu.dtype)
    ratios = jnp.where(lags == 0, 1, (lags - nu) / jnp.maximum(lags, 1))
    return jnp.cumprod(ratios) * jnp.exp(-tempering * lags)


@functools.partial(jax.jit, static_argnames="buffer_length")
def _compute_slot_coefficients(
    nu: ArrayLike,
    tempering: ArrayLike,
    history: ArrayLike,
    newest_slot: jax.Array,
    buffer_length: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the coefficient of each ring buffer slot, and whether ν = 1."""
    nu, tempering = jnp.asarray(nu).astype(float), jnp.asarray(tempering).astype(float)
    is_valid = (
        validation.ORDER.contains(nu)
        & validation.NON_NEGATIVE.contains(tempering)
        & (history == buffer_length)
    )
    lags = (newest_slot - jnp.arange(buffer_length, dtype=newest_slot.dtype)) % buffer_length
    coefficients = _compute_coefficients(nu, tempering, buffer_length)[lags]
    return validation.replace_invalid_with_nan(is_valid, coefficients), is_valid & (nu == 1)


@jax.jit
def _write_slot(buffer: jax.Array, update: jax.Array | None, slot: jax.Array) -> jax.Array:
    """Stores `update` in `buffer[slot]`. An `update` of None is stored as zeros."""
    entry = jnp.zeros_like(buffer[0]) if update is None else update.astype(buffer.dtype)
    entry = shard_like(entry, buffer)
    buffer = lax.dynamic_update_index_in_dim(buffer, entry, slot, 0, allow_negative_indices=False)
    return buffer


@jax.jit
def _filter_leaf(
    update: jax.Array, buffer: jax.Array, coefficients: jax.Array, is_order_one: jax.Array | None
) -> jax.Array:
    sum_dtype = upcast_leaf(update, get_compute_dtype(update, buffer)).dtype
    filtered = compute_weighted_sum(coefficients.astype(sum_dtype), buffer).astype(update.dtype)
    return bypass_at_order_one(is_order_one, shard_like(update, filtered), filtered)


def _init_ring_buffer(param: jax.Array, history: int) -> jax.Array | None:
    if not validation.has_gradient(param):
        return None
    # The gradients of float16 parameters are often float32, with values outside float16's range.
    param_dtype = jnp.result_type(param)
    buffer_dtype = jnp.float32 if param_dtype == jnp.float16 else param_dtype
    # Unlike `jnp.zeros`, a broadcast preserves the sharding of the parameter.
    return lax.broadcast(jnp.zeros_like(param, buffer_dtype), [history])


def _index_by_path(tree: optax.Updates) -> dict[KeyPath, jax.Array]:
    """Maps key paths to gradient leaves. Flax metadata makes the buffers' treedef differ."""
    leaves = jax.tree.leaves_with_path(tree)
    return {path: leaf for path, leaf in leaves if validation.has_gradient(leaf)}


def _get_buffer_length(updates: optax.Updates, gradients: optax.Updates, history: int) -> int:
    """Returns the length of the ring buffers, and raises if they mismatch the other arguments."""
    buffers = _index_by_path(gradients)
    slot_shapes = {
        path: jax.ShapeDtypeStruct(buffer.shape[1:], buffer.dtype)  # type: ignore[no-untyped-call]
        for path, buffer in buffers.items()
    }
    expected_shapes = jax.tree.map_with_path(lambda path, _: slot_shapes.get(path), updates)
    validation.validate_params(updates, expected_shapes, "the state")
    length = max((len(buffer) for buffer in buffers.values()), default=0)
    if length and not validation.is_traced(history) and int(history) != length:
        raise ValueError(
            f"history={history}, but the state holds {length} gradients. Pass history={length}, or "
            "call init to create a new state."
        )
    return length


def scale_by_grunwald_letnikov(
    nu: optax.ScalarOrSchedule, history: int = 10, tempering: ArrayLike = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Replaces each gradient with a weighted sum of the current and past gradients.

    The coefficients are those of the Grünwald-Letnikov derivative of order `nu - 1`::

        h[t] = sum(c[k] * exp(-tempering * k) * g[t - k] for k in range(history))
        c[0] = 1,  c[k] = c[k - 1] * (1 - nu / k)

    Gradients before the first update are zero. The coefficients do not sum to 1, so retune the
    learning rate for each `nu`: ten of them sum to 3.5 at `nu=0.5` and to 0.015 at `nu=1.9`.

    Updates keep their dtype, and are summed in at least float32. A leaf without a gradient is
    unchanged, and counts as zero in later sums. A traced or scheduled value that is out of range
    cannot raise, so it makes every update NaN.

    Args:
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1 the
            filter accumulates past gradients, above 1 it differences them, and 1 is the identity.
        history: The number of gradients in the sum, including the current one, from 1 to 10,000.
            The state holds that many parameter-sized arrays, in the parameters' dtype or, for
            float16, in float32.
        tempering: The non-negative rate of an additional exponential decay of past gradients.

    Returns:
        A gradient transformation to chain before an optimizer. It does not use `params`.

    Raises:
        ValueError: If an argument is not a scalar or is out of range.

    Examples:
        The impulse response is the sequence of coefficients:

        >>> import fracax
        >>> transform = fracax.scale_by_grunwald_letnikov(nu=0.5, history=3)
        >>> state = transform.init(0.0)
        >>> for grad in 1.0, 0.0, 0.0, 0.0:
        ...     update, state = transform.update(grad, state)
        ...     print(update)
        1.0
        0.5
        0.375
        0.0
    """
    validation.validate_range_or_schedule("nu", nu, validation.ORDER)
    validation.validate_range("tempering", tempering, validation.NON_NEGATIVE)
    if not validation.is_traced(history):
        validation.validate_count("history", history, max_value=MAX_HISTORY)

    def init_fn(params: optax.Params) -> GrunwaldLetnikovState:
        if validation.is_traced(history):
            raise ValueError(
                "history is traced, but it determines the shape of the state. Pass a Python "
                "integer; under inject_hyperparams, pass static_args='history'."
            )
        if isinstance(params, optax.LookaheadParams):
            raise ValueError(validation.LOOKAHEAD_ERROR_MESSAGE)
        buffers = jax.tree.map(lambda param: _init_ring_buffer(param, int(history)), params)
        count, slot = jnp.zeros([], jnp.int32), jnp.zeros([], jnp.int32)
        return GrunwaldLetnikovState(count, slot, annotate_leading_axis(buffers))

    def update_fn(
        updates: optax.Updates,
        state: GrunwaldLetnikovState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, GrunwaldLetnikovState]:
        del params, extra_args
        order = evaluate_order(nu, state.count)
        buffer_length = _get_buffer_length(updates, state.gradients, history)
        if not buffer_length:
            return updates, state._replace(count=optax.safe_increment(state.count))

        # Writing the buffers before reading them lets XLA update them in place.
        grads_by_path = _index_by_path(updates)
        buffers = jax.tree.map_with_path(
            lambda path, buffer: _write_slot(buffer, grads_by_path.get(path), state.slot),
            state.gradients,
        )
        count = optax.safe_increment(state.count)
        new_state = GrunwaldLetnikovState(count, (state.slot + 1) % buffer_length, buffers)

        is_static = not any(isinstance(value, jax.Array) for value in (order, tempering, history))
        if is_static and order == 1:
            return updates, new_state
        coefficients, is_order_one = _compute_slot_coefficients(
            order, tempering, history, state.slot, buffer_length
        )
        buffers_by_path = _index_by_path(buffers)

        def filter_gradient(path: KeyPath, update: optax.Updates) -> optax.Updates:
            if path not in grads_by_path:
                return update
            return _filter_leaf(
                update, buffers_by_path[path], coefficients, None if is_static else is_order_one
            )

        updates = jax.tree.map_with_path(
            filter_gradient, updates, is_leaf=validation.is_placeholder
        )
        return updates, new_state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
