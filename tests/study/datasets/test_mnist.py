import gzip
import shutil

import numpy as np
import pytest

from fracax import study
from tests.study.datasets.synthetic import LABELS, PIXELS, assert_datasets_equal, encode_idx


def test_load_mnist_reads_gzipped_extracted_renamed_and_nested_files(mnist_directory):
    expected = [(PIXELS[s] / np.float32(255), LABELS[s]) for s in np.s_[:22, 22:, :5]]
    assert_datasets_equal(study.load_mnist(mnist_directory), expected)
    for path in list(mnist_directory.iterdir()):
        target = mnist_directory / path.stem / path.stem.replace("-idx", ".idx")
        target.parent.mkdir()
        target.write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert_datasets_equal(study.load_mnist(str(mnist_directory)), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Found no train-images"),
        (gzip.compress(encode_idx(PIXELS))[:-100], "ended before"),
        (
            gzip.compress(encode_idx(PIXELS)[:-100]),
            r"has 18716 values, expected shape \(24, 28, 28\)",
        ),
        (gzip.compress(encode_idx(LABELS)), "lacks the IDX header"),
        (gzip.compress(encode_idx(PIXELS[:9])), "24 labels for 9 images"),
        (b"<html>", "Not a gzipped file"),
        (b"", "lacks the IDX header"),
    ],
    ids=["missing", "truncated gzip", "truncated idx", "labels", "too few", "web page", "empty"],
)
def test_load_mnist_rejects_corrupt_file(mnist_directory, content, message):
    path = mnist_directory / "train-images-idx3-ubyte.gz"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        study.load_mnist(mnist_directory)


def test_load_mnist_skips_other_datasets_with_same_file_names(mnist_directory, tmp_path):
    expected, root = study.load_mnist(mnist_directory), tmp_path / "torchvision"
    fashion = shutil.copytree(mnist_directory, root / "FashionMNIST" / "raw")
    (fashion / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(255 - PIXELS)))
    with pytest.raises(ValueError, match="only that of another dataset in FashionMNIST"):
        study.load_mnist(root)
    assert study.load_mnist(fashion).train[0][0, 0, 0] == (255 - PIXELS[0, 0, 0]) / np.float32(255)
    shutil.copytree(mnist_directory, root / "MNIST" / "raw")
    assert_datasets_equal(study.load_mnist(root), expected)
    fashion.parent.rename(root / "Clothes")
    with pytest.raises(ValueError, match=r"both Clothes/.* and MNIST/.*which differ"):
        study.load_mnist(root)
