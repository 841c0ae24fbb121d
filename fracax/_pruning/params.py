"""Functions that prune parameters directly, outside an optimizer's update."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fracax._pruning.selection import get_selected_leaves, resolve_selection
from fracax._pruning.target import compute_target, validate_sparsity, validate_unsharded
from fracax._pruning.threshold_search import update_keep_masks
from fracax._pruning.transform import PruningState
from fracax._utils import validation
from fracax._utils.flax_metadata import get_leaf_key
from fracax._utils.layout import flatten_layouts, validate_layout_names
from fracax._utils.sharding import shard_like
from fracax._utils.types import KeyPath, Layouts, Mask


def prune_params(
    params: optax.Params,
    sparsity: ArrayLike,
    mask: Mask = None,
    *,
    per_leaf: bool = False,
    layout: Layouts = None,
) -> optax.Params:
    """Sets the least important weights to zero in one shot, without training.

    A weight's score is its magnitude divided by the L2 norm of its layer, so the scale of a layer
    does not matter. The `round(sparsity * n)` lowest scores among the n selected weights are
    pruned, except that every layer keeps its largest weight. Scores are compared in float32, and
    ties are pruned in the order of the flattened PyTree. Existing zeros count as pruned.

    Args:
        params: A PyTree of parameters.
        sparsity: The fraction of the weights under `mask` that end at zero, from 0 to below 1. A
            traced value that cannot be reached makes them NaN.
        mask: The leaves to prune, as a PyTree of bools or a function from the parameters to one.
            The default is `select_prunable_params`.
        per_leaf: Whether each layer reaches `sparsity` on its own. By default all share one
            threshold, which may then cover up to 2**31 - 1 weights.
        layout: The stack axes of scanned layers, each of which is then ranked as a leaf of its own.
            Inside `shard_map` or `pmap`, it also declares whole weights. See `Layout`.

    Returns:
        A PyTree like `params`.

    Raises:
        ValueError: If `mask` selects nothing, or if `sparsity` would empty a layer.

    Examples:
        >>> import fracax, jax.numpy as jnp
        >>> fracax.prune_params(jnp.array([[1.0, -4.0], [3.0, 2.0]]), sparsity=0.5).tolist()
        [[0.0, -4.0], [3.0, 0.0]]
    """
    validate_sparsity(sparsity)
    validate_layout_names(flatten_layouts(layout), params)
    selected_weights = get_selected_leaves(resolve_selection(mask, params, layout), params)
    validate_unsharded(selected_weights, layout)
    target = compute_target(selected_weights, sparsity, per_leaf, layout)
    weights = list(map(jnp.asarray, selected_weights.values()))
    keep_masks = update_keep_masks(
        weights,
        [jnp.ones_like(weight, bool) for weight in weights],
        target.counts,
        is_exact=True,
        prune_zeros=False,
        stack_axes=target.stack_axes,
        per_leaf=bool(per_leaf),
    )
    pruned_weights = list(map(_apply_keep_mask, weights, keep_masks))
    if validation.is_traced(sparsity):
        pruned_weights = [
            validation.replace_invalid_with_nan(jnp.asarray(target.is_valid), x)
            for x in pruned_weights
        ]
    return jax.tree.map_with_path(
        dict(zip(selected_weights, pruned_weights, strict=True)).get, params
    )


def apply_pruning_mask(params: optax.Params, state: optax.OptState) -> optax.Params:
    """Sets to zero the weights that `with_pruning` has pruned.

    Use it on parameters that the pruner's updates do not reach unchanged: an EMA, the slow weights
    of `optax.lookahead`, schedule-free evaluation parameters, or after a later stage of a chain.

    Args:
        params: A PyTree like the trained parameters, or `optax.LookaheadParams` of two.
        state: Any optimizer state that contains a `PruningState`. If it has several, all apply.

    Returns:
        A PyTree like `params`.

    Raises:
        ValueError: If `state` has no `PruningState`, or one that does not fit `params`.

    Examples:
        >>> import fracax, jax.numpy as jnp, optax
        >>> pruner = fracax.with_pruning(optax.sgd(0.0), sparsity=0.5, steps=1)
        >>> optimizer = optax.chain(pruner, optax.scale(0.5))
        >>> params = jnp.array([[1.0, -4.0]])
        >>> updates, state = optimizer.update(params, optimizer.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> params.tolist(), fracax.apply_pruning_mask(params, state).tolist()
        ([[0.5, -4.0]], [[0.0, -4.0]])
    """
    if isinstance(params, optax.LookaheadParams):
        return optax.LookaheadParams(*(apply_pruning_mask(x, state) for x in params))
    pruning_states = find_pruning_states(state)
    if not pruning_states:
        raise ValueError(
            f"state, a {type(state).__name__}, contains no PruningState. Pass the state of an "
            "optimizer that uses with_pruning; restore a checkpoint into the result of init."
        )
    leaves = {get_leaf_key(path): leaf for path, leaf in jax.tree.leaves_with_path(params)}
    for pruning_state in pruning_states:
        for path, keep_mask in jax.tree.leaves_with_path(pruning_state.kept):
            key = get_leaf_key(path)
            if getattr(leaves.get(key), "shape", None) != keep_mask.shape:
                raise ValueError(
                    f"state has a keep mask of shape {keep_mask.shape} at {'/'.join(key)!r}, but "
                    "params has no array of that shape there. Pass the PyTree given to init."
                )
            leaves[key] = _apply_keep_mask(jnp.asarray(leaves[key]), keep_mask)

    def get_pruned_leaf(path: KeyPath, _: Any) -> Any:
        return leaves[get_leaf_key(path)]

    return jax.tree.map_with_path(get_pruned_leaf, params)


def find_pruning_states(state: optax.OptState) -> list[PruningState]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, PruningState))
    return [node for node in nodes if isinstance(node, PruningState)]


def _apply_keep_mask(weight: jax.Array, keep_mask: jax.Array) -> jax.Array:
    return jnp.where(shard_like(jnp.asarray(keep_mask, bool), weight), weight, 0)
