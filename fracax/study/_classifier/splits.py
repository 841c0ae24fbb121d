"""Validates a classifier's data splits, and converts them to NumPy arrays."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fracax.study._datasets.dataset import Split


def convert_splits(**splits: object) -> dict[str, Split]:
    """Converts each split. DataFrame columns are aligned with those of the first DataFrame."""
    arrays: dict[str, Split] = {}
    reference_columns: list[Hashable] = []
    for name, split in splits.items():
        if not isinstance(split, (tuple, list)) or len(split) != 2:
            raise ValueError(
                f"{name} has type {type(split).__name__}. Pass the pair (inputs, labels)."
            )
        inputs, labels = split
        _validate_index_alignment(name, inputs, labels)
        if hasattr(inputs, "columns"):
            reference_columns = reference_columns or list(inputs.columns)
            inputs = _align_columns(name, inputs, reference_columns)
        inputs, labels = _convert_inputs(name, inputs), np.asarray(labels)
        _validate_split(name, inputs, labels)
        arrays[name] = inputs, labels.astype(np.int32)

    # Arrays may differ in a dimension, such as sequence length. Tabular data may not.
    shapes = {name: inputs.shape[1:] for name, (inputs, _) in arrays.items()}
    has_mixed_ranks = len({len(shape) for shape in shapes.values()}) > 1
    has_mixed_shapes = len(set(shapes.values())) > 1
    if has_mixed_ranks or (has_mixed_shapes and reference_columns):
        raise ValueError(f"The example shapes differ: {shapes}. Preprocess all splits identically.")
    return arrays


def _validate_index_alignment(name: str, inputs: object, labels: object) -> None:
    """Raises if the pandas index of `labels` is a permutation of that of `inputs`."""
    pandas_types = pd.DataFrame, pd.Series
    if not isinstance(inputs, pandas_types) or not isinstance(labels, pandas_types):
        return
    has_same_keys = len(inputs) == len(labels) and inputs.index.isin(labels.index).all()
    if has_same_keys and not inputs.index.equals(labels.index):
        raise ValueError(
            f"{name} has inputs and labels with the same index in different orders. Pass "
            "labels.loc[inputs.index] to match them by index, or labels.to_numpy() by position."
        )


def _align_columns(name: str, frame: pd.DataFrame, expected: list[Hashable]) -> pd.DataFrame:
    actual = list(frame.columns)
    if actual == expected:
        return frame
    unmatched = [
        column for column in (*expected, *actual) if (column in expected) != (column in actual)
    ]
    has_duplicates = len(set(expected)) != len(expected) or len(expected) != len(actual)
    if unmatched or has_duplicates:
        problem = (
            f"the column {unmatched[0]!r} is in only one" if unmatched else "a name is duplicated"
        )
        raise ValueError(
            f"The columns of {name} do not match those of train: {problem}. "
            "Give all splits the same columns."
        )
    return frame[expected]


def _convert_inputs(name: str, inputs: object) -> NDArray[Any]:
    """Returns a contiguous numeric array with the dtype that JAX would use."""
    if isinstance(inputs, pd.DataFrame):
        for column, dtype in inputs.dtypes.items():
            if not pd.api.types.is_numeric_dtype(dtype):
                raise ValueError(
                    f"{name} has the column {column!r} of dtype {dtype}. Encode it as numbers, "
                    "for example with pandas.get_dummies, or drop it."
                )
        # Integer inputs keep an integer dtype, because they may be token IDs.
        has_integer_dtypes = all(dtype.kind in "iub" for dtype in inputs.dtypes)
        if has_integer_dtypes and inputs.notna().all(axis=None):
            inputs = inputs.to_numpy(int)
        else:
            inputs = inputs.to_numpy(float, na_value=np.nan)
    array = np.asarray(inputs)
    if array.dtype.kind in "OSUMm":
        raise ValueError(f"{name} has inputs of dtype {array.dtype}. Pass a numeric array.")
    jax_dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    converted = np.ascontiguousarray(array, jax_dtype)
    if jax_dtype.kind in "iu" and jax_dtype != array.dtype and (converted != array).any():
        raise ValueError(
            f"{name} has integer inputs too large for {jax_dtype}. Pass them as floats."
        )
    return converted


def _validate_split(name: str, inputs: NDArray[Any], labels: NDArray[Any]) -> None:
    if labels.shape != inputs.shape[:1] or not labels.size:
        raise ValueError(
            f"{name} has inputs of shape {inputs.shape} and labels of shape {labels.shape}. "
            "Pass at least one example, with one integer label each (not one-hot)."
        )
    if labels.dtype.kind not in "iub" or labels.min() < 0:
        raise ValueError(
            f"{name} has labels of dtype {labels.dtype}, such as {min(labels, key=str)}. "
            "Pass non-negative integer class indices."
        )
    if not np.isfinite(inputs).all():
        raise ValueError(f"{name} has NaN or infinite inputs. Drop or impute those examples.")
