"""`scale_by_grunwald_letnikov`, against binomial coefficients and SciPy's linear filter."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from scipy import signal

import fracax
from tests.helpers import apply_step, compute_first_update, get_bytes

GRADS = np.random.default_rng(0).normal(size=(130, 3))


def compute_reference_coefficients(nu, history, tempering=0.0):
    """The closed form, (−1)^k · binomial(alpha, k), at alpha = ν − 1."""
    binomials = [float(mpmath.binomial(mpmath.mpf(nu) - 1, k)) for k in range(history)]
    return np.array(binomials) * (-np.exp(-tempering)) ** np.arange(history)


def apply_filter(grads, *args):
    transform = fracax.scale_by_grunwald_letnikov(*args)

    def filter_gradient(state, grad):
        update, state = transform.update(grad, state)
        return state, update

    return jax.lax.scan(filter_gradient, transform.init(grads[0]), grads)[1]


# The CPU kernel is fully unrolled for up to 12 terms, and loops from 13.
@pytest.mark.parametrize("history", [1, 2, 12, 13, 32])
def test_filter_matches_scipy_in_float64(enable_x64, history):
    apply_traced_filter = jax.jit(lambda nu, tempering: apply_filter(GRADS, nu, history, tempering))
    for nu, tempering in (0.0, 0.0), (0.2, 0.1), (1.0, 0.5), (1.001, 0.0), (1.9, 0.02):
        expected = signal.lfilter(
            compute_reference_coefficients(nu, history, tempering), 1, GRADS, axis=0
        )
        np.testing.assert_allclose(
            apply_traced_filter(nu, tempering), expected, rtol=1e-12, atol=1e-14
        )
    np.testing.assert_allclose(apply_filter(GRADS, nu, history, tempering), expected, 1e-12, 1e-14)


def test_filter_defaults_to_ten_terms_without_tempering():
    expected = signal.lfilter(compute_reference_coefficients(0.5, 10), 1, GRADS, axis=0)
    np.testing.assert_allclose(apply_filter(np.float32(GRADS), 0.5), expected, atol=2e-6)


def test_filter_trajectory_matches_reference_with_schedule_and_donation(enable_x64):
    transform = fracax.scale_by_grunwald_letnikov(lambda count: count.astype(float) / 20, 6, 0.05)
    optimizer = optax.chain(transform, optax.sgd(0.05))
    step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    params, expected, past_grads = jnp.ones(3), np.ones(3), np.zeros((6, 3))
    state = optimizer.init(params)
    for index, noise in enumerate(GRADS[:39]):
        params, state = step(params, state, np.array(params) ** 3 + noise)
        past_grads = np.vstack([expected**3 + noise, past_grads[:-1]])
        expected = (
            expected - 0.05 * compute_reference_coefficients(index / 20, 6, 0.05) @ past_grads
        )
        np.testing.assert_allclose(np.array(params), expected, rtol=1e-12)


@pytest.mark.parametrize("count", [0, 2**31 - 2])
def test_ring_buffer_order_is_independent_of_count(count):
    transform = fracax.scale_by_grunwald_letnikov(0.5, 4)
    _, state = transform.update(1.0, transform.init(0.0))
    state = optax.tree.set(state, count=jnp.int32(count))
    for expected in 0.5, 0.375, 0.3125, 0:
        update, state = transform.update(0.0, state)
        assert update == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
def test_filter_is_bit_exact_at_order_one(dtype):
    grads = np.array([1e-40, -0.0, np.inf, np.nan, 1 / 3, -6e-8]).astype(dtype)[:, None]
    for result in apply_filter(grads, 1, 3), jax.jit(lambda nu: apply_filter(grads, nu, 3))(1.0):
        assert get_bytes(result) == get_bytes(grads)


def test_filter_stores_gradients_at_order_one():
    order_one_filter = fracax.scale_by_grunwald_letnikov(1)
    _, state = order_one_filter.update(4.0, order_one_filter.init(0.0))
    assert fracax.scale_by_grunwald_letnikov(0.5).update(1.0, state)[0] == pytest.approx(3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64"])
@pytest.mark.parametrize("history", [10, 20])
def test_filter_accumulates_in_at_least_float32(
    enable_x64, enable_strict_promotion, dtype, history
):
    # The terms nearly cancel, so a sum in a 16-bit dtype would be off by tens of ulps.
    grads = np.full((history, 1), 3 - 1j if dtype == "complex64" else 3).astype(dtype)
    result = apply_filter(grads, np.float64(1.9), history)
    assert result.dtype == dtype
    expected = np.cumsum(compute_reference_coefficients(1.9, history))[:, None] * grads.astype(
        complex
    )
    tolerance = max(float(jnp.finfo(dtype).eps), 2e-5)
    np.testing.assert_allclose(np.asarray(result).astype(complex), expected, rtol=tolerance)


def test_ring_buffer_has_param_dtype():
    transform = fracax.scale_by_grunwald_letnikov(0.5, 3)
    update, state = transform.update(jnp.ones(2), transform.init(jnp.ones(2, jnp.bfloat16)))
    assert (update.dtype, state.gradients.dtype) == (jnp.float32, jnp.bfloat16)


def test_filter_derivatives_in_nu_and_tempering_match_mpmath(enable_x64):
    def compute_last_update(inputs):
        return apply_filter(GRADS[:7, 0], inputs[0], 5, inputs[1])[-1]

    def compute_mpmath_update(nu, tempering):
        return sum(
            mpmath.binomial(nu - 1, k) * (-mpmath.exp(-tempering)) ** k * GRADS[6 - k, 0]
            for k in range(5)
        )

    compute_derivatives = jax.jit(
        lambda inputs: jax.jvp(jax.grad(compute_last_update), (inputs,), (jnp.array([1.0, 0.0]),))
    )
    for point in (0.0, 0.1), (1.0, 0.0), (1.6, 0.1):
        derivative_orders = [[(1, 0), (0, 1)], [(2, 0), (1, 1)]]
        expected = [
            [float(mpmath.diff(compute_mpmath_update, point, n)) for n in row]
            for row in derivative_orders
        ]
        np.testing.assert_allclose(
            compute_derivatives(jnp.array(point)), expected, rtol=1e-9, atol=1e-12
        )


def test_filter_returns_non_gradient_leaves_unchanged():
    grads = [None, None, np.zeros(2, jax.dtypes.float0), optax.MaskedNode(), "text"]
    params = [jnp.tanh, jnp.ones(2), jnp.arange(2), optax.MaskedNode(), "text"]
    transform = fracax.scale_by_grunwald_letnikov(0.5)
    *unchanged_leaves, _ = compute_first_update(transform, [*grads, 1.0], [*params, 1.0])
    assert all(actual is expected for actual, expected in zip(unchanged_leaves, grads, strict=True))
    assert compute_first_update(transform, {}, {}) == {}


def test_filter_stores_missing_gradient_as_zero():
    transform = fracax.scale_by_grunwald_letnikov(0.5, 3)
    state = transform.init([0.0])
    for grad in 100.0, 10.0, 8.0, None, 1.0:
        (update,), state = transform.update([grad], state)
    assert update == pytest.approx(1 + 0.375 * 8)


def test_filter_returns_nan_for_traced_values_out_of_range():
    @jax.jit
    def compute_update(*arguments):
        return fracax.scale_by_grunwald_letnikov(*arguments).update(1.0, state)[0]

    state = fracax.scale_by_grunwald_letnikov(0.5, 3).init(0.0)
    assert compute_update(0.0, 3, 0.0) == 1
    invalid_cases = [(nu, 3, 0.0) for nu in (-1e-6, 2.0, np.nan, np.inf)]
    for nu in 0.5, 1.0:
        invalid_cases += [(nu, 3, -1e-6), (nu, 3, np.inf), (nu, 2, 0.0), (nu, 4, 0.0)]
    assert all(np.isnan(compute_update(*arguments)) for arguments in invalid_cases)
    assert np.isnan(jax.jit(lambda tempering: apply_filter(jnp.ones(1), 1, 3, tempering))(-1.0))


@pytest.mark.parametrize(
    ("argument", "value"),
    [("nu", x) for x in (-1e-9, 2, 2.5, np.nan, [0.5], None)]
    + [("history", x) for x in (0, -1, 10_001, 10**30, 2.0, True, [3], None)]
    + [("tempering", x) for x in (-1e-9, np.inf, np.nan, np.ones(2), lambda count: 0.1)],
    ids=lambda x: "schedule" if callable(x) else str(x),
)
def test_filter_rejects_invalid_hyperparameter(argument, value):
    with pytest.raises(ValueError, match=rf"^{argument}.*Pass"):
        fracax.scale_by_grunwald_letnikov(**{"nu": 0.5, argument: value})


def test_filter_is_accurate_at_max_history():
    impulse = np.eye(1, 10_001, dtype=np.float32)[0]
    response = apply_filter(impulse, 0.5, 10_000)
    last_coefficient = float(abs(mpmath.binomial(-0.5, 9999)))
    np.testing.assert_allclose(response[-2:], [last_coefficient, 0], rtol=1e-4)


def test_filter_init_rejects_traced_history():
    with pytest.raises(ValueError, match=r"^history is traced.*static_args='history'"):
        jax.jit(lambda history: fracax.scale_by_grunwald_letnikov(0.5, history).init(0.0))(3)


@pytest.mark.parametrize(
    ("history", "grads", "message"),
    [
        (4, {"w": jnp.ones(2)}, "history=4, but the state holds 3"),
        (3, {"w": jnp.ones(1)}, r"\['w'\] has shape \(1,\), but the state has shape \(2,\)"),
        (3, {"v": jnp.ones(2)}, r"\['v'\] has shape \(2,\), but the state has None"),
        (3, {"w": jnp.arange(2)}, "has an integer dtype"),
    ],
)
def test_filter_rejects_state_mismatch(history, grads, message):
    state = fracax.scale_by_grunwald_letnikov(0.5, 3).init({"w": jnp.ones(2)})
    with pytest.raises(ValueError, match=message):
        fracax.scale_by_grunwald_letnikov(0.5, history).update(grads, state)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend")
def test_long_history_needs_no_buffer_copy_or_larger_program():
    def compile_step(history):
        optimizer = optax.chain(fracax.scale_by_grunwald_letnikov(0.5, history), optax.sgd(0.1))
        step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
        return step.lower(param, jax.eval_shape(optimizer.init, param), param).compile()

    param = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    short_program, long_program, longest_program = map(compile_step, (10, 49, 499))
    param_bytes = 4 * param.size
    assert short_program.memory_analysis().temp_size_in_bytes < 0.01 * param_bytes
    assert longest_program.memory_analysis().temp_size_in_bytes < 1.1 * param_bytes
    assert len(longest_program.as_text()) < 1.5 * len(long_program.as_text())
