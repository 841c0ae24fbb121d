"""A task with its candidates: everything that a process needs to train any trial of a study."""

import functools
from collections.abc import Mapping, Sequence
from typing import Self

from fracax.study._contender import Contender, Solver
from fracax.study._execution.tracing import compute_fingerprint
from fracax.study._execution.trainer import Trainer
from fracax.study._storage.fingerprint import StudyFingerprint
from fracax.study._task import Task
from fracax.study._trial import Grids, Outcome, Trial


def get_additional_grids(task: Task, candidate: Contender) -> Grids:
    """Returns the candidate's and the task's grids, which exclude `nu` and `learning_rate`."""
    task_grids = task.hyperparameters
    if isinstance(candidate, Solver):
        # The task's hyperparameters control the initial parameters, which a solver does not use.
        task_grids = {name: values[:1] for name, values in task_grids.items()}
    return {**candidate.hyperparameters, **task_grids}


class TrialRunner:
    """Holds one `Trainer` per compile key. `trials` must include every compile key of the study."""

    def __init__(
        self, task: Task, candidates: Mapping[str, Contender], trials: Sequence[Trial], seeds: range
    ) -> None:
        self.task = task
        self.candidates = candidates
        self.seeds = seeds
        self.trainers: dict[str, Trainer] = {}
        for trial in trials:
            if trial.compile_key not in self.trainers:
                self.trainers[trial.compile_key] = Trainer(task, candidates[trial.label], trial)
        self.example_trials = [trainer.example_trial for trainer in self.trainers.values()]

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # Omit the jitted functions and the fingerprint, because a worker must compute its own.
        return type(self), (self.task, self.candidates, self.example_trials, self.seeds)

    @functools.cached_property
    def fingerprint(self) -> StudyFingerprint:
        return compute_fingerprint(self.task, self.trainers.values(), self.seeds)

    def run_trial(self, trial: Trial) -> Outcome:
        return self.trainers[trial.compile_key].run_trial(trial)
