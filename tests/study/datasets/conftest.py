import gzip

import numpy as np
import pytest

from fracax.study._datasets import mnist
from tests.study.datasets.synthetic import LABELS, PIXELS, SUBJECT_OFFSETS, encode_idx


@pytest.fixture
def mnist_directory(tmp_path):
    directory = tmp_path / "mnist"
    directory.mkdir()
    for name, array in zip(
        mnist.SHA256_BY_NAME, [PIXELS, LABELS, PIXELS[:5], LABELS[:5]], strict=True
    ):
        (directory / f"{name}.gz").write_bytes(gzip.compress(encode_idx(array)))
    return directory


@pytest.fixture
def har_directory(tmp_path):
    directory = tmp_path / "har" / "RawData"
    directory.mkdir(parents=True)
    segments = []
    for recording, (subject, offset) in enumerate(SUBJECT_OFFSETS.items(), start=1):
        for sensor in "acc", "gyro":
            signal = offset + np.arange(400)[:, None] * np.ones(3)
            np.savetxt(directory / f"{sensor}_exp{recording:02}_user{subject:02}.txt", signal, "%g")
        segments += [(recording, subject, 2, 11, 202), (recording, subject, 7, 203, 393)]
    np.savetxt(directory / "labels.txt", segments, "%d")
    return directory
