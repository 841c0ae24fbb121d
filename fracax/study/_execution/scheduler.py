"""Serves requested trials from the run cache, and trains and saves the missing ones."""

import functools
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import pandas as pd
from tqdm import tqdm

from fracax._utils import validation
from fracax.study._execution.batches import validate_deterministic_batches
from fracax.study._execution.executor import TrialExecutor
from fracax.study._execution.runner import TrialRunner
from fracax.study._execution.tracing import validate_deterministic_init
from fracax.study._storage import schema
from fracax.study._storage.resume import load_reusable_records
from fracax.study._storage.run_cache import RunCache
from fracax.study._storage.store import PathLike, RunStore
from fracax.study._task import has_improved
from fracax.study._trial import Outcome, Trial

type ProgressBar = tqdm[Any]


class OutOfRuns(Exception):
    """A study has trained `max_runs` runs and needs more. Repeating the call resumes it."""


class TrialScheduler:
    """Runs the trials of one `sweep` or `compare` call, each at most once."""

    def __init__(
        self,
        runner: TrialRunner,
        output_directory: PathLike | None,
        override_mismatches: bool,
        executor: Executor | None,
        max_runs: int | None,
        progress_bar: ProgressBar,
    ) -> None:
        if max_runs is not None:
            validation.validate_count("max_runs", max_runs, min_value=0)
            if output_directory is None:
                raise ValueError(
                    f"max_runs={max_runs} requires folder, or the completed runs would be lost."
                )
        self._runner = runner
        self._executor = TrialExecutor(runner, executor, skip_repeated_runs=override_mismatches)
        self._remaining_run_count = max_runs
        self._progress_bar = progress_bar
        self._store = None if output_directory is None else RunStore(output_directory)
        validate_deterministic_batches(runner.task)
        validate_deterministic_init(next(iter(runner.trainers.values())))

        saved_records = {}
        if self._store:
            saved_records = load_reusable_records(
                self._store,
                runner.fingerprint,
                runner.run_trial,
                functools.partial(has_improved, runner.task),
                override_mismatches,
            )
        self._cache = RunCache(saved_records)

    def run_trials(self, stage: str, trials: Sequence[Trial]) -> list[Outcome]:
        """Returns the outcome of each trial. Raises `OutOfRuns` once `max_runs` is exhausted."""
        new_trials = [trial for trial in dict.fromkeys(trials) if trial not in self._cache]
        self._progress_bar.total = (self._progress_bar.total or 0) + len(new_trials)
        missing_trials = []
        for trial in new_trials:
            if saved_outcome := self._cache.find_saved_outcome(trial):
                self._cache_outcome(stage, trial, saved_outcome)
            else:
                missing_trials.append(trial)

        allowed_trials = missing_trials[: self._remaining_run_count]
        for trial, outcome in self._executor.run_trials(allowed_trials):
            record = self._cache_outcome(stage, trial, outcome)
            if self._store:
                self._store.save_record(
                    record, self._runner.fingerprint.get_trial_fingerprint(trial)
                )

        if self._store and self._remaining_run_count is not None:
            self._remaining_run_count -= len(missing_trials)
            if self._remaining_run_count < 0:
                raise OutOfRuns(
                    f"Stopped at max_runs, with {len(self._cache):,} of this study's runs saved in "
                    f"{self._store.directory}. Repeat the call to resume."
                )
        return [self._cache.get_outcome(trial) for trial in trials]

    def build_runs_frame(self) -> pd.DataFrame:
        return self._cache.build_runs_frame()

    def _cache_outcome(self, stage: str, trial: Trial, outcome: Outcome) -> schema.Record:
        task = self._runner.task
        record = schema.encode_record(
            trial, outcome, stage, task.higher_is_better, task.metric, task.log_scale
        )
        self._cache.add_record(trial, record)
        self._progress_bar.update()
        return record


def create_progress_bar(is_enabled: bool, run_count_text: str) -> ProgressBar:
    """Returns an empty progress bar, and prints the expected number of runs if it is enabled."""
    progress_bar = tqdm(total=0, unit="run", disable=not is_enabled, mininterval=1)
    if is_enabled:
        message = f"This study takes {run_count_text} runs, including any that are already saved."
        progress_bar.write(message, file=progress_bar.fp)
    return progress_bar
