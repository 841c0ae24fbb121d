import contextlib
import os
import subprocess
import sys
import time

import jax
import matplotlib.pyplot as plt
import pandas as pd
import psutil
import pytest

from fracax import study
from fracax.study.__main__ import _parse_arguments, main

SMALL_STUDY_OPTIONS = ["--optimizer", "fadam", "--nu", "0.8", "--epochs", "8", "--seeds", "6"]


LEARNING_RATE_OPTIONS = ["--learning-rate", "0.001", "--learning-rate", "0.03", "100"]


@pytest.mark.release
def test_main_resumes_after_kill_and_saves_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", jax.config.jax_default_matmul_precision)
    arguments = [*SMALL_STUDY_OPTIONS, *LEARNING_RATE_OPTIONS, "--out", str(tmp_path)]
    with subprocess.Popen([sys.executable, "-m", "fracax.study", *arguments]) as process:
        while process.poll() is None and len(list(tmp_path.glob("runs/*.json"))) < 2:
            time.sleep(0.005)
        process.kill()
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*.json")}
    assert 2 <= len(saved) < 24

    main(arguments)
    assert all(
        path.stat().st_mtime_ns == modification_time for path, modification_time in saved.items()
    )
    assert "fadam: no order was shown to beat nu = 1" in capsys.readouterr().out
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert len(runs.drop_duplicates(["nu", "learning_rate", "seed"])) == len(runs) == 24
    assert set(runs.learning_rate) == {0.001, 0.03, 100}
    assert runs.test[runs.learning_rate == 0.03].between(0.93, 1).all()
    for name in "factor", "heatmap", "gain", "curves":
        assert plt.imread(tmp_path / f"{name}.png").std() > 0.05


def test_parse_arguments_concatenates_repeated_list_options():
    options = _parse_arguments(
        ["--nu", "0.5", "--nu", "1.5", "--baseline", "sgd", "--baseline", "adam"]
    )
    assert (options.nu, options.baseline) == ([0.5, 1.5], ["sgd", "adam"])


def test_main_with_only_baselines_stops_at_max_runs_and_resumes(tmp_path, capsys):
    arguments = (
        "--task tests.study.tasks:make_quadratic_task --optimizer --baseline sgd adam --seeds 2"
    )
    arguments = [*arguments.split(), "--out", str(tmp_path)]
    with pytest.raises(SystemExit) as exit_info:
        main([*arguments, "--max-runs", "5"])
    assert (exit_info.value.code, len(study.load_runs(tmp_path))) == (3, 5)
    assert "Stopped at max_runs, with 5 of" in capsys.readouterr().err
    main(arguments)
    assert "The best is sgd" in capsys.readouterr().out
    assert "gain over sgd" in (tmp_path / "comparison.tex").read_text()


SLOW_TASK_SOURCE = """
import multiprocessing, os, pathlib, time
from tests.study.tasks import make_quadratic_task

def batches(rng):
    if multiprocessing.parent_process():
        pathlib.Path(__file__).with_name("started").touch()
        time.sleep(60)
    return [None]

task = make_quadratic_task(batches=batches)
"""


@pytest.mark.parametrize("signal", ["terminate", "kill"])
@pytest.mark.release
def test_main_terminates_workers_on_signal(signal, tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW_TASK_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    options = ["--task", "slow:task", "--jobs", "2", "--out", str(tmp_path / "out")]
    with psutil.Popen([sys.executable, "-m", "fracax.study", *options]) as command:
        while command.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        children = command.children(recursive=True)
        getattr(command, signal)()

    def is_alive(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(children) >= 2
    assert not any(map(is_alive, children))


CUSTOM_STUDY_SOURCE = """
import fracax
from fracax import study
from tests.study.tasks import make_quadratic_task

task = make_quadratic_task(metric="distance", log_scale=True)
heavy = study.Contender(fracax.fsgd, {"momentum": [0.0, 0.5]})
"""


@pytest.mark.release
def test_main_runs_custom_task_and_optimizer_on_two_workers(tmp_path, monkeypatch, capsys):
    (tmp_path / "custom.py").write_text(CUSTOM_STUDY_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    arguments = (
        "--task custom:task --optimizer custom:heavy sgd-gl --baseline adamw --nu 0 --jobs 2"
    )
    main([*arguments.split(), "--seeds", "3"])
    printed = capsys.readouterr().out
    import custom

    candidates = {"custom:heavy": custom.heavy, "sgd-gl": "sgd-gl"}
    expected = study.compare(
        custom.task, candidates, [0], baselines="adamw", seeds=3, progress=False
    )
    assert str(expected) in printed
    assert "Test distance, as the geometric mean of 3 evaluation seeds" in printed
    assert len(list(tmp_path.glob("fracax-results/custom.task-*/against.csv"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nu 2", "--nu=2.0 is out of range"),
        ("--nu high", "--nu: invalid float value: 'high'"),
        ("--learning-rate -1", "--learning-rate=-1.0"),
        ("--seeds 0", "--seeds=0"),
        ("--epochs 0", "--epochs=0"),
        ("--eps 0", "--eps=0.0"),
        ("--optimizer adam", "--optimizer adam is unknown"),
        ("--baseline fadam", "--baseline fadam is unknown"),
        ("--optimizer absent:name", "--optimizer absent:name could not be imported"),
        ("--task math:pi", "--task math:pi has type float"),
        ("--task tests.study.tasks:make_quadratic_task --epochs 9", "cannot override --task"),
        ("--task a:b --data har", "not allowed with"),
        ("--jobs 0", "--jobs=0"),
        ("--max-runs -1", "--max-runs=-1"),
        ("--out gs://bucket/x", "gs://bucket/x is a URL"),
        ("--optimizer", "both empty"),
        ("--seeds 10000000 --data mnist", "limit is 1,000,000"),
        ("--data-path here", "requires --data mnist"),
        ("--data mnist --data-path absent", "No such file"),
        ("--data har --data-path absent.zip", "No such file"),
    ],
)
def test_main_prints_single_line_error_for_invalid_option(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    text = (
        exit_info.value.code if isinstance(exit_info.value.code, str) else capsys.readouterr().err
    )
    assert exit_info.value.code
    assert message in text
    assert len(text.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_main_prints_single_line_error_for_missing_dependency(tmp_path):
    (tmp_path / "flax.py").write_text("raise ModuleNotFoundError('No flax', name='flax')")
    command = [sys.executable, "-m", "fracax.study"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode
    assert len(result.stderr.splitlines()) == 1
    assert 'pip install ".[study]"' in result.stderr
