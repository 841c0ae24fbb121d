"""Gradual magnitude pruning, on the cubic schedule of Zhu and Gupta (2017)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import keystr
from jax.typing import ArrayLike

from fracax._pruning.frozen_leaves import find_frozen_paths
from fracax._pruning.selection import get_selected_leaves, resolve_init_selection, resolve_selection
from fracax._pruning.target import compute_target, validate_sparsity, validate_unsharded
from fracax._pruning.threshold_search import AxisIndices, update_keep_masks
from fracax._utils import masks, validation
from fracax._utils.flax_metadata import get_leaf_key
from fracax._utils.layout import flatten_layouts, validate_layout_names
from fracax._utils.sharding import shard_like
from fracax._utils.types import KeyPath, Layouts, Mask

_MAX_ROUND_COUNT = 16
_MAX_STEPS = 2**31 - 2
_RECHECK_INTERVAL = 10  # The updates between two rounds after `steps`.


class PruningState(NamedTuple):
    """The state that `with_pruning` keeps beside that of the inner optimizer.

    Attributes:
        step: The number of updates so far. It is not called `count`, so that setting the other
            states' counts by name cannot skip the pruning.
        kept: For each leaf under the mask, booleans that are False where a weight is pruned.
    """

    step: jax.Array
    kept: optax.Params


def with_pruning(
    inner: optax.GradientTransformation,
    sparsity: ArrayLike,
    steps: int,
    mask: Mask = None,
    *,
    per_leaf: bool = False,
    layout: Layouts = None,
    start_step: int = 0,
    keep_zeros: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gradually sets the least important weights to zero while `inner` trains, and keeps them so.

    Weights are ranked as in `prune_params`, in up to 16 evenly spaced rounds. The fraction that is
    pruned after update t follows::

        sparsity * (1 - (1 - (t - start_step) / (steps - start_step))**3)

    The round at update number `steps` leaves exactly `round(sparsity * n)` of the n selected
    weights zero. Earlier rounds may keep weights within 3% of their threshold. Every layer keeps at
    least one weight, and a layer that is still all zero is left to a later round. After `steps`,
    every tenth update prunes whatever is missing, as when a run resumes with a higher `sparsity`.

    A pruned weight w gets the update -w. If a later transformation scales the updates, or you
    evaluate averaged parameters, call `apply_pruning_mask`. The state holds one byte per weight.

    Args:
        inner: A complete optimizer, such as `sparsifying_adam` or `optax.adamw`.
        sparsity: The fraction of the weights under `mask` that end at zero, from 0 to below 1.
        steps: The update that completes the pruning, counted from 1. About 70% of the run leaves
            the remaining weights time to recover.
        mask: The leaves to prune, as a PyTree of bools or a function from the parameters to one.
            The default is `select_prunable_params`.
        per_leaf: Whether each layer reaches `sparsity` on its own. By default all share one
            threshold, which may then cover up to 2**31 - 1 weights.
        layout: The stack axes of scanned layers, each of which is then ranked as a leaf of its own.
            Inside `shard_map` or `pmap`, it also declares whole weights. See `Layout`.
        start_step: The number of updates before pruning starts. It must be below `steps`.
        keep_zeros: Whether the weights that are zero at the first update stay zero, as for a sparse
            checkpoint. They count toward `sparsity`. A layer that is all zero still trains.

    Returns:
        An Optax transformation whose `update` needs `params`.

    Raises:
        ValueError: If `mask` selects nothing, or if `sparsity` would empty a layer. `update` raises
            if `inner` freezes a selected leaf while it trains others. A frozen leaf outside `mask`
            gets a zero update, whatever penalty or decay `inner` adds.

    Examples:
        >>> import fracax, jax.numpy as jnp, optax
        >>> optimizer = fracax.with_pruning(optax.sgd(0.1), sparsity=0.5, steps=3)
        >>> params = jnp.array([[1.0, -4.0], [3.0, 2.0]])
        >>> state = optimizer.init(params)
        >>> for _ in range(3):
        ...     updates, state = optimizer.update(params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> (params == 0).tolist()
        [[True, False], [False, True]]

    References:
        Zhu and Gupta (2017), "To prune, or not to prune: exploring the efficacy of pruning for
        model compression", arXiv:1710.01878.
    """
    validation.validate_transformation("inner", inner)
    masks.validate_mask_type("mask", mask)
    validate_sparsity(sparsity)
    is_traced = any(map(validation.is_traced, (sparsity, steps, start_step)))
    if not validation.is_traced(steps):
        validation.validate_count("steps", steps, max_value=_MAX_STEPS)
    if not validation.is_traced(start_step):
        max_start_step = _MAX_STEPS if validation.is_traced(steps) else int(steps) - 1
        validation.validate_count("start_step", start_step, 0, max_start_step)
    layouts = flatten_layouts(layout)
    inner = optax.with_extra_args_support(inner)
    frozen_paths_by_structure: dict[object, set[KeyPath]] = {}

    def init_fn(params: optax.Params) -> optax.OptState:
        keep_masks = params  # `optax.tree.map_params` passes a placeholder without leaves.
        if jax.tree.leaves(params):
            validate_layout_names(layouts, params)
            flags = resolve_init_selection(mask, params, layout)
            compute_target(get_selected_leaves(flags, params), sparsity, per_leaf, layout)
            keep_masks = _create_keep_masks(flags, params)
        pruning_state = PruningState(jnp.zeros([], jnp.int32), keep_masks)
        return inner.init(params), optax.MaskedState(pruning_state)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        validation.validate_params(updates, params)
        inner_state, (pruning_state,) = state
        selected_weights = get_selected_leaves(resolve_selection(mask, updates, layout), params)
        validate_unsharded(selected_weights, layout)
        target = compute_target(selected_weights, sparsity, per_leaf, layout)

        def update_inner(grads: optax.Updates) -> Any:
            return inner.update(grads, inner_state, params, **extra_args)

        # Without jit, tracing `inner` at every update would double the time of a step.
        if (structure := jax.tree.structure(updates)) not in frozen_paths_by_structure:
            frozen_paths_by_structure[structure] = find_frozen_paths(
                lambda grads: update_inner(grads)[0], updates
            )
        frozen_paths = frozen_paths_by_structure[structure]
        _validate_not_frozen(selected_weights, frozen_paths)
        updates, new_inner_state = update_inner(updates)

        # `optax.contrib.sam` blends states arithmetically, which turns booleans into integers.
        stored_masks = jax.tree.map(lambda x: jnp.asarray(x, bool), pruning_state.kept)
        keep_masks = {get_leaf_key(path): x for path, x in jax.tree.leaves_with_path(stored_masks)}
        selected_masks = [_get_keep_mask(keep_masks, *item) for item in selected_weights.items()]
        step = optax.safe_increment(pruning_state.step)
        new_masks = _run_round_if_due(
            list(map(shard_like, map(jnp.asarray, selected_weights.values()), selected_masks)),
            selected_masks,
            target.counts,
            *(jnp.asarray(x, jnp.int32) for x in (step, start_step, steps)),
            stack_axes=target.stack_axes,
            per_leaf=bool(per_leaf),
            keep_zeros=bool(keep_zeros),
        )
        keep_masks.update(zip(map(get_leaf_key, selected_weights), new_masks, strict=True))

        def cancel_pruned_weights(path: KeyPath, update: Any, weight: Any) -> Any:
            if path in frozen_paths:  # A penalty or decay after the freezing would still move it.
                return jnp.zeros_like(update)
            keep_mask = keep_masks.get(get_leaf_key(path))
            if keep_mask is None or not validation.has_gradient(update):
                return update
            weight = shard_like(jnp.asarray(weight), keep_mask)
            # An update with fewer bits than its weight could not cancel it.
            update = shard_like(update, keep_mask) + jnp.zeros((), weight.dtype)
            update = jnp.where(keep_mask, update, -weight)
            if is_traced:
                is_ordered = (start_step >= 0) & (start_step < steps)
                return validation.replace_invalid_with_nan(
                    jnp.asarray(target.is_valid & is_ordered), update
                )
            return update

        updates = jax.tree.map_with_path(
            cancel_pruned_weights, updates, params, is_leaf=validation.is_placeholder
        )
        kept = jax.tree.map_with_path(lambda path, _: keep_masks[get_leaf_key(path)], stored_masks)
        return updates, (new_inner_state, optax.MaskedState(PruningState(step, kept)))

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _create_keep_masks(flags: optax.Params, params: optax.Params) -> optax.Params:
    """Returns all-True masks. Each subtree without a selected leaf becomes one `MaskedNode`."""
    keep_masks = jax.tree.map(
        lambda flag, x: jnp.ones_like(x, bool) if flag else optax.MaskedNode(), flags, params
    )

    def is_excluded(node: Any) -> bool:
        return node is not None and not jax.tree.leaves(node)

    return jax.tree.map(
        lambda node: optax.MaskedNode() if is_excluded(node) else node,
        keep_masks,
        is_leaf=is_excluded,
    )


def _get_keep_mask(keep_masks: dict[Any, jax.Array], path: KeyPath, weight: Any) -> jax.Array:
    keep_mask = keep_masks.get(get_leaf_key(path))
    if keep_mask is None or keep_mask.shape != jnp.shape(weight):
        raise ValueError(
            f"mask selects params{keystr(path)}, of shape {jnp.shape(weight)}, but the state has "
            "no keep mask of that shape there. Call init with the same mask, on the PyTree that "
            "the gradients are taken of."
        )
    return keep_mask


def _validate_not_frozen(selected_weights: dict[KeyPath, Any], frozen_paths: set[KeyPath]) -> None:
    names = [f"params{keystr(path)}" for path in selected_weights if path in frozen_paths]
    if names:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        raise ValueError(
            f"inner freezes {listed}, which pruning would change. Pass a mask that is False for "
            "the frozen leaves; fracax.select_prunable_params(params) gives the default to combine."
        )


@functools.partial(jax.jit, static_argnames=("stack_axes", "per_leaf", "keep_zeros"))
def _run_round_if_due(
    weights: list[jax.Array],
    keep_masks: list[jax.Array],
    final_counts: jax.Array,
    step: jax.Array,
    start_step: jax.Array,
    end_step: jax.Array,
    *,
    stack_axes: tuple[AxisIndices, ...],
    per_leaf: bool,
    keep_zeros: bool,
) -> list[jax.Array]:
    """Returns the keep masks after update number `step`, counted from 1."""
    duration, remaining_steps = end_step - start_step, end_step - step
    # Rounds count back from `end_step`, so that one falls on it. None falls in the first half
    # interval, when a layer that starts at zero has hardly been trained.
    interval = -(-duration // _MAX_ROUND_COUNT)
    is_due = jnp.where(
        remaining_steps >= 0,
        (remaining_steps % interval == 0) & (step - start_step > interval // 2),
        remaining_steps % _RECHECK_INTERVAL == 0,
    )
    prune_zeros = (step == 1) & keep_zeros

    def run_round() -> list[jax.Array]:
        remaining_fraction = jnp.maximum(remaining_steps, 0).astype(float) / duration.astype(float)
        deferred_counts = (final_counts.astype(float) * remaining_fraction**3).astype(jnp.int32)
        new_masks: list[jax.Array] = update_keep_masks(
            weights,
            keep_masks,
            jnp.where(is_due, final_counts - deferred_counts, 0),
            is_exact=remaining_steps <= 0,
            prune_zeros=prune_zeros,
            stack_axes=stack_axes,
            per_leaf=per_leaf,
        )
        return new_masks

    result: list[jax.Array] = lax.cond(is_due | prune_zeros, run_round, lambda: keep_masks)
    return result
