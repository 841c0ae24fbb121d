"""The three sparse training problems of `sparse_steps`: MNIST, activity recognition and TREC."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import nbformat
import numpy as np
import optax
from flax import linen as nn

from fracax import study

NOTEBOOK_PATH = Path(__file__).parents[3] / "notebooks" / "sparse_fine_tuning.ipynb"
MINILM_HIDDEN_SIZE = 384
NONZERO_DELTA_COUNT = 1000
# For each fine-tuning method, the `ndim` of the pretrained parameters that it may update.
TRAINABLE_NDIMS = {"matrices": [2], "lora": [2], "biases": [1], "everything": [1, 2]}


class SparseProblem(NamedTuple):
    """A classification problem with a target sparsity and a hyperparameter search space.

    Attributes:
        title: The title of the problem's subplot.
        model: The classifier.
        splits: The training, validation and test data.
        batch_size: The number of examples per step.
        sparsity: The fraction of the prunable weights that is zero after training.
        step_counts: The run lengths to compare, in ascending order.
        l1_values: The `l1` values to tune at `step_counts[0]`. Longer runs use smaller ones.
        learning_rate: The center of the baseline's initial learning rate grid.
        mask: Selects the parameters to penalize and prune. None uses fracax's default.
        b2_values: The values of Adam's `b2` to tune. If empty, `b2` keeps its default.
    """

    title: str
    model: nn.Module
    splits: Any
    batch_size: int
    sparsity: float
    step_counts: list[int]
    l1_values: list[float]
    learning_rate: float
    mask: Callable | None = None
    b2_values: tuple[float, ...] = ()

    def make_task(self, step_count):
        """Returns a task that trains for `step_count` steps with cosine learning rate decay."""
        schedule = optax.cosine_decay_schedule(1.0, step_count)
        task = study.classifier(
            self.model, *self.splits, epochs=1, batch_size=self.batch_size, schedule=schedule
        )
        # `study.classifier` may stack several minibatches into one task step.
        stacked_inputs = next(task.batches(np.random.default_rng()))[0]
        assert len(stacked_inputs) == 1, (
            f"Expected 1 minibatch per task step, got {len(stacked_inputs)}: "
            f"the run would exceed step_count={step_count}."
        )
        return copy.replace(task, steps=step_count)


def flatten_images(images):
    return images.reshape(len(images), -1)


def load_mnist_problem(data_path):
    layers = [flatten_images, nn.Dense(128), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)]
    return SparseProblem(
        title="MNIST, an MLP with 1% of its weights",
        model=nn.Sequential(layers),
        splits=study.load_mnist(data_path),
        batch_size=128,
        sparsity=0.99,
        step_counts=[250, 1000, 4000],
        l1_values=[2e-4, 5e-4, 1.25e-3],
        learning_rate=0.02,
        b2_values=(0.95, 0.999),
    )


def load_har_problem(data_path):
    return SparseProblem(
        title="Activities, a CNN with 2% of its weights",
        model=study.ActivityCNN(),
        splits=study.load_har(data_path),
        batch_size=64,
        sparsity=0.98,
        step_counts=[100, 400, 1600],
        l1_values=[2e-3, 7e-3, 2.5e-2],
        learning_rate=0.02,
    )


@functools.cache
def load_notebook_namespace(data_path):
    """Executes the notebook cells tagged "model", which load MiniLM and TREC; returns globals."""
    namespace = {"DATA_PATH": data_path}
    for cell in nbformat.read(NOTEBOOK_PATH, as_version=4).cells:
        if "model" in cell.metadata.get("tags", []):
            exec(cell.source, namespace)
    return namespace


class FineTunedMiniLM(nn.Module):
    """MiniLM with a new classification head and a trainable delta on its last layer.

    Attributes:
        data_path: The NLTK data directory that holds TREC, or None to download it.
        method: A key of `TRAINABLE_NDIMS`. "lora" trains a rank-1 delta for each matrix.
    """

    data_path: Any
    method: str

    @nn.compact
    def __call__(self, inputs):
        namespace = load_notebook_namespace(self.data_path)
        zeros_init = nn.initializers.zeros
        deltas = {}
        for name, weight in namespace["base"].items():
            if weight.ndim not in TRAINABLE_NDIMS[self.method]:
                continue
            if self.method == "biases" and "bias" not in name:
                continue
            if self.method == "lora":
                down = self.param(f"{name}.down", nn.initializers.normal(0.05), weight.shape[1:])
                up = self.param(f"{name}.up", zeros_init, weight.shape[:1])
                deltas[name] = jnp.outer(up, down)
            else:
                deltas[name] = self.param(name, zeros_init, weight.shape)
        class_count = len(namespace["classes"])
        params = {
            "difference": deltas,
            "head": self.param("head", zeros_init, (MINILM_HIDDEN_SIZE, class_count)),
            "bias": self.param("bias", zeros_init, class_count),
        }
        return namespace["compute_logits"](params, inputs)


def make_delta_mask(params):
    """Selects every parameter of `FineTunedMiniLM` except those of the classification head."""
    return {name: name not in ("head", "bias") for name in params}


def load_trec_problem(data_path, method="matrices"):
    namespace = load_notebook_namespace(data_path)
    prunable_count = sum(weight.size for weight in namespace["base"].values() if weight.ndim == 2)
    return SparseProblem(
        title=f"TREC, MiniLM with {NONZERO_DELTA_COUNT:,} weights changed",
        model=FineTunedMiniLM(data_path, method),
        splits=[namespace[split] for split in ("train", "validation", "test")],
        batch_size=64,
        sparsity=1 - NONZERO_DELTA_COUNT / prunable_count,
        step_counts=[50, 100, 200],
        l1_values=[6e-4, 2e-3, 6e-3],
        learning_rate=0.015,
        mask=make_delta_mask,
    )
