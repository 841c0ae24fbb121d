"""`compare`: tunes every candidate, then evaluates it against `nu=1` and the baselines."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from fracax._utils import validation
from fracax.study._arguments import Optimizers, resolve_candidates
from fracax.study._contender import Contender
from fracax.study._execution.runner import TrialRunner, get_additional_grids
from fracax.study._execution.scheduler import TrialScheduler, create_progress_bar
from fracax.study._grids import build_float_grid, validate_run_count
from fracax.study._report.comparison import Comparison
from fracax.study._storage.schema import get_config_columns
from fracax.study._storage.store import PathLike
from fracax.study._task import Task
from fracax.study._trial import Trial, count_configs, expand_grids
from fracax.study._tuning.protocol import ComparisonProtocol, ProtocolResult, split_seeds
from fracax.study._tuning.search import Search
from fracax.study._tuning.statistics import ComparisonStats, compare_scores

DEFAULT_ORDERS = (0.0, 0.5, 0.75, 1.25, 1.5)
DEFAULT_SEED_COUNT = 10


def compare(
    task: Task,
    optimizers: Optimizers = None,
    orders: Iterable[float] = DEFAULT_ORDERS,
    learning_rates: Iterable[float] | None = None,
    *,
    baselines: Optimizers = None,
    search: bool = True,
    seeds: int = DEFAULT_SEED_COUNT,
    eps: float | None = None,
    folder: PathLike | None = None,
    trust_folder: bool = False,
    max_runs: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Comparison:
    """Tests whether any order outperforms `nu=1`, and each baseline, after tuning all of them.

    The learning rate and any additional hyperparameters are selected on the validation score.
    The candidates are then compared on the test score, on paired evaluation seeds that tuning did
    not use. The 95% confidence intervals hold simultaneously for all comparisons of the call. A
    candidate is better only if it still wins after its reference has been retuned on a finer and
    wider grid and on the test scores, and if it has no more failed runs than the reference.

    Args:
        task: The training problem.
        optimizers: As in `sweep`. Omit it to compare only baselines.
        orders: The values of `nu` to compare with 1.
        learning_rates: The initial learning rates of each search. By default three values around
            each candidate's `typical_rate`.
        baselines: Optimizers that do not take `nu`: names such as `"adamw"`, or a dict from labels
            to functions called as `f(learning_rate)`, or to a `Contender` or `Solver`.
        search: Whether to extend and refine the learning rate grid, and to tune additional
            hyperparameters by coordinate search. A candidate is declared worse only after it has
            run every combination, so never if the search left over 64 untried. If False,
            every combination is trained at exactly the initial learning rates.
        seeds: The number of evaluation seeds. Tuning uses `max(1, seeds // 3)` other seeds.
        eps: As in `sweep`.
        folder: As in `sweep`.
        trust_folder: As in `sweep`.
        max_runs: As in `sweep`.
        executor: As in `sweep`.
        progress: As in `sweep`. The number of runs is an estimate, as it depends on the scores.

    Raises:
        ValueError: As in `sweep`.
        OutOfRuns: As in `sweep`.
    """
    fractional, non_fractional = resolve_candidates(task, optimizers, baselines, eps)
    if fractional:
        orders = sorted({1.0, *build_float_grid("nu", orders, validation.ORDER)})
    if learning_rates is not None:
        learning_rates = build_float_grid("learning_rate", learning_rates, validation.POSITIVE)
    validation.validate_count("seeds", seeds)
    seed_count = int(seeds)

    def create_search(label: str, candidate: Contender, nu: float | None = None) -> Search:
        grids = get_additional_grids(task, candidate)
        if nu is not None:
            grids["nu"] = [nu]
        if nu == 1 and "caputo_eps" in grids:  # caputo_eps has no effect at nu=1.
            grids["caputo_eps"] = grids["caputo_eps"][:1]
        assert candidate.typical_rate is not None  # resolve_candidates has set it.
        return Search(label, grids, learning_rates, candidate.typical_rate, is_adaptive=search)

    references: dict[Search, Search] = {}  # From each order to nu=1 of the same optimizer.
    for label, candidate in fractional.items():
        searches_by_order = {nu: create_search(label, candidate, nu) for nu in orders}
        references |= dict.fromkeys(searches_by_order.values(), searches_by_order[1])
    baseline_searches = [create_search(*item) for item in non_fractional.items()]
    searches = [*references, *baseline_searches]
    pairs = [
        *(pair for pair in references.items() if pair[0] is not pair[1]),
        *itertools.product(references, baseline_searches),
        *itertools.combinations(baseline_searches, 2),
    ]

    tuning_seeds, evaluation_seeds = split_seeds(seed_count)
    grid_size = sum(
        count_configs(each.grids) * len(each.initial_learning_rates) for each in searches
    )
    validate_run_count(grid_size * tuning_seeds.stop + len(searches) * seed_count, seed_count)
    example_trials = [
        Trial(each.label, config, seed=0)
        for each in searches
        for config in expand_grids({**each.grids, "learning_rate": each.initial_learning_rates[:1]})
    ]
    all_seeds = range(evaluation_seeds.stop)
    runner = TrialRunner(task, fractional | non_fractional, example_trials, all_seeds)
    with create_progress_bar(progress, _estimate_run_count(searches, seed_count)) as progress_bar:
        scheduler = TrialScheduler(runner, folder, trust_folder, executor, max_runs, progress_bar)
        protocol = ComparisonProtocol(
            scheduler.run_trials, seed_count, task.higher_is_better, task.log_scale
        )
        result = protocol.run_comparison(searches, pairs)

    baseline_tables = {
        baseline.label: _build_table(result, dict.fromkeys(searches, baseline), len(pairs))
        for baseline in baseline_searches
    }
    table = _build_table(result, references, len(pairs))
    selected_arguments = []
    for each, config in result.selected_configs.items():
        arguments = {name: value for name, value in config if name not in task.hyperparameters}
        if eps is not None and each.label in fractional:
            arguments["caputo_eps"] = eps
        selected_arguments.append((each.label, arguments))
    runs = scheduler.build_runs_frame()
    return Comparison(table, runs, baseline_tables, tuple(selected_arguments))


def _estimate_run_count(searches: Sequence[Search], seed_count: int) -> str:
    tuning_seeds, _ = split_seeds(seed_count)
    min_configs, max_configs = np.sum([each.estimate_config_count() for each in searches], axis=0)
    evaluation_runs = len(searches) * seed_count
    min_runs = min_configs * len(tuning_seeds) + evaluation_runs
    # A dominated candidate is evaluated a second time, at its test-selected config.
    max_runs = max_configs * len(tuning_seeds) + 2 * evaluation_runs
    return f"about {min_runs:,} to {max_runs:,}"


def _build_table(
    result: ProtocolResult, references: Mapping[Search, Search], comparison_count: int
) -> pd.DataFrame:
    """Returns one row per search, compared with its entry in `references` if it has one."""
    scale = result.scale
    rows = []
    for search, scores in result.scores.items():
        reference = references.get(search)
        if reference is None:
            stats = ComparisonStats(verdict="baseline")
        elif reference is search:
            stats = ComparisonStats(verdict="reference")
        else:
            stats = compare_scores(scores, result.scores[reference], scale, comparison_count)
        signed_scores = pd.Series(scale.to_signed(scores.validation_selected))
        is_all_zero = not scores.validation_selected.any()
        rows.append(
            {
                "optimizer": search.label,
                **dict(result.selected_configs[search]),
                "test": 0.0 if is_all_zero else scale.from_signed(signed_scores.mean()),
                "spread": signed_scores.std(),
                "failed": scores.failure_count,
                **stats._asdict(),
            }
        )
    names = (name for config in result.selected_configs.values() for name, _ in config)
    columns = [*get_config_columns(names), "test", "spread", "failed", *ComparisonStats._fields]
    return pd.DataFrame(rows, columns=columns)
