"""`scale_by_caputo` with the terminals "initial" and "previous"."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fracax
from fracax import study
from tests.helpers import apply_step, compute_reference_factor, get_bytes, parametrize_leaf_size

parametrize_terminal = pytest.mark.parametrize("terminal", ["initial", "previous"])
INITIAL_PARAMS, CURVATURE = np.array([2.0, -1.0, 0.0, 0.3]), np.array([1.0, 0.5, 2.0, 0.1])


def compute_gradient(params, step_index):
    return CURVATURE * (params - 0.5) + 0.1 * np.cos(step_index)


def compute_reference_trajectory(terminal, order_schedule, eps, step_count):
    trajectory = [INITIAL_PARAMS]
    for step_index in range(step_count):
        params, nu = trajectory[-1], order_schedule(step_index)
        if terminal == "initial":
            factor = compute_reference_factor(params - trajectory[0], nu, eps)
        else:
            factor = compute_reference_factor(params - trajectory[-2], nu, eps) if step_index else 1
        trajectory.append(params - 0.1 * factor * compute_gradient(params, step_index))
    return trajectory[1:]


def compute_second_update(terminal, nu, first_params, second_params, grad, eps=0.1):
    transform = fracax.scale_by_caputo(nu, eps, terminal=terminal)
    _, state = transform.update(grad, transform.init(first_params), first_params)
    return transform.update(grad, state, second_params)[0]


@parametrize_terminal
@pytest.mark.parametrize("nu", [0, 0.6, 1.5, lambda step: step / (step + 10.0) * 2])
def test_terminal_trajectory_matches_reference_with_donation(enable_x64, terminal, nu):
    schedule = (lambda count: nu(count.astype(float))) if callable(nu) else nu
    optimizer = fracax.fractional(optax.sgd(0.1), schedule, 0.1, terminal=terminal)
    step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    params = jnp.array(INITIAL_PARAMS)
    state = optimizer.init(params)
    trajectory = compute_reference_trajectory(
        terminal, nu if callable(nu) else lambda _: nu, 0.1, 40
    )
    for index, expected in enumerate(trajectory):
        params, state = step(params, state, compute_gradient(np.array(params), index))
        np.testing.assert_allclose(np.array(params), expected, rtol=1e-12)


@parametrize_terminal
@pytest.mark.parametrize("maybe_jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_stored_terminal_is_valid_after_params_are_deleted(terminal, maybe_jit):
    transform, params = fracax.scale_by_caputo(0.5, terminal=terminal), jnp.ones(2)
    initial_state = maybe_jit(transform.init)(params)
    _, next_state = maybe_jit(transform.update)(params, initial_state, params)
    params.delete()
    np.testing.assert_array_equal([initial_state.terminal, next_state.terminal], 1)


def test_previous_terminal_first_update_has_order_one():
    def compute_update(nu):
        transform = fracax.scale_by_caputo(nu, terminal="previous")
        return transform.update(grads, transform.init(jnp.zeros(3)), jnp.ones(3))[0]

    grads = jnp.array([1 / 3, -7.0, 1e-3])
    assert (
        get_bytes(compute_update(0.3))
        == get_bytes(jax.jit(compute_update)(1.7))
        == get_bytes(grads)
    )
    assert not jax.jacfwd(compute_update)(0.3).any()
    assert np.isnan(jax.jit(compute_update)(2.0)).all()


def test_previous_terminal_is_stored_at_order_one():
    transform = fracax.scale_by_caputo(1, terminal="previous")
    assert transform.update(1.0, transform.init(0.0), 3.0)[1].terminal == 3


@parametrize_terminal
@parametrize_leaf_size
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
def test_terminal_update_is_bit_exact_at_order_one(terminal, size, dtype):
    grads = np.resize([1e-40, -0.0, np.inf, np.nan, 1 / 3, -6e-8], size).astype(dtype)
    params = np.resize([0, 1e4, -0.3, np.nan, 2], size).astype(dtype)
    for nu in 1, jnp.float32(1):
        assert get_bytes(
            compute_second_update(terminal, nu, params[::-1], params, grads)
        ) == get_bytes(grads)


@parametrize_terminal
def test_terminal_distance_is_modulus_computed_in_float32(enable_strict_promotion, terminal):
    result = compute_second_update(
        terminal, 0.5, jnp.array(1 + 1j), jnp.array(4 - 3j), jnp.array(2j)
    )
    assert complex(result) == pytest.approx(2j * compute_reference_factor(5, 0.5, 0.1), rel=4e-6)
    # The difference is beyond float16's range.
    low, high, grad = (jnp.float16(x) for x in (-60000, 60000, 1))
    result = compute_second_update(terminal, 1.5, low, high, grad)
    assert float(result) == pytest.approx(compute_reference_factor(120000, 1.5, 0.1), rel=1e-3)


@parametrize_terminal
@pytest.mark.parametrize("nu", [0.0, 1.0, 1.6])
def test_derivatives_in_nu_and_terminal_match_finite_differences(enable_x64, terminal, nu):
    actual = jax.grad(
        lambda nu, terminal_value: compute_second_update(terminal, nu, terminal_value, 0.7, 2.0),
        (0, 1),
    )(nu, 0.2)
    h = 1e-6
    nu_derivative = (
        compute_reference_factor(0.5, nu + h, 0.1) - compute_reference_factor(0.5, nu - h, 0.1)
    ) / h
    terminal_derivative = (
        compute_reference_factor(0.5 - h, nu, 0.1) - compute_reference_factor(0.5 + h, nu, 0.1)
    ) / h
    np.testing.assert_allclose(actual, [nu_derivative, terminal_derivative], rtol=1e-7, atol=1e-9)


@parametrize_terminal
def test_terminal_update_returns_non_gradient_leaves_unchanged(terminal):
    grads = [None, None, np.zeros(2, jax.dtypes.float0), optax.MaskedNode(), jnp.ones(2)]
    first_params = [jnp.tanh, jnp.ones(2), jnp.arange(2), optax.MaskedNode(), jnp.ones(2)]
    *unchanged_leaves, scaled = compute_second_update(
        terminal, 0.5, first_params, [*first_params[:-1], jnp.full(2, 3.0)], grads
    )
    assert all(
        actual is expected for actual, expected in zip(unchanged_leaves, grads, strict=False)
    )
    np.testing.assert_allclose(scaled, compute_reference_factor(2, 0.5, 0.1), rtol=4e-6)


@parametrize_terminal
def test_stored_terminal_keeps_dtype_from_init(terminal):
    transform = fracax.scale_by_caputo(1.5, terminal=terminal)
    bfloat16_params = jnp.ones(2, jnp.bfloat16)
    _, state = transform.update(bfloat16_params, transform.init(jnp.ones(2)), bfloat16_params)
    assert state.terminal.dtype == jnp.float32


@parametrize_terminal
@pytest.mark.parametrize("nu", [0.99, optax.constant_schedule(1.5)], ids=["low", "scheduled"])
def test_update_rejects_16_bit_terminal_if_nu_can_be_below_one(terminal, nu):
    transform, float32_params = fracax.scale_by_caputo(nu, terminal=terminal), jnp.ones(2)
    state = transform.init(float32_params.astype(jnp.bfloat16))
    with pytest.raises(ValueError, match="but the state has bfloat16"):
        transform.update(float32_params, state, float32_params)


def test_caputo_factor_measures_from_terminal_argument():
    transform, initial_params = fracax.scale_by_caputo(0.5, terminal="initial"), {"w": jnp.ones(4)}
    _, state = transform.update(initial_params, transform.init(initial_params), initial_params)
    params = {"w": jnp.array([1, 1.0005, 1.002, -2])}
    expected = compute_reference_factor(np.float64(params["w"]) - 1, 0.5)
    actual = fracax.caputo_factor(params, 0.5, terminal=state.terminal)
    np.testing.assert_allclose(actual["w"], expected, rtol=4e-6)
    table = study.factor_table(params, 0.5, terminal=state.terminal)
    np.testing.assert_allclose(table.loc["w", ["mean", "under_eps"]], [expected.mean(), 0.5], 4e-6)
    with pytest.raises(ValueError, match=r"^terminal='initial' is a string"):
        fracax.caputo_factor(params, 0.5, terminal="initial")
    with pytest.raises(ValueError, match=r"but terminal has shape \(1,\)"):
        fracax.caputo_factor(params, 0.5, terminal={"w": jnp.ones(1)})


def test_previous_terminal_tracks_param_without_gradient():
    transform = fracax.scale_by_caputo(0.5, terminal="previous")
    assert transform.update([None], transform.init([0.0]), [3.0])[1].terminal == [3]


@parametrize_terminal
def test_update_rejects_terminal_shape_mismatch(terminal):
    transform = fracax.scale_by_caputo(0.5, terminal=terminal)
    with pytest.raises(ValueError, match=r"shape \(3,\), but the state has shape \(1,\)"):
        transform.update(jnp.ones(3), transform.init(jnp.ones(1)), jnp.ones(3))


@pytest.mark.parametrize("terminal", ["last", None, 0, np.zeros(2)], ids=str)
def test_fractional_rejects_unknown_terminal(terminal):
    with pytest.raises(ValueError, match=r"^terminal=.*Pass one of .*'previous'"):
        fracax.fractional(optax.sgd(0.1), 0.5, terminal=terminal)


def test_init_accepts_abstract_params():
    transform = fracax.scale_by_caputo(0.5, terminal="previous")
    stored_terminal = transform.init(jax.ShapeDtypeStruct((2, 3), jnp.bfloat16)).terminal
    assert (stored_terminal.shape, stored_terminal.dtype) == ((2, 3), jnp.bfloat16)
