"""The basic types of a study: hyperparameter configs, trials and their outcomes."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

type Value = float | int | str
type Config = tuple[tuple[str, Value], ...]
"""Hyperparameters as (name, value) pairs, sorted by name."""
type Grids = dict[str, Sequence[Value]]
"""The values to try for each hyperparameter."""


class Trial(NamedTuple):
    """The specification of one training run."""

    label: str
    config: Config
    seed: int

    @property
    def compile_key(self) -> str:
        """Equal for trials that differ only in their seed and their traced (float) values."""
        static_values = {
            name: None if isinstance(value, float) else value for name, value in self.config
        }
        return json.dumps([self.label, static_values])


class Outcome(NamedTuple):
    """The result of one training run."""

    status: str  # "ok", "collapsed" or "diverged"
    validation: float
    test: float
    curve: list[float]  # The validation score before training and after each epoch.


def make_config(values: Mapping[str, Value]) -> Config:
    return tuple(sorted(values.items()))


def expand_grids(grids: Mapping[str, Sequence[Value]]) -> list[Config]:
    """Returns the Cartesian product of `grids`."""
    combinations = itertools.product(*grids.values())
    return [make_config(dict(zip(grids, values, strict=True))) for values in combinations]


def count_configs(grids: Mapping[str, Sequence[Value]]) -> int:
    return math.prod(map(len, grids.values()))
