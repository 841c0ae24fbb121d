"""Validates and normalizes the optimizer arguments that `sweep` and `compare` share."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fracax._utils import validation
from fracax.study._contender import Contender, Solver
from fracax.study._grids import validate_signature
from fracax.study._registry import BASELINES, FRACTIONAL_OPTIMIZERS, TYPICAL_LEARNING_RATES
from fracax.study._task import Task

type OptimizerSpec = Callable[..., Any] | Contender | str
"""An optimizer factory, a `Contender`, or the name of a registry entry."""
type Optimizers = str | Sequence[str] | Mapping[str, OptimizerSpec] | None

_FALLBACK_LEARNING_RATE = 0.01


def resolve_candidates(
    task: Task, optimizers: Optimizers, baselines: Optimizers, eps: float | None
) -> tuple[dict[str, Contender], dict[str, Contender]]:
    """Returns the fractional candidates, which take `nu`, and the baselines, both by label."""
    if not isinstance(task, Task):
        raise ValueError(
            f"task has type {type(task).__name__}. "
            "Pass a study.Task, such as the result of study.classifier."
        )
    fractional = _normalize_specs("optimizers", optimizers, FRACTIONAL_OPTIMIZERS)
    non_fractional = _normalize_specs("baselines", baselines, BASELINES)
    if not fractional and not non_fractional:
        raise ValueError("optimizers and baselines are both empty. Pass at least one optimizer.")
    if shared_labels := fractional.keys() & non_fractional.keys():
        raise ValueError(
            f"optimizers and baselines share the label {min(shared_labels)!r}. Rename one."
        )
    if eps is not None:
        validation.validate_range("eps", eps, validation.NORMAL_FLOAT32)

    for label, candidate in fractional.items():
        if isinstance(candidate, Solver):
            raise ValueError(f"The optimizer {label!r} is a Solver. Move it to baselines.")
        if eps is None:
            _validate_candidate(task, label, candidate, ["nu"])
            continue
        if "caputo_eps" in candidate.hyperparameters:
            raise ValueError(f"eps={eps} is set, but {label!r} tunes caputo_eps. Remove one.")
        _validate_candidate(task, label, candidate, ["nu", "caputo_eps"])
        function_with_eps = functools.partial(candidate.function, caputo_eps=eps)
        fractional[label] = copy.replace(candidate, function=function_with_eps)
    for label, candidate in non_fractional.items():
        _validate_candidate(task, label, candidate, [])
    return fractional, non_fractional


def _validate_candidate(
    task: Task, label: str, candidate: Contender, extra_keywords: list[str]
) -> None:
    """Raises unless the candidate's function accepts its hyperparameters and `extra_keywords`."""
    if shared_names := candidate.hyperparameters.keys() & task.hyperparameters.keys():
        raise ValueError(f"The task and {label!r} both tune {min(shared_names)!r}. Rename one.")
    positional_count = 2 if isinstance(candidate, Solver) else 1
    keywords = [*candidate.hyperparameters, *extra_keywords]
    validate_signature(f"The function of {label!r}", candidate.function, positional_count, keywords)


def _normalize_specs(
    argument_name: str, specs: Optimizers, registry: Mapping[str, Contender]
) -> dict[str, Contender]:
    """Converts each accepted form of `optimizers` or `baselines` to candidates by label."""
    labelled_specs: list[tuple[object, object]]
    if specs is None:
        labelled_specs = []
    elif isinstance(specs, Mapping):
        labelled_specs = list(specs.items())
    elif isinstance(specs, (list, tuple, set)):
        labelled_specs = [(name, name) for name in specs]
    else:
        labelled_specs = [(specs, specs)]

    candidates = {}
    for label, spec in labelled_specs:
        candidate = registry.get(spec) if isinstance(spec, str) else spec
        if not isinstance(candidate, Contender) and callable(candidate):
            candidate = Contender(candidate)
        if not isinstance(label, str) or not isinstance(candidate, Contender):
            raise ValueError(
                f"{argument_name}={specs!r} is invalid. Pass names from {', '.join(registry)}, "
                "or a dict from labels to a study.Contender or a function that builds the "
                "optimizer. Those that take nu belong in optimizers, and the others in baselines."
            )
        typical_rate = candidate.typical_rate or _infer_typical_learning_rate(label, candidate)
        candidates[label] = copy.replace(candidate, typical_rate=float(typical_rate))
    return candidates


def _infer_typical_learning_rate(label: str, candidate: Contender) -> float:
    """Looks up the function's name and then the label, each without a leading "f"."""
    function = getattr(candidate.function, "func", candidate.function)  # Unwraps a partial.
    for name in getattr(function, "__name__", ""), label:
        base_name = name.removeprefix("f")
        if base_name in TYPICAL_LEARNING_RATES:
            return TYPICAL_LEARNING_RATES[base_name]
    return _FALLBACK_LEARNING_RATE
