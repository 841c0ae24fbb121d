import math

import numpy as np
import pytest

from tests.study.simulation import SCORE_CURVES, simulate_comparison
from tests.study.tasks import compute_parabola


def test_fine_search_finds_narrow_optimum_of_reference():
    def compute_score(nu, learning_rate, seed):
        octave_offset = math.log2(learning_rate / 0.01) - 1.5 * (nu == 1)
        return [5 if abs(octave_offset) < 0.3 else compute_parabola(learning_rate)] * 2

    result = simulate_comparison(compute_score, [0.5])
    assert result.verdict[0.5] == "no clear difference"
    assert math.log2(result.selected_learning_rates[1] / 0.01) == pytest.approx(1.5, abs=0.3)


def test_fine_search_finds_optimum_at_end_of_plateau():
    def compute_score(nu, learning_rate, seed):
        octave_offset = math.log2(learning_rate / 0.01) - 5 * (nu == 1)
        if octave_offset > 0.7:
            return [-30] * 2
        return [-10 + 5 * (octave_offset > -0.7) - 0.01 * abs(octave_offset + 4)] * 2

    assert simulate_comparison(compute_score, [0.5]).verdict[0.5] == "no clear difference"


def test_search_selects_by_mean_over_seeds():
    def compute_score(nu, learning_rate, seed):
        seed_effect = (5 if seed == 0 else -5) * (learning_rate == 0.04)
        return [compute_parabola(learning_rate) + seed_effect] * 2

    assert simulate_comparison(compute_score, []).selected_learning_rates[1] == 0.01


def test_search_and_verdict_are_invariant_to_rounding_error():
    def simulate_with_noise(noise_seed):
        rng = np.random.default_rng(noise_seed)

        def compute_score(nu, learning_rate, seed):
            plateau_score = -10 + 2e-6 * rng.random() + 2e-5 * (nu == 0.5)
            return [plateau_score if 1e-3 < learning_rate < 1 else -15] * 2

        result = simulate_comparison(compute_score, [0.5])
        return result.tried_learning_rates, result.verdict[0.5]

    learning_rates, verdict = simulate_with_noise(0)
    assert all(simulate_with_noise(seed) == (learning_rates, verdict) for seed in (1, 2, 3))
    assert verdict == "no clear difference"
    assert learning_rates[1][0] < 1e-3 < 1 < learning_rates[1][-1]


@pytest.mark.parametrize("optimum", [1e-4, 0.03, 30])
def test_search_extends_range_to_reach_optimum(optimum):
    result = simulate_comparison(
        lambda nu, learning_rate, seed: [-abs(math.log2(learning_rate / optimum))] * 2, []
    )
    octave_error = abs(math.log2(result.selected_learning_rates[1] / optimum))
    assert octave_error <= 0.25
    assert octave_error <= result.discretization_margins[1] < 1


def test_search_extends_both_boundaries_on_failure_and_stops_at_range_limit():
    def get_tried_learning_rates(compute_score):
        return simulate_comparison(
            lambda nu, learning_rate, seed: [compute_score(learning_rate)] * 2, []
        ).tried_learning_rates[1]

    def compute_score_failing_below_2(learning_rate):
        return -20 - abs(compute_parabola(learning_rate)) if learning_rate < 2 else -learning_rate

    assert get_tried_learning_rates(compute_score_failing_below_2)[-1] > 2
    unbounded_search = get_tried_learning_rates(math.log)
    assert unbounded_search[-1] == pytest.approx(0.04 * 4**6)


def compute_score_near_divergence(nu, learning_rate, seed):
    """High learning rates get the initial score. Medium ones score worse, except on seed 0."""
    if 3e-4 < learning_rate < 0.1:
        return [-10 if seed == 0 and learning_rate < 1e-3 else -100] * 2
    return [-20 if learning_rate >= 0.1 else -abs(math.log2(learning_rate / 1e-4))] * 2


def test_search_leaves_failing_learning_rate_despite_one_successful_seed():
    result = simulate_comparison(compute_score_near_divergence, [])
    assert result.selected_learning_rates[1] == pytest.approx(1e-4, rel=0.2)


def test_discretization_margin_is_infinite_if_best_of_fixed_grid_failed():
    result = simulate_comparison(
        compute_score_near_divergence, [], learning_rates=[0.0006, 0.04, 0.16, 0.32, 0.64]
    )
    assert (result.selected_learning_rates[1], result.discretization_margins[1]) == (0.32, math.inf)


def test_discretization_margin_is_infinite_on_coarse_grid():
    result = simulate_comparison(
        lambda nu, learning_rate, seed: [-abs(math.log(learning_rate))] * 2,
        [],
        learning_rates=[0.1, 1, 10],
    )
    assert (result.selected_learning_rates[1], result.discretization_margins[1]) == (1, math.inf)


@pytest.mark.parametrize("optimum", 0.01 * 2 ** np.linspace(0.1, 1.9, 7))
@pytest.mark.parametrize("curve", ["sharp", "cliff", "convex cliff"])
def test_discretization_margin_bounds_gap_to_true_optimum(curve, optimum):
    def compute_true_score(learning_rate):
        return SCORE_CURVES[curve](math.log2(learning_rate / optimum))

    learning_rates = list(0.01 * 4.0 ** np.arange(-3, 3))
    result = simulate_comparison(
        lambda nu, learning_rate, seed: [compute_true_score(learning_rate)] * 2,
        [],
        learning_rates=learning_rates,
    )
    selected_score = compute_true_score(result.selected_learning_rates[1])
    assert selected_score + result.discretization_margins[1] >= compute_true_score(optimum)


def test_fine_search_starts_at_quarter_of_best_learning_rate():
    def compute_score(nu, learning_rate, seed):
        # nu=1 has a narrow optimum 1.5 octaves below its local one, between the coarse points.
        octave_offset = math.log2(learning_rate / 0.01) + 1.5 * (nu == 1)
        return [5 if abs(octave_offset) < 0.3 else compute_parabola(learning_rate)] * 2

    result = simulate_comparison(compute_score, [0.5])
    assert result.verdict[0.5] == "no clear difference"
    assert math.log2(result.selected_learning_rates[1] / 0.01) == pytest.approx(-1.5, abs=0.3)


@pytest.mark.parametrize("octaves", [-13, -7, 7, 13])
def test_global_search_finds_distant_optimum_before_worse_verdict(octaves):
    def compute_score(nu, learning_rate, seed):
        """Both orders reach 5. For nu=1, collapsed runs separate that from a local optimum of 0."""
        octave = math.log2(learning_rate / 0.01)
        global_score = 5 - 2 * (octave - octaves * (nu == 1)) ** 2
        return [max(global_score, -6 * octave**2, -30)] * 2

    result = simulate_comparison(compute_score, [0.5])
    assert result.verdict[0.5] == "no clear difference"
    assert math.log2(result.selected_learning_rates[1] / 0.01) == pytest.approx(octaves, abs=0.3)


@pytest.mark.parametrize(("gain", "verdict"), [(0.5, "no clear difference"), (5, "better")])
def test_global_search_runs_only_for_candidate_declared_worse(gain, verdict):
    def compute_score(nu, learning_rate, seed):
        """nu=1 is dominated at both gains, but its discretization margin is between them."""
        octave = math.log2(learning_rate / 0.01)
        return [gain - 0.01 * octave**2 if nu == 0.5 else -10 * abs(octave)] * 2

    result = simulate_comparison(compute_score, [0.5])
    assert result.verdict[0.5] == verdict
    winner_octaves, loser_octaves = (
        set(np.log2(np.divide(result.tried_learning_rates[nu], 0.01)).round(2)) for nu in (0.5, 1)
    )
    assert {-1.5, 1.5} <= loser_octaves  # The fine search has run.
    assert (min(winner_octaves), max(winner_octaves)) == (-2, 2)
    if verdict == "better":
        assert set(range(-14, 15, 2)) <= loser_octaves
    else:
        assert -2 <= min(loser_octaves) < max(loser_octaves) <= 4
