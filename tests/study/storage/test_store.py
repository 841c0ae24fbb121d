import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fracax import study
from fracax.study._storage import store
from tests.study.storage.files import FIXTURE_DIRECTORY
from tests.study.tasks import SINGLE_RUN, make_quadratic_task, run_sweep


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_text("")])
def test_store_retrains_only_run_of_missing_or_empty_file(tmp_path, trained_trials, corrupt_file):
    first = run_sweep(folder=tmp_path)
    corrupt_file(tmp_path / "study.json")
    corrupt_file(next(tmp_path.glob("runs/*")))
    pd.testing.assert_frame_equal(run_sweep(folder=tmp_path), first)
    assert len(trained_trials) == len(first) + 1
    assert json.loads((tmp_path / "study.json").read_text()) == {"format": 4}


@pytest.mark.parametrize("url", ["gs://bucket/x", Path("s3://bucket/x")])
def test_store_rejects_url(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        run_sweep(folder=url)
    assert not list(tmp_path.iterdir())


def test_store_supports_concurrent_studies_in_one_directory(tmp_path):
    def run(_):
        return run_sweep(
            make_quadratic_task(epochs=1),
            learning_rates=np.geomspace(0.01, 0.1, 40),
            folder=tmp_path,
        )

    with ThreadPoolExecutor(3) as pool:
        for result in list(pool.map(run, range(3))):
            pd.testing.assert_frame_equal(result, study.load_runs(tmp_path))


def test_write_json_atomically_supports_concurrent_writers(tmp_path, monkeypatch):
    barrier, replace = threading.Barrier(2, timeout=60), Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (barrier.wait(), replace(*paths)))
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda _: store._write_json_atomically(tmp_path / "a.json", {"a": 1}), range(2)
            )
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"a": 1}']


def test_store_expands_home_directory(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    run_sweep(folder="~/study", **SINGLE_RUN)
    assert len(study.load_runs("~/study")) == len(study.load_runs(tmp_path / "study")) == 1


def test_store_rejects_unrelated_corrupt_and_newer_directories(tmp_path):
    (tmp_path / "runs.csv").write_text("custom")
    with pytest.raises(ValueError, match=r"contains runs.csv but no study.json"):
        run_sweep(folder=tmp_path)
    directory = Path(shutil.copytree(FIXTURE_DIRECTORY / "study-format-1", tmp_path / "copy"))
    corrupt_path = next(directory.glob("runs/*"))
    corrupt_path.write_text("{")
    with pytest.raises(ValueError, match=f"{corrupt_path.name} is corrupt"):
        study.load_runs(directory)
    (directory / "study.json").write_text(json.dumps({"format": 5}))
    with pytest.raises(ValueError, match="Upgrade fracax"):
        study.load_runs(directory)
