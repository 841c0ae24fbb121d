"""The notebooks, and the package as users install it. `.ci/run` runs these."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def test_lower_bounds_equal_colab_versions_except_flax():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    declared = (
        config["project"]["dependencies"] + config["project"]["optional-dependencies"]["study"]
    )
    colab_requirements = config["tool"]["tox"]["env"]["colab"]["deps"]
    lower_bounds = [requirement.replace(">=", "==") for requirement in declared]
    differing = [bound.split("==")[0] for bound in lower_bounds if bound not in colab_requirements]
    assert differing == ["flax", "loky"]  # Colab does not preinstall loky.


def write_activity_recordings(directory):
    """Writes synthetic data in the activity data set's format, with one subject per split."""
    rng, segments = np.random.default_rng(0), []
    for recording, subject in enumerate([1, 2, 7], start=1):
        for sensor in "acc", "gyro":
            signal = rng.normal(size=(1800, 3)) + np.arange(1800)[:, None] // 300
            np.savetxt(directory / f"{sensor}_exp{recording:02}_user{subject:02}.txt", signal)
        segments += [(recording, subject, i + 1, 300 * i + 1, 300 * i + 300) for i in range(6)]
    np.savetxt(directory / "labels.txt", segments, "%d")


def write_trec_questions(directory):
    """Writes synthetic questions in the format of NLTK's copy of TREC."""
    corpus = directory / "corpora" / "qc"
    # NLTK rejects data that other accounts can write to, which a umask of 002 would allow.
    for corpus_directory in corpus.parent, corpus:
        corpus_directory.mkdir(mode=0o700)
    prefixes = "HUM:ind Who is", "LOC:city Where is"
    for name, count in ("train.txt", 100), ("test.txt", 10):
        (corpus / name).touch(mode=0o600)
        (corpus / name).write_text(
            "".join(f"{prefixes[i % 2]} number {i} ?\n" for i in range(count))
        )


def write_mnist_images(directory):
    """Writes synthetic images and labels in MNIST's IDX format."""
    rng = np.random.default_rng(0)
    for split in "train", "t10k":
        for name, shape in ("images-idx3", (240, 28, 28)), ("labels-idx1", (240,)):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            values = rng.integers(10, size=shape, dtype=np.uint8)
            (directory / f"{split}-{name}-ubyte").write_bytes(header + values.tobytes())


def execute_notebook(path, working_directory, settings):
    """Runs a notebook with `settings` overriding the values in its settings cell."""
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    (index,) = (
        i for i, cell in enumerate(notebook.cells) if "settings" in cell.metadata.get("tags", [])
    )
    notebook.cells.insert(index + 1, nbformat.v4.new_code_cell(settings))
    nbclient.execute(notebook, cwd=working_directory, record_timing=False)
    del notebook.cells[index + 1]
    return notebook


@pytest.mark.release
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_executes_and_plots(path, tmp_path):
    assert '"image/png"' in path.read_text("utf-8")
    write_activity_recordings(tmp_path)
    write_trec_questions(tmp_path)
    write_mnist_images(tmp_path)
    notebook = execute_notebook(path, tmp_path, "STEPS, EPOCHS, SEEDS, DATA_PATH = 6, 1, 2, '.'")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def run_command(*command, **kwargs):
    return subprocess.check_output(command, text=True, **kwargs)


@pytest.mark.release
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_runs_study_command(install_method, tmp_path):
    source_directory, install_directory = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "fracax", source_directory / "fracax")
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source_directory)
    if install_method == "wheel":
        run_command(sys.executable, "-m", "build", cwd=source_directory)
        (requirement,) = source_directory.glob("dist/*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in ["init"], ["add", "."], [*identity, "commit", "-m", "test"]:
            run_command("git", *arguments, cwd=source_directory)
        requirement = f"git+{source_directory.as_uri()}"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        install_directory,
        requirement,
    )
    assert (install_directory / "fracax" / "py.typed").exists()

    subprocess_kwargs = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(install_directory)},
    }
    assert str(install_directory) in run_command(
        sys.executable, "-c", "import fracax; print(fracax.__file__)", **subprocess_kwargs
    )
    assert "fadam: " in run_command(sys.executable, "-m", "fracax.study", **subprocess_kwargs)
    assert len(list(tmp_path.glob("fracax-results/*/runs.csv"))) == 1
