"""The 8 × 8 digits, with additional input features that are uniform noise."""

from pathlib import Path

import numpy as np

from fracax.study._classifier.task import classifier
from fracax.study._datasets.digits import load_digits
from fracax.study._presets import classic, first_layer, sparsity_candidates
from fracax.study._presets.preset import Preset
from fracax.study._task import Task

_NOISE_FEATURE_COUNT = 448
_STEPS_PER_EPOCH = 16
_EPS_GRID = (1e-4, 0.03)
_L1_GRID = (2e-4, 3e-4, 6e-4, 1e-3, 2e-3, 3e-3, 5e-3, 1e-2)


def _build_task(data_path: Path | None, epochs: int) -> Task:
    rng = np.random.default_rng(0)
    splits = []
    for inputs, labels in load_digits():
        noise = rng.random((len(inputs), _NOISE_FEATURE_COUNT), np.float32) - 0.5
        splits.append((np.hstack([inputs, noise]), labels))
    task = classifier(
        classic.DIGITS_MODEL, *splits, epochs=epochs, batch_size=classic.DIGITS_BATCH_SIZE
    )
    return first_layer.add_scale_hyperparameter(task)


IRRELEVANT = Preset(
    _build_task,
    epochs=30,
    optimizers=("fsgd", "adam-then-factor-l1"),
    orders=(0, 0.5),
    baselines=("adamw", "adam-l1", "sgd-l1"),
    build_optimizers=lambda epochs: sparsity_candidates.build_optimizers(
        _EPS_GRID, _L1_GRID, epochs * _STEPS_PER_EPOCH
    ),
    build_baselines=lambda epochs: sparsity_candidates.build_baselines(_L1_GRID),
)
