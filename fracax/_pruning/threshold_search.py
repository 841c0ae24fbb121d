"""Finds the weights with the lowest scores, without sorting, copying or gathering them.

A layer is a leaf, or one index of a leaf's stack axes. A weight's key is the pair (score, flat
index), and both parts are 31-bit integers. The threshold is such a pair too. It is found by
bisection, one bit per pass over the weights, by counting the weights below it in each layer.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fracax._kernels.reductions import count_true
from fracax._utils.sharding import replicate

_BIT_COUNT = 31
# The exponent and five bits of the mantissa determine a score to within 3%.
_APPROXIMATE_BIT_COUNT = 13
MAX_WEIGHT_COUNT = 2**_BIT_COUNT - 1

type AxisIndices = tuple[int, ...]


class _Bisection(NamedTuple):
    """The state of a bisection. The last axis of each array indexes the layers."""

    bit_index: jax.Array
    thresholds: jax.Array  # Row 0 is the score and row 1 the flat index.
    counts: jax.Array  # The number of weights below `thresholds`.
    is_done: jax.Array


def get_layer_count(shape: tuple[int, ...], stack_axes: AxisIndices) -> int:
    return math.prod(shape[axis] for axis in stack_axes)


@functools.partial(jax.jit, static_argnames=("stack_axes", "per_leaf"))
def update_keep_masks(
    weights: list[jax.Array],
    keep_masks: list[jax.Array],
    target_counts: jax.Array,
    is_exact: jax.Array | bool,
    prune_zeros: jax.Array | bool,
    *,
    stack_axes: tuple[AxisIndices, ...],
    per_leaf: bool,
) -> list[jax.Array]:
    """Returns `keep_masks` with the lowest-scoring weights set to False, up to `target_counts`.

    No False becomes True, and every layer keeps at least one weight. A layer that is all zero
    keeps its mask, and its weights count as pruned.

    Args:
        weights: The leaves to prune, whose pruned weights are zero.
        keep_masks: For each leaf, booleans that are False where a weight is already pruned.
        target_counts: The number of pruned weights to reach: one number for each layer if
            `per_leaf`, and else one for all.
        is_exact: If False, weights within 3% of the threshold may be kept, to save passes.
        prune_zeros: Whether to prune every weight that is zero, even beyond `target_counts`.
        stack_axes: The stack axes of each leaf.
        per_leaf: If True, a score is a magnitude. If False, it is a magnitude divided by the L2
            norm of its layer.
    """
    weights = lax.stop_gradient(weights)
    layer_counts = [get_layer_count(x.shape, a) for x, a in zip(weights, stack_axes, strict=True)]
    layer_sizes = [x.size // count for x, count in zip(weights, layer_counts, strict=True)]
    sizes = np.repeat(layer_sizes, layer_counts).astype(np.int32)
    leaf_starts = [0, *itertools.accumulate(0 if per_leaf else x.size for x in weights[:-1])]
    index_offsets = np.repeat(leaf_starts, layer_counts).astype(np.int32)
    first_layers = list(np.cumsum([0, *layer_counts[:-1]], dtype=np.int32))

    # Pruned weights are zero, so these are the norms of the remaining weights.
    norms = jnp.sqrt(jnp.concatenate(list(map(_sum_squares, weights, stack_axes))))
    is_zero_layer = norms == 0
    scales = jnp.ones_like(norms) if per_leaf else 1 / jnp.where(is_zero_layer, 1, norms)

    def compare_leaves(
        function: Callable[..., jax.Array], thresholds: jax.Array
    ) -> list[jax.Array]:
        score_bits = jnp.maximum(thresholds[0], jnp.int32(prune_zeros))
        score_bits = jnp.where(is_zero_layer, 0, score_bits)
        indices = jnp.where(is_zero_layer, 0, thresholds[1] - index_offsets)
        table = jnp.stack([lax.bitcast_convert_type(scales, jnp.int32), score_bits, indices])
        # The barrier keeps XLA from storing the loop-invariant scores. It also hides the constants
        # in `first_layers`, so that leaves of one shape share one compiled kernel.
        table, starts = lax.optimization_barrier((table, first_layers))  # type: ignore[no-untyped-call]
        return [
            function(*arguments, table)
            for arguments in zip(weights, keep_masks, stack_axes, starts, strict=True)
        ]

    def bisect(start: _Bisection, targets: jax.Array, is_global: jax.Array) -> _Bisection:
        def test_bit(state: _Bisection) -> _Bisection:
            # Bit -1 tests a threshold of zero, which counts the weights that are already pruned.
            is_first = state.bit_index < 0
            bit = 1 << (_BIT_COUNT - 1 - state.bit_index % _BIT_COUNT)
            is_active_row = jnp.arange(2, dtype=jnp.int32) == state.bit_index // _BIT_COUNT
            is_active = is_active_row[:, None] & ~state.is_done[None]
            candidates = state.thresholds + jnp.where(is_active, bit, 0)
            counts = jnp.concatenate(compare_leaves(_count_pruned, candidates))
            limited_counts = jnp.where(is_zero_layer, sizes, jnp.minimum(counts, sizes - 1))
            totals = jnp.where(is_global, limited_counts.sum(dtype=jnp.int32), counts)
            is_accepted = is_first | (totals <= targets)
            return _Bisection(
                state.bit_index + 1,
                jnp.where(is_accepted[None], candidates, state.thresholds),
                jnp.where(is_accepted, counts, state.counts),
                state.is_done | (is_accepted & (totals >= targets)),
            )

        bit_count = jnp.where(is_exact, 2 * _BIT_COUNT, _APPROXIMATE_BIT_COUNT).astype(jnp.int32)
        return lax.while_loop(
            lambda state: (state.bit_index < bit_count) & ~state.is_done.all(), test_bit, start
        )

    def run_phase(previous: _Bisection, is_first_phase: jax.Array) -> tuple[_Bisection, None]:
        # The second phase searches again in each layer that the first would have emptied.
        is_searched = is_first_phase | (previous.counts == sizes)
        thresholds = jnp.where(is_searched[None], 0, previous.thresholds)
        is_done = ~is_searched | is_zero_layer
        start = _Bisection(jnp.int32(-1), thresholds, previous.counts, is_done)
        targets = jnp.where(is_first_phase, target_counts, sizes - 1)
        return bisect(start, targets, is_first_phase & (not per_leaf)), None

    zeros = jnp.zeros_like(norms, jnp.int32)
    initial = _Bisection(jnp.int32(-1), jnp.stack([zeros, zeros]), zeros, is_zero_layer)
    # A loop over the phases compiles the passes over the weights once.
    result, _ = lax.scan(run_phase, initial, jnp.array([True, False]))
    return compare_leaves(_compute_keep_mask, result.thresholds)


def _flatten_layers(values: jax.Array) -> jax.Array:
    """Turns one value for each layer of a leaf into a replicated vector."""
    return replicate(values).ravel()


def _get_layer_axes(weight: jax.Array, stack_axes: AxisIndices) -> AxisIndices:
    return tuple(axis for axis in range(weight.ndim) if axis not in stack_axes)


def _to_real_float32(weight: jax.Array) -> jax.Array:
    return (jnp.abs(weight) if jnp.iscomplexobj(weight) else weight).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="stack_axes")
def _sum_squares(weight: jax.Array, stack_axes: AxisIndices) -> jax.Array:
    squares = jnp.square(_to_real_float32(weight))
    return _flatten_layers(squares.sum(_get_layer_axes(weight, stack_axes)))


@functools.partial(jax.jit, static_argnames="stack_axes")
def _compute_keep_mask(
    weight: jax.Array,
    keep_mask: jax.Array,
    stack_axes: AxisIndices,
    first_layer: jax.Array,
    table: jax.Array,
) -> jax.Array:
    """Whether each key is at least its layer's threshold. `table` has one column for each layer."""
    layer_count = get_layer_count(weight.shape, stack_axes)
    layer_shape = [size if axis in stack_axes else 1 for axis, size in enumerate(weight.shape)]
    columns = lax.dynamic_slice_in_dim(
        table, first_layer, layer_count, 1, allow_negative_indices=False
    )
    scale_bits, score_threshold, index_threshold = columns.reshape(3, *layer_shape)
    scale = lax.bitcast_convert_type(scale_bits, jnp.float32)
    # Non-negative floats keep their order when their bits are read as integers.
    score = lax.bitcast_convert_type(jnp.abs(_to_real_float32(weight) * scale), jnp.int32)
    # Subtract the flat index axis by axis, as XLA would store it if it were computed on its own.
    index_margin = index_threshold
    for axis, size in enumerate(weight.shape):
        offsets = lax.iota(jnp.int32, size) * math.prod(weight.shape[axis + 1 :])
        index_margin -= jnp.expand_dims(offsets, _get_layer_axes(weight, (axis,)))
    # Break score ties by flat index: lower indices are pruned first.
    return keep_mask & (score - (index_margin > 0).astype(jnp.int32) >= score_threshold)


@functools.partial(jax.jit, static_argnames="stack_axes")
def _count_pruned(
    weight: jax.Array,
    keep_mask: jax.Array,
    stack_axes: AxisIndices,
    first_layer: jax.Array,
    table: jax.Array,
) -> jax.Array:
    is_pruned = ~_compute_keep_mask(weight, keep_mask, stack_axes, first_layer, table)
    return _flatten_layers(count_true(is_pruned, _get_layer_axes(weight, stack_axes)))
