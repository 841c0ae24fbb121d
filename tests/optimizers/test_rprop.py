"""`rprop` and `frprop`, against step sizes derived from the update rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fracax


def compute_rprop_updates(grads):
    optimizer, updates = fracax.rprop(0.1), []
    state = optimizer.init(jnp.zeros_like(grads[0]))
    for grad in grads:
        update, state = optimizer.update(grad, state)
        updates.append(update)
    return np.array(updates)


GRADIENT_SIGNS = np.array([1, 1, 1, -1, -1, -1], np.float32)
EXPECTED_UPDATES = np.array([-0.1, -0.12, -0.144, 0, 0.072, 0.0864])


@pytest.mark.parametrize("magnitude", [1e-37, 1, 1e38])
def test_rprop_ignores_gradient_magnitude(magnitude):
    np.testing.assert_allclose(
        compute_rprop_updates(GRADIENT_SIGNS * np.float32(magnitude)), EXPECTED_UPDATES, rtol=1e-6
    )


def test_rprop_updates_real_and_imaginary_parts_independently():
    expected = EXPECTED_UPDATES - 0.1j * 1.2 ** np.arange(6)
    np.testing.assert_allclose(
        compute_rprop_updates((GRADIENT_SIGNS + 1j).astype("complex64")), expected, rtol=1e-6
    )


def test_rprop_state_is_valid_after_updates_are_donated():
    optimizer, grad = fracax.rprop(0.1), jnp.ones(2)
    updates, state = optimizer.update(grad, optimizer.init(grad))
    updates.delete()
    np.testing.assert_allclose(optimizer.update(grad, state)[0], -0.12)


def test_rprop_skips_zero_gradient_and_propagates_nan():
    np.testing.assert_allclose(
        compute_rprop_updates([1.0, 0.0, 1.0, np.nan]), [-0.1, 0, -0.1, np.nan]
    )


def build_injected_frprop(learning_rate):
    return optax.inject_hyperparams(fracax.frprop)(learning_rate, nu=1.0)


@pytest.mark.parametrize("maybe_jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_frprop_scales_updates_by_injected_schedule(maybe_jit):
    optimizer, param = build_injected_frprop(optax.linear_schedule(0.1, 0, 5)), jnp.ones(())
    state, update_fn = optimizer.init(param), maybe_jit(optimizer.update)
    for grad, unscaled_update, learning_rate_ratio in zip(
        GRADIENT_SIGNS, EXPECTED_UPDATES, [1, 0.8, 0.6, 0.4, 0.2, 0], strict=True
    ):
        actual, state = update_fn(grad, state, param)
        assert actual == pytest.approx(learning_rate_ratio * unscaled_update, rel=1e-5, abs=1e-8)


def test_frprop_uses_modified_learning_rate_with_donated_state():
    optimizer, param = build_injected_frprop(0.1), jnp.ones(())
    update_fn = jax.jit(optimizer.update, donate_argnums=1)
    _, state = update_fn(param, optimizer.init(param), param)
    state.hyperparams["learning_rate"] = jnp.float32(0.01)
    assert update_fn(param, state, param)[0] == pytest.approx(-0.012)


def test_rprop_keeps_bfloat16_updates_with_float32_learning_rate():
    optimizer, param = fracax.rprop(jnp.float32(0.1)), jnp.ones(2, jnp.bfloat16)
    assert optimizer.update(param, optimizer.init(param))[0].dtype == jnp.bfloat16


def test_frprop_init_rejects_injected_learning_rate_of_zero():
    with pytest.raises(ValueError, match=r"^learning_rate=0.0 .* above 0"):
        build_injected_frprop(optax.linear_schedule(0, 0.1, 5)).init(jnp.ones(2))


@pytest.mark.parametrize(
    "invalid_kwargs",
    [
        {"learning_rate": optax.constant_schedule(0.1)},
        {"learning_rate": 0},
        {"eta_minus": 1},
        {"eta_plus": 1},
        {"min_step_size": -1},
        {"max_step_size": 1e-9},
    ],
)
def test_rprop_rejects_invalid_hyperparameter(invalid_kwargs):
    with pytest.raises(ValueError, match=f"^{next(iter(invalid_kwargs))}"):
        fracax.rprop(**{"learning_rate": 0.1} | invalid_kwargs)
