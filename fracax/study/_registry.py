"""The optimizers and baselines that a study accepts by name."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import optax
from jax.typing import ArrayLike

import fracax
from fracax._optimizers.sparsifying_adam import add_l1_penalty
from fracax._transforms.caputo import DEFAULT_EPS
from fracax.study._contender import Contender

type _OptimizerFactory = Callable[[ArrayLike], optax.GradientTransformation]

# The center of the initial search grid, for each optimizer and for its fractional version.
TYPICAL_LEARNING_RATES = {
    "sgd": 0.4,
    "adam": 0.008,
    "adamw": 0.008,
    "adagrad": 0.2,
    "adadelta": 2.0,
    "rmsprop": 0.004,
    "sgdp": 0.4,
    "adamp": 0.008,
    "rprop": 0.004,
}
_L1_GRID = (1e-5, 1e-4, 1e-3, 1e-2)
_OPTAX_ONLY = ("adabelief", "adafactor", "adamax", "amsgrad", "lamb", "lion", "nadam", "radam")


def build_adam_then_factor(
    learning_rate: ArrayLike,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    l1: ArrayLike = 0.0,
) -> optax.GradientTransformation:
    """Applies the Caputo factor to every leaf after Adam, whose normalization would cancel it."""
    select_all_leaves = functools.partial(jax.tree.map, lambda _: True)
    return fracax.sparsifying_adam(
        learning_rate, nu=nu, caputo_eps=caputo_eps, l1=l1, mask=select_all_leaves
    )


def _build_with_l1(
    build_base: _OptimizerFactory, learning_rate: ArrayLike, l1: ArrayLike
) -> optax.GradientTransformation:
    return optax.chain(add_l1_penalty(l1), build_base(learning_rate))


def _build_with_terminal(
    build_base: _OptimizerFactory,
    terminal: Literal["initial", "previous"],
    learning_rate: ArrayLike,
    nu: ArrayLike,
    caputo_eps: ArrayLike = DEFAULT_EPS,
) -> optax.GradientTransformation:
    return fracax.fractional(build_base(learning_rate), nu, caputo_eps, terminal=terminal)


def _build_with_grunwald_letnikov(
    build_base: _OptimizerFactory,
    learning_rate: ArrayLike,
    nu: ArrayLike,
    tempering: ArrayLike = 0.0,
) -> optax.GradientTransformation:
    gradient_filter = fracax.scale_by_grunwald_letnikov(nu, tempering=tempering)
    return optax.chain(gradient_filter, build_base(learning_rate))


def _create_fractional_optimizers() -> dict[str, Contender]:
    names = (f"f{base_name}" for base_name in TYPICAL_LEARNING_RATES)
    optimizers = {name: Contender(getattr(fracax, name)) for name in names}
    optimizers["sparsifying_adam"] = Contender(
        fracax.sparsifying_adam, {"l1": _L1_GRID}, typical_rate=0.04
    )
    optimizers["adam-then-factor"] = Contender(
        build_adam_then_factor, typical_rate=TYPICAL_LEARNING_RATES["adam"]
    )
    for base_name, build_base in ("sgd", optax.sgd), ("adam", optax.adam):
        typical_rate = TYPICAL_LEARNING_RATES[base_name]
        for terminal in "initial", "previous":
            function = functools.partial(_build_with_terminal, build_base, terminal)
            optimizers[f"f{base_name}-{terminal}"] = Contender(function, typical_rate=typical_rate)
        function = functools.partial(_build_with_grunwald_letnikov, build_base)
        optimizers[f"{base_name}-gl"] = Contender(function, typical_rate=typical_rate)
    return optimizers


def _create_baselines() -> dict[str, Contender]:
    baselines = {}
    for name in *TYPICAL_LEARNING_RATES, *_OPTAX_ONLY:
        library = fracax if name in fracax.__all__ else optax
        baselines[name] = Contender(getattr(library, name))
    baselines["adamw"] = Contender(optax.adamw, {"weight_decay": [1e-4, 0.01, 0.1, 1.0]})
    baselines["momentum"] = Contender(
        optax.sgd, {"momentum": [0.5, 0.8, 0.9, 0.97]}, TYPICAL_LEARNING_RATES["sgd"] / 4
    )
    for base_name, build_base in ("sgd", optax.sgd), ("adam", optax.adam):
        baselines[f"{base_name}-l1"] = Contender(
            functools.partial(_build_with_l1, build_base),
            {"l1": _L1_GRID},
            TYPICAL_LEARNING_RATES[base_name],
        )
    return baselines


FRACTIONAL_OPTIMIZERS = _create_fractional_optimizers()
BASELINES = _create_baselines()
