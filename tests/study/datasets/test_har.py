import shutil
from pathlib import Path

import numpy as np
import pytest

from fracax import study
from fracax.study._datasets import har
from tests.study.datasets.synthetic import SUBJECT_OFFSETS, assert_datasets_equal


def test_load_har_extracts_windows_splits_subjects_and_standardizes(har_directory):
    data = study.load_har(har_directory.parent)
    raw = np.array([np.arange(10, 138), np.arange(74, 202)])
    for (x, y), offset in zip(data, SUBJECT_OFFSETS.values(), strict=True):
        assert (x.shape, y.tolist()) == ((2, 128, 6), [1, 1])
        np.testing.assert_allclose(x[..., 4], (raw + offset - raw.mean()) / raw.std(), atol=1e-6)
    assert study.load_har(har_directory, transitions=True).test[1].tolist() == [1, 1, 6]
    for path in har_directory.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_datasets_equal(
        study.load_har(
            shutil.make_archive(har_directory.parent, "zip", har_directory.parents[1], "har")
        ),
        data,
    )


@pytest.mark.parametrize(
    ("name", "kept_byte_count", "message"),
    [
        ("labels.txt", None, "has no RawData/labels.txt"),
        ("labels.txt", 54, "has no segment of acc_exp03"),
        ("labels.txt", 0, "labels.txt is not a table"),
        ("gyro_exp01_user01.txt", None, "has no RawData/gyro_exp01"),
        ("acc_exp01_user01.txt", 60, "has 10 lines, but gyro_exp01_user01.txt has 400"),
        ("acc_exp01_user01.txt", 62, "acc_exp01_user01.txt is not a table"),
    ],
)
def test_load_har_rejects_missing_or_truncated_file(har_directory, name, kept_byte_count, message):
    path = har_directory / name
    path.unlink() if kept_byte_count is None else path.write_bytes(
        path.read_bytes()[:kept_byte_count]
    )
    with pytest.raises(ValueError, match=message):
        study.load_har(har_directory)


def test_load_har_rejects_missing_or_truncated_archive(har_directory):
    path = Path(shutil.make_archive(har_directory.parent, "zip", har_directory.parent))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match="not a zip file"):
        study.load_har(path)
    with pytest.raises(ValueError, match="No such file"):
        study.load_har(har_directory / "absent.zip")


def test_load_har_identifies_older_dataset(tmp_path):
    (tmp_path / "UCI HAR Dataset" / "train").mkdir(parents=True)
    (tmp_path / "UCI HAR Dataset" / "train" / "body_acc_x_train.txt").write_text("1")
    for path in tmp_path, tmp_path / "UCI HAR Dataset":
        with pytest.raises(ValueError, match='older "UCI HAR Dataset"'):
            study.load_har(path)


def test_load_har_rejects_duplicate_or_missing_label_row(har_directory, monkeypatch):
    monkeypatch.setattr(har, "_PUBLISHED_RECORDING_COUNT", 3)
    monkeypatch.setattr(har, "_PUBLISHED_SEGMENT_COUNT", 6)
    assert len(study.load_har(har_directory).train[1]) == 2
    lines = (har_directory / "labels.txt").read_text().splitlines(keepends=True)
    for changed, message in (
        (lines[1:], "has 5 lines"),
        ([*lines[1:], lines[2]], "11 of recording 2"),
    ):
        (har_directory / "labels.txt").write_text("".join(changed))
        with pytest.raises(ValueError, match=message):
            study.load_har(har_directory)
