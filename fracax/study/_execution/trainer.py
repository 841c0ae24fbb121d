"""The training loop of a single run."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from fracax._utils.validation import has_gradient
from fracax.study._contender import Contender, Solver
from fracax.study._execution.batches import iterate_epochs
from fracax.study._execution.traced_optimizer import TracedValues, build_traced_optimizer
from fracax.study._task import Task, has_improved
from fracax.study._trial import Outcome, Trial, Value

type State = Any
"""The task's state: any PyTree of arrays."""
type _Magnitudes = NDArray[np.floating]
"""The maximum absolute value of each floating-point leaf of a state."""

# An exception from `evaluate` counts as divergence if a leaf has grown by this factor.
_DIVERGENCE_GROWTH_FACTOR = 1e6


class _InitialMetrics(NamedTuple):
    validation: float
    test: float
    magnitudes: _Magnitudes


class Trainer:
    """Trains every trial that has the compile key of `example_trial`, with one compilation.

    Attributes:
        init_fn: The jitted `task.init`, called with the result of `get_init_arguments`.
        step_fn: The jitted `task.step`, called as `step_fn(state, batch)`. It donates `state`.
    """

    def __init__(self, task: Task, candidate: Contender, example_trial: Trial) -> None:
        self.task = task
        self.example_trial = example_trial
        self.is_solver = isinstance(candidate, Solver)
        self.candidate = candidate
        self._initial_metrics: dict[tuple[Value, ...], _InitialMetrics] = {}
        # `update` reads the traced values from the optimizer state, so none are needed here.
        step_optimizer = self._build_optimizer({})

        def init_fn(key: jax.Array, traced_values: TracedValues) -> State:
            values = {**dict(example_trial.config), **traced_values}
            task_values = {name: values[name] for name in task.hyperparameters}
            return task.init(self._build_optimizer(traced_values), key, **task_values)

        def step_fn(state: State, batch: Any) -> State:
            next_state = task.step(step_optimizer, state, batch)
            if len(jax.tree.leaves(next_state)) != len(jax.tree.leaves(state)):
                raise ValueError(
                    f"step returned a {type(next_state).__name__} whose PyTree structure differs "
                    "from that of the state from init. Return only the next state."
                )
            return next_state

        # Random initializers compile in a third of the time at this level, and run as fast.
        self.init_fn = jax.jit(init_fn, compiler_options={"xla_backend_optimization_level": 1})
        self.step_fn = jax.jit(step_fn, donate_argnums=0)

    def run_trial(self, trial: Trial) -> Outcome:
        state = self.init_fn(*get_init_arguments(trial))
        initial = self._get_initial_metrics(trial, state)
        scores: list[SupportsFloat] = [initial.validation]
        if self.is_solver:
            values = self._drop_task_values(dict(trial.config))
            state = self.candidate.function(state, values.pop("learning_rate"), **values)
            scores.append(self._evaluate_state(state, "validation", initial.magnitudes))
        else:
            for epoch in iterate_epochs(self.task, trial.seed):
                for batch in epoch:
                    state = self.step_fn(state, batch)
                # Blocking on the previous epoch's score keeps the device's queue full.
                if not math.isfinite(scores[-1]):
                    break
                scores.append(self._evaluate_state(state, "validation", initial.magnitudes))
        test_score = float(self._evaluate_state(state, "test", initial.magnitudes))
        return self._build_outcome(state, list(map(float, scores)), test_score, initial)

    def _build_outcome(
        self, state: State, curve: list[float], test_score: float, initial: _InitialMetrics
    ) -> Outcome:
        if not np.isfinite([curve[-1], test_score]).all():
            # Report the initial scores, which penalize the config but keep its mean finite.
            finite_curve = list(filter(math.isfinite, curve))
            return Outcome("diverged", initial.validation, initial.test, finite_curve)
        min_score = min(*curve, test_score)
        if self.task.log_scale and min_score < 0:
            raise ValueError(
                f"log_scale=True, but evaluate returned {min_score}. "
                "Use a non-negative score, or set log_scale=False."
            )
        if not self.is_solver and _has_new_non_finite_leaf(state, initial.magnitudes):
            status = "diverged"
        else:
            status = "ok" if has_improved(self.task, curve) else "collapsed"
        return Outcome(status, curve[-1], test_score, curve)

    def _build_optimizer(self, traced_values: TracedValues) -> optax.GradientTransformation:
        if self.is_solver:
            return optax.with_extra_args_support(optax.identity())
        return build_traced_optimizer(
            self.example_trial.label,
            self.candidate.function,
            self._drop_task_values(dict(self.example_trial.config)),
            self._drop_task_values(traced_values),
        )

    def _drop_task_values[T](self, values: Mapping[str, T]) -> dict[str, T]:
        task_names = self.task.hyperparameters
        return {name: value for name, value in values.items() if name not in task_names}

    def _evaluate_state(
        self, state: State, split: str, initial_magnitudes: _Magnitudes
    ) -> SupportsFloat:
        """Returns the score without blocking, or NaN if `evaluate` raises on a diverged state."""
        try:
            score = self.task.evaluate(state, split)
        except Exception:
            # Many metrics raise on NaN or infinite predictions.
            if _has_exploded_leaf(state, initial_magnitudes):
                return math.nan
            raise
        if not hasattr(score, "__float__") or getattr(score, "ndim", False):
            raise ValueError(f"evaluate returned {score!r}. Return one scalar for the given split.")
        # The score may alias a leaf of the state, whose buffer is donated to the next step.
        return score.copy() if isinstance(score, jax.Array) else score

    def _get_initial_metrics(self, trial: Trial, state: State) -> _InitialMetrics:
        """Evaluates the initial `state` once per seed and values of the task's hyperparameters."""
        task_values = (value for name, value in trial.config if name in self.task.hyperparameters)
        cache_key = trial.seed, *task_values
        if cache_key not in self._initial_metrics:
            magnitudes = _get_leaf_magnitudes(state)
            validation = float(self._evaluate_state(state, "validation", magnitudes))
            test = float(self._evaluate_state(state, "test", magnitudes))
            if not np.isfinite([validation, test]).all():
                raise ValueError(
                    f"evaluate returned validation={validation} and test={test} for the initial "
                    "state. Return finite scores, and check the data for NaN."
                )
            self._initial_metrics[cache_key] = _InitialMetrics(validation, test, magnitudes)
        return self._initial_metrics[cache_key]


def get_init_arguments(trial: Trial) -> tuple[jax.Array, dict[str, float]]:
    """Returns the PRNG key and the traced hyperparameters for `Trainer.init_fn`."""
    # Python floats are weakly typed, so they do not promote 16-bit parameters.
    traced_values = {name: value for name, value in trial.config if isinstance(value, float)}
    return jax.random.key(trial.seed), traced_values


def _has_new_non_finite_leaf(state: State, initial_magnitudes: _Magnitudes) -> bool:
    """Ignores leaves that were initialized to infinity, such as a running minimum."""
    is_finite = np.isfinite(_get_leaf_magnitudes(state))
    return bool((np.isfinite(initial_magnitudes) & ~is_finite).any())


def _has_exploded_leaf(state: State, initial_magnitudes: _Magnitudes) -> bool:
    max_initial_magnitude = initial_magnitudes[np.isfinite(initial_magnitudes)].max(initial=1)
    limit = _DIVERGENCE_GROWTH_FACTOR * max_initial_magnitude
    bounded_leaf_count = (_get_leaf_magnitudes(state) < limit).sum()
    return bool(bounded_leaf_count < (initial_magnitudes < limit).sum())


def _get_leaf_magnitudes(state: State) -> _Magnitudes:
    float_leaves = [leaf for leaf in jax.tree.leaves(state) if has_gradient(leaf)]
    return np.array(_compute_max_magnitudes(float_leaves))


@jax.jit
def _compute_max_magnitudes(leaves: list[jax.Array]) -> jax.Array:
    """Returns the maximum absolute value of each leaf. NaN counts as infinity."""
    magnitudes = (jnp.where(jnp.isnan(leaf), jnp.inf, abs(leaf).astype(float)) for leaf in leaves)
    return jnp.array([magnitude.max(initial=0) for magnitude in magnitudes], float)
