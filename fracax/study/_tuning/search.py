"""Adaptive search over the learning rate, with coordinate search over other hyperparameters."""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence

from fracax.study._trial import Config, Grids, count_configs, expand_grids, make_config
from fracax.study._tuning.score_grid import ScoreGrid, set_learning_rate

# Every proposed learning rate lies on the lattice typical_learning_rate * 2 ** (index / 4).
_INDICES_PER_OCTAVE = 4
_COARSE_RATIO = 4  # The ratio between adjacent learning rates before refinement.
_COARSE_STRIDE = 8  # The same spacing in lattice indices.
_MAX_EXTENSION_RATIO = _COARSE_RATIO**6  # The search range beyond the initial learning rates.
_MAX_BOUNDED_RATIO = 4.4  # A wider gap between learning rates can contain an entire optimum.
_DUPLICATE_RATIO = 1.05  # Learning rates within this ratio count as equal.
_REFINEMENT_RATIOS = 1.25, 1.45  # The target spacing for the best and second-best base config.
# Approximate sizes of two phases, used only to estimate the number of runs.
_FINE_SEARCH_CONFIG_COUNT = 20
_RANGE_SCAN_CONFIG_COUNT = 10

# With more untried base configs than this, a candidate is never declared worse.
MAX_UNTRIED_BASE_CONFIGS = 64


class SearchLevel(enum.IntEnum):
    """Selects the phases of a search. Each level includes the lower ones."""

    LOCAL = enum.auto()
    FINE = enum.auto()  # For a dominated candidate.
    GLOBAL = enum.auto()  # For a candidate that would otherwise be declared worse.


class Search:
    """The search of one candidate at one order. Its proposals depend only on a `ScoreGrid`.

    Attributes:
        label: The candidate's label.
        grids: The values of each hyperparameter other than the learning rate.
        initial_learning_rates: The learning rates at which each base config starts.
    """

    def __init__(
        self,
        label: str,
        grids: Grids,
        initial_learning_rates: Sequence[float] | None,
        typical_learning_rate: float,
        is_adaptive: bool,
    ) -> None:
        self.label = label
        self.grids = grids
        self._typical_learning_rate = typical_learning_rate
        self._is_adaptive = is_adaptive
        self.initial_learning_rates = initial_learning_rates or [
            self._to_learning_rate(index) for index in (-_COARSE_STRIDE, 0, _COARSE_STRIDE)
        ]

    def get_initial_configs(self) -> list[Config]:
        """Returns each grid's median value or, if the search is not adaptive, the full product."""
        medians = {name: [values[(len(values) - 1) // 2]] for name, values in self.grids.items()}
        base_configs = expand_grids(medians if self._is_adaptive else self.grids)
        return self._add_initial_learning_rates(base_configs)

    def estimate_config_count(self) -> tuple[int, int]:
        """Returns the approximate number of configs at the lowest and the highest level."""
        learning_rate_count = len(self.initial_learning_rates)
        if not self._is_adaptive:
            config_count = learning_rate_count * count_configs(self.grids)
            return config_count, config_count
        base_config_count = 1 + sum(len(values) - 1 for values in self.grids.values())
        refinement_count = 6 if base_config_count == 1 else 10
        min_count = base_config_count * learning_rate_count + refinement_count
        untried_count = min(count_configs(self.grids) - base_config_count, MAX_UNTRIED_BASE_CONFIGS)
        global_count = _RANGE_SCAN_CONFIG_COUNT + untried_count * learning_rate_count
        return min_count, 2 * min_count + _FINE_SEARCH_CONFIG_COUNT + global_count

    def propose_configs(self, grid: ScoreGrid, level: SearchLevel) -> list[Config]:
        """Returns the missing configs of the first incomplete phase; none after convergence."""
        if not self._is_adaptive:
            return []
        return next(filter(None, self._iterate_phases(grid, level)), [])

    def compute_discretization_margin(self, grid: ScoreGrid) -> float:
        """Bounds how much a config between the grid points could exceed the best score."""
        if count_configs(self.grids) - len(grid.scores) > MAX_UNTRIED_BASE_CONFIGS:
            return math.inf
        base_config = grid.ranking[0]
        best_learning_rate = grid.get_best_learning_rate(base_config)
        ratios = [
            _compute_ratio(learning_rate, best_learning_rate)
            for learning_rate in grid.get_adjacent_learning_rates(base_config)
        ]
        is_on_boundary = len(ratios) < 2
        # Only an adaptive search covers enough of the range to show that every learning rate fails.
        is_inconclusive = grid.has_best_failed and not self._is_adaptive
        if is_on_boundary or is_inconclusive or max(ratios) > _MAX_BOUNDED_RATIO:
            return math.inf
        # If the score is concave in log(learning_rate) on an evenly spaced grid, its maximum
        # exceeds the best grid score by at most the gap between the best and the third best.
        best_score, _, third_best_score, *_ = grid.top_scores
        spacing_correction = math.log(max(ratios)) / math.log(min(ratios))
        # A score that is linear in the learning rate until it diverges needs this larger multiple.
        convexity_correction = max(1, max(ratios) ** 2 / (max(ratios) + 1))
        return (best_score - third_best_score) * spacing_correction * convexity_correction

    def _iterate_phases(self, grid: ScoreGrid, level: SearchLevel) -> Iterator[list[Config]]:
        """Yields the missing configs of each phase, in order of priority."""
        yield self._propose_range_extension(grid)
        for name in sorted(self.grids, key=lambda name: len(self.grids[name])):
            yield self._propose_coordinate_step(grid, name)
        yield self._propose_refinement(grid)
        if level >= SearchLevel.FINE:
            yield self._propose_fine_search(grid)
        if level >= SearchLevel.GLOBAL:
            yield self._propose_untried_base_configs(grid, expand_grids(self.grids))
            yield self._propose_range_scan(grid)

    def _propose_range_extension(self, grid: ScoreGrid) -> list[Config]:
        """Extends each boundary that ties for the best score, or both if the best config failed."""
        configs = []
        for base_config, scores in grid.scores.items():
            extendable = (
                scores if grid.has_best_failed else grid.get_tied_learning_rates(base_config)
            )
            learning_rates = []
            if min(scores) in extendable:
                learning_rates.append(min(scores) / _COARSE_RATIO)
            if max(scores) in extendable:
                learning_rates.append(max(scores) * _COARSE_RATIO)
            configs += self._select_new_configs(grid, base_config, learning_rates)
        return configs

    def _propose_coordinate_step(self, grid: ScoreGrid, name: str) -> list[Config]:
        """Varies the hyperparameter `name` in the best base config."""
        best_values = dict(grid.ranking[0])
        base_configs = (make_config(best_values | {name: value}) for value in self.grids[name])
        return self._propose_untried_base_configs(grid, base_configs)

    def _propose_untried_base_configs(
        self, grid: ScoreGrid, base_configs: Iterable[Config]
    ) -> list[Config]:
        untried_configs = (config for config in base_configs if config not in grid.scores)
        return self._add_initial_learning_rates(untried_configs)

    def _propose_refinement(self, grid: ScoreGrid) -> list[Config]:
        """Bisects, in log space, the gaps around the best learning rate of the top base configs."""
        configs = []
        for base_config, target_ratio in zip(grid.ranking, _REFINEMENT_RATIOS, strict=False):
            best_learning_rate = grid.get_best_learning_rate(base_config)
            midpoints = [
                math.sqrt(neighbor * best_learning_rate)
                for neighbor in grid.get_adjacent_learning_rates(base_config)
                if _compute_ratio(neighbor, best_learning_rate) > target_ratio
            ]
            configs += self._select_new_configs(grid, base_config, midpoints)
        return configs

    def _propose_fine_search(self, grid: ScoreGrid) -> list[Config]:
        """Samples densely around the best learning rate, and above it until training fails."""
        base_config = grid.ranking[0]
        best_index = self._to_index(grid.get_best_learning_rate(base_config))
        # Ratio 2 ** (1 / 4), from half to twice the best learning rate.
        near_indices = range(best_index - _INDICES_PER_OCTAVE, best_index + _INDICES_PER_OCTAVE + 1)
        # Ratio 2 ** (1 / 2), from a quarter of the best learning rate to 4 times the highest
        # successful one, because a better optimum often lies just below the point of divergence.
        max_successful_index = max(
            [best_index, *map(self._to_index, grid.successful_learning_rates)]
        )
        first_index = best_index // 2 * 2 - _COARSE_STRIDE
        wide_indices = range(first_index, max_successful_index + _COARSE_STRIDE + 1, 2)
        learning_rates = map(self._to_learning_rate, [*near_indices, *wide_indices])
        return self._select_new_configs(grid, base_config, learning_rates)

    def _propose_range_scan(self, grid: ScoreGrid) -> list[Config]:
        """Covers the whole search range of the best base config at the coarse spacing."""
        first_index = self._to_index(min(self.initial_learning_rates) / _MAX_EXTENSION_RATIO)
        last_index = self._to_index(max(self.initial_learning_rates) * _MAX_EXTENSION_RATIO)
        indices = range(first_index, last_index + 1, _COARSE_STRIDE)
        return self._select_new_configs(grid, grid.ranking[0], map(self._to_learning_rate, indices))

    def _add_initial_learning_rates(self, base_configs: Iterable[Config]) -> list[Config]:
        return [
            set_learning_rate(base_config, learning_rate)
            for base_config in base_configs
            for learning_rate in self.initial_learning_rates
        ]

    def _select_new_configs(
        self, grid: ScoreGrid, base_config: Config, learning_rates: Iterable[float]
    ) -> list[Config]:
        """Rounds `learning_rates` to the lattice, and drops duplicates and those out of range."""
        lower_limit = min(self.initial_learning_rates) / _MAX_EXTENSION_RATIO / _DUPLICATE_RATIO
        upper_limit = max(self.initial_learning_rates) * _MAX_EXTENSION_RATIO * _DUPLICATE_RATIO
        configs = []
        for index in sorted(set(map(self._to_index, learning_rates))):
            learning_rate = self._to_learning_rate(index)
            is_duplicate = any(
                _compute_ratio(learning_rate, existing) <= _DUPLICATE_RATIO
                for existing in grid.scores[base_config]
            )
            if lower_limit < learning_rate < upper_limit and not is_duplicate:
                configs.append(set_learning_rate(base_config, learning_rate))
        return configs

    def _to_index(self, learning_rate: float) -> int:
        return round(_INDICES_PER_OCTAVE * math.log2(learning_rate / self._typical_learning_rate))

    def _to_learning_rate(self, index: int) -> float:
        learning_rate = self._typical_learning_rate * 2 ** (index / _INDICES_PER_OCTAVE)
        return float(f"{learning_rate:.6g}")


def _compute_ratio(first: float, second: float) -> float:
    """Returns the larger value divided by the smaller."""
    return max(first / second, second / first)
