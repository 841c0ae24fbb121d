"""Resolves the channel, fan-in and stack axes of each parameter."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.tree_util import DictKey, keystr

from fracax._utils import sharding
from fracax._utils.flax_metadata import strip_wrapper_keys
from fracax._utils.types import KeyPath, Layouts
from fracax._utils.validation import is_placeholder

_VECTOR_NAMES = frozenset({"bias", "scale", "offset"})
# The embeddings of Flax, Keras and Haiku, and the weights of Equinox and PyTorch.
_CHANNELS_FIRST_PATTERN = re.compile(
    r"embeddings?|weight(_v|_orig)?|weight_(ih|hh|hr)(_l\d+(_reverse)?)?|(in|q|k|v)_proj_weight"
)
_ATTENTION_INPUT_NAMES = frozenset({"query", "key", "value"})


@dataclasses.dataclass(frozen=True)
class Layout:
    """Specifies the axes of a parameter for the projection and for pruning.

    A `layout` argument takes one `Layout` for all leaves, or nested dicts of them, keyed by the
    path to a leaf or subtree. The wildcard key `"*"` matches everything that a dict omits; without
    it, omitted leaves get `Layout()`. A PyTree of layouts with the structure of the parameters
    works too; under `inject_hyperparams`, an Equinox one needs `static_args="layout"`. In both
    layouts and parameters, a flat key such as `"layer1.conv.weight"` or `"layer1/conv/kernel"` is
    split into its path components.

    Leaves named `bias`, `scale` or `offset`, and those with fewer than two non-stack axes, are
    never projected. `fracax.study.projection_table` shows the resolved axes of each leaf.

    Attributes:
        channel_axes: The axes that index output channels. Defaults to the last axis; to the first
            for a leaf named `embedding` or `embeddings`, or `weight` and its variants in Equinox
            and PyTorch; to the last two for the 3D `kernel` of a `query`, `key` or `value`.
        stack_axes: The axes along which `scan` or `vmap` stacked layers. Each layer is projected,
            or ranked for pruning, as a leaf of its own. Both kinds of axes index the full shape.
        project: If False, the leaf is never projected.
        local: If True, declares that inside `shard_map` or `pmap` each device holds the unsharded
            parameter.

    Examples:
        >>> import fracax
        >>> layout = {"blocks": fracax.Layout(stack_axes=0), "head": fracax.Layout(project=False)}
        >>> optimizer = fracax.adamp(1e-3, layout=layout)
    """

    channel_axes: int | Sequence[int] | None = None
    stack_axes: int | Sequence[int] = ()
    project: bool = True
    local: bool = False

    def __post_init__(self) -> None:
        if self.channel_axes is not None:
            _parse_axes("channel_axes", self.channel_axes)
        _parse_axes("stack_axes", self.stack_axes)


type _NamePath = tuple[str, ...]
type _LayoutTable = dict[_NamePath, Layout]


class Axes(NamedTuple):
    """The resolved axes of one leaf, as non-negative indices."""

    channel: tuple[int, ...]
    fan_in: tuple[int, ...]  # All axes that are neither channel nor stack axes.


def flatten_layouts(layout: Layouts) -> _LayoutTable:
    """Keys each `Layout` by its name path, which is the same in Linen, NNX and Equinox."""
    table = {}
    for path, entry in jax.tree.leaves_with_path(layout):
        if not isinstance(entry, Layout):
            raise ValueError(
                f"layout{keystr(path)} must be a fracax.Layout, got {entry!r}. "
                "Pass, for example, fracax.Layout(channel_axes=0)."
            )
        table[_remove_last_name(_get_path_names(path), "*")] = entry
    return table


def validate_layout_names(table: _LayoutTable, params: optax.Params) -> None:
    """Raises if a path in `table` is not in `params`, unless it is inside a masked subtree."""
    leaves = [
        (_get_path_names(path), leaf)
        for path, leaf in jax.tree.leaves_with_path(params, is_placeholder)
    ]
    if not any(isinstance(leaf, (jax.Array, np.ndarray)) for _, leaf in leaves):
        return  # `optax.tree.map_params` calls `init` with a placeholder object.
    existing_paths = {prefix for names, _ in leaves for prefix in _list_prefixes(names)}
    masked_paths = {names for names, leaf in leaves if is_placeholder(leaf)}
    for unknown_path in table.keys() - existing_paths:
        if masked_paths.isdisjoint(_list_prefixes(unknown_path)):
            example_path, _ = leaves[-1]
            raise ValueError(
                f"layout has the path {'/'.join(unknown_path)!r}, which is missing from params. "
                f"Use the path of a leaf or subtree, such as {'/'.join(example_path)!r}."
            )


def get_layout(table: _LayoutTable, path: KeyPath) -> Layout:
    """Returns the entry for the longest prefix of `path`, or the default `Layout`."""
    for prefix in reversed(_list_prefixes(_get_path_names(path))):
        if prefix in table:
            return table[prefix]
    return Layout()


def is_matrix(path: KeyPath, shape: tuple[int, ...]) -> bool:
    """Whether the leaf is non-empty, has two or more axes, and is not a bias or a norm's scale."""
    _, leaf_name = get_parent_and_leaf_names(path)
    return len(shape) >= 2 and 0 not in shape and leaf_name not in _VECTOR_NAMES


def resolve_axes(layout: Layout, path: KeyPath, shape: tuple[int, ...]) -> Axes | None:
    """Returns the axes of the leaf at `path`, or None if it is never projected."""
    if not layout.project or not is_matrix(path, shape):
        return None
    parent_name, leaf_name = get_parent_and_leaf_names(path)
    stack_axes = resolve_stack_axes(layout, path, shape)
    layer_axes = tuple(axis for axis in range(len(shape)) if axis not in stack_axes)
    if len(layer_axes) < 2:
        return None
    if layout.channel_axes is not None:
        channel_axes = _normalize_axes("channel_axes", layout.channel_axes, path, shape)
    elif _CHANNELS_FIRST_PATTERN.fullmatch(leaf_name):
        channel_axes = layer_axes[:1]
    elif leaf_name == "kernel" and parent_name in _ATTENTION_INPUT_NAMES and len(layer_axes) == 3:
        channel_axes = layer_axes[-2:]
    else:
        channel_axes = layer_axes[-1:]
    if set(channel_axes) & set(stack_axes):
        raise ValueError(
            f"channel_axes={layout.channel_axes} and stack_axes={layout.stack_axes} overlap for "
            f"params{keystr(path)}, of shape {shape}. Both must index the leaf's full shape."
        )
    fan_in_axes = tuple(axis for axis in layer_axes if axis not in channel_axes)
    return Axes(channel_axes, fan_in_axes)


def resolve_stack_axes(layout: Layout, path: KeyPath, shape: tuple[int, ...]) -> tuple[int, ...]:
    return _normalize_axes("stack_axes", layout.stack_axes, path, shape)


def validate_replicated(layout: Layout, path: KeyPath, param: jax.Array, operation: str) -> None:
    """Inside `shard_map`, raises unless `layout` or the type of `param` shows it is unsharded."""
    if not layout.local and sharding.is_possibly_device_varying(param):
        raise ValueError(
            f"params{keystr(path)} may be sharded over the mesh axes {sharding.get_manual_axes()}, "
            f"but {operation} requires the full array. Call it outside shard_map, or on "
            "replicated parameters with check_vma=True. If each device holds the full array, as in "
            "pmap, set local=True in its fracax.Layout."
        )


def get_parameter_names(path: KeyPath) -> _NamePath:
    """Returns the names of the modules on `path`, followed by that of the parameter."""
    # In a saved or flattened NNX state, the variable's attribute `value` is a dict key.
    return _remove_last_name(_get_path_names(path), "value")


def get_parent_and_leaf_names(path: KeyPath) -> tuple[str, str]:
    """Returns the last two names of `path`, with "" for each one that does not exist."""
    *_, parent_name, leaf_name = "", "", *get_parameter_names(path)
    return parent_name, leaf_name


def _list_prefixes(names: _NamePath) -> list[_NamePath]:
    """Lists the prefixes of `names` by increasing length, from the empty one to `names` itself."""
    return [names[:length] for length in range(len(names) + 1)]


def _remove_last_name(names: _NamePath, last_name: str) -> _NamePath:
    return names[:-1] if names[-1:] == (last_name,) else names


def _get_path_names(path: KeyPath) -> _NamePath:
    """Returns the names on `path`, with flat keys split and without Flax's wrappers."""
    return tuple(name for key in strip_wrapper_keys(path) for name in _split_key(key))


def _split_key(key: object) -> list[str]:
    """Splits the flat keys of safetensors, Keras, Haiku and Flax's `flatten_dict` into names."""
    if isinstance(key, DictKey) and isinstance(key.key, tuple):
        return [name for component in key.key for name in _split_key(DictKey(component))]
    flat_name = keystr((key,), simple=True).removesuffix(":0")
    return re.split(r"[./]", flat_name)


def _parse_axes(name: str, axes: object) -> tuple[int, ...]:
    """Converts the argument `name` to a tuple of ints, and raises if it holds anything else."""
    indices = []
    for axis in axes if isinstance(axes, (tuple, list)) else (axes,):
        if not isinstance(axis, (int, np.integer)) or isinstance(axis, bool):
            raise ValueError(f"{name}={axes!r} is not an axis. Pass an int or a tuple of ints.")
        indices.append(int(axis))
    return tuple(indices)


def _normalize_axes(
    name: str, axes: int | Sequence[int], path: KeyPath, shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Returns `axes` as sorted, unique, non-negative indices into `shape`."""
    indices, rank = _parse_axes(name, axes), len(shape)
    if not all(-rank <= axis < rank for axis in indices):
        raise ValueError(
            f"{name}={axes} is out of bounds for params{keystr(path)}, of shape {shape}. "
            "Give that leaf a separate Layout."
        )
    return tuple(sorted({axis % rank for axis in indices}))
