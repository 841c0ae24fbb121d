import itertools

import numpy as np
import pytest

from fracax import study
from tests.study.tasks import make_quadratic_task, run_sweep


def test_sweep_seeds_batch_generator_with_run_seed():
    recorded = []

    def batches(rng):
        recorded.append(rng.random())
        return [None]

    run_sweep(make_quadratic_task(batches=batches, epochs=2), orders=1, learning_rates=0.1, seeds=2)
    runs = recorded[2:]  # The determinism check reads the first epoch twice.
    assert runs == [x for seed in (0, 1) for x in np.random.default_rng(seed).random(2)]


def make_batch_sum_task(batches, **options):
    """Returns a task whose score is the running sum of its batches."""
    return study.Task(
        lambda optimizer, key: 0.0,
        lambda optimizer, total, batch: total + batch,
        lambda total, split: total,
        batches,
        higher_is_better=True,
        **options,
    )


@pytest.mark.parametrize(
    ("batches", "curve"),
    [(lambda rng: itertools.count(1.0), [0, 6, 21]), (lambda rng: [1.0, 10.0], [0, 12, 33])],
    ids=["infinite", "too few"],
)
def test_task_steps_splits_one_batch_stream_into_epochs(batches, curve):
    assert run_sweep(make_batch_sum_task(batches, steps=3, epochs=2), seeds=1).curve[0] == curve


def test_sweep_rejects_infinite_batches_without_steps(monkeypatch):
    monkeypatch.setattr("fracax.study._execution.batches.MAX_BATCHES_PER_EPOCH", 50)
    with pytest.raises(ValueError, match=r"over 50 batches.*Task\(steps="):
        run_sweep(make_batch_sum_task(lambda rng: itertools.count(1.0)))
    with pytest.raises(ValueError, match="steps=0"):
        make_batch_sum_task(list, steps=0)


@pytest.mark.parametrize("kind", ["shuffled in place", "one stream", "unseeded"])
def test_sweep_rejects_nondeterministic_batches(kind):
    rows, stream = np.arange(12.0), itertools.count(1.0)
    batches = {
        "shuffled in place": lambda rng: rng.shuffle(rows) or list(rows),
        "one stream": lambda rng: itertools.islice(stream, 5),
        "unseeded": lambda rng: [np.random.rand()],
    }[kind]
    with pytest.raises(ValueError, match="would not be paired"):
        run_sweep(make_batch_sum_task(batches))
