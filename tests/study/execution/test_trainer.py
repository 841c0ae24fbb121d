import gc

import jax
import numpy as np
import optax
import pytest
from sklearn.metrics import mean_squared_error

from fracax import study
from tests.study.tasks import draw_initial_weights, make_quadratic_task, run_sweep


def test_trainer_compiles_once_per_optimizer_and_releases_states(tmp_path):
    traces, base_task, live_array_counts = [], make_quadratic_task(), []

    def step(*args):
        traces.append(1)
        return base_task.step(*args)

    def evaluate(state, split):
        live_array_counts.append(len(jax.live_arrays()))
        return base_task.evaluate(state, split)

    gc.collect()
    run_sweep(
        make_quadratic_task(step=step, evaluate=evaluate),
        ["fsgd", "fadamp"],
        seeds=5,
        folder=tmp_path,
    )
    assert len(traces) == 2 + 1  # The fingerprint traces the task once more.
    assert max(live_array_counts[-10:]) <= max(
        live_array_counts[-110:-80]
    )  # The last and first runs of fadamp.


def test_trainer_detects_non_finite_state_with_finite_score():
    runs = run_sweep(
        make_quadratic_task(evaluate=lambda state, split: 0.5),
        orders=1,
        learning_rates=[1e30],
        seeds=1,
    )
    assert runs[["status", "validation", "test"]].values.tolist() == [["diverged", 0.5, 0.5]]


def test_trainer_copies_score_that_aliases_donated_leaf():
    base_task = make_quadratic_task()

    def step(optimizer, state, batch):
        return {**base_task.step(optimizer, state, batch), "best": state["best"] - 1}

    task = make_quadratic_task(
        init=lambda optimizer, key: {**base_task.init(optimizer, key), "best": 9.0},
        step=step,
        evaluate=lambda state, split: state["best"],
    )
    assert run_sweep(task, orders=1, learning_rates=[0.1], seeds=1).curve[0] == [9, 8, 7, 6, 5]


def test_trainer_reports_status_and_scores_of_failed_runs():
    runs = run_sweep(orders=1, learning_rates=[0.1, 1.5, 1e30], seeds=1)
    assert runs.status.tolist() == ["ok", "collapsed", "diverged"]
    initial_score = runs.curve[0][0]
    # At learning_rate=1.5 each step multiplies the loss by 4. At 1e30 the second step overflows.
    expected = initial_score * np.array([[4**4, 2 * 4**4], [1, 2]])
    np.testing.assert_allclose(runs[["validation", "test"]][1:], expected, rtol=1e-5)
    assert runs.curve[2] == pytest.approx([initial_score, initial_score * 4e60], rel=1e-5)
    below_baseline = run_sweep(
        make_quadratic_task(baseline=1e-9), orders=1, learning_rates=0.1, seeds=1
    )
    assert below_baseline[["status", "test"]].values.tolist() == [["collapsed", runs.test[0]]]


def test_trainer_marks_run_without_improvement_as_collapsed():
    frozen = {"frozen": lambda learning_rate, nu: optax.set_to_zero()}
    assert (
        run_sweep(optimizers=frozen, orders=1, learning_rates=0.1, seeds=1).status[0] == "collapsed"
    )


def test_trainer_calls_solver_instead_of_step():
    def shrink(state, strength, offset):
        return {**state, "w": np.full(4, 1 + strength + offset)}

    runs = run_sweep(
        learning_rates=0.25, baselines={"exact": study.Solver(shrink, {"offset": 0.25})}, seeds=1
    )
    assert runs.curve[0] == pytest.approx([((draw_initial_weights(0) - 1) ** 2).sum(), 4 * 0.5**2])
    assert runs.loc[0, ["optimizer", "status", "test"]].tolist() == ["exact", "ok", 2.0]


@pytest.mark.parametrize(
    "learning_rate", [1e30, 1e4], ids=["to NaN", "finite, but too large to square"]
)
def test_trainer_marks_run_as_diverged_if_evaluate_raises_on_exploded_state(learning_rate):
    def evaluate(state, split):
        with np.errstate(over="ignore"):
            return mean_squared_error(np.ones(4), np.asarray(state["w"]) ** 3)

    runs = run_sweep(
        make_quadratic_task(evaluate=evaluate),
        orders=1,
        learning_rates=[0.3, learning_rate],
        seeds=1,
    )
    assert runs.status.tolist() == ["ok", "diverged"]


def test_trainer_propagates_evaluate_error_on_bounded_state():
    def evaluate(state, split):
        return 1 / int(abs(state["w"][0] - 1) > 0.1)

    with pytest.raises(ZeroDivisionError):
        run_sweep(make_quadratic_task(evaluate=evaluate), orders=1, learning_rates=0.4)
