import copy

import jax
import numpy as np
import optax
import pytest

from fracax.study._presets import PRESETS, regression
from tests.study.tasks import run_sweep


def draw_problem(seed, name="sparse"):
    return PRESETS[name].build_task(None, 1).init(optax.identity(), jax.random.key(seed), 0.0)


def test_regression_init_draws_documented_problem_per_seed():
    first, second, dense = draw_problem(0), draw_problem(1), draw_problem(0, "dense")
    assert not np.allclose(first.inputs, second.inputs)
    assert (np.count_nonzero(first.true_weights), np.count_nonzero(dense.true_weights)) == (5, 1000)
    assert (first.true_weights**2).sum() == pytest.approx((dense.true_weights**2).sum())
    assert np.std(first.targets - first.inputs @ first.true_weights) == pytest.approx(0.3, rel=0.15)


def test_nu_0_and_solvers_match_least_squares_on_true_support():
    state = draw_problem(0)
    least_squares_weights = np.linalg.lstsq(
        np.asarray(state.inputs, float)[:, :5], np.asarray(state.targets, float)
    )[0]
    for solved in (
        regression.fit_relaxed_lasso(state, 0.3, 1.0),
        regression.fit_matching_pursuit(state, 4.8),
    ):
        np.testing.assert_allclose(
            solved.weights, np.pad(least_squares_weights, (0, 995)), atol=1e-6
        )
    lasso_weights = regression.fit_lasso(state, 0.3).weights
    correlations = np.asarray(state.inputs).T @ (state.targets - state.inputs @ lasso_weights) / 150
    np.testing.assert_allclose(correlations[:5], 0.3 * np.sign(least_squares_weights), atol=1e-3)

    task = copy.replace(
        PRESETS["sparse"].build_task(None, 10), hyperparameters={"first_scale": 0.0}
    )
    errors = (
        run_sweep(task, orders=[0, 1], learning_rates=[0.1, 0.3], eps=1e-9, seeds=1)
        .groupby("nu")
        .test.min()
    )
    assert errors[0] == pytest.approx(
        float(((least_squares_weights - state.true_weights[:5]) ** 2).sum()), rel=0.2
    )
    assert errors[1] > 3


def test_fit_lasso_converges_at_small_penalty():
    state, penalty = draw_problem(0, "dense"), 6e-6
    x, y = np.asarray(state.inputs, float), np.asarray(state.targets, float)
    weights = regression.fit_lasso(state, penalty).weights
    correlations, support = x.T @ (y - x @ weights) / 150, weights != 0
    assert support.sum() <= 150
    np.testing.assert_allclose(
        correlations[support], penalty * np.sign(weights[support]), rtol=0.03
    )
    assert abs(correlations).max() < 1.03 * penalty
