import numpy as np
import pytest
from scipy import stats

from fracax.study._tuning.statistics import CandidateScores, ScoreScale, compare_scores

EXACT_SCALE = ScoreScale(1, False, 0.0, 0.0)


def test_compare_scores_widens_worst_paired_t_interval_by_margins():
    candidate, reference = np.random.default_rng(0).normal(size=(2, 8))
    result = compare_scores(
        CandidateScores(candidate, candidate + 2, 0, [9, 9], 0.25),
        CandidateScores(reference, reference + 1, 0, [9, 9], 0.5),
        EXACT_SCALE,
        comparison_count=5,
    )
    t_test = stats.ttest_rel(candidate, reference)
    (low, high), unadjusted = t_test.confidence_interval(0.99), t_test.confidence_interval(0.95)
    expected = (candidate - reference).mean(), low - 1 - 0.5, high + 2 + 0.25, *unadjusted
    assert result[:5] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("gain", "failed", "verdict"),
    [(1, 0, "better"), (1, 1, "better"), (1, 2, "no clear"), (-1, 1, "worse"), (-1, 0, "no clear")],
)
def test_compare_scores_denies_win_to_candidate_with_more_failures(gain, failed, verdict):
    candidate = CandidateScores(*np.full((2, 4), gain), failed, [gain] * 2, 0)
    reference = CandidateScores(*np.zeros((2, 4)), 1, [0, 0], 0)
    assert compare_scores(candidate, reference, EXACT_SCALE, 1).verdict.startswith(verdict)


def test_compare_scores_bounds_gain_by_second_best_against_reference_best():
    candidate = CandidateScores(*np.full((2, 4), 10.0), 0, [9, 4], 0)
    reference = CandidateScores(*np.zeros((2, 4)), 0, [3, -5], 0)
    assert compare_scores(candidate, reference, EXACT_SCALE, 1).low == pytest.approx(
        4 - 3, abs=1e-3
    )
