"""MNIST, evaluated after magnitude pruning of the first layer's kernel."""

import copy
import functools
from pathlib import Path
from typing import SupportsFloat

import jax
import optax
from jax.typing import ArrayLike

import fracax
from fracax.study._classifier.task import ClassifierState
from fracax.study._contender import Contender
from fracax.study._presets import classic, first_layer, sparsity_candidates
from fracax.study._presets.preset import Preset
from fracax.study._registry import build_adam_then_factor
from fracax.study._task import Task

_SPARSITY = 0.99
_STEPS_PER_EPOCH = 429
_PRUNING_FRACTION = 0.7  # The fraction of the run after which gradual pruning is complete.
_EPS_GRID = (1e-6, 1e-3)
_L1_GRID = (5e-5, 1e-4, 2e-4, 3e-4, 4.5e-4, 6e-4, 9e-4, 1.5e-3)


@jax.jit
def _prune_one_shot(kernel: jax.Array) -> jax.Array:
    pruned_kernel: jax.Array = fracax.prune_params(kernel, _SPARSITY)
    return pruned_kernel


def _build_task(data_path: Path | None, epochs: int) -> Task:
    task = first_layer.add_scale_hyperparameter(classic.MNIST.build_task(data_path, epochs))

    def evaluate_pruned(state: ClassifierState, split: str) -> SupportsFloat:
        return task.evaluate(first_layer.map_kernel(state, _prune_one_shot), split)

    metric = f"accuracy at {_SPARSITY:.0%} sparsity"
    return copy.replace(task, evaluate=evaluate_pruned, metric=metric)


def _build_gradual_pruning(epochs: int, typical_rate: float, **fixed_values: float) -> Contender:
    """Prunes during training. Unlike the other candidates, it is given the target sparsity."""
    pruning_steps = round(_PRUNING_FRACTION * epochs * _STEPS_PER_EPOCH)

    def build_optimizer(
        learning_rate: ArrayLike, **hyperparameters: ArrayLike
    ) -> optax.GradientTransformation:
        adam = build_adam_then_factor(learning_rate, **hyperparameters)
        return fracax.with_pruning(adam, _SPARSITY, pruning_steps, first_layer.build_kernel_mask)

    function = functools.partial(build_optimizer, **fixed_values)
    return Contender(function, {"l1": [0.0, 1e-5, 1e-4, 3e-4]}, typical_rate)


def _build_optimizers(epochs: int) -> dict[str, Contender]:
    optimizers = sparsity_candidates.build_optimizers(
        _EPS_GRID, _L1_GRID, epochs * _STEPS_PER_EPOCH
    )
    optimizers["gradual-pruning-with-factor"] = _build_gradual_pruning(
        epochs, sparsity_candidates.ADAM_THEN_FACTOR_LEARNING_RATE
    )
    return optimizers


def _build_baselines(epochs: int) -> dict[str, Contender]:
    baselines = sparsity_candidates.build_baselines(_L1_GRID)
    baselines["gradual-pruning"] = _build_gradual_pruning(
        epochs, sparsity_candidates.ADAM_LEARNING_RATE, nu=1
    )
    return baselines


PRUNED = Preset(
    _build_task,
    epochs=3,
    reads_files=True,
    optimizers=("adam-then-factor-l1", "gradual-pruning-with-factor"),
    orders=(0, 0.5),
    baselines=("adamw", "adam-l1", "gradual-pruning"),
    build_optimizers=_build_optimizers,
    build_baselines=_build_baselines,
)
