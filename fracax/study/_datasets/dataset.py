"""The type that every loader returns."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

type Split = tuple[NDArray[Any], NDArray[Any]]
"""The pair (inputs, labels)."""


class Dataset(NamedTuple):
    """Three pairs of (inputs, labels), in the order of the arguments of `classifier`."""

    train: Split
    validation: Split
    test: Split
