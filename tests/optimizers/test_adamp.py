"""`adamp` and `sgdp`. The projection itself is tested in tests/transforms."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import fracax
from fracax import Layout
from tests import batch_norm
from tests.helpers import (
    VIEWS,
    apply_step,
    compute_first_update,
    compute_reference_projection,
    make_gradient_for_view,
    make_normal_array,
)
from tests.trajectory_cases import make_threshold_case


def test_adamp_updates_large_leaves_independently(mock_single_device):
    param, grad = (jnp.asarray(make_normal_array((256, 256), seed), jnp.float32) for seed in (0, 1))
    optimizer = fracax.adamp(0.1, delta=1e6)

    def compute_updates(first):
        return compute_first_update(optimizer, [grad, grad], [first, param])

    # `out_axes=None` raises if the update of the second leaf depends on the first leaf.
    batch = jnp.stack([param, param * jnp.nan])
    first, second = jax.jit(jax.vmap(compute_updates, out_axes=[0, None]))(batch)
    chex.assert_tree_all_finite(second)
    np.testing.assert_allclose(first[0], second, atol=1e-6)


@pytest.mark.parametrize("name", ["adamp", "sgdp"])
def test_projected_optimizer_exports_with_symbolic_shapes(mock_single_device, name):
    optimizer = getattr(fracax, name)(0.1)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("fan_in, channels"), jnp.float32)
    compute_update = functools.partial(compute_first_update, optimizer)
    exported = export.export(jax.jit(compute_update))(spec, spec)
    for label in "all below", "tensor just below", "tensor just above":
        param, grad = (np.float32(x.reshape(4, -1).T) for x in make_threshold_case(label, 0.1))
        np.testing.assert_allclose(
            exported.call(grad, param), compute_update(grad, param), atol=1e-6
        )


def test_sgdp_does_not_project_momentum_buffer(enable_x64):
    expected_params = {view: make_normal_array((4, 6)) for view in VIEWS}
    buffers = dict.fromkeys(VIEWS, 0)
    optimizer = fracax.sgdp(0.1, 0.9, weight_decay=0.02, dampening=0.2)
    params = {view: param.T for view, param in expected_params.items()}
    state = optimizer.init(params)
    for index in range(1, 9):
        grads = {
            view: make_gradient_for_view(
                view, expected_params[view], make_normal_array((4, 6), index)
            )
            for view in VIEWS
        }
        for view, grad in grads.items():
            buffers[view] = 0.9 * buffers[view] + 0.8 * grad
            direction, reference_view = compute_reference_projection(
                buffers[view], expected_params[view], grad
            )
            assert reference_view == view
            decay = 0.02 / (1 - 0.9) * (1 if view == "neither" else 0.1)
            expected_params[view] = expected_params[view] * (1 - 0.1 * decay) - 0.1 * direction
        params, state = apply_step(
            optimizer, params, state, {key: grad.T for key, grad in grads.items()}
        )
        chex.assert_trees_all_close(
            params, {key: param.T for key, param in expected_params.items()}, rtol=1e-11
        )


@pytest.mark.parametrize("name", ["adamp", "sgdp"])
@pytest.mark.parametrize(("param", "grad"), [(0, 0), (0, 1), (1, 0)])
def test_projected_optimizer_is_finite_for_zero_param_or_gradient(name, param, grad):
    optimizer = getattr(fracax, name)(0.1, weight_decay=0.1)
    params, grads = jnp.full((3, 2), float(param)), jnp.full((3, 2), float(grad))
    assert np.isfinite(compute_first_update(optimizer, grads, params)).all()
    if name == "sgdp":
        assert np.isfinite(
            jax.hessian(lambda p: compute_first_update(optimizer, grads, p).sum())(params)
        ).all()


@pytest.mark.parametrize("mask", [{"a": False, "b": True}, lambda p: {"a": False, "b": True}])
def test_sgdp_applies_weight_decay_mask_and_schedule(mask):
    params = {"a": jnp.ones((2, 2)), "b": jnp.ones(2)}
    optimizer = fracax.sgdp(1.0, 0.5, weight_decay=lambda count: 0.1 * (count + 1), mask=mask)
    state, zeros = optimizer.init(params), optax.tree.zeros_like(params)
    for decay in 0.2, 0.4:
        updates, state = optimizer.update(zeros, state, params)
        chex.assert_trees_all_close(updates, {"a": zeros["a"], "b": jnp.full(2, -decay)})


def test_adamp_preserves_mu_dtype():
    for nesterov in False, True:
        optimizer, ones = (
            fracax.adamp(0.1, mu_dtype="bfloat16", nesterov=nesterov),
            jnp.ones((2, 2)),
        )
        updates, state = optimizer.update(ones, optimizer.init(ones), ones)
        assert (updates.dtype, optax.tree.get(state, "mu").dtype) == (jnp.float32, jnp.bfloat16)


def test_nesterov_adamp_equals_adam_at_zero_b1():
    arguments, grad = {"b1": 0.0, "eps": 0.2, "eps_root": 0.5}, jnp.array([0.1, 1.0, -3.0])
    optimizers = fracax.adamp(0.1, nesterov=True, **arguments), optax.adam(0.1, **arguments)
    np.testing.assert_allclose(
        *(compute_first_update(optimizer, grad, grad) for optimizer in optimizers), rtol=1e-6
    )


ALTERNATIVE_VALUES = {
    **dict.fromkeys(["learning_rate", "b1", "b2", "eps", "eps_root", "momentum"], 0.5),
    **dict.fromkeys(["weight_decay", "dampening", "wd_ratio"], 0.5),
    **dict.fromkeys(["mu_dtype", "accumulator_dtype"], jnp.bfloat16),
    "delta": 0.0,
    "inner": optax.scale(2.0),
    "layout": Layout(0),
    "mask": {"kernel": False},
    "nesterov": True,
}


@pytest.mark.parametrize(
    ("factory", "baseline_kwargs"),
    [
        (fracax.adamp, {"learning_rate": 0.1}),
        (fracax.adamp, {"learning_rate": 0.1, "nesterov": True}),
        (fracax.sgdp, {"learning_rate": 0.1, "momentum": 0.9}),
        (fracax.with_projection, {"inner": optax.trace(0.9)}),
    ],
    ids=["adamp", "adamp nesterov", "sgdp", "with_projection"],
)
def test_every_projection_argument_affects_the_update(factory, baseline_kwargs):
    def compute_second_update(**overrides):
        optimizer = factory(**{"weight_decay": 0.1, "delta": 100.0, **baseline_kwargs, **overrides})
        params, *grads = (
            {"kernel": jnp.asarray(make_normal_array((6, 4), seed))} for seed in range(3)
        )
        _, state = optimizer.update(grads[0], optimizer.init(params), params)
        return optimizer.update(grads[1], state, params)[0]["kernel"]

    baseline = compute_second_update()
    for name in inspect.signature(factory).parameters:
        if baseline_kwargs.get(name) is not ALTERNATIVE_VALUES[name]:
            difference = compute_second_update(**{name: ALTERNATIVE_VALUES[name]}) - baseline
            assert np.abs(difference).max() > 1e-5, name


@pytest.mark.parametrize(
    ("factory", "invalid_kwargs"),
    [(fracax.adamp, {key: -1.0}) for key in ("b1", "eps", "eps_root", "delta", "wd_ratio")]
    + [(fracax.adamp, {"b2": 1}), (fracax.adamp, {"weight_decay": np.nan})]
    + [(fracax.adamp, {"layout": 0}), (fracax.sgdp, {"momentum": 1})]
    + [(fracax.sgdp, {"dampening": 2}), (fracax.sgdp, {"weight_decay": -1})],
)
def test_projected_optimizer_rejects_invalid_hyperparameter(factory, invalid_kwargs):
    with pytest.raises(ValueError, match=f"^{next(iter(invalid_kwargs))}"):
        factory(0.1, **invalid_kwargs)


def test_adamp_init_rejects_mask_structure_mismatch():
    with pytest.raises(ValueError, match=r"^mask={'weight': True} does not match params"):
        fracax.adamp(0.1, mask={"weight": True}).init({"kernel": jnp.ones(2)})


def test_adamp_update_requires_params():
    with pytest.raises(ValueError, match="params is None"):
        fracax.adamp(0.1).update(1.0, fracax.adamp(0.1).init(1.0))


def test_sgdp_supports_empty_leaf():
    with jax.debug_infs(True), jax.disable_jit():
        assert compute_first_update(fracax.sgdp(0.1), jnp.ones((0, 3)), jnp.ones((0, 3))).shape == (
            0,
            3,
        )


@pytest.mark.parametrize("pair", batch_norm.OPTIMIZER_PAIRS)
def test_projection_reduces_norm_growth_with_batch_norm(pair):
    base_growth, projected_growth = (
        batch_norm.train_cnn(optimizer, steps=60).norm_growth
        for optimizer in batch_norm.OPTIMIZER_PAIRS[pair]
    )
    assert 1 < projected_growth < 1 + (base_growth - 1) / 2
