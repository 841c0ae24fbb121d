"""`compute_power`, against NumPy and XLA's `pow`."""

import jax
import numpy as np
import pytest

from fracax._kernels.power import compute_power, prepare_exponent

RNG = np.random.default_rng(0)
# Just below and at the size from which the CPU uses the polynomial approximation.
SMALL_SHAPE, LARGE_SHAPE = (4, 1023), (4, 1024)


@pytest.mark.parametrize(("shape", "tolerance"), [(SMALL_SHAPE, 4e-6), (LARGE_SHAPE, 3e-6)])
def test_compute_power_matches_numpy(put_on_devices, shape, tolerance):
    x = np.float32(10 ** RNG.uniform(-9, 4, shape))
    compute_traced_power = jax.jit(lambda x, exponent: compute_power(x, prepare_exponent(exponent)))
    for exponent in -1.0, -0.625, 0.0, 0.375, 1.0:
        for actual in (
            jax.jit(compute_power)(put_on_devices(x), prepare_exponent(exponent)),
            compute_traced_power(put_on_devices(x), exponent),
        ):
            np.testing.assert_allclose(actual, np.float64(x) ** exponent, rtol=tolerance)


def test_compute_power_gradients_match_pow(put_on_devices):
    def compute_gradients(function):
        return jax.jit(jax.grad(lambda x, exponent: function(x, exponent).sum(), (0, 1)))(x, -0.3)

    x = put_on_devices(np.float32(RNG.uniform(0.01, 1, LARGE_SHAPE)))
    actual_gradients = compute_gradients(
        lambda x, exponent: compute_power(x, prepare_exponent(exponent))
    )
    for actual, expected in zip(
        actual_gradients, compute_gradients(lambda x, exponent: x**exponent), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
