"""Polynomial interpolation and evaluation. Coefficients are in order of increasing degree."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray


def fit_polynomial(
    function: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    degree: int,
    lower: float = -1,
    upper: float = 1,
) -> NDArray[np.float64]:
    """Returns the coefficients that interpolate `function` at the interval's Chebyshev points."""
    chebyshev_series = Chebyshev.interpolate(function, degree, (lower, upper))
    coefficients = np.asarray(chebyshev_series.convert(kind=Polynomial).coef, np.float64)
    # NumPy trims highest-degree coefficients that are zero.
    return np.pad(coefficients, (0, degree + 1 - len(coefficients)))


def evaluate_polynomial(coefficients: Sequence[ArrayLike], x: jax.Array) -> jax.Array:
    """Applies Horner's rule elementwise. `coefficients` are scalars with the dtype of `x`."""
    result = jnp.asarray(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = lax.add(lax.mul(result, x), coefficient)  # lax traces faster than operators.
    return result
