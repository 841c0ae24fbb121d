import copy

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fracax import study
from fracax.study._registry import BASELINES, FRACTIONAL_OPTIMIZERS
from tests.helpers import compute_reference_factor
from tests.study.tasks import draw_initial_weights, make_quadratic_task, run_sweep


def compute_reference_loss(name, nu, learning_rate, weights):
    """Returns the loss after three steps of a registered optimizer on the quadratic task."""
    initial_weights, previous_weights = weights, None
    grad_history = []
    first_moment = second_moment = 0
    for step_count in 1, 2, 3:
        grad = 2 * (weights - 1) + 0.5 * np.sign(weights) * name.endswith("l1")
        grad_history.insert(0, grad)
        if name.endswith("initial"):
            grad = grad * compute_reference_factor(weights - initial_weights, nu)
        elif name.endswith("previous") and step_count > 1:
            grad = grad * compute_reference_factor(weights - previous_weights, nu)
        elif name.endswith("gl"):
            coefficients = [1, 1 - nu, (1 - nu) * (1 - nu / 2)]
            grad = np.dot(coefficients[:step_count], grad_history)
        if "adam" in name:
            first_moment = 0.9 * first_moment + 0.1 * grad
            second_moment = 0.999 * second_moment + 0.001 * grad**2
            denominator = np.sqrt(second_moment / (1 - 0.999**step_count)) + 1e-8
            grad = first_moment / (1 - 0.9**step_count) / denominator
        factor = compute_reference_factor(weights, nu) if "then" in name else 1
        previous_weights, weights = weights, weights - learning_rate * factor * grad
    return ((weights - 1) ** 2).sum()


def test_registered_optimizers_match_numpy_reference():
    names = [name for name in FRACTIONAL_OPTIMIZERS if "-" in name]
    penalized = {
        name: copy.replace(BASELINES[name], hyperparameters={"l1": 0.5})
        for name in ("sgd-l1", "adam-l1")
    }
    runs = run_sweep(make_quadratic_task(epochs=3), names, 0.4, 0.2, baselines=penalized, seeds=1)
    assert len(runs) == 9
    for run in runs.itertuples():
        expected = compute_reference_loss(run.optimizer, run.nu, 0.2, draw_initial_weights(0))
        assert run.validation == pytest.approx(expected, rel=1e-4), run.optimizer


def test_registered_baselines_build_an_optimizer():
    for name, candidate in BASELINES.items():
        values = {key: grid[0] for key, grid in candidate.hyperparameters.items()}
        assert callable(candidate.function(0.1, **values).update), name


def test_sweep_accepts_sparsifying_adam_by_name_and_tunes_l1():
    """The gradient is -5e-4, so Adam's first step changes its sign where `l1` exceeds 5e-4."""

    def init(optimizer, key):
        params = {"kernel": jnp.ones((2, 2))}
        return params, optimizer.init(params)

    def step(optimizer, state, batch):
        params, opt_state = state
        updates, opt_state = optimizer.update(
            {"kernel": jnp.full((2, 2), -5e-4)}, opt_state, params
        )
        return optax.apply_updates(params, updates), opt_state

    task = study.Task(init, step, lambda state, _: state[0]["kernel"][0, 0], higher_is_better=True)
    runs = run_sweep(task, "sparsifying_adam", 0.5, 0.1, seeds=1)
    assert runs.l1.tolist() == [1e-5, 1e-4, 1e-3, 1e-2]
    expected = 1 + 0.1 * compute_reference_factor(1, 0.5) * np.array([1, 1, -1, -1])
    np.testing.assert_allclose(runs.test, expected, rtol=1e-4)
