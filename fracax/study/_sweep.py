"""`sweep`: trains every config of a hyperparameter grid."""

from collections.abc import Iterable
from concurrent.futures import Executor

import pandas as pd

from fracax._utils import validation
from fracax.study._arguments import Optimizers, resolve_candidates
from fracax.study._execution.runner import TrialRunner, get_additional_grids
from fracax.study._execution.scheduler import TrialScheduler, create_progress_bar
from fracax.study._grids import build_float_grid, validate_run_count
from fracax.study._storage.store import PathLike
from fracax.study._task import Task
from fracax.study._trial import Trial, count_configs, expand_grids


def sweep(
    task: Task,
    optimizers: Optimizers,
    orders: Iterable[float],
    learning_rates: Iterable[float],
    *,
    baselines: Optimizers = None,
    seeds: int = 3,
    eps: float | None = None,
    folder: PathLike | None = None,
    trust_folder: bool = False,
    max_runs: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Trains every optimizer × order × learning rate × additional hyperparameter × seed.

    Args:
        task: The training problem.
        optimizers: One or more names, such as `"fadam"`; or a dict from labels to functions
            called as `f(learning_rate, nu=nu)`, or to a `Contender` with additional
            hyperparameters. May be None.
        orders: The values of `nu`.
        learning_rates: The learning rates.
        baselines: Optimizers that do not take `nu`, in the same forms, or a `Solver`.
        seeds: The number of seeds, starting from 0.
        eps: If given, passed to each of `optimizers` as `caputo_eps`.
        folder: The output directory. Each run is saved there when it completes, and a later call
            on the same task trains only the missing runs.
        trust_folder: Whether to override the fingerprint check and reuse the saved runs as runs
            of this task and these optimizers. The override is stored, so pass it once. It also
            skips the run that each worker repeats to verify its copy of the task.
        max_runs: The maximum number of runs that this call may add to `folder`.
        executor: Runs the trials in parallel. By default they run serially in this process.
        progress: Whether to print the number of runs and show a progress bar.

    Returns:
        One row per run, with `optimizer`, `nu` (NaN for a baseline), `learning_rate`, any
        additional hyperparameters, `seed`, `status`, `validation`, `test`, `stage`,
        `higher_is_better`, `curve` (the validation score before training and after each epoch,
        while it is finite), `metric` and `log_scale`. `status` is `ok`, `collapsed` (no
        improvement) or `diverged` (a NaN or infinity appeared). A run without finite scores gets
        the scores of its initial state.

    Raises:
        ValueError: If an argument is invalid, the grid has over a million runs, or the
            fingerprint of `folder` or of a worker does not match this study.
        OutOfRuns: If the study needs more than `max_runs` new runs.
    """
    fractional, non_fractional = resolve_candidates(task, optimizers, baselines, eps)
    candidates = fractional | non_fractional
    order_grid = build_float_grid("nu", orders, validation.ORDER) if fractional else []
    learning_rate_grid = build_float_grid("learning_rate", learning_rates, validation.POSITIVE)
    validation.validate_count("seeds", seeds)

    grids_by_label = {}
    for label, candidate in candidates.items():
        grids = get_additional_grids(task, candidate)
        grids["learning_rate"] = learning_rate_grid
        if label in fractional:
            grids["nu"] = order_grid
        grids_by_label[label] = grids
    config_count = sum(map(count_configs, grids_by_label.values()))
    validate_run_count(config_count * int(seeds), seeds)

    trials = [
        Trial(label, config, seed)
        for label, grids in grids_by_label.items()
        for config in expand_grids(grids)
        for seed in range(seeds)
    ]
    runner = TrialRunner(task, candidates, trials, range(seeds))
    with create_progress_bar(progress, f"{len(trials):,}") as progress_bar:
        scheduler = TrialScheduler(runner, folder, trust_folder, executor, max_runs, progress_bar)
        scheduler.run_trials("sweep", trials)
    return scheduler.build_runs_frame()
