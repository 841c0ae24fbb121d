import math
import re

import jax
import numpy as np
import optax
import pytest
from scipy import stats

from fracax import study
from tests.study.tasks import (
    build_tagged_optimizer,
    compute_parabola,
    compute_rastrigin_loss,
    get_known_gain_comparison,
    make_minimization_task,
    make_quadratic_task,
    make_scripted_task,
    make_two_gaussians_task,
)


def test_compare_gives_no_verdict_for_rescaled_learning_rate_on_multimodal_loss():
    rescaled = {"adam": lambda learning_rate, nu: optax.adam(learning_rate * 2.0 ** (nu - 1))}
    table = study.compare(
        make_minimization_task(compute_rastrigin_loss, [3.3, -2.6]), rescaled, progress=False
    ).table
    assert set(table.verdict) == {"reference", "no clear difference"}


def test_compare_gives_no_verdict_for_rescaled_sgd_with_tied_validation_scores():
    rescaled = {"sgd": lambda learning_rate, nu: optax.sgd(learning_rate * 10 ** (2 * nu - 2))}
    task = make_two_gaussians_task(np.random.default_rng(0), validation_size=30)
    table = study.compare(task, rescaled, [0.5, 1.5], progress=False).table
    assert (table.plain_low > 0).any() or (table.plain_high < 0).any()
    assert set(table.verdict) == {"reference", "no clear difference"}


def test_compare_ranks_perfect_candidate_above_frozen_one():
    task = make_two_gaussians_task(np.random.default_rng(0), validation_size=100, distance=4)
    baselines = {"frozen": lambda learning_rate: optax.set_to_zero(), "sgd": "sgd"}
    result = study.compare(task, baselines=baselines, seeds=3, progress=False)
    assert result.against("frozen").verdict.tolist() == ["reference", "better"]
    assert result.verdict.splitlines()[:2] == [
        "The best is sgd: better than frozen.",
        "Of 3 evaluation runs, these diverged or collapsed: 3 for frozen.",
    ]


@pytest.mark.parametrize("log_scale", [False, True])
def test_compare_intervals_match_scipy_with_bonferroni_correction(log_scale):
    """The score is constant around the best learning rate, so the margin is 0."""

    def compute_score(learning_rate, tag, noise, split):
        return (1 if 0.002 < learning_rate < 0.05 else 5) * math.exp(0.3 * noise[round(2 * tag)])

    baselines = {
        "a": build_tagged_optimizer,
        "b": lambda learning_rate: build_tagged_optimizer(learning_rate, 3.5),
    }
    task = make_scripted_task(compute_score, log_scale=log_scale)
    result = study.compare(
        task,
        {"f": build_tagged_optimizer},
        [0.5, 1.5],
        baselines=baselines,
        seeds=5,
        progress=False,
    )
    noise = np.array([jax.random.normal(jax.random.key(seed), (8,)) for seed in range(1, 6)], float)
    scores = np.exp(0.3 * noise[:, [1, 2, 3, 6, 7]]).T  # f at 0.5, 1 and 1.5, then a and b
    values = np.log10(scores) if log_scale else scores
    means = stats.gmean(scores, axis=1) if log_scale else scores.mean(axis=1)
    np.testing.assert_allclose(result.table.test, means, rtol=1e-6)
    np.testing.assert_allclose(result.table.spread, values.std(axis=1, ddof=1), rtol=1e-6)
    comparisons = 2 + 3 * 2 + 1
    for against, reference, rows in (None, 1, [0, 2]), ("a", 3, [0, 1, 2, 4]), ("b", 4, [0, 3]):
        for row in rows:
            t_test = stats.ttest_rel(values[reference], values[row])
            expected = [
                *t_test.confidence_interval(1 - 0.05 / comparisons),
                *t_test.confidence_interval(),
            ]
            actual = result.against(against).loc[row, ["low", "high", "plain_low", "plain_high"]]
            np.testing.assert_allclose(actual.tolist(), expected, atol=1e-4)
    assert result.table.verdict[3:].tolist() == ["baseline"] * 2
    assert result.against("a").verdict[3] == "reference"
    with pytest.raises(ValueError, match=r"baseline='c' is not one of.*\['a', 'b'\]"):
        result.against("c")


def test_compare_tunes_on_validation_split_and_disjoint_seeds():
    def compute_score(learning_rate, tag, noise, split):
        best_rate, best_tag = (0.08, 5) if split == "validation" else (0.00125, 3)
        return 1 + 0.1 * math.log2(learning_rate / best_rate) ** 2 + abs(tag - best_tag)

    candidate = study.Contender(build_tagged_optimizer, {"shift": [0.0, 2.0, 4.0]})
    result = study.compare(
        make_scripted_task(compute_score),
        {"f": candidate},
        [1],
        baselines={"b": candidate},
        seeds=6,
        progress=False,
    )
    assert result.table[["learning_rate", "shift"]].values.tolist() == [[0.08, 4], [0.08, 2]]
    assert result.table.test.tolist() == pytest.approx([1 + 3.6 + 2] * 2)
    seeds = result.runs.groupby("stage").seed.unique().map(set)
    assert (seeds["tune"], seeds["confirm"]) == ({0, 1}, set(range(2, 8)))


def test_compare_searches_dominated_baseline_up_to_highest_successful_learning_rate():
    def compute_score(learning_rate, tag, noise, split):  # The baseline has a distant minimum.
        octave_distance = abs(math.log2(learning_rate / 2.56))
        if tag != 3 or octave_distance < 1.5:
            return 1 + octave_distance
        return 9 + 0.1 * abs(math.log2(learning_rate / 0.01))

    result = study.compare(
        make_scripted_task(compute_score),
        {"f": build_tagged_optimizer},
        [1],
        baselines={"b": build_tagged_optimizer},
        progress=False,
    )
    assert result.table.learning_rate.tolist() == [2.56, 2.56]


def test_compare_withholds_win_after_failed_evaluation_run():
    def compute_score(learning_rate, tag, noise, split):  # nu=0.5 collapses on seed 5.
        is_failing_seed = noise[0] == float(jax.random.normal(jax.random.key(5), (8,))[0])
        if tag == 0.5 and split == "validation" and is_failing_seed:
            return 50.0
        return 1 + tag - 0.1 * compute_parabola(learning_rate)

    def get_verdict(threshold):
        table = study.compare(
            make_scripted_task(compute_score, baseline=threshold),
            {"f": build_tagged_optimizer},
            [0.5],
            progress=False,
        ).table
        return table.verdict[0], table.failed[0], table.low[0] > 0

    assert [get_verdict(60), get_verdict(40)] == [
        ("better", 0, True),
        ("no clear difference", 1, True),
    ]


def test_compare_gives_no_verdict_below_noise_floor():
    def compute_score(learning_rate, tag, noise, split):
        return 10 ** (-12 + tag) if 0.002 < learning_rate < 0.05 else 1.0

    for log_scale in False, True:
        task = make_scripted_task(compute_score, log_scale=log_scale)
        result = study.compare(task, {"f": build_tagged_optimizer}, [0.5], seeds=3, progress=False)
        table = result.table
        assert table.verdict[0] == "no clear difference"
        assert "Scores under 1e-05 may be rounding error" in result.verdict
        assert table.gain[0] == pytest.approx(0.5 if log_scale else 1e-11 - 10**-11.5, 1e-6, 0)
        np.testing.assert_allclose(table.test, [10**-11.5, 1e-11])


def test_compare_treats_lower_loss_as_positive_gain():
    comparison = get_known_gain_comparison()
    table = comparison.table
    assert table.verdict.tolist() == ["better", "reference", "worse", "baseline"]
    assert table.gain[0] == pytest.approx(table.test[1] - table.test[0])
    assert comparison.verdict.splitlines() == [
        "$x_%: better than nu = 1 at nu = 0.5; worse at nu = 1.5.",
        "The best fractional optimizer is $x_% (nu=0.5): better than =1+1.",
    ]


def test_compare_without_search_uses_only_given_learning_rates():
    result = study.compare(
        make_quadratic_task(), "fsgd", [0.5], [0.01, 0.02], search=False, progress=False
    )
    assert set(result.runs.learning_rate) == {0.01, 0.02}
    assert (result.table.low[0], result.table.high[0]) == (-math.inf, math.inf)
    assert "boundary of its grid" in result.verdict


def test_compare_refines_second_best_base_config():
    def compute_score(learning_rate, tag, noise, split):  # The optimum is between grid points.
        if tag == 1:
            return 2 - compute_parabola(learning_rate)
        return 1.9 - 3 * compute_parabola(learning_rate, 0.02)

    candidate = study.Contender(build_tagged_optimizer, {"shift": [0.0, 1.0]})
    table = study.compare(
        make_scripted_task(compute_score), {"f": candidate}, [1], seeds=2, progress=False
    ).table
    assert table[["learning_rate", "shift"]].values.tolist() == [[0.02, 1]]


def test_pairwise_baseline_comparison_is_antisymmetric():
    baselines = {
        "a": build_tagged_optimizer,
        "b": lambda learning_rate: build_tagged_optimizer(learning_rate, 5.0),
    }
    task = make_scripted_task(
        lambda learning_rate, tag, noise, split: tag - compute_parabola(learning_rate)
    )
    result = study.compare(
        task, {"f": build_tagged_optimizer}, [1], baselines=baselines, seeds=2, progress=False
    )
    assert result.against("a").verdict.tolist() == ["better", "reference", "worse"]
    assert result.against("b").verdict.tolist() == ["better", "better", "reference"]


def test_compare_counts_failures_at_validation_selected_config():
    def compute_score(learning_rate, tag, noise, split):  # The test optimum collapses.
        if split == "validation":
            return 1 - compute_parabola(learning_rate) + 200 * (learning_rate > 0.03)
        return tag - compute_parabola(learning_rate, 0.08) + 3

    result = study.compare(
        make_scripted_task(compute_score),
        {"f": build_tagged_optimizer},
        [0.5],
        seeds=3,
        progress=False,
    )
    evaluation_runs = (
        result.runs.query("nu == 1 and seed > 0").groupby("learning_rate").status.unique()
    )
    assert evaluation_runs.map(list).to_dict() == {0.01: ["ok"], 0.08: ["collapsed"]}
    assert result.table.failed.tolist() == [0, 0]


def test_compare_centers_initial_grid_on_typical_rate():
    task = make_scripted_task(lambda learning_rate, tag, noise, split: 1.0)
    baselines = {
        "a": study.Contender(build_tagged_optimizer, {}, 0.5),
        "b": study.Contender(build_tagged_optimizer, {}, 0.002),
    }
    runs = study.compare(task, baselines=baselines, search=False, seeds=1, progress=False).runs
    learning_rates = runs.groupby("optimizer").learning_rate.unique().map(list).to_dict()
    assert learning_rates == {"a": [0.125, 0.5, 2], "b": [0.0005, 0.002, 0.008]}


def test_compare_finds_optimum_from_any_typical_rate():
    task = make_scripted_task(
        lambda learning_rate, tag, noise, split: 1 - compute_parabola(learning_rate, 0.7)
    )
    baselines = {
        "a": study.Contender(build_tagged_optimizer, {}, 0.003),
        "b": study.Contender(build_tagged_optimizer, {}, 40),
    }
    table = study.compare(task, baselines=baselines, seeds=1, progress=False).table
    assert abs(np.log2(table.learning_rate / 0.7)).max() < 0.25


def test_compare_uses_coordinate_search_and_skips_eps_at_nu_1():
    def build_with_three_hyperparameters(learning_rate, nu, a, b, caputo_eps):
        return build_tagged_optimizer(
            learning_rate, abs(a - 4) + abs(b) + (nu != 1) * (1 - caputo_eps)
        )

    values = {"a": np.arange(5.0), "b": np.arange(6.0), "caputo_eps": [0.1, 0.5, 1.0]}
    task = make_scripted_task(
        lambda learning_rate, tag, noise, split: 1 + tag - compute_parabola(learning_rate)
    )
    candidates = {"f": study.Contender(build_with_three_hyperparameters, values)}
    result = study.compare(task, candidates, [0.5], seeds=1, progress=False)
    assert result.table[list(values)].values.tolist() == [[4, 0, 1], [4, 0, 0.1]]
    base_configs = result.runs.drop_duplicates(["nu", *values])
    assert set(base_configs.caputo_eps[base_configs.nu == 1]) == {0.1}
    assert (base_configs.nu == 0.5).sum() <= 2 * (5 + 6 + 3)
    full_grid_result = study.compare(
        task, candidates, [0.5], [0.01], search=False, seeds=1, progress=False
    )
    assert len(full_grid_result.runs.query("nu == 0.5 and stage == 'tune'")) == 5 * 6 * 3


def test_compare_prints_run_estimate_before_training_default_orders(capsys):
    printed = []

    def compute_score(learning_rate, tag, noise, split):
        printed.append(capsys.readouterr().err)
        return 1 + tag - compute_parabola(learning_rate)

    result = study.compare(
        make_scripted_task(compute_score), {"f": build_tagged_optimizer}, seeds=3
    )
    min_runs, max_runs = map(
        int, re.search(r"takes about (\d+) to (\d+) runs", printed[0]).groups()
    )
    assert min_runs <= len(result.runs) <= max_runs <= 5 * min_runs
    assert result.table.nu.tolist() == [0, 0.5, 0.75, 1, 1.25, 1.5]


def test_compare_gives_no_verdict_for_rescaled_learning_rate_with_distant_optimum():
    def compute_score(learning_rate, tag, noise, split):
        """Has a local minimum at an effective learning rate of 0.01, and the global one at 1e-4."""
        log_rate = math.log10(learning_rate * 1e4 ** (tag - 1))
        return min((log_rate + 2) ** 2 + 1, (log_rate + 4) ** 2) + 0.01 * noise[0]

    optimizers = {"sgd": build_tagged_optimizer}
    table = study.compare(
        make_scripted_task(compute_score), optimizers, [0.5], progress=False
    ).table
    assert table.verdict.tolist() == ["no clear difference", "reference"]
    assert table.learning_rate.tolist() == pytest.approx([1e-2, 1e-4], rel=0.1)


def compare_grid_with_fixed_baseline(grid_size, best_index):
    """The baseline "grid" matches "fixed" only if both of its hyperparameters are `best_index`."""

    def build_optimizer(learning_rate, first, second):
        is_best = (first == best_index) & (second == best_index)
        return build_tagged_optimizer(learning_rate, 5 - 2 * is_best)

    def compute_score(learning_rate, tag, noise, split):
        return tag - compute_parabola(learning_rate)

    values = np.arange(float(grid_size))
    baselines = {
        "grid": study.Contender(build_optimizer, {"first": values, "second": values}),
        "fixed": build_tagged_optimizer,
    }
    task = make_scripted_task(compute_score)
    return study.compare(task, baselines=baselines, seeds=2, progress=False)


def test_compare_tries_skipped_combinations_before_worse_verdict():
    table = compare_grid_with_fixed_baseline(grid_size=3, best_index=2).against("fixed")
    assert table.loc[0, ["first", "second", "verdict"]].tolist() == [2, 2, "no clear difference"]


@pytest.mark.parametrize(
    ("grid_size", "tried_count", "verdict"), [(9, 81, "worse"), (10, 19, "no clear difference")]
)
def test_compare_gives_no_verdict_against_candidate_with_over_64_untried_combinations(
    grid_size, tried_count, verdict
):
    """The coordinate search skips (grid_size - 1) ** 2 combinations."""
    result = compare_grid_with_fixed_baseline(grid_size, best_index=-1)
    assert result.against("fixed").verdict[0] == verdict
    grid_runs = result.runs[result.runs.optimizer == "grid"]
    assert len(grid_runs.drop_duplicates(["first", "second"])) == tried_count
    assert ("over 64 combinations" in result.verdict) == (verdict != "worse")
