"""Float64 trajectories, against recordings of PyTorch and of the AdamP authors' package."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.optimizers import trajectory_replay
from tests.trajectory_cases import THRESHOLD_OPTIMIZERS, TRAJECTORY_CASES


@pytest.mark.parametrize("label", TRAJECTORY_CASES)
def test_optimizer_trajectory_matches_pytorch(enable_x64, label):
    trajectory_replay.assert_trajectory_matches_recording(label)


@pytest.mark.parametrize("name", THRESHOLD_OPTIMIZERS)
def test_projection_matches_pytorch_near_each_threshold(enable_x64, name):
    trajectory_replay.assert_threshold_steps_match_recording(name)


@pytest.mark.release
def test_single_device_kernels_match_pytorch():
    command = [sys.executable, "-m", trajectory_replay.__name__]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    threshold_labels = [f"{name} thresholds" for name in THRESHOLD_OPTIMIZERS]
    assert output.splitlines() == [*TRAJECTORY_CASES, *threshold_labels]
