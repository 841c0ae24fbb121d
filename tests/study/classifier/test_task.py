import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import fracax
from fracax import study
from tests.study.classifier.data import FRAME, LABELS
from tests.study.tasks import run_sweep

RNG = np.random.default_rng(0)


def test_classifier_schedule_does_not_scale_pruning_updates():
    task = study.classifier(nn.Dense(10), *study.load_digits(), epochs=1)
    optimizer = fracax.with_pruning(optax.sgd(0.1), 0.9, steps=14)
    state = task.init(optimizer, jax.random.key(0))
    for batch in task.batches(np.random.default_rng(0)):
        state = jax.jit(task.step, static_argnums=0)(optimizer, state, batch)
    assert np.count_nonzero(state.params["kernel"]) == 64


def test_classifier_epoch_yields_each_example_once():
    x = np.arange(1100 * 256, dtype=np.float32).reshape(1100, 256)
    split = x, np.zeros(1100, int)
    task = study.classifier(study.MLP(2), split, split, split, batch_size=100)
    groups = list(task.batches(np.random.default_rng(0)))
    recorded = np.concatenate([inputs[:count, :, 0].ravel() for inputs, _, count in groups])
    np.testing.assert_array_equal(np.sort(recorded), x[:, 0])
    state = task.init(optax.sgd(0.0), jax.random.key(0))
    assert task.step(optax.sgd(0.0), state, jax.device_put(groups[-1])).step == groups[-1][2] == 1


def test_classifier_training_matches_numpy_softmax_regression():
    """Covers the schedule, the seeded batch order and the use of each split."""
    x, y = RNG.normal(size=(90, 3)).astype(np.float32), RNG.integers(2, size=90)
    model = nn.Dense(2, use_bias=False, kernel_init=nn.initializers.zeros)
    splits = (x[:30], y[:30]), (x[30:60], y[30:60]), (x[60:], y[60:])
    schedules = (
        (None, lambda step_index: (1 + np.cos(np.pi * step_index / 6)) / 2),
        (lambda step_index: 1 / (1 + step_index),) * 2,
    )
    for schedule, multiplier in schedules:
        task = study.classifier(model, *splits, epochs=2, batch_size=8, schedule=schedule)
        state, weights = task.init(optax.sgd(0.5), jax.random.key(0)), np.zeros((3, 2))
        step, task_rng, reference_rng = (
            jax.jit(task.step, static_argnums=0),
            *map(np.random.default_rng, (7, 7)),
        )
        optimizer = optax.sgd(0.5)
        for epoch in range(2):
            for batch in task.batches(task_rng):
                state = step(optimizer, state, batch)
            for step_index, rows in enumerate(
                reference_rng.permutation(30)[:24].reshape(3, 8), start=3 * epoch
            ):
                probabilities = np.exp(x[rows] @ weights) / np.exp(x[rows] @ weights).sum(
                    axis=1, keepdims=True
                )
                weights -= (
                    0.5
                    * multiplier(step_index)
                    * x[rows].T
                    @ (probabilities - np.eye(2)[y[rows]])
                    / 8
                )
        np.testing.assert_allclose(state.params["kernel"], weights, atol=1e-6)
        for split, (inputs, labels) in zip(("validation", "test"), splits[1:], strict=True):
            assert float(task.evaluate(state, split)) == np.mean(
                (inputs @ weights).argmax(1) == labels
            )


@pytest.mark.parametrize(
    ("class_frequencies", "guess_probabilities", "above_chance_accuracy"),
    [
        ([0.1] * 10, [0.1] * 10, 0.16),
        ([0.95, 0.05], [0.99, 0.01], 0.96),
        ([0.5, 0.5], [0.5] * 2, 0.6),
    ],
)
def test_classifier_baseline_exceeds_random_guessing(
    class_frequencies, guess_probabilities, above_chance_accuracy
):
    labels = np.repeat(
        range(len(class_frequencies)), np.multiply(class_frequencies, 500).round().astype(int)
    )
    split = np.zeros((500, 1)), labels
    threshold = study.classifier(study.MLP(1), split, split, split).baseline
    guesses = np.random.default_rng(0).choice(
        len(guess_probabilities), (2000, 500), p=guess_probabilities
    )
    assert ((guesses == labels).mean(axis=1) > threshold).mean() < 0.005
    assert max(class_frequencies) <= threshold < above_chance_accuracy


def test_classifier_evaluates_all_batches_of_large_split():
    split = RNG.normal(size=(2500, 2)), RNG.integers(2, size=2500)
    task = study.classifier(nn.Dense(2, use_bias=False), split, split, split)
    state = task.init(optax.sgd(0.1), jax.random.key(0))
    expected = np.mean((split[0] @ np.asarray(state.params["kernel"])).argmax(1) == split[1])
    assert float(task.evaluate(state, "test")) == expected


def test_classifier_evaluation_does_not_use_stale_jit_cache():
    signs = [1]

    def build_task():
        model = nn.Sequential([nn.Dense(2), lambda x: signs[-1] * x])
        return study.classifier(model, *[(FRAME, LABELS)] * 3, batch_size=8)

    task, options = build_task(), {"orders": 1, "learning_rates": 0.3, "seeds": 1}
    run_sweep(task, **options)
    signs.append(-1)
    assert run_sweep(task, **options).test[0] == run_sweep(build_task(), **options).test[0] > 0.9
