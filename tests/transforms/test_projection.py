"""`with_projection`, against a NumPy reference."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fracax
from fracax import Layout
from tests.helpers import (
    VIEWS,
    compute_first_update,
    compute_reference_factor,
    compute_reference_projection,
    make_gradient_for_view,
    make_normal_array,
)
from tests.trajectory_cases import make_threshold_case


def make_constant_transform(directions):
    return optax.stateless(lambda updates, params: directions)


def apply_projection(directions, grads, params, **kwargs):
    return compute_first_update(
        fracax.with_projection(make_constant_transform(directions), **kwargs), grads, params
    )


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["weight", "kernel"])
@pytest.mark.parametrize("shape", [(4, 6), (64, 3, 512), (256, 307), (300, 220)], ids=str)
def test_with_projection_matches_reference_update_and_decay(
    enable_strict_promotion, mock_single_device, view, name, shape
):
    param, direction = (
        make_normal_array(shape),
        make_normal_array(shape, 1) + make_normal_array(shape),
    )
    grad = make_gradient_for_view(view, param, make_normal_array(shape, 2))
    expected, reference_view = compute_reference_projection(direction, param, grad)
    assert reference_view == view
    expected = expected + 0.5 * (1 if view == "neither" else 0.1) * param

    def make_tree(array):
        return {name: jnp.asarray(array if name == "weight" else array.T, jnp.float32)}

    actual = apply_projection(
        make_tree(direction), make_tree(grad), make_tree(param), weight_decay=0.5
    )
    chex.assert_trees_all_close(actual, make_tree(expected), atol=5e-6)


def test_with_projection_calls_stochastic_inner_once(mock_single_device):
    adam, rng, calls = optax.scale_by_adam(), np.random.default_rng(1), []

    def update_with_noise(updates, state, params):
        directions, state = adam.update(updates, state, params)
        calls.append(1)
        return directions + rng.normal(size=directions.shape) + params, state

    param = make_normal_array((4, 6))
    grad = make_gradient_for_view("channel", param, make_normal_array((4, 6), 2))
    transform = fracax.with_projection(optax.GradientTransformation(adam.init, update_with_noise))
    update, _ = jax.jit(transform.update)(grad.T, transform.init(param.T), param.T)
    assert len(calls) == 1
    np.testing.assert_allclose((update.T * param).sum(axis=1), 0, atol=1e-5)


def test_with_projection_forwards_params_and_extra_args():
    inner = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda updates, state, params, *, value: (value * params, state)
    )
    transform, param = fracax.with_projection(inner), jnp.ones(2)
    assert transform.update(param, transform.init(param), 2 * param, value=3)[0][0] == 6


def test_with_projection_tests_unscaled_gradient_if_factor_is_inner():
    param = make_normal_array((4, 6))
    grad = make_gradient_for_view("channel", param, make_normal_array((4, 6), 1))
    scaled = grad * compute_reference_factor(param, 0.3)
    transform = fracax.with_projection(fracax.scale_by_caputo(0.3))
    actual = compute_first_update(transform, grad.T, param.T).T
    np.testing.assert_allclose(
        actual, compute_reference_projection(scaled, param, grad)[0], atol=1e-5
    )
    fsgdp_update = compute_first_update(fracax.fsgdp(1.0, nu=0.3), grad.T, param.T).T
    np.testing.assert_allclose(fsgdp_update, -scaled, atol=1e-5)
    assert np.abs(actual - scaled).max() > 0.01


def test_with_projection_does_not_overflow_in_float16():
    param = (100 * make_normal_array((2, 512))).astype(np.float16)
    grad = make_gradient_for_view("channel", param, make_normal_array((2, 512), 1)).astype(
        np.float16
    )
    actual = apply_projection(param.T, grad.T, param.T)
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, 0, atol=1e-3)


def test_with_projection_treats_complex_param_as_real_pairs():
    param, direction = make_normal_array((2, 8)), make_normal_array((2, 8), 1)
    grad = make_gradient_for_view("channel", param, make_normal_array((2, 8), 2))
    actual = apply_projection(*(x.view(complex).T for x in (direction, grad, param)))
    np.testing.assert_allclose(
        actual.T, compute_reference_projection(direction, param, grad)[0].view(complex), atol=1e-6
    )


@pytest.mark.parametrize(("eps", "view"), [(0.97, "neither"), (1.03, "channel")])
def test_with_projection_clamps_norms_to_eps_in_cosine_test(eps, view):
    param, grad = make_threshold_case("all above", 0.1)  # The channels' norms are 2 and 5.
    for scaled_param, scaled_grad in (param / 2, grad), (param, grad / 5):
        expected, reference_view = compute_reference_projection(
            scaled_param, scaled_param, scaled_grad, eps=eps
        )
        assert reference_view == view
        np.testing.assert_allclose(
            apply_projection(scaled_param.T, scaled_grad.T, scaled_param.T, eps=eps).T,
            expected,
            atol=1e-6,
        )


def test_with_projection_is_identity_at_zero_delta():
    param = jnp.ones((3, 2))
    np.testing.assert_array_equal(apply_projection(param, 0 * param, param, delta=0), param)


def test_with_projection_skips_stacked_vectors():
    scales = jnp.ones((2, 3))
    update = apply_projection(scales, 0 * scales, scales, layout=Layout(stack_axes=0))
    np.testing.assert_array_equal(update, scales)


def test_with_projection_supports_large_leaf_without_fan_in_axes(mock_single_device):
    param = jnp.ones((256, 256))
    update = apply_projection(param, 0 * param, param, layout=Layout(channel_axes=(0, 1)))
    np.testing.assert_allclose(update, 0, atol=1e-6)


def test_with_projection_tests_stacked_layers_independently():
    params, directions = make_normal_array((3, 4, 6)), make_normal_array((3, 4, 6), 1)
    grads = np.stack([*map(make_gradient_for_view, VIEWS, params, make_normal_array((3, 4, 6), 2))])
    expected, reference_view = zip(
        *map(compute_reference_projection, directions, params, grads), strict=True
    )
    assert list(reference_view) == VIEWS
    actual = apply_projection(
        directions, grads, params, layout=Layout(channel_axes=1, stack_axes=0)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
