import hashlib
import json
import shutil

import pandas as pd
import pytest

from fracax import study
from tests.study.storage.files import FIXTURE_DIRECTORY, snapshot_files
from tests.study.tasks import SINGLE_RUN, make_quadratic_task, run_sweep


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_load_runs_reads_every_stored_format(version):
    stored = study.load_runs(FIXTURE_DIRECTORY / f"study-format-{version}")
    pd.testing.assert_frame_equal(stored, run_sweep(seeds=1), rtol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_sweep_resumes_older_formats_only_for_same_task(tmp_path, trained_trials, version):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"study-format-{version}", tmp_path / "copy")
    stored, saved = study.load_runs(directory), snapshot_files(directory)
    pd.testing.assert_frame_equal(run_sweep(seeds=1, folder=directory), stored)
    for changed_task, message in (
        (make_quadratic_task(1.01), "repeated"),
        (make_quadratic_task(epochs=5), "epochs=4"),
    ):
        with pytest.raises(ValueError, match=message):
            run_sweep(changed_task, seeds=1, folder=directory)
    assert not trained_trials
    assert snapshot_files(directory) == saved
    for _ in "extend", "resume":
        run_sweep(seeds=2, folder=directory)
    assert len(trained_trials) == len(stored)


@pytest.mark.parametrize("version", [3, 4])
def test_sweep_resumes_recent_formats_without_training(tmp_path, trained_trials, version):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"study-format-{version}", tmp_path / "copy")
    stored_runs, stored_files = study.load_runs(directory), snapshot_files(directory)
    pd.testing.assert_frame_equal(run_sweep(seeds=1, folder=directory), stored_runs)
    assert not trained_trials
    assert snapshot_files(directory) == stored_files


@pytest.mark.parametrize("version", [3, 4])
def test_sweep_writes_file_names_and_keys_of_stored_format(tmp_path, version):
    def read_records(directory):
        return {path.name: json.loads(path.read_text()) for path in directory.glob("runs/*")}

    run_sweep(seeds=1, folder=tmp_path)
    actual = read_records(tmp_path)
    expected = read_records(FIXTURE_DIRECTORY / f"study-format-{version}")
    assert actual.keys() == expected.keys()
    for name, record in expected.items():
        assert list(actual[name]) == list(record)
        assert actual[name]["fingerprint"].keys() == {"format", *record["fingerprint"]}
        assert actual[name]["fingerprint"].items() >= record["fingerprint"].items()


def test_sweep_writes_override_keys_of_format_3(tmp_path):
    def hash_text(text):
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    run_sweep(folder=tmp_path, **SINGLE_RUN)
    (path,) = tmp_path.glob("runs/*")
    fingerprint = json.loads(path.read_text())["fingerprint"]
    expected = run_sweep(make_quadratic_task(2.0), **SINGLE_RUN).iloc[0]
    run_sweep(make_quadratic_task(2.0), folder=tmp_path, trust_folder=True, **SINGLE_RUN)
    overrides = json.loads((tmp_path / "vouched.json").read_text())
    assert overrides.pop(path.stem) == ["ok", expected.validation, expected.test, expected.curve]
    digest_keys = {hash_text(repr((key, fingerprint[key]))) for key in ("training", "contender")}
    assert overrides.keys() == digest_keys


def test_sweep_retrains_failed_runs_of_format_1(tmp_path, trained_trials):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "study-format-1", tmp_path / "copy")
    path = next(directory.glob("runs/*"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "collapsed", "test": 9.0}))
    assert 9 in study.load_runs(directory).test.tolist()
    run_sweep(seeds=1, folder=directory)
    assert len(trained_trials) == 1
    pd.testing.assert_frame_equal(study.load_runs(directory), run_sweep(seeds=1), rtol=1e-4)
