"""False positive rate of `study.compare` in real training.

In these studies `nu` only rescales the learning rate. The null hypothesis therefore holds, and
every "better" or "worse" verdict is a false positive.

    python -m tests.benchmarks.experiments.null_studies
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from fracax import study
from tests.study.tasks import (
    compute_rastrigin_loss,
    make_minimization_task,
    make_two_gaussians_task,
)


def compute_ackley_loss(params):
    root_mean_square = jnp.sqrt((params**2).mean() + 1e-12)
    radial_term = 20 * (1 - jnp.exp(-0.2 * root_mean_square))
    cosine_term = jnp.exp(jnp.cos(2 * jnp.pi * params).mean())
    return radial_term + jnp.e - cosine_term


def compute_egg_crate_loss(params):
    return (params**2 + 25 * jnp.sin(params) ** 2).sum()


def compute_rosenbrock_loss(params):
    return (1 - params[0]) ** 2 + 100 * (params[1] - params[0] ** 2) ** 2


def compute_ill_conditioned_loss(params):
    return (params[0] - 1) ** 2 + 300 * (params[1] + params[0]) ** 2


def make_random_start_task(loss_fn, rng, **task_options):
    initial_params = rng.uniform(-5, 5, 2)
    return make_minimization_task(loss_fn, initial_params, **task_options)


def make_digits_task(rng):
    model = study.MLP(hidden=int(rng.integers(8, 33)))
    epoch_count = int(rng.integers(2, 6))
    return study.classifier(model, *study.load_digits(), epochs=epoch_count)


def make_small_validation_gaussians_task(rng):
    return make_two_gaussians_task(rng, validation_size=int(rng.integers(10, 50)))


def make_small_validation_digits_task(rng):
    train_split, (inputs, labels), test_split = study.load_digits()
    shuffled_indices = rng.permutation(len(labels))
    indices = shuffled_indices[: rng.integers(10, 50)]
    validation_split = inputs[indices], labels[indices]
    return study.classifier(study.MLP(16), train_split, validation_split, test_split, epochs=3)


# Each factory takes a NumPy generator. A task's index is part of its seed, so append new tasks.
TASK_FACTORIES = {
    "multimodal: Rastrigin": functools.partial(make_random_start_task, compute_rastrigin_loss),
    "multimodal: Ackley": functools.partial(make_random_start_task, compute_ackley_loss),
    "multimodal: egg crate": functools.partial(make_random_start_task, compute_egg_crate_loss),
    "smooth: Rosenbrock": functools.partial(make_random_start_task, compute_rosenbrock_loss),
    "smooth: ill-conditioned quadratic, log scale": functools.partial(
        make_random_start_task, compute_ill_conditioned_loss, log_scale=True
    ),
    "smooth: MLP on digits": make_digits_task,
    "10 to 50 validation rows: two Gaussians": make_small_validation_gaussians_task,
    "10 to 50 validation rows: digits": make_small_validation_digits_task,
}
BASE_OPTIMIZERS = [optax.adam, optax.sgd, optax.rmsprop, functools.partial(optax.sgd, momentum=0.9)]


def run_null_study(task_name, seed):
    """Runs one study whose optimizer uses `nu` only to rescale its learning rate."""
    task_index = list(TASK_FACTORIES).index(task_name)
    rng = np.random.default_rng([seed, task_index])
    base_optimizer = BASE_OPTIMIZERS[seed % len(BASE_OPTIMIZERS)]
    scale_per_unit_nu = 10 ** rng.uniform(-1.5, 1.5)

    def make_rescaled_optimizer(learning_rate, nu):
        return base_optimizer(learning_rate * scale_per_unit_nu ** (nu - 1))

    task = TASK_FACTORIES[task_name](rng)
    return study.compare(task, {"rescaled": make_rescaled_optimizer}, progress=False)


def has_significant_verdict(table):
    return table.verdict.isin(["better", "worse"]).any()


def has_unadjusted_interval_excluding_zero(table):
    return ((table.plain_low > 0) | (table.plain_high < 0)).any()


def count_false_positives(seeds=range(3000, 3040)):
    """Runs one null study per task and seed, and returns one row of counts per task."""
    rows = []
    for task_name in TASK_FACTORIES:
        tables = [run_null_study(task_name, seed).table for seed in seeds]
        jax.clear_caches()
        false_positive_count = sum(map(has_significant_verdict, tables))
        unadjusted_count = sum(map(has_unadjusted_interval_excluding_zero, tables))
        rows.append(
            {
                "task": task_name,
                "studies": len(tables),
                "with a false positive": false_positive_count,
                "with an unadjusted interval that excludes 0": unadjusted_count,
            }
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    print(count_false_positives().to_string(index=False))
