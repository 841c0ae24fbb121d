"""A pool of worker processes that share the cores and GPUs of one machine."""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from multiprocessing.queues import SimpleQueue

import jax
import loky

from fracax._utils import validation

MAX_WORKER_COUNT = 256
_PARENT_POLL_SECONDS = 0.5


@contextlib.contextmanager
def local_workers(count: int) -> Iterator[Executor]:
    """A context manager that returns an `executor` of `count` local processes, at most 256.

    The workers divide the cores and GPUs among themselves, allocate GPU memory on demand, and
    terminate when the block or this process exits. Enter it before the first use of JAX, so that
    this process does not preallocate GPU memory either.
    """
    validation.validate_count("count", count, max_value=MAX_WORKER_COUNT)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    worker_environment = {
        # By default each worker starts one thread per core, which oversubscribes the CPU.
        "PJRT_NPROC": str(max(1, loky.cpu_count() // count)),
        # Loky would treat the memory of a large task as a leak, and restart the worker.
        "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
    }
    worker_indices = multiprocessing.get_context("loky").SimpleQueue()
    for index in range(count):
        worker_indices.put(index)
    executor = loky.ProcessPoolExecutor(
        count,
        initializer=_initialize_worker,
        initargs=(worker_indices, os.getpid()),
        env=worker_environment,
    )
    try:
        yield executor
    finally:
        executor.shutdown(kill_workers=True)


def _initialize_worker(worker_indices: SimpleQueue[int], parent_pid: int) -> None:
    """Assigns this worker a device, round-robin, and makes it exit when its parent does."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    devices = jax.local_devices()
    device = devices[worker_indices.get() % len(devices)]
    jax.default_device(device).__enter__()
