"""Iterates over the training batches of a run."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from fracax.study._storage.digest import digest_batches
from fracax.study._task import Task

MAX_BATCHES_PER_EPOCH = 1_000_000  # Applies only if the task does not set `steps`.


def iterate_epochs(task: Task, seed: int) -> Iterator[Iterable[Any]]:
    """Yields one iterable of batches per epoch. Consume each before requesting the next."""
    rng = np.random.default_rng(seed)
    data_passes = (_iterate_batches(task, rng) for _ in itertools.count())
    if task.steps is None:
        return itertools.islice(data_passes, task.epochs)
    batch_stream = itertools.chain.from_iterable(data_passes)
    return (itertools.islice(batch_stream, task.steps) for _ in range(task.epochs))


def validate_deterministic_batches(task: Task) -> None:
    """Raises unless two runs with the same seed get the same batches in their first epoch."""

    def digest_first_epoch() -> str:
        description = "Reading one epoch. If batches is infinite, set Task(steps=...)"
        batches = next(iterate_epochs(task, seed=0))
        return digest_batches(tqdm(batches, description, delay=10, leave=False))

    if digest_first_epoch() != digest_first_epoch():
        raise ValueError(
            "batches(rng) yielded different batches for the same seed, so runs would not be "
            "paired. Draw all randomness from rng, and keep no state between calls. Instead of "
            "shuffling a shared array in place, index it with rng.permutation(len(array))."
        )


def _iterate_batches(task: Task, rng: np.random.Generator) -> Iterator[Any]:
    """Yields from one call of `task.batches`. Raises if that is empty or appears infinite."""
    batch_count = 0
    for batch_count, batch in enumerate(task.batches(rng), start=1):
        if batch_count > MAX_BATCHES_PER_EPOCH and task.steps is None:
            raise ValueError(
                f"batches(rng) yielded over {MAX_BATCHES_PER_EPOCH:,} batches, and may be "
                "infinite. Set the number of batches per epoch with Task(steps=...)."
            )
        yield batch
    if not batch_count:
        raise ValueError(
            "batches(rng) yielded no batches. Return a new iterator from every call; "
            "a shared generator is exhausted after the first epoch."
        )
