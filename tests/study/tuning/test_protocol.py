import math

import numpy as np
import pytest

from tests.study.simulation import (
    SCORE_CURVES,
    STEEP_CURVES,
    measure_verdict_rate,
    simulate_comparison,
)
from tests.study.tasks import compute_parabola


@pytest.mark.parametrize("curve", SCORE_CURVES)
@pytest.mark.parametrize("noise", [0.01, 1.0])
@pytest.mark.parametrize("step", [None, 2.4, 4], ids=["search", "fine grid", "coarse grid"])
def test_protocol_false_positive_rate_is_at_most_5_percent(curve, noise, step):
    learning_rates = step and list(1e-4 * step ** np.arange(math.log(1e5, step)))
    rate = measure_verdict_rate(curve, noise, learning_rates=learning_rates, study_count=100)
    assert rate <= 0.05


@pytest.mark.parametrize("curve", SCORE_CURVES)
def test_protocol_detects_true_gain(curve):
    true_gain = 8 if curve in STEEP_CURVES else 3
    assert measure_verdict_rate(curve, noise=0.3, true_gain=true_gain, study_count=50) >= 0.9


@pytest.mark.parametrize(("outlier_nu", "verdict"), [(0.5, "better"), (1.0, "worse")])
@pytest.mark.parametrize("learning_rates", [None, [0.005, 0.0071, 0.01, 0.0141, 0.02]])
def test_protocol_requires_gain_at_more_than_one_learning_rate(outlier_nu, verdict, learning_rates):
    def get_verdict(width):
        def compute_score(nu, learning_rate, seed):
            is_outlier = nu == outlier_nu and abs(math.log2(learning_rate / 0.01)) < width
            return [compute_parabola(learning_rate) + 5 * is_outlier] * 2

        return simulate_comparison(compute_score, [0.5], learning_rates=learning_rates).verdict[0.5]

    assert [get_verdict(0.1), get_verdict(0.6)] == ["no clear difference", verdict]


@pytest.mark.parametrize(("gain", "verdict"), [(0, "no clear difference"), (1, "better")])
def test_protocol_retunes_dominated_candidate_but_reports_validation_selected_config(gain, verdict):
    def compute_score(nu, learning_rate, seed):  # Only nu=1 has a misleading validation score.
        test_optimum = 0.01 if nu == 0.5 else 0.3
        test_score = compute_parabola(learning_rate, test_optimum) + gain * (nu == 0.5)
        return compute_parabola(learning_rate), test_score

    result = simulate_comparison(compute_score, [0.5])
    assert (result.selected_learning_rates[1], result.verdict[0.5]) == (0.01, verdict)
    assert np.abs(np.log2(np.divide(result.tried_learning_rates[1], 0.3))).min() < 0.13


def test_protocol_accepts_gain_at_exactly_two_learning_rates():
    def compute_score(nu, learning_rate, seed):  # Models a feature count.
        if nu == 1:
            return [compute_parabola(learning_rate)] * 2
        feature_count = round(learning_rate * 500)
        return [{5: 2, 6: 1}.get(feature_count, -abs(feature_count - 5))] * 2

    assert simulate_comparison(compute_score, [0.5]).verdict[0.5] == "better"


def test_protocol_computes_discretization_margin_on_test_selected_grid():
    def compute_score(nu, learning_rate, seed):
        """nu=1 has a flat validation score, and a test score that drops by 2 per grid point."""
        octave = math.log2(learning_rate / 0.01)
        validation = -0.01 * octave**2
        return validation, (1 + validation if nu == 0.5 else -8 * abs(octave))

    result = simulate_comparison(compute_score, [0.5])
    assert result.discretization_margins[1] == pytest.approx(2, rel=1e-3)
    assert result.verdict[0.5] == "no clear difference"
