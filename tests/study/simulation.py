"""Runs the study's search and statistics on synthetic scores with a known ground truth."""

from typing import NamedTuple

import numpy as np

from fracax.study._trial import Outcome
from fracax.study._tuning.protocol import ComparisonProtocol
from fracax.study._tuning.search import Search
from fracax.study._tuning.statistics import compare_scores

ORDERS = [0.5, 0.75, 1.25, 1.5]
INITIAL_SCORE = -20.0

# The true score as a function of log2(learning_rate / optimum). Each has its maximum at 0.
SCORE_CURVES = {
    "smooth": lambda x: -0.5 * x**2,
    "sharp": lambda x: -3 * abs(x),
    "cliff": lambda x: x if x <= 0 else -80,
    "narrow": lambda x: 20 * (np.exp(-(x**2) / 2) - 1),
    "convex cliff": lambda x: 10 * (2.0**x - 1) if x <= 0 else -80,
    "flat": lambda x: -0.01 * x**2,
}
STEEP_CURVES = ["narrow", "convex cliff"]  # These have a large discretization margin.


class SimulationResult(NamedTuple):
    """Each field is a dict keyed by `nu`."""

    tried_learning_rates: dict  # In ascending order.
    selected_learning_rates: dict
    discretization_margins: dict
    verdict: dict


def simulate_comparison(compute_score, orders=ORDERS, seeds=10, learning_rates=None):
    """Compares `orders` with nu=1. With `learning_rates`, the search is not adaptive.

    `compute_score(nu, learning_rate, seed)` returns a run's validation and test score. A run with
    a validation score of -19.9 or less has collapsed.
    """
    outcomes = {}
    tried_learning_rates = {nu: set() for nu in [1.0, *orders]}

    def run_trials(stage, trials):
        for trial in trials:
            if trial not in outcomes:
                (_, learning_rate), (_, nu) = trial.config
                validation, test = compute_score(nu, learning_rate, trial.seed)
                status = "ok" if validation > -19.9 else "collapsed"
                outcomes[trial] = Outcome(status, validation, test, [INITIAL_SCORE, validation])
                tried_learning_rates[nu].add(learning_rate)
        return [outcomes[trial] for trial in trials]

    searches = {
        nu: Search("simulated", {"nu": [nu]}, learning_rates, 0.01, is_adaptive=not learning_rates)
        for nu in tried_learning_rates
    }
    pairs = [(searches[nu], searches[1]) for nu in orders]
    protocol = ComparisonProtocol(run_trials, seeds, higher_is_better=True, log_scale=False)
    result = protocol.run_comparison([*searches.values()], pairs)
    scores = {nu: result.scores[search] for nu, search in searches.items()}
    configs = {nu: dict(result.selected_configs[search]) for nu, search in searches.items()}
    return SimulationResult(
        {nu: sorted(values) for nu, values in tried_learning_rates.items()},
        {nu: config["learning_rate"] for nu, config in configs.items()},
        {nu: scores[nu].discretization_margin for nu in searches},
        {
            nu: compare_scores(scores[nu], scores[1], result.scale, len(pairs)).verdict
            for nu in orders
        },
    )


def measure_verdict_rate(curve, noise, true_gain=0.0, study_count=200, learning_rates=None):
    """Returns the false positive rate or, with a `true_gain`, the power.

    Each order only rescales the learning rate, except that nu=0.5 also adds `true_gain`.
    """
    rng = np.random.default_rng(0)
    positive_count = 0
    for _ in range(study_count):
        log_optima = {nu: rng.uniform(-10, -3) for nu in [1.0, *ORDERS]}
        seed_effects = rng.normal(size=100)

        def compute_score(nu, learning_rate, seed, log_optima=log_optima, effects=seed_effects):
            true_score = SCORE_CURVES[curve](np.log2(learning_rate) - log_optima[nu])
            true_score += true_gain * (nu == 0.5)
            return true_score + effects[seed] * (true_score > -19) + noise * rng.normal(size=2)

        verdicts = simulate_comparison(compute_score, learning_rates=learning_rates).verdict
        if true_gain:
            positive_count += verdicts[0.5] == "better"
        else:
            positive_count += bool({"better", "worse"} & set(verdicts.values()))
    return positive_count / study_count
