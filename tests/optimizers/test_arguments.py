"""Every argument of every named optimizer affects the result."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fracax
from tests.helpers import (
    NAMED_OPTIMIZER_KWARGS,
    compute_first_update,
    compute_reference_factor,
    get_factory,
    make_random_grads,
    make_random_params,
    parametrize_fractional_optimizers,
    train_eagerly,
)

PARAMS = make_random_params(0)
BIAS_ONLY_MASK = {"kernel": False, "bias": True}
# For each argument, a value that is neither its default nor the one in `BASELINE_KWARGS`.
ALTERNATIVE_VALUES = {
    "accumulator_dtype": jnp.bfloat16,
    "b1": 0.5,
    "b2": 0.5,
    "bias_correction": True,
    "caputo_eps": 0.5,
    "caputo_mask": BIAS_ONLY_MASK,
    "centered": True,
    "dampening": 0.5,
    "decay": 0.5,
    "delta": 0.0,
    "eps": 0.5,
    "eps_in_sqrt": False,
    "eps_root": 0.5,
    "eta_minus": 0.2,
    "eta_plus": 1.5,
    "initial_accumulator_value": 0.5,
    "initial_scale": 0.5,
    "l1": 0.5,
    "layout": fracax.Layout(0),
    "learning_rate": 0.2,
    "mask": BIAS_ONLY_MASK,
    "max_step_size": 0.11,
    "min_step_size": 0.09,
    "momentum": 0.2,
    "mu_dtype": jnp.bfloat16,
    "nesterov": True,
    "nu": 1.3,
    "plain_ratio": 0.5,
    "rho": 0.5,
    "wd_ratio": 0.5,
    "weight_decay": 0.5,
    "weight_decay_mask": BIAS_ONLY_MASK,
}
# Values that give the other arguments an effect: weight decay and the projection are active.
BASELINE_KWARGS = {
    "learning_rate": 0.1,
    "delta": 1e3,
    "eps": 0.01,
    "momentum": 0.9,
    "nu": 0.7,
    "weight_decay": 0.1,
}


@pytest.mark.parametrize("name", NAMED_OPTIMIZER_KWARGS)
def test_every_optimizer_argument_affects_the_trained_params(name):
    arguments = inspect.signature(get_factory(name)).parameters
    baseline_kwargs = {key: value for key, value in BASELINE_KWARGS.items() if key in arguments}

    def compute_trained_params(**overrides):
        params = train_eagerly(get_factory(name)(**baseline_kwargs | overrides), PARAMS)
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])

    baseline = compute_trained_params()
    differences = {
        key: np.abs(compute_trained_params(**{key: ALTERNATIVE_VALUES[key]}) - baseline).max()
        for key in arguments
    }
    assert [key for key, difference in differences.items() if not difference > 1e-5] == []


@parametrize_fractional_optimizers
def test_fractional_optimizer_passes_nu_and_caputo_eps_to_the_factor(name):
    grads, factors = (
        make_random_grads(PARAMS, 0),
        jax.tree.map(lambda param: compute_reference_factor(param, 0.4, 0.5), PARAMS),
    )

    def scale_by_factors(tree):
        return jax.tree.map(lambda leaf, factor: np.float32(leaf * factor), tree, factors)

    # Adam's first update is the sign of the gradient, unless its eps is large.
    eps_kwargs = {"eps": 1.0} if "eps" in inspect.signature(get_factory(name)).parameters else {}
    order_one_optimizer, fractional_optimizer = (
        get_factory(name)(0.1, nu=nu, caputo_eps=0.5, **eps_kwargs) for nu in (1, 0.4)
    )
    if name == "frprop":
        expected = scale_by_factors(compute_first_update(order_one_optimizer, grads, PARAMS))
    else:
        expected = compute_first_update(order_one_optimizer, scale_by_factors(grads), PARAMS)
    for key, actual in compute_first_update(fractional_optimizer, grads, PARAMS).items():
        np.testing.assert_allclose(actual, expected[key], rtol=2e-5)
