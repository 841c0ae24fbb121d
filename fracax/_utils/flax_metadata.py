"""Looks through Flax's metadata wrappers, and updates their sharding annotations.

Flax stores an annotated parameter in a metadata wrapper that names a mesh axis for each array
axis, and shards the optimizer state by the same wrappers. The wrappers are duck-typed here, so
that fracax does not import Flax.
"""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey, keystr

from fracax._utils.types import KeyPath

_NNX_SHARDING_KEYS = ("out_sharding", "optimizer_sharding")

type _Annotation = NamedSharding | PartitionSpec | tuple[object, ...]


def strip_wrapper_keys(path: KeyPath) -> KeyPath:
    # NNX variables and Linen's `Partitioned` wrappers store their array in the attribute `value`.
    while path and path[-1] == GetAttrKey("value"):
        path = path[:-1]
    return path


def get_leaf_key(path: KeyPath) -> tuple[str, ...]:
    """Returns a key that identifies a leaf, with or without its wrapper."""
    return tuple(keystr((key,), simple=True) for key in strip_wrapper_keys(path))


def unwrap_nnx_variables(tree: optax.Params) -> optax.Params:
    """Replaces each NNX variable with its value, as `nnx.Optimizer` does before an update."""

    def unwrap_node(node: object) -> object:
        if not _is_nnx_variable(node):
            return node
        (value,) = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
        return value

    return jax.tree.map(unwrap_node, tree, is_leaf=_is_nnx_variable)


def annotate_leading_axis(tree: optax.Params) -> optax.Params:
    """Prepends an unsharded axis to every sharding annotation in `tree`."""

    def is_wrapper(node: object) -> bool:
        return _is_linen_wrapper(node) or _is_nnx_variable(node)

    return jax.tree.map(_annotate_node, tree, is_leaf=is_wrapper)


def _is_linen_wrapper(node: object) -> bool:
    return hasattr(type(node), "unbox") and hasattr(type(node), "get_partition_spec")


def _is_nnx_variable(node: object) -> bool:
    return hasattr(type(node), "get_metadata") and hasattr(type(node), "replace")


def _annotate_node(node: Any) -> object:
    if _is_linen_wrapper(node) and hasattr(type(node), "to_nnx_variable"):
        # This wrapper holds an NNX parameter inside a Linen model, and its `add_axis` is a no-op.
        return node.replace(metadata={**node.metadata, **_extend_annotations(node.metadata)})
    if _is_linen_wrapper(node):
        return node.add_axis(0, {"partition_name": None})
    if _is_nnx_variable(node):
        annotations = _extend_annotations(node.get_metadata())
        arrays = jax.tree.leaves(node)
        if annotations and len(arrays) == 1:
            return node.replace(arrays[0], **annotations)
    return node


def _extend_annotations(metadata: Mapping[str, _Annotation]) -> dict[str, _Annotation]:
    """Returns the sharding entries of NNX `metadata`, each with an unsharded leading axis."""
    return {
        key: _prepend_unsharded_axis(metadata[key])
        for key in _NNX_SHARDING_KEYS
        if metadata.get(key)
    }


def _prepend_unsharded_axis(annotation: _Annotation) -> _Annotation:
    if isinstance(annotation, NamedSharding):
        return annotation.update(spec=_prepend_unsharded_axis(annotation.spec))
    if isinstance(annotation, PartitionSpec):
        return PartitionSpec(None, *annotation)  # type: ignore[no-untyped-call]
    return (None, *annotation)
