import functools

import jax.numpy as jnp
import pandas as pd
import pytest

from fracax import study
from tests.study.storage.files import snapshot_files
from tests.study.tasks import SINGLE_RUN, make_quadratic_task, run_sweep


def test_sweep_resumes_after_interrupt_without_losing_or_repeating_runs(tmp_path, trained_trials):
    def batches(rng):
        if len(trained_trials) == 4:
            raise KeyboardInterrupt
        return [None]

    with pytest.raises(KeyboardInterrupt):
        run_sweep(make_quadratic_task(batches=batches), folder=tmp_path)
    assert len(study.load_runs(tmp_path)) == 3
    (tmp_path / "runs" / "0123456789abcdef.1.partial").write_text('{"opti')
    trained_trials.clear()
    resumed = run_sweep(folder=tmp_path)
    assert len(trained_trials) == 5
    pd.testing.assert_frame_equal(resumed, run_sweep())
    pd.testing.assert_frame_equal(resumed, study.load_runs(tmp_path))


def test_extended_study_trains_only_missing_runs_and_matches_new_study(tmp_path, trained_trials):
    study.compare(make_quadratic_task(), "fsgd", [0.5], seeds=2, folder=tmp_path, progress=False)
    first, saved = set(trained_trials), snapshot_files(tmp_path)
    trained_trials.clear()
    run_extended_study = functools.partial(
        study.compare,
        make_quadratic_task(),
        ["fsgd", "fadam"],
        [0.5, 1.5],
        baselines="sgd",
        seeds=6,
    )
    resumed, added = run_extended_study(folder=tmp_path, progress=False), set(trained_trials)
    trained_trials.clear()
    uncached = run_extended_study(progress=False)
    assert added == set(trained_trials) - first != set(trained_trials)
    pd.testing.assert_frame_equal(resumed.runs, uncached.runs)
    pd.testing.assert_frame_equal(resumed.table, uncached.table)
    pd.testing.assert_frame_equal(resumed.against("sgd"), uncached.against("sgd"))
    stored, expected = (
        x.drop(columns=["curve", "stage"]) for x in (study.load_runs(tmp_path), uncached.runs)
    )
    assert len(stored.merge(expected)) == len(expected)
    assert saved.items() <= snapshot_files(tmp_path).items()


def test_resume_accepts_new_value_of_integer_task_hyperparameter(tmp_path, trained_trials):
    def init(optimizer, key, width):
        return {"w": jnp.zeros(width), "opt": optimizer.init(jnp.zeros(width))}

    for widths in [4], [2, 4]:
        run_sweep(
            make_quadratic_task(init=init, hyperparameters={"width": widths}),
            folder=tmp_path,
            **SINGLE_RUN,
        )
    assert [dict(trial.config)["width"] for trial in trained_trials] == [4, 2]
