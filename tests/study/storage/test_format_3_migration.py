"""Runs of format 3 whose jaxpr digests differ from the current ones are verified by a repeat."""

import json

import numpy as np
import optax
import pandas as pd
import pytest

import fracax
from fracax import study
from fracax.study._execution.runner import TrialRunner
from tests.study.storage.files import snapshot_files
from tests.study.tasks import make_quadratic_task, run_sweep


def make_traceable_task(target=1.0, **overrides):
    overrides = {"evaluate": lambda state, split: ((state["w"] - 1) ** 2).sum()} | overrides
    return make_quadratic_task(target, **overrides)


def make_equivalent_task(**overrides):
    """Computes the same values as `make_traceable_task`, with other jaxprs for init and step."""
    task = make_traceable_task()

    def negate_twice(state):
        negated = -state["w"]
        return {**state, "w": -negated}

    def init(optimizer, key):
        return negate_twice(task.init(optimizer, key))

    def step(optimizer, state, batch):
        return negate_twice(task.step(optimizer, state, batch))

    return make_traceable_task(init=init, step=step, **overrides)


def convert_to_format_3(directory):
    (directory / "study.json").write_text('{"format": 3}')
    for path in directory.glob("runs/*.json"):
        record = json.loads(path.read_text())
        del record["fingerprint"]["format"]
        path.write_text(json.dumps(record))


@pytest.fixture
def format_3_directory(tmp_path):
    run_sweep(make_traceable_task(), orders=[0.5, 1, 1.5], folder=tmp_path)
    convert_to_format_3(tmp_path)
    return tmp_path


def test_format_3_resumes_and_extends_with_equivalent_jaxprs(format_3_directory, trained_trials):
    options = {"orders": [0.5, 1, 1.5], "folder": format_3_directory}
    saved_runs = study.load_runs(format_3_directory)
    saved_files = snapshot_files(format_3_directory)
    pd.testing.assert_frame_equal(run_sweep(make_equivalent_task(), **options), saved_runs)
    assert not trained_trials
    assert snapshot_files(format_3_directory) == saved_files
    for _ in "extend", "resume":  # The second call reads a directory with both formats.
        run_sweep(make_equivalent_task(), seeds=3, **options)
    assert [trial.seed for trial in trained_trials] == [2] * 6
    assert json.loads((format_3_directory / "study.json").read_text()) == {"format": 4}


def test_format_3_repeats_only_the_most_stable_run(format_3_directory, monkeypatch):
    repeated_configs = []
    run_trial = TrialRunner.run_trial

    def record_and_run(self, trial):
        repeated_configs.append(dict(trial.config))
        return run_trial(self, trial)

    monkeypatch.setattr(TrialRunner, "run_trial", record_and_run)
    run_sweep(make_traceable_task(), folder=format_3_directory)
    assert not repeated_configs
    run_sweep(make_equivalent_task(), folder=format_3_directory)
    assert repeated_configs == [{"learning_rate": 0.1, "nu": 0.5}]


def build_fsgd_with_decay(learning_rate, nu):
    return optax.chain(optax.add_decayed_weights(0.01), fracax.fsgd(learning_rate, nu=nu))


CHANGES = {
    "model": ({"task": make_traceable_task(1.01)}, "repeated run of 'fsgd'"),
    "optimizer": ({"optimizers": {"fsgd": build_fsgd_with_decay}}, "repeated run of 'fsgd'"),
    "data": ({"task": make_equivalent_task(batches=lambda rng: [np.ones(1)])}, "training data"),
    "epochs": ({"task": make_equivalent_task(epochs=5)}, "epochs=4"),
    "metric": ({"task": make_equivalent_task(baseline=1e9)}, "metric"),
    "no saved optimizer": ({"optimizers": "fadam"}, "keep one saved optimizer"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_format_3_rejects_changed_study(format_3_directory, change):
    options, message = CHANGES[change]
    saved_files = snapshot_files(format_3_directory)
    with pytest.raises(ValueError, match=f"Fingerprint mismatch.*{message}"):
        run_sweep(**{"task": make_equivalent_task()} | options, folder=format_3_directory)
    assert snapshot_files(format_3_directory) == saved_files


def test_format_3_rejects_changed_eps_although_nu_1_is_the_lowest_order(tmp_path):
    run_sweep(make_traceable_task(), orders=[1, 1.5], folder=tmp_path)
    convert_to_format_3(tmp_path)
    with pytest.raises(ValueError, match="repeated run of 'fsgd'"):
        run_sweep(make_traceable_task(), orders=[1, 1.5], eps=0.1, folder=tmp_path)


def test_format_4_rejects_equivalent_jaxprs(tmp_path):
    run_sweep(make_traceable_task(), folder=tmp_path)
    with pytest.raises(ValueError, match="initial parameters changed"):
        run_sweep(make_equivalent_task(), folder=tmp_path)
