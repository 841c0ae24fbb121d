"""`scale_by_caputo` and `caputo_factor` with a zero terminal, against mpmath and NumPy."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest

import fracax
from tests.helpers import (
    compute_first_update,
    compute_reference_factor,
    get_bytes,
    parametrize_leaf_size,
)

ORDERS = [0.0, 1e-6, 0.01, 0.1, 0.5, 0.9, 0.999, 1.0, 1.001, 1.3, 1.5, 1.9, 1.99, 2 - 1e-6]
FLOAT32_TINY, FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def apply_caputo(grads, params, nu, eps=1e-3):
    return compute_first_update(fracax.scale_by_caputo(nu, eps), grads, params)


def compute_mpmath_factor(theta, nu, eps):
    distance, order = abs(mpmath.mpf(theta)) + eps, mpmath.mpf(nu)
    return distance ** (1 - order) * mpmath.rgamma(2 - order)


@parametrize_leaf_size
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-6), (np.float64, 1e-13)])
def test_caputo_factor_matches_mpmath(request, size, traced, dtype, tolerance):
    if dtype == np.float64:
        request.getfixturevalue("enable_x64")
    theta = (np.append(0, np.geomspace(1e-9, 1e4, 63)) * np.resize([1, -1], 64)).astype(dtype)
    compute_factor = jax.jit(fracax.caputo_factor) if traced else fracax.caputo_factor
    for nu in ORDERS:
        nu = float(dtype(nu)) if traced else nu
        with mpmath.workdps(30):
            expected = [float(compute_mpmath_factor(float(x), nu, 1e-9)) for x in theta]
        actual = compute_factor(np.resize(theta, size), nu, 1e-9)
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual[:64], expected, rtol=tolerance)


@pytest.mark.parametrize("size", [4095, 1 << 16])
@pytest.mark.parametrize("traced", [False, True])
def test_caputo_factor_is_accurate_for_random_float32_inputs(size, traced):
    rng = np.random.default_rng(0)
    for nu in rng.uniform(0, 2, 200):
        theta = (10 ** rng.uniform(-9, 4, size)).astype(np.float32)
        order = jnp.float32(nu) if traced else nu
        actual = fracax.caputo_factor(theta, order, 1e-12)
        np.testing.assert_allclose(
            actual, compute_reference_factor(theta, float(order), 1e-12), rtol=4e-6
        )


@parametrize_leaf_size
def test_caputo_factor_is_accurate_at_float32_extremes(size):
    theta = np.resize(
        np.array([0, FLOAT32_TINY, 1e-30, 1e30, FLOAT32_MAX / 2, FLOAT32_MAX], np.float32), size
    )
    for nu in 1e-4, 0.01, 0.5, 1.5, 1.99, 1.9999:
        actual = fracax.caputo_factor(theta, nu, FLOAT32_TINY)
        np.testing.assert_allclose(
            actual,
            compute_reference_factor(theta, nu, FLOAT32_TINY),
            rtol=2e-5,
            atol=2 * FLOAT32_TINY,
        )


@parametrize_leaf_size
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
def test_scale_by_caputo_is_bit_exact_at_order_one(size, dtype):
    grads = np.resize([1e-40, -0.0, np.inf, np.nan, 1 / 3, -6e-8], size).astype(dtype)
    params = np.resize([0, 1e4, -0.3, np.nan, 2], size).astype(dtype)
    for result in apply_caputo(grads, params, 1), jax.jit(apply_caputo)(grads, params, 1.0):
        assert get_bytes(result) == get_bytes(grads)


@parametrize_leaf_size
@pytest.mark.parametrize("nu", [0.3, 1.0, 1.7])
@pytest.mark.parametrize(
    ("outer", "inner"),
    [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd)],
    ids=["forward-reverse", "reverse-forward"],
)
def test_scale_by_caputo_derivatives_match_mpmath(size, nu, outer, inner):
    def compute_update(inputs):
        return apply_caputo(jnp.full(size, 2.0), jnp.full(size, inputs[0]), inputs[1], inputs[2])[0]

    compute_derivatives = jax.jit(
        lambda inputs: (inner(compute_update)(inputs), outer(inner(compute_update))(inputs))
    )
    point, basis = (-0.3, nu, 0.01), np.eye(3, dtype=int)

    def compute_expected(derivative_orders):
        with mpmath.workdps(30):
            return 2 * float(
                mpmath.diff(compute_mpmath_factor, point, tuple(derivative_orders.tolist()))
            )

    actual_gradient, actual_hessian = compute_derivatives(jnp.array(point))
    np.testing.assert_allclose(
        actual_gradient, [compute_expected(i) for i in basis], rtol=2e-5, atol=1e-6
    )
    expected_hessian = [[compute_expected(i + j) for j in basis] for i in basis]
    np.testing.assert_allclose(actual_hessian, expected_hessian, rtol=5e-5, atol=1e-5)
    assert all(
        np.isfinite(inputs).all() for inputs in compute_derivatives(jnp.array([0, nu, 1e-3]))
    )


@parametrize_leaf_size
@pytest.mark.parametrize("traced", [False, True])
def test_caputo_factor_equals_distance_plus_eps_at_order_zero(size, traced):
    theta = np.resize(np.float32([0, -1e-30, 1e-3, -0.25, 1, 3e30]), size)
    actual = fracax.caputo_factor(theta, jnp.float32(0) if traced else 0, 1e-9)
    np.testing.assert_allclose(actual, np.abs(theta) + 1e-9, rtol=4e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_scale_by_caputo_rounds_bfloat16_correctly(traced):
    positive_values = np.arange(1 << 15, dtype=np.uint16).view(jnp.bfloat16)
    # Values up to 2**113, so that no result underflows.
    theta = positive_values[positive_values.view(np.uint16) < 0x7800]
    for nu in 0.0, 0.3, 0.9, 1.0, 1.25, 1.75, 1.99:
        actual = apply_caputo(np.ones_like(theta), theta, jnp.float32(nu) if traced else nu)
        expected = compute_reference_factor(theta.astype(float), nu)
        ulp = 2 ** (np.floor(np.log2(expected)) - 7)
        # Correct rounding is within 0.5 ulp, and the float32 computation adds a small error.
        assert (np.abs(np.asarray(actual, float) - expected) < 0.51 * ulp).all()


def test_caputo_factor_float64_second_derivative_in_nu_matches_mpmath(enable_x64):
    for nu in 0.05, 1.0, 1.95:
        actual = jax.grad(jax.grad(lambda nu: fracax.caputo_factor(0.3, nu)))(nu)
        with mpmath.workdps(30):
            expected = float(mpmath.diff(lambda nu: compute_mpmath_factor(0.3, nu, 1e-3), nu, 2))
        assert actual == pytest.approx(expected, rel=1e-9)


@parametrize_leaf_size
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_scale_by_caputo_preserves_dtype_for_any_hyperparameter_type(
    enable_x64, enable_strict_promotion, size, dtype
):
    values = jnp.full(size, 0.25, dtype)
    scalar_types = [
        float,
        np.float64,
        np.float16,
        jnp.bfloat16,
        jnp.float32,
        jnp.float64,
        np.asarray,
    ]
    for nu, eps in [(scalar_type(0.5), scalar_type(0.75)) for scalar_type in scalar_types] + [
        (jnp.int32(1), 1)
    ]:
        result = apply_caputo(values, values, nu, eps)
        assert result.dtype == dtype
        expected = 0.25 * compute_reference_factor(0.25, float(nu), float(eps))
        tolerance = max(4e-6, float(jnp.finfo(dtype).eps))
        np.testing.assert_allclose(np.asarray(result).astype(complex), expected, rtol=tolerance)


def test_scale_by_caputo_accepts_different_update_and_param_dtypes(enable_strict_promotion):
    result = apply_caputo(jnp.ones(2, jnp.bfloat16), jnp.full(2, 0.3), 0.5)
    assert result.dtype == jnp.bfloat16
    assert float(result[0]) == pytest.approx(compute_reference_factor(0.3, 0.5), rel=2**-8)


def test_scale_by_caputo_does_not_downcast_float64_params(enable_x64):
    result = apply_caputo(jnp.float32(1), jnp.float64(1e60), 0.5)
    assert float(result) == pytest.approx(compute_reference_factor(1e60, 0.5), rel=1e-6)


@parametrize_leaf_size
def test_scale_by_caputo_computes_float16_in_float32(size):
    grads = np.resize([1e-3, 0], size).astype(np.float16)
    result = apply_caputo(grads, np.zeros_like(grads), 1.9, 1e-6)
    np.testing.assert_allclose(
        result[:2], [1e-3 * compute_reference_factor(0, 1.9, 1e-6), 0], rtol=2e-3
    )


@parametrize_leaf_size
def test_scale_by_caputo_uses_modulus_of_complex_params(size):
    result = apply_caputo(jnp.full(size, 1 - 2j), jnp.full(size, 3 + 4j), 0.6)
    np.testing.assert_allclose(result, (1 - 2j) * compute_reference_factor(5, 0.6), rtol=4e-6)


@parametrize_leaf_size
@pytest.mark.parametrize("nu", [0.4, 1.6])
def test_scale_by_caputo_propagates_nan_params(size, nu):
    params = jnp.ones(size).at[:2].set(jnp.array([jnp.nan, -jnp.nan]))
    result = jax.jit(lambda p: apply_caputo(jnp.ones(size), p, nu))(params)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(params))


def test_scale_by_caputo_returns_non_gradient_leaves_unchanged():
    float0 = np.zeros(2, jax.dtypes.float0)
    grads = [None, None, float0, optax.MaskedNode(), "text", jnp.ones(2)]
    params = [jnp.tanh, jnp.ones(2), jnp.arange(2), optax.MaskedNode(), "text", jnp.ones(2)]
    *unchanged_leaves, scaled = apply_caputo(grads, params, 0.5)
    assert all(
        actual is expected for actual, expected in zip(unchanged_leaves, grads, strict=False)
    )
    np.testing.assert_allclose(scaled, compute_reference_factor(1, 0.5), rtol=4e-6)
    assert fracax.caputo_factor([jnp.tanh, jnp.arange(2)], 0.5) == [None, None]


def test_scale_by_caputo_evaluates_schedule_at_each_step():
    transform = fracax.scale_by_caputo(optax.linear_schedule(0.5, 1.5, 2))
    state = transform.init(0.3)
    for nu in 0.5, 1.0, 1.5:
        result, state = jax.jit(transform.update)(2.0, state, 0.3, loss=1.0)
        assert result == pytest.approx(2 * compute_reference_factor(0.3, nu), rel=4e-6)
    assert not jax.tree.leaves(fracax.scale_by_caputo(0.5).init(0.3))


def test_scale_by_caputo_accepts_schedule_starting_at_zero():
    assert apply_caputo(2.0, -0.3, optax.linear_schedule(0, 1, 10), 0.1) == pytest.approx(0.8)


@parametrize_leaf_size
def test_scale_by_caputo_returns_nan_for_traced_values_out_of_range(size):
    ones = jnp.ones(size)
    cases = [(nu, 1e-3) for nu in (-1e-6, 2.0, 2.5, 4.5, -1.0, np.nan, np.inf)]
    for nu, eps in cases + [(nu, eps) for nu in (0.5, 1.0) for eps in (0.0, -1e-3, np.inf)]:
        assert np.isnan(jax.jit(apply_caputo)(ones, ones, nu, eps)).all(), (nu, eps)
    assert np.isnan(apply_caputo(ones, ones, lambda count: 2.0)).all()


@pytest.mark.parametrize(
    "function", [fracax.scale_by_caputo, lambda **k: fracax.caputo_factor(1.0, **k)]
)
@pytest.mark.parametrize(
    ("argument", "value"),
    [("nu", x) for x in (-1e-9, 2, -0.5, 2.5, np.nan, jnp.float32(2), [0.5], np.ones(1), "1", None)]
    + [("nu", True), ("nu", 1j)]
    + [("eps", x) for x in (0, -1e-3, 1e-39, np.inf, np.nan, np.ones(2), None)],
    ids=str,
)
def test_scale_by_caputo_and_caputo_factor_reject_invalid_hyperparameter(function, argument, value):
    with pytest.raises(ValueError, match=rf"^{argument}.*Pass"):
        function(**{"nu": 0.5, argument: value})


def test_scale_by_caputo_rejects_traced_or_scheduled_vector_nu():
    with pytest.raises(ValueError, match="nu must be a real scalar"):
        jax.jit(apply_caputo)(1.0, 1.0, jnp.ones(2))
    with pytest.raises(ValueError, match="schedule nu must be a real scalar"):
        apply_caputo(1.0, 1.0, lambda count: jnp.ones(2))


@pytest.mark.parametrize("nu", [0.5, 1])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        (None, r"update\(updates, state, params\)"),
        ({"a": {"w": np.ones(1)}}, r"updates\['a'\]\['w'\] has shape \(3,\).*shape \(1,\)"),
        ({"a": {"w": None}}, r"updates\['a'\]\['w'\].*NoneType"),
        ({"a": {"v": np.ones(3)}}, r"updates\['a'\]\['w'\], which is missing from params"),
        (
            {"a": {"w": np.ones(3), "x": np.ones(3)}},
            r"params\['a'\]\['x'\], which is missing from updates",
        ),
    ],
)
def test_scale_by_caputo_rejects_params_that_mismatch_updates(nu, params, message):
    with pytest.raises(ValueError, match=message):
        apply_caputo({"a": {"w": jnp.ones(3)}}, params, nu)


def test_scale_by_caputo_rejects_integer_update_for_float_param():
    with pytest.raises(ValueError, match="has an integer dtype"):
        apply_caputo(jnp.arange(3), jnp.ones(3), 0.5)


def test_import_loads_no_package_beyond_jax_and_optax():
    code = (
        "import sys, optax; before = set(sys.modules); import fracax;"
        "print({name.split('.')[0] for name in set(sys.modules) - before} - {'jax', 'numpy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'fracax'}"
