"""Paired confidence intervals, and the verdict on a candidate against its reference."""

import math
import sys
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

SIGNIFICANCE_LEVEL = 0.05
NO_CLEAR_DIFFERENCE = "no clear difference"
_RELATIVE_TOLERANCE = 1e-5  # About 100 times the machine epsilon of float32.

type FloatArray = NDArray[np.float64]


class ScoreScale(NamedTuple):
    """Converts raw scores to signed scores, which are averaged linearly and better when higher.

    Attributes:
        sign: 1 if a higher raw score is better, otherwise -1.
        is_log: Whether signed scores are base-10 logarithms.
        noise_floor: Raw scores of a smaller magnitude are rounding error.
        zero_replacement: The raw score that replaces 0 on a log scale.
    """

    sign: int
    is_log: bool
    noise_floor: float
    zero_replacement: float

    @classmethod
    def from_scores(
        cls, higher_is_better: bool, is_log: bool, initial_scores: ArrayLike, scores: ArrayLike
    ) -> Self:
        machine_epsilon = np.finfo(jnp.result_type(float)).eps
        noise_floor = float(np.median(np.abs(np.asarray(initial_scores))) * machine_epsilon)
        scores = np.asarray(scores, float)
        min_positive_score = float(np.min(scores, initial=1, where=scores > 0))
        return cls(
            sign=1 if higher_is_better else -1,
            is_log=is_log,
            noise_floor=max(noise_floor, sys.float_info.min),
            zero_replacement=min_positive_score / 10,
        )

    def replace_zeros(self, scores: ArrayLike) -> FloatArray:
        """Returns `scores`, with `zero_replacement` for each 0 if the scale is logarithmic."""
        is_replaced = self.is_log & (np.asarray(scores) == 0)
        return np.asarray(np.where(is_replaced, self.zero_replacement, scores))

    def to_signed(self, scores: ArrayLike) -> FloatArray:
        scores = self.replace_zeros(scores)
        return np.asarray(self.sign * (np.log10(scores) if self.is_log else scores))

    def to_clipped_signed(self, scores: ArrayLike) -> FloatArray:
        """Like `to_signed`, but on a log scale first clips `scores` at `noise_floor`."""
        return self.to_signed(np.maximum(scores, self.noise_floor if self.is_log else -math.inf))

    def from_signed[T: (float, FloatArray)](self, signed_scores: T) -> T:
        scores = self.sign * signed_scores
        return 10**scores if self.is_log else scores

    def compute_rounding_tolerance(self, signed_score: float) -> float:
        """Returns the largest difference from `signed_score` that rounding error can explain."""
        if self.is_log:
            relative_floor = self.noise_floor / self.from_signed(signed_score)
            return math.log10(1 + _RELATIVE_TOLERANCE + relative_floor)
        return _RELATIVE_TOLERANCE * abs(signed_score) + self.noise_floor


class CandidateScores(NamedTuple):
    """The test scores of one tuned candidate.

    Attributes:
        validation_selected: One raw score per evaluation seed, at the validation-selected config.
        test_selected: The same at the test-selected config, if the candidate was retuned.
        failure_count: The number of failed evaluation runs at the validation-selected config.
        top_two_tuning_scores: The signed scores of its two best learning rates on the tuning seeds.
        discretization_margin: Bounds the improvement from learning rates between grid points.
    """

    validation_selected: FloatArray
    test_selected: FloatArray
    failure_count: int
    top_two_tuning_scores: list[float]
    discretization_margin: float


class ComparisonStats(NamedTuple):
    """The public columns of `Comparison.table` that compare a candidate with its reference."""

    gain: float = math.nan
    low: float = math.nan  # `low` and `high` are the adjusted confidence interval.
    high: float = math.nan
    plain_low: float = math.nan  # `plain_low` and `plain_high` are the unadjusted one.
    plain_high: float = math.nan
    verdict: str = "reference"


def compute_gain_lower_bound(
    candidate: CandidateScores, reference: CandidateScores, scale: ScoreScale, comparison_count: int
) -> float:
    """Returns a lower bound on the candidate's gain, without the discretization margin."""
    candidate_scores = scale.to_clipped_signed(candidate.validation_selected)
    validation_selected = scale.to_clipped_signed(reference.validation_selected)
    test_selected = scale.to_clipped_signed(reference.test_selected)
    alpha = SIGNIFICANCE_LEVEL / comparison_count  # Bonferroni correction.
    interval_bounds = [
        _compute_t_interval(candidate_scores - reference_scores, alpha)[0]
        for reference_scores in (validation_selected, test_selected)
    ]
    # The candidate's second-best learning rate must also win, so that no single outlier decides.
    second_best_gain = candidate.top_two_tuning_scores[-1] - reference.top_two_tuning_scores[0]
    rounding_tolerance = max(
        scale.compute_rounding_tolerance(scores.mean())
        for scores in (candidate_scores, validation_selected)
    )
    return min(second_best_gain, *interval_bounds) - rounding_tolerance


def compare_scores(
    candidate: CandidateScores, reference: CandidateScores, scale: ScoreScale, comparison_count: int
) -> ComparisonStats:
    """Returns the mean paired gain of `candidate`, both confidence intervals and the verdict."""
    candidate_scores = scale.to_signed(candidate.validation_selected)
    differences = candidate_scores - scale.to_signed(reference.validation_selected)
    unadjusted_low, unadjusted_high = _compute_t_interval(differences, SIGNIFICANCE_LEVEL)

    min_gain = compute_gain_lower_bound(candidate, reference, scale, comparison_count)
    max_gain = -compute_gain_lower_bound(reference, candidate, scale, comparison_count)
    # Clipping at the noise floor can shrink the bounds, so widen them to the unadjusted interval.
    low = min(min_gain - reference.discretization_margin, unadjusted_low)
    high = max(max_gain + candidate.discretization_margin, unadjusted_high)

    verdict = NO_CLEAR_DIFFERENCE
    if low > 0 and candidate.failure_count <= reference.failure_count:
        verdict = "better"
    elif high < 0 and candidate.failure_count >= reference.failure_count:
        verdict = "worse"
    gain = float(differences.mean())
    return ComparisonStats(gain, low, high, unadjusted_low, unadjusted_high, verdict)


def _compute_t_interval(differences: FloatArray, alpha: float) -> tuple[float, float]:
    """Returns the two-sided Student's t interval for the mean, at confidence `1 - alpha`."""
    sample_count = len(differences)
    if sample_count == 1:
        return -math.inf, math.inf
    mean = float(differences.mean())
    t_quantile = special.stdtrit(sample_count - 1, 1 - alpha / 2)
    half_width = float(t_quantile * differences.std(ddof=1) / math.sqrt(sample_count))
    return mean - half_width, mean + half_width
