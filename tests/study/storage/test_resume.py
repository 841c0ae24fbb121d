import re
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import fracax
from fracax import study
from tests.study.storage.files import snapshot_files
from tests.study.tasks import SINGLE_RUN, make_quadratic_task, run_sweep


def make_learning_rate_drop_case(step):
    def build_optimizer(learning_rate, nu):
        drop = optax.scale_by_schedule(optax.piecewise_constant_schedule(1.0, {step: 0.1}))
        return optax.chain(fracax.fsgd(learning_rate, nu=nu), drop)

    return {"optimizers": {"fsgd": build_optimizer}}


def make_task_case(**changes):
    return {"task": make_quadratic_task(**changes)}


def make_metric_case(target, library):
    def evaluate(state, split):
        return library.mean(library.asarray(state["w"]) > target[split], dtype="float32")

    return make_task_case(evaluate=evaluate)


def make_rare_batch_case(value):
    """Only seed 1, in its third epoch of four, draws the batch that holds `value`."""
    rare_draw = np.random.default_rng(1).random(4)[2]
    return make_task_case(
        batches=lambda rng: [np.float32(value if rng.random() == rare_draw else 0)]
    )


def make_initial_weights_case(value):
    return make_task_case(
        init=lambda *args: {**make_quadratic_task().init(*args), "w": jnp.full(4, value)}
    )


def make_solver_case(value):
    return {"baselines": {"s": study.Solver(lambda state, x: {**state, "w": np.full(4, value)})}}


def make_callback_case(value):
    def step(optimizer, state, batch):
        weights = jax.pure_callback(
            lambda weights: np.float32(value) * weights, state["w"], state["w"]
        )
        return make_quadratic_task().step(optimizer, {**state, "w": weights}, batch)

    return make_task_case(step=step, evaluate=lambda state, split: (state["w"] ** 2).sum())


def make_platform_dependent_case(value):
    def step(optimizer, state, batch):
        weights = jax.lax.platform_dependent(
            state["w"], cpu=lambda weights: value * weights, default=lambda weights: weights
        )
        return make_quadratic_task().step(optimizer, {**state, "w": weights}, batch)

    return make_task_case(step=step)


def make_short_batch_case(value):
    def step(optimizer, state, batch):
        weights = state["w"] * (value if len(batch) == 1 else 1)
        return make_quadratic_task().step(optimizer, {**state, "w": weights}, batch)

    return make_task_case(step=step, batches=lambda rng: [np.ones(2), np.ones(1)])


# No weight reaches these thresholds, so shifting them changes no score.
UNREACHABLE_TARGETS = {"validation": np.full(4, 50.0), "test": np.full(4, 50.0)}


CHANGES = {
    "target": ({}, make_task_case(target=1.000001), "training step"),
    "initial parameters": (
        make_initial_weights_case(0.0),
        make_initial_weights_case(1e-9),
        "initial parameters",
    ),
    "epochs": ({}, make_task_case(epochs=5), "epochs=4"),
    "direction": ({}, make_task_case(higher_is_better=True), "metric"),
    "baseline score": ({}, make_task_case(baseline=0.5), "metric"),
    "rare batch": (make_rare_batch_case(1), make_rare_batch_case(2), "training data"),
    "steps": (make_task_case(steps=2), make_task_case(steps=3), "training data"),
    "callback": (make_callback_case(0.9), make_callback_case(0.8), "repeated run of 'fsgd'"),
    "traced metric": (
        *(
            make_metric_case(UNREACHABLE_TARGETS | {"test": x}, jnp)
            for x in (UNREACHABLE_TARGETS["test"], UNREACHABLE_TARGETS["test"] + 1)
        ),
        "metric",
    ),
    "NumPy metric, on the test split alone": (
        *(
            make_metric_case(UNREACHABLE_TARGETS | {"test": x}, np)
            for x in (UNREACHABLE_TARGETS["test"], -UNREACHABLE_TARGETS["test"])
        ),
        "repeated run of 'fsgd'",
    ),
    "one platform": (
        make_platform_dependent_case(1.0),
        make_platform_dependent_case(0.5),
        "training step",
    ),
    "last batch": (make_short_batch_case(0.9), make_short_batch_case(0.8), "training step"),
    "power": (
        *(
            make_task_case(evaluate=lambda state, split, n=n: (state["w"] ** n).sum())
            for n in (2, 4)
        ),
        "metric",
    ),
    "eps": ({}, {"eps": 0.1}, "optimizer 'fsgd'"),
    "late change": (
        make_learning_rate_drop_case(5),
        make_learning_rate_drop_case(15),
        "optimizer 'fsgd'",
    ),
    "solver": (make_solver_case(1.0), make_solver_case(2.0), "repeated run of 's'"),
    "other task under a new label": (
        {},
        make_task_case(target=2.0) | {"optimizers": "fadam"},
        "step",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_resume_rejects_changed_study(tmp_path, change):
    before, after, message = CHANGES[change]
    run_sweep(orders=0.5, learning_rates=0.1, folder=tmp_path, **before)
    saved = snapshot_files(tmp_path)
    with pytest.raises(ValueError, match=f"Fingerprint mismatch.*{message}"):
        run_sweep(orders=0.5, learning_rates=0.1, folder=tmp_path, **after)
    assert snapshot_files(tmp_path) == saved


@pytest.mark.parametrize("reader", ["metric", "metric, by a computed path", "solver"])
def test_resume_rejects_changed_data_file(tmp_path, reader):
    x, path = np.random.default_rng(0).normal(size=(100, 4)), tmp_path / "test.npy"

    def compute_accuracy(state, labels):
        return np.mean((x @ np.asarray(state["w"]) > 0) == labels)

    def solve(state, strength):
        return {**state, "w": np.load(path) @ x}

    options = {
        "metric": make_task_case(evaluate=lambda state, _: compute_accuracy(state, np.load(path))),
        "metric, by a computed path": make_task_case(
            evaluate=lambda state, _: compute_accuracy(state, np.load(f"{tmp_path}/test.npy"))
        ),
        "solver": {"baselines": {"s": study.Solver(solve)}},
    }[reader] | SINGLE_RUN
    np.save(path, x[::-1, 0] > 0)
    run_sweep(folder=tmp_path / "study", **options)
    run_sweep(folder=tmp_path / "study", **options)
    np.save(path, x[:, 0] > 0)
    with pytest.raises(ValueError, match="Fingerprint mismatch"):
        run_sweep(folder=tmp_path / "study", **options)


def test_resume_with_disjoint_candidates_requires_traceable_task(tmp_path):
    run_sweep(folder=tmp_path / "python", **SINGLE_RUN)
    changed = make_quadratic_task(evaluate=lambda state, split: np.abs(np.array(state["w"])).sum())
    with pytest.raises(ValueError, match="keep one saved optimizer"):
        run_sweep(changed, "fadam", folder=tmp_path / "python", **SINGLE_RUN)
    traced = make_quadratic_task(evaluate=lambda state, split: abs(state["w"]).sum())
    for name in "fsgd", "fadam":
        run_sweep(traced, name, folder=tmp_path / "traced", **SINGLE_RUN)
    assert len(study.load_runs(tmp_path / "traced")) == 2


@pytest.mark.parametrize("change", [{"target": 2.0}, {"evaluate": lambda s, _: float(s["w"][0])}])
def test_trust_folder_override_persists(tmp_path, trained_trials, change):
    first, saved = run_sweep(folder=tmp_path), snapshot_files(tmp_path)
    changed_task = make_quadratic_task(**change)
    pd.testing.assert_frame_equal(
        run_sweep(changed_task, folder=tmp_path, trust_folder=True), first
    )
    pd.testing.assert_frame_equal(run_sweep(changed_task, folder=tmp_path), first)
    assert len(trained_trials) == len(first)
    for _ in "extend", "resume":
        run_sweep(changed_task, learning_rates=[0.01, 0.02, 0.03, 0.1], folder=tmp_path)
    assert saved.items() <= snapshot_files(tmp_path).items()
    with pytest.raises(ValueError, match="epochs=4"):
        run_sweep(make_quadratic_task(epochs=5), folder=tmp_path, trust_folder=True)
    with pytest.raises(ValueError, match="Fingerprint mismatch"):
        run_sweep(
            make_quadratic_task(**change | {"evaluate": lambda s, _: float(s["w"][1])}),
            folder=tmp_path,
        )


def test_resume_repeats_successful_run(tmp_path):
    def make_solver_options(power):
        def solve(state, x):
            return {**state, "w": np.full(4, 1 + x**power if x < 1 else np.nan)}

        return {"baselines": {"s": study.Solver(solve)}, "learning_rates": [0.5, 2, 3], "seeds": 1}

    run_sweep(folder=tmp_path, **make_solver_options(1))
    with pytest.raises(ValueError, match="repeated run of 's'"):
        run_sweep(folder=tmp_path, **make_solver_options(2))


def test_resume_accepts_unchanged_task_with_opaque_python_objects(tmp_path, trained_trials):
    def build_task():
        lock, pattern, log = threading.Lock(), re.compile("val.*"), tmp_path / "log"

        def step(optimizer, state, batch):
            weights = eqx.error_if(state["w"], jnp.isnan(state["w"]).any(), "A weight is NaN.")
            return make_quadratic_task().step(optimizer, {**state, "w": weights}, batch)

        def evaluate(state, split):
            with lock, log.open("a") as file:
                print(split, file=file)
                return float(state["w"][0 if pattern.match(split) else 1] - 1) ** 2

        return make_quadratic_task(step=step, evaluate=evaluate)

    first, second = (
        run_sweep(build_task(), folder=tmp_path / "study", **SINGLE_RUN) for _ in range(2)
    )
    pd.testing.assert_frame_equal(first, second)
    assert len(trained_trials) == 1


@pytest.mark.parametrize("changed_strength", [0.1, 0.2, 0.5], ids=["lowest", "best", "highest"])
def test_resume_rejects_solver_that_changed_at_one_strength(tmp_path, changed_strength):
    def run_solver_sweep(offset):
        def solve(state, strength):
            error = abs(strength - 0.21) + offset * (strength == changed_strength)
            return {**state, "w": np.full(4, 1 + error)}

        baselines = {"s": study.Solver(solve)}
        strengths = [0.1, 0.2, 0.3, 0.4, 0.5]
        run_sweep(None, None, [], strengths, baselines=baselines, seeds=1, folder=tmp_path)

    run_solver_sweep(offset=0)
    run_solver_sweep(offset=0)
    with pytest.raises(ValueError, match="repeated run of 's'"):
        run_solver_sweep(offset=0.001)


def test_resume_skips_run_whose_score_barely_moved_when_selecting_lowest(tmp_path):
    def run_solver_sweep(error):
        def solve(state, strength):
            if strength == 0.1:
                return {**state, "w": 1 + 0.999 * (np.asarray(state["w"]) - 1)}
            return {**state, "w": np.full(4, 1 + error * (strength == 0.2))}

        baselines = {"s": study.Solver(solve)}
        run_sweep(None, None, [], [0.1, 0.2, 0.3], baselines=baselines, seeds=1, folder=tmp_path)

    run_solver_sweep(error=0.1)
    with pytest.raises(ValueError, match="repeated run of 's'"):
        run_solver_sweep(error=0.2)
