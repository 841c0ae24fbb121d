import struct

import numpy as np

PIXELS = np.random.default_rng(0).integers(256, size=(24, 28, 28), dtype=np.uint8)


LABELS = np.arange(24, dtype=np.uint8) % 10


SUBJECT_OFFSETS = {1: 0.0, 7: 5.0, 2: 9.0}  # One subject per split. The offset identifies it.


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def assert_datasets_equal(actual, expected):
    for actual_split, expected_split in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_split[0], expected_split[0])
        np.testing.assert_array_equal(actual_split[1], expected_split[1])
