"""The comparison protocol: tune, evaluate on held-out seeds, and retune dominated candidates."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fracax.study._trial import Config, Outcome, Trial
from fracax.study._tuning.score_grid import ScoreGrid
from fracax.study._tuning.search import Search, SearchLevel
from fracax.study._tuning.statistics import (
    CandidateScores,
    ScoreScale,
    compare_scores,
    compute_gain_lower_bound,
)

type RunTrials = Callable[[str, Sequence[Trial]], list[Outcome]]
"""`run_trials(stage, trials)` returns the outcome of each trial, cached if it has already run."""
type _Outcomes = dict[Search, dict[Config, list[Outcome]]]
"""For each search and config, one outcome per seed."""


class ProtocolResult(NamedTuple):
    scale: ScoreScale
    selected_configs: dict[Search, Config]  # Selected on the validation score.
    scores: dict[Search, CandidateScores]


def split_seeds(evaluation_seed_count: int) -> tuple[range, range]:
    """Returns the tuning seeds and the evaluation seeds, which are disjoint."""
    tuning_seeds = range(max(1, evaluation_seed_count // 3))
    return tuning_seeds, range(tuning_seeds.stop, tuning_seeds.stop + evaluation_seed_count)


class ComparisonProtocol:
    """Runs the searches in lockstep: each call of `run_trials` has the next trials of all."""

    def __init__(
        self, run_trials: RunTrials, seed_count: int, higher_is_better: bool, log_scale: bool
    ) -> None:
        self._run_trials = run_trials
        self._tuning_seeds, self._evaluation_seeds = split_seeds(seed_count)
        self._higher_is_better = higher_is_better
        self._log_scale = log_scale
        self._outcomes: dict[Trial, Outcome] = {}

    def run_comparison(
        self, searches: Sequence[Search], pairs: Sequence[tuple[Search, Search]]
    ) -> ProtocolResult:
        """Tunes and evaluates `searches`, until each has the level that `pairs` require of it."""
        initial_configs = {search: search.get_initial_configs() for search in searches}
        outcomes = self._run_configs("tune", initial_configs, self._tuning_seeds)
        levels = dict.fromkeys(searches, SearchLevel.LOCAL)
        while True:
            outcomes, validation_grids = self._tune_until_converged(
                "tune", outcomes, "validation", levels
            )
            result = self._evaluate_candidates(outcomes, validation_grids, levels)
            raised_levels = _find_raised_levels(result, pairs, levels)
            if not raised_levels:
                return result
            levels |= raised_levels

    def _evaluate_candidates(
        self,
        outcomes: _Outcomes,
        validation_grids: dict[Search, ScoreGrid],
        levels: Mapping[Search, SearchLevel],
    ) -> ProtocolResult:
        """Runs the validation-selected and the test-selected configs on the evaluation seeds."""
        # Only dominated candidates are retuned on the test scores, which can only remove a verdict.
        dominated_outcomes = {
            search: outcomes[search] for search in outcomes if levels[search] > SearchLevel.LOCAL
        }
        retuned_outcomes, test_grids = self._tune_until_converged(
            "recheck", dominated_outcomes, "test", levels
        )
        final_outcomes = outcomes | retuned_outcomes
        final_grids = validation_grids | test_grids
        validation_selected = self._evaluate_best_configs("confirm", validation_grids)
        test_selected = self._evaluate_best_configs("recheck", final_grids)

        scale = self._fit_scale()
        scores = {}
        for search in outcomes:
            tuning_test_grid = ScoreGrid(final_outcomes[search], "test", scale)
            scores[search] = CandidateScores(
                validation_selected=np.array([run.test for run in validation_selected[search]]),
                test_selected=np.array([run.test for run in test_selected[search]]),
                failure_count=sum(run.status != "ok" for run in validation_selected[search]),
                top_two_tuning_scores=tuning_test_grid.top_scores[:2],
                discretization_margin=search.compute_discretization_margin(final_grids[search]),
            )
        selected_configs = {search: grid.best_config for search, grid in validation_grids.items()}
        return ProtocolResult(scale, selected_configs, scores)

    def _tune_until_converged(
        self, stage: str, outcomes: _Outcomes, split: str, levels: Mapping[Search, SearchLevel]
    ) -> tuple[_Outcomes, dict[Search, ScoreGrid]]:
        """Runs the configs that the searches propose from their `split` scores, until none do."""
        while True:
            scale = self._fit_scale()
            grids = {search: ScoreGrid(runs, split, scale) for search, runs in outcomes.items()}
            proposals = {
                search: search.propose_configs(grid, levels[search])
                for search, grid in grids.items()
            }
            if not any(proposals.values()):
                return outcomes, grids
            new_outcomes = self._run_configs(stage, proposals, self._tuning_seeds)
            outcomes = {search: runs | new_outcomes[search] for search, runs in outcomes.items()}

    def _evaluate_best_configs(
        self, stage: str, grids: Mapping[Search, ScoreGrid]
    ) -> dict[Search, list[Outcome]]:
        best_configs = {search: [grid.best_config] for search, grid in grids.items()}
        outcomes = self._run_configs(stage, best_configs, self._evaluation_seeds)
        return {search: outcomes[search][grid.best_config] for search, grid in grids.items()}

    def _run_configs(
        self, stage: str, configs: Mapping[Search, list[Config]], seeds: range
    ) -> _Outcomes:
        trials = [
            Trial(search.label, config, seed)
            for search in configs
            for config in configs[search]
            for seed in seeds
        ]
        self._outcomes |= zip(trials, self._run_trials(stage, trials), strict=True)
        return {
            search: {
                config: [self._outcomes[Trial(search.label, config, seed)] for seed in seeds]
                for config in configs[search]
            }
            for search in configs
        }

    def _fit_scale(self) -> ScoreScale:
        outcomes = self._outcomes.values()
        initial_scores = [outcome.curve[0] for outcome in outcomes]
        final_scores = [(outcome.validation, outcome.test) for outcome in outcomes]
        return ScoreScale.from_scores(
            self._higher_is_better, self._log_scale, initial_scores, final_scores
        )


def _find_raised_levels(
    result: ProtocolResult,
    pairs: Sequence[tuple[Search, Search]],
    levels: Mapping[Search, SearchLevel],
) -> dict[Search, SearchLevel]:
    """Returns the searches that need a higher level before `result` is final.

    A search is dominated, and needs a fine search, if another has a significant gain over it. The
    expensive global search follows only for a "worse" verdict that survives every fine search.
    """
    fine_levels, global_levels = {}, {}
    for search, other in *pairs, *((second, first) for first, second in pairs):
        arguments = result.scores[other], result.scores[search], result.scale, len(pairs)
        if levels[search] is SearchLevel.LOCAL and compute_gain_lower_bound(*arguments) > 0:
            fine_levels[search] = SearchLevel.FINE
        elif levels[search] is SearchLevel.FINE and compare_scores(*arguments).verdict == "better":
            global_levels[search] = SearchLevel.GLOBAL
    return fine_levels or global_levels
