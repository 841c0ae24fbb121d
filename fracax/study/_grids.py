"""Validates and normalizes hyperparameter grids, and limits the size of a study."""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from fracax._utils import validation
from fracax.study._storage.schema import NON_CONFIG_KEYS
from fracax.study._trial import Grids

MAX_RUN_COUNT = 1_000_000

# An additional hyperparameter becomes a column, so it must not have the name of another column.
_RESERVED_NAMES = {
    *NON_CONFIG_KEYS,
    *("nu", "learning_rate", "spread", "failed"),
    *("gain", "low", "high", "plain_low", "plain_high", "verdict"),
}
_FINITE = validation.Range(np.isfinite, "finite")


def build_float_grid(name: str, values: object, valid_range: validation.Range) -> list[float]:
    """Returns the distinct `values` in ascending order. Raises if one is out of `valid_range`."""
    grid = _convert_to_list(name, values)
    for value in grid:
        validation.validate_range(name, value, valid_range)
    # Rounding to 12 digits maps an np.arange value such as 1.0000000000000002 to 1.
    return sorted({float(f"{value:.12g}") for value in grid})


def build_grids(hyperparameters: object) -> Grids:
    """Returns each name's distinct values: all floats, all integers, all bools or all strings."""
    if not isinstance(hyperparameters, Mapping):
        raise ValueError(
            f"hyperparameters={hyperparameters!r} is invalid. "
            'Pass a dict from names to values, such as {"weight_decay": [0.01, 0.1]}.'
        )
    grids: Grids = {}
    for name, raw_values in hyperparameters.items():
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(
                f"hyperparameters has the name {name!r}, which is reserved or not a string. "
                "Pass orders and learning rates to sweep or compare, and rename anything else."
            )
        values = _convert_to_list(name, raw_values)
        value_types = {type(value) for value in values}
        if value_types in ({int}, {bool}, {str}):
            grids[name] = sorted(set(values))
        elif any(value is None or isinstance(value, str) for value in values):
            raise ValueError(
                f"{name}={values} has mixed types or None. Pass only numbers, only booleans or "
                "only strings, and define a separate Contender for any other value."
            )
        else:
            grids[name] = build_float_grid(name, values, _FINITE)
    return grids


def validate_signature(
    description: str, function: Callable[..., Any], positional_count: int, keywords: Collection[str]
) -> None:
    """Raises unless `function` can be called with `positional_count` arguments and `keywords`."""
    try:
        inspect.signature(function).bind(*[None] * positional_count, **dict.fromkeys(keywords))
    except TypeError as error:
        hint = "List exactly its additional required arguments in hyperparameters."
        if "nu" in keywords:
            hint += " If it has no argument nu, move it to baselines."
        if "caputo_eps" in keywords:
            hint += " If it has no argument caputo_eps, omit eps."
        raise ValueError(
            f"{description} cannot be called with the study's arguments ({error}). {hint}"
        ) from None


def validate_run_count(run_count: int, seed_count: int) -> None:
    if run_count > MAX_RUN_COUNT:
        raise ValueError(
            f"With seeds={seed_count}, this study needs at least {run_count:,} runs, and the limit "
            f"is {MAX_RUN_COUNT:,}. Pass fewer seeds, orders, learning rates or hyperparameters."
        )


def _convert_to_list(name: str, values: object) -> list[Any]:
    """Converts a scalar or an iterable to a list of Python scalars."""
    is_scalar = isinstance(values, str) or getattr(values, "ndim", 1) == 0
    iterable = values if isinstance(values, Iterable) and not is_scalar else [values]
    items: list[Any] = list(
        itertools.islice(iterable, MAX_RUN_COUNT + 1)
    )  # The iterable may be infinite.
    if not 0 < len(items) <= MAX_RUN_COUNT:
        problem = "is too long" if items else "is empty"
        raise ValueError(f"{name} {problem}. Pass from 1 to {MAX_RUN_COUNT:,} values.")
    return [item.item() if getattr(item, "ndim", 1) == 0 else item for item in items]
