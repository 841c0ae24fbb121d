"""Selects the leaves that are pruned and penalized."""

import contextlib
import glob
import re
from typing import Any

import jax
import numpy as np
import optax

from fracax._utils import masks, validation
from fracax._utils.flax_metadata import unwrap_nnx_variables
from fracax._utils.layout import (
    flatten_layouts,
    get_layout,
    get_parameter_names,
    resolve_stack_axes,
    validate_layout_names,
)
from fracax._utils.types import KeyPath, Layouts, Mask

# A pattern is matched against the end of a leaf's lowercase path, without its integer indices. One
# without a slash may match the name of the leaf or that of its module. docs/pruning.md shows these.
EXCLUDED_PATTERNS = {
    "embeddings": ("*embed*", "emb", "*_emb", "wte", "shared/weight"),
    "position tables": ("wpe", "pos_enc*", "position*_enc*", "*/rel_pos*", "*/*_table"),
    "class tokens": ("*/cls", "*/*_token", "*/*_tokens"),
    "vocabulary projections": (
        "lm*head*",
        "lm*head*/*/*",
        "logits_dense",
        "vocab_projector",
        "predictions/decoder/*",
    ),
    "biases": ("*bias*", "*/offset", "*/beta", "*/b"),
    "norms": (
        "*/scale",
        "*norm/weight",
        "*norm[_0-9]*/weight",
        "*_ln/weight",
        "[bl]n/weight",
        "[bl]n[_0-9]*/weight",
    ),
    "gains": ("*/gain", "*/gamma*", "*layer_scale*"),
    "weight normalization": ("*/weight_[gv]", "parametrizations/weight/*"),
    "Linen collections": ("batch_stats/**", "cache/**"),
}
# Equinox calls most parameters `weight`, so the class of the module identifies these. The
# last three are the NNX variables that are not parameters.
EXCLUDED_CLASSES = (
    *("BatchNorm", "Embedding", "GroupNorm", "LayerNorm", "RMSNorm", "WeightNorm"),
    *("BatchStat", "Cache", "Intermediate"),
)


def _translate_pattern(pattern: str) -> str:
    suffixes = [pattern] if "/" in pattern else [pattern, f"{pattern}/*"]
    return "|".join(glob.translate(f"**/{x}", recursive=True, seps="/") for x in suffixes)


_EXCLUDED_PATH = re.compile(
    "|".join(_translate_pattern(x) for patterns in EXCLUDED_PATTERNS.values() for x in patterns)
)


def select_prunable_params(params: optax.Params, *, layout: Layouts = None) -> optax.Params:
    """Returns the default mask of the pruning functions and of `sparsifying_adam`.

    It selects floating-point leaves with two or more axes. It excludes embeddings, position
    tables, class tokens, `lm_head`, weights under weight normalization, and the biases, norms and
    gains that `scan` has stacked. Those are recognized by the names that Linen, NNX, Equinox,
    Haiku and Hugging Face checkpoints use; the manual's page on pruning lists the patterns.

    Args:
        params: A PyTree of parameters.
        layout: The stack axes of scanned layers, which do not count toward the two. See `Layout`.

    Returns:
        A PyTree like `params`, with a Python bool for each leaf.

    Examples:
        >>> import fracax, jax.numpy as jnp
        >>> params = dict.fromkeys(["bias", "embedding", "kernel"], jnp.ones((4, 4)))
        >>> fracax.select_prunable_params(params)
        {'bias': False, 'embedding': False, 'kernel': True}
    """
    layouts = flatten_layouts(layout)
    validate_layout_names(layouts, params)
    all_names = {get_parameter_names(path) for path, _ in jax.tree.leaves_with_path(params)}

    def is_excluded_module(node: Any) -> bool:
        return any(cls.__name__ in EXCLUDED_CLASSES for cls in type(node).__mro__)

    def has_excluded_name(path: KeyPath) -> bool:
        names = get_parameter_names(path)
        if names[-1:] == ("b",) and (*names[:-1], "a") in all_names:
            return False  # Beside `a`, this is a low-rank factor and not Haiku's bias.
        words = [name.lower() for name in names if name and not name.isdigit()]
        return bool(_EXCLUDED_PATH.match("/".join(["root", *words])))

    def select_node(path: KeyPath, node: Any) -> Any:
        if is_excluded_module(node):
            return jax.tree.map(lambda _: False, node)
        shape = np.shape(node) if validation.has_gradient(node) else ()
        if len(shape) < 2 or 0 in shape or has_excluded_name(path):
            return False
        return len(shape) - len(resolve_stack_axes(get_layout(layouts, path), path, shape)) >= 2

    return jax.tree.map_with_path(select_node, params, is_leaf=is_excluded_module)


def resolve_selection(mask: Mask, params: optax.Params, layout: Layouts = None) -> optax.Params:
    """Returns a bool for each leaf of `params`. A `mask` of None stands for the default."""
    if mask is None:
        return select_prunable_params(params, layout=layout)
    masks.validate_mask_type("mask", mask)
    return jax.tree.map(
        lambda flag, leaf: flag and validation.has_gradient(leaf) and np.size(leaf) > 0,
        masks.resolve_mask("mask", mask, params),
        params,
    )


def resolve_init_selection(
    mask: Mask, params: optax.Params, layout: Layouts = None
) -> optax.Params:
    """Like `resolve_selection`, but with every leaf that a later `update` may select.

    `nnx.Optimizer` passes variables to `init` and plain arrays to `update`, and a mask function
    may answer differently for the two.
    """
    flags, structure = jax.tree.flatten(resolve_selection(mask, params, layout))
    arrays = unwrap_nnx_variables(params)
    has_variables = jax.tree.structure(arrays) != structure  # type: ignore[operator]
    if masks.is_mask_function(mask) and has_variables:
        # A function that fails on plain arrays is meant for a loop that keeps the variables.
        with contextlib.suppress(ValueError, LookupError):
            array_flags = jax.tree.leaves(resolve_selection(mask, arrays))
            flags = [a or b for a, b in zip(flags, array_flags, strict=True)]
    return jax.tree.unflatten(structure, flags)


def get_selected_leaves(flags: optax.Params, params: optax.Params) -> dict[KeyPath, Any]:
    """Returns the leaves of `params` whose flag is True, by path. Raises if there are none."""
    paths = {path for path, flag in jax.tree.leaves_with_path(flags) if flag}
    if not paths:
        raise ValueError(
            "mask selects no weights. The default takes only leaves with two or more axes, and "
            "excludes embeddings, biases and norms; fracax.select_prunable_params(params) shows "
            "it. Pass a PyTree of bools, or a function from params to one, with at least one True."
        )
    return {path: leaf for path, leaf in jax.tree.leaves_with_path(params) if path in paths}
