"""Fingerprints, which identify everything besides its config that a run's outcome depends on.

Code that JAX can trace is identified by digests of its jaxprs and data. Opaque code, such as a
NumPy metric, a callback or a `Solver`, can only be verified by repeating a run.
"""

import dataclasses
from collections.abc import Container

import numpy as np

from fracax.study._storage import schema
from fracax.study._trial import Outcome, Trial, make_config

_SCORE_RELATIVE_TOLERANCE = 1e-5
_COMPONENT_DESCRIPTIONS = {
    schema.EPOCHS: "the number of epochs",
    schema.BATCHES: "the training data",
    schema.INIT_JAXPR: "the initial parameters",
    schema.STEP_JAXPR: "the model or its training step",
    schema.EVALUATE_JAXPR: "the metric or its validation and test data",
    schema.OPTIMIZER_JAXPR: "the optimizer {label!r}",
}


@dataclasses.dataclass
class StudyFingerprint:
    """The fingerprint components of all trials of a study.

    Attributes:
        epochs: The number of epochs per run.
        task_hyperparameters: The names of the hyperparameters that the task's `init` receives.
        batch_digests: The digest of all training batches, by seed.
        task_digests: The digests of `init`, `step` and `evaluate`, by the compile key of the
            trial that `make_sgd_trial` returns.
        optimizer_digests: One digest of those functions with the candidate, by compile key.
        opaque_compile_keys: The compile keys whose outcome also depends on opaque code.
        is_task_traceable: False if the task contains opaque code, whichever the candidate.
    """

    epochs: int
    task_hyperparameters: list[str]
    batch_digests: dict[int, str]
    task_digests: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    optimizer_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    opaque_compile_keys: set[str] = dataclasses.field(default_factory=set)
    is_task_traceable: bool = False

    def get_trial_fingerprint(self, trial: Trial) -> schema.Fingerprint:
        """Returns the components in the order in which a mismatch is attributed to them.

        Components of a seed or a candidate that this study does not include are omitted.
        """
        sgd_trial = make_sgd_trial(trial, self.task_hyperparameters)
        components: dict[str, int | str | None] = {
            schema.EPOCHS: self.epochs,
            schema.BATCHES: self.batch_digests.get(trial.seed),
            **self.task_digests.get(sgd_trial.compile_key, {}),
            schema.OPTIMIZER_JAXPR: self.optimizer_digests.get(trial.compile_key),
        }
        return {component: value for component, value in components.items() if value}


def make_sgd_trial(trial: Trial, task_hyperparameters: Container[str]) -> Trial:
    """Returns `trial` reduced to the task's hyperparameters, to trace the task with plain SGD."""
    task_values = {name: value for name, value in trial.config if name in task_hyperparameters}
    return Trial(label="", config=make_config(task_values | {"learning_rate": 1.0}), seed=0)


def have_same_scores(actual: Outcome, expected: Outcome) -> bool:
    actual_scores = [*actual.curve, actual.test]
    expected_scores = [*expected.curve, expected.test]
    if len(actual_scores) != len(expected_scores):
        return False
    return np.allclose(actual_scores, expected_scores, rtol=_SCORE_RELATIVE_TOLERANCE, atol=0)


def describe_component_mismatch(component: str, label: str) -> str:
    return f"{_COMPONENT_DESCRIPTIONS[component].format(label=label)} changed"


def describe_score_mismatch(label: str) -> str:
    return f"a repeated run of {label!r} gave different scores"
