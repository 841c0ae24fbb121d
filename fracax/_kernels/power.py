"""Vectorized `x ** a` for a positive normal float `x` and a scalar exponent `a` in [-1, 1].

XLA's CPU `pow` calls libm once per element and materializes its result in a temporary buffer. For
large float32 arrays this module decomposes x = 2**e * m, with the mantissa m in [1, 2), and uses

    x**a = m**a * 2**frac(a * e) * 2**floor(a * e).

The first two factors are polynomial approximations and the third is a bit pattern. This arithmetic
vectorizes, and XLA fuses it into the optimizer's loops.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from fracax._kernels.polynomial import evaluate_polynomial, fit_polynomial

# For smaller arrays, compiling the polynomials takes longer than they save in 1,000 steps.
_MIN_POLYNOMIAL_SIZE = 4096

# The IEEE 754 layout of float32.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_FIXED_POINT_ONE = 1 << _MANTISSA_BITS

type _PowerArguments = tuple[jax.Array, jax.Array, Sequence[ArrayLike]]


def _fit_mantissa_series(degree: int, term_count: int) -> NDArray[np.float64]:
    """Approximates each term of m**a = sum(a**k * log(m)**k / k!) by a polynomial in 2m − 3.

    Row k holds the coefficients of log(m)**k / k!. The polynomial for any exponent `a`, traced or
    concrete, is then the product of the vector of its powers with this matrix.
    """

    def fit_term(k: int) -> NDArray[np.float64]:
        return fit_polynomial(lambda t: np.log((t + 3) / 2) ** k / math.factorial(k), degree)

    return np.array([fit_term(k) for k in range(term_count)])


# The combined relative error of the two approximations is at most 1.7e-6, reached at a = −1.
_MANTISSA_SERIES = _fit_mantissa_series(degree=7, term_count=10)
_EXP2_COEFFICIENTS = list(
    fit_polynomial(lambda r: np.power(2, r - 1), degree=5, lower=1, upper=2).astype(np.float32)
)


class PreparedExponent(NamedTuple):
    """An exponent `a` with the precomputed values that all leaves share."""

    value: ArrayLike
    mantissa_coefficients: Sequence[ArrayLike]  # The polynomial for m**a. Used only on CPU.


def prepare_exponent(exponent: float | jax.Array) -> PreparedExponent:
    """Computes the mantissa polynomial: with NumPy for a float, with JAX for a JAX scalar."""
    term_count, coefficient_count = _MANTISSA_SERIES.shape
    degrees = np.arange(term_count)
    if isinstance(exponent, float):
        host_coefficients = exponent**degrees @ _MANTISSA_SERIES
        return PreparedExponent(exponent, list(host_coefficients.astype(np.float32)))

    def compute_coefficients(a: jax.Array) -> list[jax.Array]:
        # XLA would duplicate Horner's rule into the loop of every leaf, but not a dot product.
        powers = a ** degrees.astype(np.float32)
        series = _MANTISSA_SERIES.astype(np.float32)
        return list(jnp.dot(powers, series, precision=lax.Precision.HIGHEST))

    def make_placeholders(a: jax.Array) -> list[jax.Array]:
        return [a] * coefficient_count

    float32_exponent = lax.stop_gradient(exponent).astype(jnp.float32)
    coefficients = lax.platform_dependent(
        float32_exponent, cpu=compute_coefficients, default=make_placeholders
    )
    return PreparedExponent(exponent, coefficients)


def compute_power(x: jax.Array, exponent: PreparedExponent) -> jax.Array:
    """Returns `x ** exponent.value` in the dtype of `x`, which is float32 or float64."""
    a = jnp.asarray(exponent.value, x.dtype)
    if x.dtype != jnp.float32:
        return x**a

    def compute_on_cpu(x: jax.Array, a: jax.Array) -> jax.Array:
        if isinstance(x.size, int) and x.size < _MIN_POLYNOMIAL_SIZE:
            return lax.exp(lax.mul(a, lax.log(x)))
        return _approximate_power(x, a, exponent.mantissa_coefficients)

    result: jax.Array = lax.platform_dependent(x, a, cpu=compute_on_cpu, default=lax.pow)
    return result


def _bitcast_to_float32(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.custom_jvp
def _approximate_power(
    x: jax.Array, a: jax.Array, mantissa_coefficients: Sequence[ArrayLike]
) -> jax.Array:
    """Evaluates the decomposition in the module docstring on the bits of a float32 `x`."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    # The inverted exponent field encodes 2**(1 - e), so the product is 2m. Unlike masking out the
    # exponent, the multiplication propagates NaN.
    centered_mantissa = x * _bitcast_to_float32(~bits & _EXPONENT_MASK) - 3

    # In fixed point, a * e + bias has the layout of a float32: its integer part is in the exponent
    # field and its fractional part in the mantissa field.
    fixed_a = jnp.round(a * _FIXED_POINT_ONE).astype(jnp.int32)
    biased_exponent = bits >> _MANTISSA_BITS
    fixed_product = biased_exponent * fixed_a + _EXPONENT_BIAS * (_FIXED_POINT_ONE - fixed_a)
    bits_of_one = _EXPONENT_BIAS << _MANTISSA_BITS
    one_plus_fraction = _bitcast_to_float32(fixed_product & _MANTISSA_MASK | bits_of_one)
    exp2_integer_part = _bitcast_to_float32(fixed_product & _EXPONENT_MASK)

    mantissa_power = evaluate_polynomial(mantissa_coefficients, centered_mantissa)
    exp2_fraction = evaluate_polynomial(_EXP2_COEFFICIENTS, one_plus_fraction)
    return mantissa_power * exp2_fraction * exp2_integer_part


@_approximate_power.defjvp
def _compute_power_jvp(
    primals: _PowerArguments, tangents: _PowerArguments
) -> tuple[jax.Array, jax.Array]:
    x, a, _ = primals
    x_tangent, a_tangent, _ = tangents
    result = _approximate_power(*primals)
    return result, result * (a * x_tangent / x + jnp.log(x) * a_tangent)
