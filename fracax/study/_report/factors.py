"""`factor_table`: per-leaf statistics of the Caputo factor."""

import jax
import numpy as np
import optax
import pandas as pd

from fracax._transforms.caputo import DEFAULT_EPS, caputo_factor


def factor_table(
    params: optax.Params,
    nu: float,
    eps: float = DEFAULT_EPS,
    *,
    terminal: optax.Params | None = None,
) -> pd.DataFrame:
    """Summarizes the Caputo factor per leaf. The arguments are those of `caputo_factor`.

    Returns:
        One row per leaf, indexed by its path: its `size`; the minimum (`least`), `median`, `mean`
        and maximum (`largest`) factor; and `under_eps`, the fraction of its entries within `eps`
        of the terminal.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fracax import study
        >>> table = study.factor_table({"w": jnp.array([0.0, 1.0])}, nu=1.5)
        >>> table.loc["w", ["largest", "under_eps"]].round(2).tolist()
        [17.84, 0.5]
    """
    factors = caputo_factor(params, nu, eps, terminal=terminal)
    # At nu=0 the factor equals the distance from the terminal plus eps.
    shifted_distances = jax.tree.leaves(caputo_factor(params, 0, eps, terminal=terminal))
    rows = {}
    for (path, leaf), shifted_distance in zip(
        jax.tree.leaves_with_path(factors), shifted_distances, strict=True
    ):
        if leaf.size:
            factor = np.asarray(leaf, float)
            statistics = factor.min(), np.median(factor), factor.mean(), factor.max()
            fraction_under_eps = np.mean(np.asarray(shifted_distance) < 2 * eps)
            leaf_name = jax.tree_util.keystr(path, simple=True, separator="/")
            rows[leaf_name] = factor.size, *statistics, fraction_under_eps
    columns = ["size", "least", "median", "mean", "largest", "under_eps"]
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="leaf"), columns)
