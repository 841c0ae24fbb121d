"""`Task`: the interface between a study and a training problem."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
import optax

from fracax._utils import validation
from fracax.study._grids import build_grids, validate_signature


@dataclasses.dataclass(frozen=True)
class Task:
    """A training problem, defined by functions over a state that is opaque to the study.

    The state is any PyTree of arrays, and contains the optimizer state. The study jits `init` and
    `step`. All randomness must come from `key` and `rng`, so that runs with one seed are paired.

    Attributes:
        init: `init(optimizer, key)` returns the initial state.
        step: `step(optimizer, state, batch)` returns the next state.
        evaluate: `evaluate(state, split)` returns the score on `"validation"` or `"test"`. The
            study does not jit it, so it may use any library. Returning a JAX scalar is faster than
            returning a float, because the study then need not block on the device.
        batches: `batches(rng)` yields the batches of one epoch, given a NumPy generator. By
            default it yields a single batch, None.
        epochs: The number of epochs per run. The validation score is recorded after each.
        higher_is_better: Required: True for an accuracy, False for a loss.
        baseline: The validation score of a trivial predictor, such as the majority class's
            frequency. A run that does not improve on both it and the initial state has collapsed.
        steps: The number of batches per epoch, required if `batches` is infinite. Each epoch
            continues the same iterator, and `batches` is called again only when that is exhausted.
        metric: The name of the score in tables and figures.
        log_scale: True for a non-negative score that spans orders of magnitude. Axes are then
            logarithmic, means are geometric, and a gain of 1 is a factor of 10.
        hyperparameters: Grids that are tuned for every candidate, such as the scale of the initial
            parameters: `{"scale": [0.01, 1.0]}` calls `init(optimizer, key, scale=...)`.

    Examples:
        >>> import jax, optax
        >>> from fracax import study
        >>> def loss_fn(params):
        ...     return ((params - 1) ** 2).sum()
        >>> def init(optimizer, key):
        ...     params = jax.random.normal(key, (8,))
        ...     return params, optimizer.init(params)
        >>> def step(optimizer, state, batch):
        ...     params, opt_state = state
        ...     updates, opt_state = optimizer.update(jax.grad(loss_fn)(params), opt_state, params)
        ...     return optax.apply_updates(params, updates), opt_state
        >>> def evaluate(state, split):
        ...     return loss_fn(state[0])
        >>> task = study.Task(init, step, evaluate, epochs=20, higher_is_better=False)
        >>> runs = study.sweep(task, "fsgd", [1.0], [0.1, 1e3], seeds=1, progress=False)
        >>> list(runs.status)
        ['ok', 'diverged']
    """

    init: Callable[..., Any]
    step: Callable[[optax.GradientTransformation, Any, Any], Any]
    evaluate: Callable[[Any, str], SupportsFloat]
    batches: Callable[[np.random.Generator], Iterable[Any]] = lambda rng: [None]
    epochs: int = 1
    higher_is_better: bool = dataclasses.field(kw_only=True)
    baseline: float | None = None
    _: dataclasses.KW_ONLY
    steps: int | None = None
    metric: str = "score"
    log_scale: bool = False
    hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        validation.validate_count("epochs", self.epochs)
        if self.steps is not None:
            validation.validate_count("steps", self.steps)
        object.__setattr__(self, "hyperparameters", build_grids(self.hyperparameters))
        if self.baseline is not None:
            validation.validate_scalar("baseline", self.baseline)
        for name in "init", "step", "evaluate", "batches":
            if not callable(getattr(self, name)):
                raise ValueError(
                    f"{name} must be callable, got {type(getattr(self, name)).__name__}. "
                    "See help(Task) for its arguments."
                )
        validate_signature("init", self.init, 2, self.hyperparameters)


def has_improved(task: Task, curve: Sequence[float]) -> bool:
    """Whether the final validation score beats both the initial one and `task.baseline`."""
    sign = 1 if task.higher_is_better else -1
    thresholds = [curve[0]] if task.baseline is None else [curve[0], task.baseline]
    return all(sign * (curve[-1] - threshold) > 0 for threshold in thresholds)
