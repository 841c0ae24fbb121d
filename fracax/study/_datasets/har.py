"""The human activity recognition (HAR) dataset, windowed from its raw sensor recordings."""

import io
import itertools
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fracax.study._datasets.dataset import Dataset
from fracax.study._datasets.files import (
    DataFile,
    FileIndex,
    download_file,
    list_files,
    wrap_read_errors,
)
from fracax.study._storage.store import PathLike

URL = (
    "https://archive.ics.uci.edu/static/public/341/"
    "smartphone+based+recognition+of+human+activities+and+postural+transitions.zip"
)
SHA256 = "4ac4ae064227c07045a99551876b54d204837e995e298b6488559e209b3deb09"

TEST_SUBJECTS = (2, 4, 9, 10, 12, 13, 18, 20, 24)  # The published split.
VALIDATION_SUBJECTS = (7, 16, 23, 29)  # Every fifth of the remaining subjects.
_WINDOW_SIZE = 128
_WINDOW_STRIDE = 64
_BASIC_ACTIVITY_COUNT = 6
_ACTIVITY_COUNT = 12  # Including the postural transitions.
_PUBLISHED_RECORDING_COUNT = 61
_PUBLISHED_SEGMENT_COUNT = 1214


class _Segment(NamedTuple):
    """One row of labels.txt. Activities and line numbers start at 1, and the range is inclusive."""

    recording: int
    subject: int
    activity: int
    first_line: int
    last_line: int


def load_har(path: PathLike | None = None, *, transitions: bool = False) -> Dataset:
    """Loads smartphone recordings of 30 subjects' activities (Reyes-Ortiz et al., UCI dataset 341).

    Inputs are windows of 128 samples with a stride of 64, from three accelerometer and three
    gyroscope axes. The splits have disjoint subjects, and each axis is standardized with the
    statistics of the training split. The dataset's README prohibits commercial use.

    Args:
        path: The published zip archive, or a directory with it or its contents. By default the
            archive is downloaded once into the user's cache directory.
        transitions: Whether to add the six postural transitions to the six basic activities.
    """
    source = download_file(URL, "hapt.zip", SHA256) if path is None else Path(path).expanduser()
    with ExitStack() as exit_stack:
        files = list_files(source, r"acc_exp.*\.txt", exit_stack)
        with wrap_read_errors(source):
            windows, labels, subjects = _extract_windows(_find_raw_data_files(files))

    is_included = labels < (_ACTIVITY_COUNT if transitions else _BASIC_ACTIVITY_COUNT)
    is_test = np.isin(subjects, TEST_SUBJECTS)
    is_validation = np.isin(subjects, VALIDATION_SUBJECTS)
    is_train = ~is_test & ~is_validation
    split_masks = [is_included & mask for mask in (is_train, is_validation, is_test)]
    if not all(mask.any() for mask in split_masks):
        raise ValueError(f"{source} has no subjects for one of the splits. Use the full dataset.")

    train_windows = windows[split_masks[0]]
    mean, std = train_windows.mean(axis=(0, 1)), train_windows.std(axis=(0, 1))
    inputs = ((windows - mean) / std).astype(np.float32)
    return Dataset(*((inputs[mask], labels[mask]) for mask in split_masks))


def _find_raw_data_files(files: FileIndex) -> dict[str, DataFile]:
    """Returns the files in the directory of the first recording, by name."""
    directories = [path.parent for path in files if path.name.startswith("acc_exp")]
    if directories:
        return {path.name: file for path, file in files.items() if path.parent == directories[0]}
    if any("UCI HAR Dataset" in str(path) or "body_acc_x" in path.name for path in files):
        raise ValueError(
            'it is the older "UCI HAR Dataset" (dataset 240), which lacks the raw recordings '
            "of dataset 341"
        )
    raise ValueError("it has no RawData/acc_exp01_user01.txt or any other recording")


def _read_table(
    files: dict[str, DataFile], name: str, column_count: int, dtype: type
) -> NDArray[Any]:
    if name not in files:
        raise ValueError(f"it has no RawData/{name}")
    try:
        with warnings.catch_warnings(action="error"):  # np.loadtxt only warns on an empty file.
            text = io.StringIO(files[name].read_text(encoding="utf-8-sig"))
            table: NDArray[Any] = np.loadtxt(text, dtype, ndmin=2)
    except (ValueError, UserWarning) as error:
        raise ValueError(f"{name} is not a table of numbers ({error})") from error
    if table.shape[1] != column_count or not np.isfinite(table).all():
        raise ValueError(f"{name} does not have {column_count} finite numbers on each line")
    return table


def _read_segments(files: dict[str, DataFile]) -> list[_Segment]:
    """Reads labels.txt. Raises if two segments overlap."""
    segments = [_Segment(*row) for row in _read_table(files, "labels.txt", 5, int).tolist()]
    chronological = sorted(segments, key=lambda segment: (segment.recording, segment.first_line))
    for previous, current in itertools.pairwise(chronological):
        if previous.recording == current.recording and current.first_line <= previous.last_line:
            raise ValueError(
                f"labels.txt labels line {current.first_line} of recording {current.recording} "
                "twice, so it may have a duplicate row"
            )
    return segments


def _read_signal(files: dict[str, DataFile], name: str) -> NDArray[np.float64]:
    """Returns the accelerometer and gyroscope samples of a recording, with shape (time, 6)."""
    accelerometer = _read_table(files, f"acc_{name}", 3, float)
    gyroscope = _read_table(files, f"gyro_{name}", 3, float)
    if len(accelerometer) != len(gyroscope):
        raise ValueError(
            f"acc_{name} has {len(accelerometer)} lines, but gyro_{name} has {len(gyroscope)}"
        )
    return np.hstack([accelerometer, gyroscope])


def _extract_windows(
    files: dict[str, DataFile],
) -> tuple[NDArray[np.float64], NDArray[np.int32], NDArray[np.int64]]:
    """Returns every window inside a labelled segment, with its label and its subject."""
    segments = _read_segments(files)
    signals: dict[str, NDArray[np.float64]] = {}
    windows, labels, subjects = [], [], []
    for recording, subject, activity, first_line, last_line in sorted(segments):
        name = f"exp{recording:02}_user{subject:02}.txt"
        if name not in signals:
            signals[name] = _read_signal(files, name)
        signal = signals[name]
        if not (1 <= first_line <= last_line <= len(signal) and 1 <= activity <= _ACTIVITY_COUNT):
            raise ValueError(
                f"labels.txt assigns activity {activity} to lines {first_line} to {last_line} of "
                f"acc_{name}, which has {len(signal)} lines"
            )
        for start in range(first_line - 1, last_line - _WINDOW_SIZE + 1, _WINDOW_STRIDE):
            windows.append(signal[start : start + _WINDOW_SIZE])
            labels.append(activity - 1)
            subjects.append(subject)

    for name in files:
        if name.startswith("acc_exp") and name.removeprefix("acc_") not in signals:
            raise ValueError(f"labels.txt has no segment of {name}, so it may be truncated")
    if len(signals) == _PUBLISHED_RECORDING_COUNT and len(segments) != _PUBLISHED_SEGMENT_COUNT:
        raise ValueError(
            f"labels.txt has {len(segments)} lines, expected {_PUBLISHED_SEGMENT_COUNT}"
        )
    return np.array(windows), np.array(labels, np.int32), np.array(subjects)
