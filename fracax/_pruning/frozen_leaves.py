"""Detects the leaves that an optimizer freezes, from the data flow of its traced update."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.extend.core import Literal

from fracax._utils import validation
from fracax._utils.types import KeyPath


def find_frozen_paths(
    compute_updates: Callable[[optax.Updates], optax.Updates], grads: optax.Updates
) -> set[KeyPath]:
    """Returns the paths of the leaves whose update does not depend on their own gradient.

    If that is every leaf, as with `optax.set_to_zero`, the optimizer is there only to be pruned
    around, and the result is empty.
    """
    leaves = {p: x for p, x in jax.tree.leaves_with_path(grads) if validation.has_gradient(x)}

    def compute_flat_updates(arrays: list[jax.Array]) -> list[jax.Array]:
        traced = dict(zip(leaves, arrays, strict=True))
        updates = compute_updates(jax.tree.map_with_path(traced.get, grads))
        return list(map(dict(jax.tree.leaves_with_path(updates)).__getitem__, leaves))

    jaxpr = jax.make_jaxpr(compute_flat_updates)(list(leaves.values())).jaxpr
    bits = [1 << index for index in range(len(leaves))]
    dependencies = _propagate_dependencies(jaxpr, bits)
    rows = zip(leaves, bits, dependencies, strict=True)
    frozen_paths = {path for path, bit, bitset in rows if not bit & bitset}
    return frozen_paths if len(frozen_paths) < len(leaves) else set()


def _propagate_dependencies(jaxpr: Any, input_bitsets: list[int]) -> list[int]:
    """Returns, for each output of `jaxpr`, the union of the bitsets of the inputs that reach it."""
    bitsets = dict(zip(jaxpr.invars, input_bitsets, strict=True))

    def get_bitsets(variables: list[Any]) -> list[int]:
        return [0 if isinstance(x, Literal) else bitsets.get(x, 0) for x in variables]

    def compute_union(operands: Any) -> int:
        return functools.reduce(operator.or_, operands, 0)

    for equation in jaxpr.eqns:
        inputs, name = get_bitsets(equation.invars), equation.primitive.name
        if name == "jit":
            outputs = _propagate_dependencies(equation.params["jaxpr"].jaxpr, inputs)
        else:
            outputs = [compute_union(inputs)] * len(equation.outvars)
        bitsets.update(zip(equation.outvars, outputs, strict=True))
    return get_bitsets(jaxpr.outvars)
