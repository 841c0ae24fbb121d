"""Underdetermined linear regression, with a new random problem for each seed."""

import copy
import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray
from sklearn import linear_model
from sklearn.base import BaseEstimator

from fracax.study._contender import Contender, Solver
from fracax.study._presets import sparsity_candidates
from fracax.study._presets.preset import Preset
from fracax.study._task import Task

_SAMPLE_COUNT = 150
_FEATURE_COUNT = 1000
_NOISE_STD = 0.3
_TRUE_SQUARED_NORM = 5
_STEPS_PER_EPOCH = 30
_EPS_GRID = (1e-9, 1e-6, 1e-3)
_L1_GRID = (0.005, 0.01, 0.02, 0.03, 0.045, 0.07, 0.1, 0.2)


class RegressionState(NamedTuple):
    """The task's state. Saved fingerprints depend on the order of the fields."""

    inputs: jax.Array
    targets: jax.Array
    true_weights: jax.Array
    weights: jax.Array | NDArray[np.float64]  # A solver returns a NumPy array.
    opt_state: optax.OptState
    step: jax.Array


def _build_task(support_size: int, data_path: Path | None, epochs: int) -> Task:
    """The true weights have `support_size` nonzero entries of equal magnitude and random sign."""
    schedule = optax.cosine_decay_schedule(1.0, epochs * _STEPS_PER_EPOCH)

    def init_state(
        optimizer: optax.GradientTransformation, key: jax.Array, first_scale: jax.Array
    ) -> RegressionState:
        keys = jax.random.split(key, 4)
        signs = jax.random.rademacher(keys[0], (support_size,), float)
        nonzero_weights = signs * (_TRUE_SQUARED_NORM / support_size) ** 0.5
        # Features are i.i.d. and no candidate depends on their order, so the support comes first.
        true_weights = jnp.pad(nonzero_weights, (0, _FEATURE_COUNT - support_size))
        inputs = jax.random.normal(keys[1], (_SAMPLE_COUNT, _FEATURE_COUNT))
        targets = inputs @ true_weights + _NOISE_STD * jax.random.normal(keys[2], (_SAMPLE_COUNT,))
        weights = first_scale * jax.random.normal(keys[3], (_FEATURE_COUNT,))
        opt_state = optimizer.init(weights)
        return RegressionState(
            inputs, targets, true_weights, weights, opt_state, jnp.zeros((), int)
        )

    def train_epoch(
        optimizer: optax.GradientTransformation, state: RegressionState, batch: None
    ) -> RegressionState:
        def train_step(_: int, state: RegressionState) -> RegressionState:
            residuals = state.inputs @ state.weights - state.targets
            grads = residuals @ state.inputs / _SAMPLE_COUNT  # Of half the mean squared error.
            updates, opt_state = optimizer.update(grads, state.opt_state, state.weights)
            weights = state.weights + schedule(state.step) * updates
            return state._replace(weights=weights, opt_state=opt_state, step=state.step + 1)

        final_state: RegressionState = jax.lax.fori_loop(0, _STEPS_PER_EPOCH, train_step, state)
        return final_state

    return Task(
        init_state,
        train_epoch,
        _compute_weight_error,
        epochs=epochs,
        higher_is_better=False,
        metric="squared error of the weights",
        log_scale=True,
        hyperparameters={"first_scale": [0.0, 1e-3]},
    )


def _compute_weight_error(state: RegressionState, split: str) -> jax.Array:
    """Returns the excess population risk. Tuning and evaluation differ by seed, not by split."""
    error: jax.Array = _compute_squared_distance(state.weights, state.true_weights)
    return error


@jax.jit
def _compute_squared_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    return ((first - second) ** 2).sum()


def _fit_coefficients(estimator: BaseEstimator, state: RegressionState) -> NDArray[np.float64]:
    # The search includes strengths that interpolate the data, for which the solvers warn.
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(np.asarray(state.inputs, float), np.asarray(state.targets, float))
    return np.ravel(estimator.coef_)


def fit_lasso(state: RegressionState, strength: float) -> RegressionState:
    # LARS is exact, whereas coordinate descent does not converge at a small penalty.
    estimator = linear_model.LassoLars(
        strength, fit_intercept=False, max_iter=10_000, fit_path=False
    )
    return state._replace(weights=_fit_coefficients(estimator, state))


def fit_relaxed_lasso(
    state: RegressionState, strength: float, relaxation: float
) -> RegressionState:
    """Interpolates from the Lasso solution to least squares on the Lasso's support."""
    weights = np.array(fit_lasso(state, strength).weights)
    support = np.flatnonzero(weights)
    support_inputs = np.asarray(state.inputs, float)[:, support]
    least_squares_weights = np.linalg.lstsq(support_inputs, np.asarray(state.targets, float))[0]
    weights[support] += relaxation * (least_squares_weights - weights[support])
    return state._replace(weights=weights)


def fit_matching_pursuit(state: RegressionState, strength: float) -> RegressionState:
    """`strength`, rounded, is the number of features to select."""
    support_size = int(np.clip(round(strength), 1, _SAMPLE_COUNT))
    estimator = linear_model.OrthogonalMatchingPursuit(
        n_nonzero_coefs=support_size, fit_intercept=False
    )
    return state._replace(weights=_fit_coefficients(estimator, state))


_SOLVERS: dict[str, Contender] = {
    "lasso": Solver(fit_lasso, typical_rate=0.1),
    "relaxed-lasso": Solver(fit_relaxed_lasso, {"relaxation": [0.5, 0.9, 1.0]}, typical_rate=0.1),
    "matching-pursuit": Solver(fit_matching_pursuit, typical_rate=8),
}
SPARSE = Preset(
    functools.partial(_build_task, 5),
    epochs=10,
    optimizers=("fsgd",),
    orders=(0, 0.5),
    baselines=("adamw", "adam-l1", *_SOLVERS),
    build_optimizers=lambda epochs: sparsity_candidates.build_optimizers(
        _EPS_GRID, _L1_GRID, epochs * _STEPS_PER_EPOCH
    ),
    build_baselines=lambda epochs: sparsity_candidates.build_baselines(_L1_GRID) | _SOLVERS,
)
DENSE = copy.replace(SPARSE, build_task=functools.partial(_build_task, _FEATURE_COUNT))
