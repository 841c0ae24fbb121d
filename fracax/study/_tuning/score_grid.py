"""The mean scores of one candidate over the configs that it has run, and the best of those."""

from collections.abc import Mapping, Sequence

from fracax.study._trial import Config, Outcome, make_config
from fracax.study._tuning.statistics import ScoreScale


def set_learning_rate(base_config: Config, learning_rate: float) -> Config:
    return make_config(dict(base_config) | {"learning_rate": learning_rate})


class ScoreGrid:
    """Mean signed scores on one split. A base config is a config without `learning_rate`.

    Attributes:
        scores: The signed score, averaged over seeds, by base config and learning rate.
        successful_learning_rates: The learning rates at which any run has status "ok".
        ranking: The base configs by descending best score. Ties keep the order of evaluation.
        top_scores: The scores of the first base config in `ranking`, in descending order.
        best_config: That base config with its best learning rate.
        has_best_failed: Whether no run at the learning rate of `best_config` has status "ok".
    """

    def __init__(
        self, outcomes: Mapping[Config, Sequence[Outcome]], split: str, scale: ScoreScale
    ) -> None:
        self._scale = scale
        self.scores: dict[Config, dict[float, float]] = {}
        self.successful_learning_rates: set[float] = set()
        for config, seed_outcomes in outcomes.items():
            values = dict(config)
            learning_rate = float(values.pop("learning_rate"))
            raw_scores = [getattr(outcome, split) for outcome in seed_outcomes]
            mean_score = float(scale.to_clipped_signed(raw_scores).mean())
            self.scores.setdefault(make_config(values), {})[learning_rate] = mean_score
            if any(outcome.status == "ok" for outcome in seed_outcomes):
                self.successful_learning_rates.add(learning_rate)

        best_scores = {config: max(scores.values()) for config, scores in self.scores.items()}
        tie_threshold = self._compute_tie_threshold(max(best_scores.values()))
        self.ranking = sorted(
            best_scores, key=lambda config: -min(best_scores[config], tie_threshold)
        )
        best_base_config = self.ranking[0]
        best_learning_rate = self.get_best_learning_rate(best_base_config)
        self.top_scores = sorted(self.scores[best_base_config].values(), reverse=True)
        self.best_config = set_learning_rate(best_base_config, best_learning_rate)
        self.has_best_failed = best_learning_rate not in self.successful_learning_rates

    def get_tied_learning_rates(self, base_config: Config) -> list[float]:
        """Returns the learning rates within rounding error of the best score, ascending."""
        scores = self.scores[base_config]
        tie_threshold = self._compute_tie_threshold(max(scores.values()))
        return sorted(rate for rate, score in scores.items() if score >= tie_threshold)

    def get_best_learning_rate(self, base_config: Config) -> float:
        """Returns the median of the tied learning rates, which is furthest from worse ones."""
        tied_learning_rates = self.get_tied_learning_rates(base_config)
        return tied_learning_rates[len(tied_learning_rates) // 2]

    def get_adjacent_learning_rates(self, base_config: Config) -> list[float]:
        """Returns the grid neighbors of the best learning rate: two, or fewer on the boundary."""
        learning_rates = sorted(self.scores[base_config])
        best_index = learning_rates.index(self.get_best_learning_rate(base_config))
        lower, higher = learning_rates[:best_index], learning_rates[best_index + 1 :]
        return lower[-1:] + higher[:1]

    def _compute_tie_threshold(self, signed_score: float) -> float:
        return signed_score - self._scale.compute_rounding_tolerance(signed_score)
