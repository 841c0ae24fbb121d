"""Sums, written so that XLA's CPU and GPU compilers do not materialize their inputs.

`sum_arrays` reduces several elementwise products that have no other consumer. Its CPU and GPU
implementations let XLA fuse the reductions with the multiplications. Otherwise XLA would store the
products first, or read their factors once per product.

`compute_weighted_sum` reduces the leading axis of a stack. XLA's CPU backend would store the
products or a copy of the stack, whereas an unrolled sum is one loop that reads each element once.

`count_true` counts in blocks of int8 first. XLA's CPU backend fuses a short int8 reduction with the
comparison that produces its input, whereas it stores the input of an int32 or float32 reduction.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import export, lax

from fracax._utils.sharding import get_shard_count_multiple

# A smaller array fits in the cache, so materializing it is cheap.
_MIN_PARTIAL_SUM_SIZE = 1 << 16
# From this size, sharing one buffer is faster on a CPU than running the sums concurrently.
_MIN_SERIALIZED_SIZE = 1 << 18
# XLA's CPU compiler materializes an array that has many more consumers than this.
_MAX_SLICE_COUNT = 8
# A GPU needs about this many partial sums for full occupancy.
_TARGET_PARTIAL_SUM_COUNT = 1 << 14
# The rows per partial sum. Below the minimum, storing the partial sums costs more than it saves.
_MIN_BLOCK_ROWS, _DEFAULT_BLOCK_ROWS, _MAX_BLOCK_ROWS = 16, 32, 128
# A longer weighted sum loops over unrolled blocks, which bounds the compile time.
_MAX_UNROLLED_TERMS = 12
# The longest int8 reductions that XLA's CPU compiler fuses and vectorizes.
_MAX_LAST_AXIS_COUNT_BLOCK, _MAX_OTHER_AXIS_COUNT_BLOCK = 32, 8
_MIN_BLOCKED_COUNT_SIZE = 1 << 12


def sum_arrays(arrays: Sequence[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """Sums each of `arrays`, which have equal shapes, over `axes` with `keepdims=True`."""
    if not axes or export.is_symbolic_dim(arrays[0].size):
        return _sum_arrays_default(arrays, axes)
    sum_on_gpu = functools.partial(sum_arrays_on_gpu, axes=axes)
    sums: list[jax.Array] = lax.platform_dependent(
        arrays,
        cpu=functools.partial(sum_arrays_on_cpu, axes=axes),
        cuda=sum_on_gpu,
        rocm=sum_on_gpu,
        default=functools.partial(_sum_arrays_default, axes=axes),
    )
    return sums


def _sum_arrays_default(arrays: Sequence[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    return [array.sum(axes, keepdims=True) for array in arrays]


def sum_arrays_on_cpu(arrays: Sequence[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """Adds a few slices elementwise first, because a CPU reduction materializes its input."""
    # Slicing a sharded axis would require communication between devices.
    if arrays[0].size < _MIN_PARTIAL_SUM_SIZE or get_shard_count_multiple(arrays[0]) > 1:
        return _sum_arrays_default(arrays, axes)
    shape = arrays[0].shape
    longest_axis = max(axes, key=lambda axis: shape[axis])
    slice_count = _find_largest_divisor(shape[longest_axis], _MAX_SLICE_COUNT)
    sums: list[jax.Array] = []
    for array in arrays:
        blocks = _split_axis(array, longest_axis, shape[longest_axis] // slice_count)
        slices = (
            lax.index_in_dim(blocks, index, longest_axis, keepdims=False)
            for index in range(slice_count)
        )
        partial_sum = functools.reduce(operator.add, slices)
        # The `where` changes no value. It stops XLA from fusing the additions into the reduction.
        # For a large array it also adds a dependency on the previous sum, whose buffer is reused.
        is_serialized = bool(sums) and array.size >= _MIN_SERIALIZED_SIZE
        dependency = lax.stop_gradient(sums[-1]) if is_serialized else 1
        partial_sum = jnp.where(jnp.isnan(partial_sum), partial_sum + dependency, partial_sum)
        sums.append(partial_sum.sum(axes, keepdims=True))
    return sums


def sum_arrays_on_gpu(arrays: Sequence[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """Computes partial sums of all arrays in one kernel, and reduces those in a second."""
    # Without the barriers, XLA merges consecutive reductions and emits kernels for each array.
    add_barrier: Callable[[Any], Any] = lax.optimization_barrier
    if arrays[0].size >= _MIN_PARTIAL_SUM_SIZE:
        arrays = add_barrier([_sum_row_blocks(array, axes) for array in arrays])
    stacked_axes = [axis + 1 for axis in axes]
    stacked_sums = jnp.stack(arrays).sum(stacked_axes, keepdims=True)
    return list(add_barrier(stacked_sums))


def _sum_row_blocks(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Sums blocks of rows, because reducing entire columns leaves most GPU cores idle."""
    target_rows = array.size // _TARGET_PARTIAL_SUM_COUNT
    max_rows = min(max(target_rows, _DEFAULT_BLOCK_ROWS), _MAX_BLOCK_ROWS)

    def compute_block_size(axis: int) -> int:
        return _find_block_size(array, axis, max_rows)

    axis = max(axes, key=compute_block_size)
    block_size = compute_block_size(axis)
    if array.ndim - 1 in axes or block_size < _MIN_BLOCK_ROWS:
        return array.sum(axes, keepdims=True)
    return _split_axis(array, axis, block_size).sum(axis + 1)


def count_true(flags: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Returns `flags.sum(axes)` in int32, for boolean `flags`."""

    def compute_block_size(axis: int) -> int:
        is_last = axis == flags.ndim - 1
        max_size = _MAX_LAST_AXIS_COUNT_BLOCK if is_last else _MAX_OTHER_AXIS_COUNT_BLOCK
        return _find_block_size(flags, axis, max_size)

    if axes and flags.size >= _MIN_BLOCKED_COUNT_SIZE:
        axis = max(axes, key=compute_block_size)
        blocks = _split_axis(flags.astype(jnp.int8), axis, compute_block_size(axis))
        flags = blocks.sum(axis + 1, dtype=jnp.int8)
    return flags.sum(axes, dtype=jnp.int32)


def _find_block_size(array: jax.Array, axis: int, max_size: int) -> int:
    # A block size that divides the smallest possible shard never spans two devices.
    length = array.shape[axis]
    min_shard_length = length // math.gcd(length, get_shard_count_multiple(array))
    return _find_largest_divisor(min_shard_length, max_size)


def _split_axis(array: jax.Array, axis: int, block_size: int) -> jax.Array:
    """Reshapes `axis` into the two axes (block count, `block_size`)."""
    block_count = array.shape[axis] // block_size
    return array.reshape(*array.shape[:axis], block_count, block_size, *array.shape[axis + 1 :])


def _find_largest_divisor(number: int, max_divisor: int) -> int:
    return max(divisor for divisor in range(1, max_divisor + 1) if number % divisor == 0)


def compute_weighted_sum(weights: jax.Array, stack: jax.Array) -> jax.Array:
    """Returns `sum(w * x for w, x in zip(weights, stack))` in the dtype of `weights`."""
    result: jax.Array = lax.platform_dependent(
        weights, stack, cpu=_sum_weighted_blocks, default=_sum_weighted_default
    )
    return result


def _sum_weighted_default(weights: jax.Array, stack: jax.Array) -> jax.Array:
    expanded_weights = jnp.expand_dims(weights, range(1, stack.ndim))
    return (expanded_weights * stack.astype(weights.dtype)).sum(0)


def _sum_weighted_blocks(weights: jax.Array, stack: jax.Array) -> jax.Array:
    term_count = len(weights)
    if term_count <= _MAX_UNROLLED_TERMS:
        return _sum_weighted_unrolled(weights, stack)
    block_count = math.ceil(term_count / _MAX_UNROLLED_TERMS)
    block_size = math.ceil(term_count / block_count)

    def add_block(block_index: jax.Array, total: jax.Array) -> jax.Array:
        # The last block may overlap the previous one. Overlapping terms get a weight of zero.
        start = jnp.minimum(block_index * block_size, term_count - block_size)
        term_indices = start + jnp.arange(block_size, dtype=start.dtype)
        is_new_term = term_indices >= block_index * block_size
        block_weights = lax.dynamic_slice_in_dim(weights, start, block_size)
        block_terms = lax.dynamic_slice_in_dim(stack, start, block_size)
        return total + _sum_weighted_unrolled(jnp.where(is_new_term, block_weights, 0), block_terms)

    # Deriving the initial value from a one-term sum gives it the sharding of the result.
    zeros = jnp.zeros_like(_sum_weighted_unrolled(weights[:1], stack[:1]))
    total: jax.Array = lax.fori_loop(0, block_count, add_block, zeros)
    return total


def _sum_weighted_unrolled(weights: jax.Array, stack: jax.Array) -> jax.Array:
    pairs = zip(weights, stack.astype(weights.dtype), strict=True)
    total: jax.Array = functools.reduce(jnp.add, (weight * term for weight, term in pairs))
    return total
