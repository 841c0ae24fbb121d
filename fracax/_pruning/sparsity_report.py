"""Measures the fraction of zeros in a model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fracax._kernels.reductions import count_true
from fracax._pruning.selection import get_selected_leaves, resolve_selection
from fracax._pruning.threshold_search import MAX_WEIGHT_COUNT
from fracax._utils import validation
from fracax._utils.flax_metadata import get_leaf_key
from fracax._utils.types import Mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SparsityReport:
    """The result of `compute_sparsity`. It is a PyTree, and it prints as a table.

    Attributes:
        names: The path of each selected leaf, joined with slashes.
        sizes: The number of weights in each leaf.
        zero_counts: The number of zeros in each leaf.
    """

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    zero_counts: tuple[jax.Array, ...]

    @property
    def total(self) -> float | jax.Array:
        """The fraction of zeros among all selected weights. Under jit it is a traced scalar."""
        return sum(map(_to_float, self.zero_counts)) / float(sum(self.sizes))

    @property
    def per_leaf(self) -> dict[str, float | jax.Array]:
        """The fraction of zeros in each selected leaf, by name."""
        rows = zip(self.names, self.sizes, self.zero_counts, strict=True)
        return {name: _to_float(count) / float(size) for name, size, count in rows}

    def __repr__(self) -> str:
        if not all(map(_is_concrete_scalar, self.zero_counts)):
            return f"SparsityReport(names={self.names}, zero_counts={self.zero_counts})"
        rows = list(zip(self.names, self.sizes, map(int, self.zero_counts), strict=True))
        rows.append(("total", sum(self.sizes), sum(count for *_, count in rows)))
        width = max(len(name) for name, *_ in rows)
        header = f"{'leaf':{width}} {'weights':>14} {'nonzero':>14} {'sparsity':>9}"
        lines = [
            f"{name:{width}} {size:14,} {size - count:14,} {count / size:9.2%}"
            for name, size, count in rows
        ]
        return "\n".join([header, *lines])


def _is_concrete_scalar(count: object) -> bool:
    is_scalar = isinstance(count, (jax.Array, np.ndarray)) and count.ndim == 0
    return is_scalar and not validation.is_traced(count)


def _to_float(count: jax.Array) -> float | jax.Array:
    return float(count) if _is_concrete_scalar(count) else jnp.asarray(count, float)


def compute_sparsity(params: optax.Params, mask: Mask = None) -> SparsityReport:
    """Returns the fraction of zeros, in total and for each leaf.

    Args:
        params: A PyTree of parameters.
        mask: The leaves to count, as a PyTree of bools or a function from the parameters to one.
            The default is `select_prunable_params`, so the total is comparable to the `sparsity`
            of the pruning functions. A leaf may have up to 2**31 - 1 weights.

    Examples:
        >>> import fracax, jax.numpy as jnp
        >>> report = fracax.compute_sparsity({"kernel": jnp.eye(4), "bias": jnp.zeros(4)})
        >>> report.total, report.per_leaf
        (0.75, {'kernel': 0.75})
        >>> print(report)
        leaf          weights        nonzero  sparsity
        kernel             16              4    75.00%
        total              16              4    75.00%
    """
    weights = get_selected_leaves(resolve_selection(mask, params), params)
    names = tuple("/".join(get_leaf_key(path)) or "params" for path in weights)
    sizes = tuple(int(np.size(weight)) for weight in weights.values())
    if max(sizes) > MAX_WEIGHT_COUNT:
        raise ValueError(
            f"{names[np.argmax(sizes)]} has {max(sizes):,} weights, and the limit for a leaf is "
            f"{MAX_WEIGHT_COUNT:,}. Pass a mask that excludes it."
        )
    return SparsityReport(names, sizes, tuple(map(_count_zeros, weights.values())))


@jax.jit
def _count_zeros(weight: jax.Array) -> jax.Array:
    return count_true(weight == 0, tuple(range(weight.ndim)))
