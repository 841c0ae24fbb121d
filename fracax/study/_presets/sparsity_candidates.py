"""The optimizers and baselines of the tasks that have a sparse solution."""

import copy
import functools
from collections.abc import Sequence

import optax
from jax.typing import ArrayLike

from fracax.study._contender import Contender
from fracax.study._registry import BASELINES, FRACTIONAL_OPTIMIZERS, build_adam_then_factor

# Typical learning rates. At a low order, the factor after Adam needs a much higher one.
ADAM_LEARNING_RATE = 0.016
ADAM_THEN_FACTOR_LEARNING_RATE = 0.064
_WEIGHT_DECAYS = (0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 1.0, 3.0)


def _build_adam_with_scheduled_order(
    transition_steps: int, learning_rate: ArrayLike, nu: ArrayLike, **hyperparameters: ArrayLike
) -> optax.GradientTransformation:
    """Interpolates the order linearly from 1, which is Adam, to `nu` over `transition_steps`."""
    progress = optax.linear_schedule(0.0, 1.0, transition_steps)
    return build_adam_then_factor(
        learning_rate, lambda count: 1 + (nu - 1) * progress(count), **hyperparameters
    )


def build_optimizers(
    eps_grid: Sequence[float], l1_grid: Sequence[float], total_steps: int
) -> dict[str, Contender]:
    """Returns the fractional optimizers. Those with an L1 penalty tune half of `l1_grid`."""
    eps_grids = {"caputo_eps": eps_grid}
    eps_and_l1_grids = eps_grids | {"l1": l1_grid[1::2]}
    optimizers = {
        name: copy.replace(FRACTIONAL_OPTIMIZERS[name], hyperparameters=eps_grids)
        for name in ("fsgd", "fadam", "fsgd-initial", "fsgd-previous")
    }
    build_scheduled = functools.partial(_build_adam_with_scheduled_order, total_steps // 2)
    return optimizers | {
        "sgd-gl": copy.replace(
            FRACTIONAL_OPTIMIZERS["sgd-gl"], hyperparameters={"tempering": [0.0, 0.3]}
        ),
        "adam-then-factor": Contender(
            build_adam_then_factor, eps_grids, ADAM_THEN_FACTOR_LEARNING_RATE
        ),
        "adam-then-factor-l1": Contender(
            build_adam_then_factor, eps_and_l1_grids, ADAM_THEN_FACTOR_LEARNING_RATE
        ),
        "adam-then-factor-l1-scheduled": Contender(
            build_scheduled, eps_and_l1_grids, ADAM_LEARNING_RATE
        ),
    }


def build_baselines(l1_grid: Sequence[float]) -> dict[str, Contender]:
    """Returns baselines whose grids are as large as those of the presets' default optimizers."""
    return {
        "adamw": Contender(optax.adamw, {"weight_decay": _WEIGHT_DECAYS}, ADAM_LEARNING_RATE),
        "adam-l1": Contender(BASELINES["adam-l1"].function, {"l1": l1_grid}, ADAM_LEARNING_RATE),
        "sgd-l1": copy.replace(BASELINES["sgd-l1"], hyperparameters={"l1": l1_grid}),
    }
