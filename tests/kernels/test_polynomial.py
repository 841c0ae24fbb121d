"""Polynomial fitting and evaluation, against a known quadratic."""

import jax
import numpy as np

from fracax._kernels.polynomial import evaluate_polynomial, fit_polynomial

RNG = np.random.default_rng(0)


def test_fit_and_evaluate_polynomial_recover_quadratic(put_on_devices):
    x = np.float32(RNG.uniform(1, 2, (4, 1023)))
    coefficients = fit_polynomial(lambda x: 2 - x + 3 * x**2, 3, 1, 2)
    np.testing.assert_allclose(coefficients, [2, -1, 3, 0], atol=1e-11)
    actual = jax.jit(evaluate_polynomial)(list(np.float32(coefficients)), put_on_devices(x))
    np.testing.assert_allclose(actual, 2 - x + 3 * x**2, rtol=1e-6)
