"""The MNIST dataset, read from its IDX files."""

import gzip
import math
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fracax.study._datasets.dataset import Dataset, Split
from fracax.study._datasets.files import (
    DataFile,
    FileIndex,
    download_file,
    list_files,
    wrap_read_errors,
)
from fracax.study._storage.store import PathLike

BASE_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
SHA256_BY_NAME = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}

# These datasets use MNIST's file names, and are often stored in a sibling directory.
_OTHER_DATASET_PATTERN = re.compile(r"fashion|kuzushiji|\b[keq]mnist", re.IGNORECASE)
_IDX_UINT8_TYPE_CODE = 8


def load_mnist(path: PathLike | None = None) -> Dataset:
    """Loads MNIST (LeCun and Cortes), scaled to [0, 1].

    The last twelfth of the published training set is the validation split.

    Args:
        path: A directory or zip archive with the four IDX files, optionally gzipped. By default
            they are downloaded once into the user's cache directory.
    """
    with ExitStack() as exit_stack:
        files: list[DataFile]
        if path is None:
            files = [
                download_file(f"{BASE_URL}{name}.gz", f"{name}.gz", sha256)
                for name, sha256 in SHA256_BY_NAME.items()
            ]
        else:
            source = Path(path).expanduser()
            file_index = list_files(source, r".*idx\d-ubyte(\.gz)?", exit_stack)
            files = [_find_idx_file(source, file_index, name) for name in SHA256_BY_NAME]
        images, labels = _read_split(*files[:2])
        test_split = _read_split(*files[2:])
    train_size = len(images) - math.ceil(len(images) / 12)
    train_split = images[:train_size], labels[:train_size]
    validation_split = images[train_size:], labels[train_size:]
    return Dataset(train_split, validation_split, test_split)


def _find_idx_file(source: Path, files: FileIndex, name: str) -> DataFile:
    """Prefers a top-level file, and skips the directories of other datasets."""
    pattern = name.replace("-idx", "[-.]idx") + r"(\.gz)?"  # Some extractors write ".idx".
    name_matches = [path for path in files if re.fullmatch(pattern, path.name)]
    top_level_matches = [path for path in name_matches if len(path.parts) == 1]
    matches = top_level_matches or [
        path for path in name_matches if not _OTHER_DATASET_PATTERN.search(str(path.parent))
    ]
    if not matches:
        detail = (
            f", only that of another dataset in {name_matches[0].parent}" if name_matches else ""
        )
        raise ValueError(
            f"Found no {name} or {name}.gz in {source}{detail}. "
            "Pass the directory with MNIST's four files."
        )
    first_match, *other_matches = matches
    for path in other_matches:
        if _read_decompressed(files[path]) != _read_decompressed(files[first_match]):
            raise ValueError(
                f"{source} has both {first_match} and {path}, which differ. "
                "Pass a directory that has only MNIST's four files."
            )
    return files[first_match]


def _read_decompressed(path: DataFile) -> bytes:
    with wrap_read_errors(path):
        content = path.read_bytes()
        return gzip.decompress(content) if path.suffix == ".gz" else content


def _read_idx_array(path: DataFile, example_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    content = _read_decompressed(path)
    ndim = 1 + len(example_shape)
    with wrap_read_errors(path):
        if content[:4] != bytes([0, 0, _IDX_UINT8_TYPE_CODE, ndim]):
            raise ValueError(f"it lacks the IDX header of a uint8 array with {ndim} axes")
        shape = tuple(np.frombuffer(content, ">u4", ndim, offset=4).tolist())
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * ndim)
        if shape[1:] != example_shape or values.size != math.prod(shape):
            expected_shape = shape[0], *example_shape
            raise ValueError(f"it has {values.size} values, expected shape {expected_shape}")
        return values.reshape(shape)


def _read_split(image_path: DataFile, label_path: DataFile) -> Split:
    images = _read_idx_array(image_path, (28, 28))
    labels = _read_idx_array(label_path, ())
    with wrap_read_errors(label_path):
        if len(images) != len(labels):
            raise ValueError(f"it has {len(labels)} labels for {len(images)} images")
        if labels.max() > 9:
            raise ValueError(f"it has the label {labels.max()}, expected 0 to 9")
    return images / np.float32(255), labels.astype(np.int32)
