import itertools
import math

import numpy as np
import optax
import pytest

import fracax
from fracax import study
from tests.helpers import compute_reference_factor
from tests.study.tasks import draw_initial_weights, make_quadratic_task, run_sweep

EPS_TUNED_FSGD = study.Contender(fracax.fsgd, {"caputo_eps": [0.01, 1]})


def test_sweep_matches_numpy_reference():
    runs = run_sweep(eps=0.1)
    assert len(runs) == 8
    for run in runs.itertuples():
        weights, curve = draw_initial_weights(run.seed), []
        for _ in range(5):
            curve.append(((weights - 1) ** 2).sum())
            factor = compute_reference_factor(weights, run.nu, 0.1)
            weights = weights - run.learning_rate * factor * 2 * (weights - 1)
        np.testing.assert_allclose(run.curve, curve, rtol=1e-4)
        assert (run.validation, run.test) == pytest.approx((curve[-1], 2 * curve[-1]), rel=1e-4)


def test_sweep_stores_labels_verbatim(tmp_path):
    def build_fractional_lion(learning_rate, nu):
        return fracax.fractional(optax.lion(learning_rate), nu)

    run_sweep(optimizers={"../NA 007": build_fractional_lion}, seeds=1, folder=tmp_path)
    assert set(study.load_runs(tmp_path).optimizer) == {"../NA 007"}


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        ({"optimizers": "adam"}, "optimizers='adam'"),
        ({"orders": [0.5, 2]}, "nu=2"),
        (
            {"optimizers": {"custom": lambda learning_rate, nu: None}, "eps": 0.1},
            "argument caputo_eps",
        ),
        (
            {"task": make_quadratic_task(step=lambda optimizer, state, batch: (state, 0))},
            "only the next state",
        ),
        (
            {"task": make_quadratic_task(evaluate=lambda state, split: {"loss": 1})},
            "Return one scalar",
        ),
        ({"orders": []}, "is empty"),
        ({"learning_rates": itertools.count(1)}, "learning_rate is too long"),
        ({"seeds": 10**7}, "seeds=10000000.*limit is 1,000,000"),
        ({"optimizers": {"custom": optax.adam}}, "'custom' cannot be called.*move it to baselines"),
        ({"baselines": {"fsgd": optax.sgd}}, "share the label 'fsgd'"),
        ({"baselines": {"adam": optax.adam(0.1)}}, "baselines=.* is invalid"),
        (
            {"baselines": {"a": study.Contender(optax.adam, {"b3": 0.5})}},
            "'a' cannot be called.*'b3'",
        ),
        ({"baselines": {"a": lambda learning_rate, decay: None}}, "'a' cannot be called.*'decay'"),
        ({"baselines": {"a": lambda learning_rate: None}}, "function of 'a' must be an Optax"),
        ({"optimizers": {"a": EPS_TUNED_FSGD}, "eps": 0.1}, "'a' tunes caputo_eps"),
        (
            {
                "optimizers": {"a": EPS_TUNED_FSGD},
                "task": make_quadratic_task(
                    init=lambda *_, **__: 0, hyperparameters={"caputo_eps": 1}
                ),
            },
            "both tune 'caputo_eps'",
        ),
        ({"optimizers": {"a": study.Solver(lambda state, x, nu: state)}}, "'a' is a Solver"),
        ({"optimizers": None}, "both empty"),
        ({"max_runs": 3}, "max_runs=3 requires folder"),
        ({"max_runs": 2.5}, "max_runs=2.5 is not allowed"),
        ({"executor": 2}, "executor has type int"),
        (
            {"task": make_quadratic_task(evaluate=lambda state, split: -1.0, log_scale=True)},
            "log_scale=True, but evaluate returned -1",
        ),
        ({"learning_rates": [0]}, "learning_rate=0"),
        ({"seeds": [0, 1]}, r"seeds=\[0, 1\]"),
        ({"task": make_quadratic_task(batches=lambda rng: [])}, "yielded no batches"),
        (
            {"task": make_quadratic_task(evaluate=lambda state, split: np.nan)},
            "for the initial state",
        ),
    ],
)
def test_sweep_rejects_invalid_argument(invalid_arguments, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(**invalid_arguments)


def test_sweep_passes_additional_hyperparameters_and_compiles_once():
    base_task, traces = make_quadratic_task(), []

    def init(optimizer, key, scale):
        traces.append(1)
        state = base_task.init(optimizer, key)
        return {**state, "w": scale * state["w"]}

    def build_repeatedly_scaled_sgd(learning_rate, times):
        return optax.chain(*[optax.scale(2.0)] * times, optax.sgd(learning_rate))

    task = make_quadratic_task(init=init, epochs=1, hyperparameters={"scale": [0.5, 2]})
    baselines = {"plain": study.Contender(build_repeatedly_scaled_sgd, {"times": range(2)})}
    runs = run_sweep(task, {"tuned": EPS_TUNED_FSGD}, 0.5, 0.1, baselines=baselines, seeds=1)
    # One trace per compile key, and one to check that init is deterministic.
    assert (len(runs), len(traces)) == (8, 1 + 2 + 1)
    assert runs.columns[:7].tolist() == [
        *("optimizer", "nu", "learning_rate", "caputo_eps", "scale", "times", "seed")
    ]
    for run in runs.itertuples():
        weights = run.scale * draw_initial_weights(0)
        factor = (
            2**run.times
            if math.isnan(run.nu)
            else compute_reference_factor(weights, 0.5, run.caputo_eps)
        )
        expected = [((x - 1) ** 2).sum() for x in (weights, weights - 0.2 * factor * (weights - 1))]
        assert run.curve == pytest.approx(expected, rel=1e-4)


def test_sweep_passes_eps_through_var_keyword_arguments():
    wrapped = {"fsgd": lambda learning_rate, **others: fracax.fsgd(learning_rate, **others)}
    assert run_sweep(optimizers=wrapped, eps=0.1).equals(run_sweep(eps=0.1))


def test_sweep_of_only_baselines_accepts_empty_orders():
    runs = run_sweep(optimizers=None, orders=[], baselines="sgd", seeds=1)
    assert runs.nu.isna().tolist() == [True, True]
