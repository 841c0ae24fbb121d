"""The dtype that leaves are computed in. Casts are explicit, to support strict promotion."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_DOUBLE_PRECISION_DTYPES = (jnp.float64, jnp.complex128)


def get_compute_dtype(*leaves: ArrayLike) -> np.dtype[np.floating]:
    """Returns float64 if any leaf has double precision, and float32 otherwise."""
    is_double = any(jnp.result_type(leaf) in _DOUBLE_PRECISION_DTYPES for leaf in leaves)
    return np.dtype(np.float64 if is_double else np.float32)


def upcast_leaf(leaf: jax.Array, real_dtype: DTypeLike) -> jax.Array:
    """Casts to `real_dtype` or, for a complex leaf, to the complex dtype of that precision."""
    if jnp.iscomplexobj(leaf):
        return leaf.astype(jnp.complex128 if real_dtype == jnp.float64 else jnp.complex64)
    return leaf.astype(real_dtype)
