"""Turns a sparsity into numbers of weights to prune, and validates that they can be reached."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jax.typing import ArrayLike

from fracax._pruning.threshold_search import MAX_WEIGHT_COUNT, AxisIndices, get_layer_count
from fracax._utils import validation
from fracax._utils.layout import (
    flatten_layouts,
    get_layout,
    resolve_stack_axes,
    validate_replicated,
)
from fracax._utils.types import KeyPath, Layouts

_SPARSITY = validation.Range(
    validation.DECAY.contains, "at least 0 and below 1, such as 0.9 for 90%"
)


class PruningTarget(NamedTuple):
    """The arguments of the threshold search that follow from the shapes and the sparsity.

    Attributes:
        counts: The final number of pruned weights: one for each layer, or one for all.
        stack_axes: The stack axes of each leaf.
        is_valid: For a traced sparsity, which cannot raise, whether it can be reached.
    """

    counts: jax.Array
    stack_axes: tuple[AxisIndices, ...]
    is_valid: jax.Array | bool


def validate_sparsity(sparsity: ArrayLike) -> None:
    validation.validate_range("sparsity", sparsity, _SPARSITY)
    if getattr(sparsity, "itemsize", None) == 2:
        raise ValueError(
            f"sparsity={sparsity} has only 16 bits, which is too coarse. Pass a Python number; "
            "under inject_hyperparams, pass static_args='sparsity'."
        )


def validate_unsharded(weights: dict[KeyPath, Any], layout: Layouts) -> None:
    """Inside `shard_map`, raises if one of `weights` may be only a shard."""
    layouts = flatten_layouts(layout)
    for path, weight in weights.items():
        validate_replicated(get_layout(layouts, path), path, weight, "pruning")


def compute_target(
    weights: dict[KeyPath, Any], sparsity: Any, per_leaf: bool, layout: Layouts
) -> PruningTarget:
    """Raises if `sparsity` is concrete and would leave a layer without weights."""
    layouts = flatten_layouts(layout)
    stack_axes, layers = [], []
    for path, weight in weights.items():
        shape = np.shape(weight)
        stack_axes.append(resolve_stack_axes(get_layout(layouts, path), path, shape))
        layer_count = get_layer_count(shape, stack_axes[-1])
        layers += [(path, math.prod(shape) // layer_count)] * layer_count
    layer_sizes = [size for _, size in layers]
    ranked_count = (max if per_leaf else sum)(math.prod(np.shape(x)) for x in weights.values())
    if ranked_count > MAX_WEIGHT_COUNT:
        raise ValueError(
            f"One threshold would cover {ranked_count:,} weights, and the limit is "
            f"{MAX_WEIGHT_COUNT:,}. Pass per_leaf=True, or a mask that excludes some leaves."
        )
    sizes = np.array(layer_sizes if per_leaf else [ranked_count])
    max_counts = sizes - (1 if per_leaf else len(layers))

    if validation.is_traced(sparsity):
        counts = jnp.round(sparsity.astype(float) * jnp.asarray(sizes, float)).astype(jnp.int32)
        is_valid = _SPARSITY.contains(sparsity) & (counts <= max_counts.astype(np.int32)).all()
        return PruningTarget(counts, tuple(stack_axes), is_valid)

    exact_counts = np.round(float(sparsity) * sizes)
    if (exact_counts > max_counts).any():
        index = np.argmax(exact_counts > max_counts)
        scope = f"params{keystr(layers[index][0])}" if per_leaf else f"{len(layers)} layer(s)"
        raise ValueError(
            f"sparsity={sparsity} would prune {exact_counts[index]:.0f} of the {sizes[index]} "
            f"weights in {scope}, but every layer must keep one. Pass a sparsity of at most "
            f"{max_counts[index]}/{sizes[index]}, or a mask that excludes the smallest leaves."
        )
    return PruningTarget(jnp.asarray(exact_counts.astype(np.int32)), tuple(stack_axes), True)
