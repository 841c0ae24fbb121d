import collections
import functools
import importlib
import multiprocessing
import os
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import distributed
import jax
import jax.numpy as jnp
import loky
import numpy as np
import pandas as pd
import pytest

from fracax import study
from tests.study.tasks import make_quadratic_task, run_sweep


class InstrumentedTask:
    """Task functions that log each worker's events to files, and can crash one worker."""

    def __init__(self, directory, crashes=False, megabytes=0):
        self.megabytes = megabytes
        self.directory, self.crashes, self.caller_pid, self.epochs = (
            Path(directory),
            crashes,
            os.getpid(),
            0,
        )

    def __setstate__(self, state):
        vars(self).update(state)
        self.log_event("received")
        self.data = np.ones(self.megabytes << 20, np.uint8)

    def __getstate__(self):
        return vars(self) | {"epochs": 0}

    def log_event(self, event):
        with (self.directory / f"{event}.txt").open("a") as file:
            print(os.getpid(), file=file)

    def read_pids(self, event):
        return (self.directory / f"{event}.txt").read_text().split()

    def assert_workers_compiled_once(self):
        # Each also traces the task with SGD, for its fingerprint.
        assert set(collections.Counter(self.read_pids("traced")).values()) == {2}

    def step(self, *arguments):
        if os.getpid() != self.caller_pid:
            self.log_event("traced")
        return make_quadratic_task().step(*arguments)

    def batches(self, rng):
        self.epochs += 1
        should_crash = self.crashes and self.epochs == 60 and os.getpid() != self.caller_pid
        if should_crash and not (self.directory / "crashed.txt").exists():
            self.log_event("crashed")
            os._exit(1)
        return [None]


class RecordingExecutorMixin:
    """Records each submitted trial with its payload."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.jobs = []

    def submit(self, function, *job):
        if len(job) == 2:  # Threads share the caller's task, so there is no payload.
            self.jobs.append((None, job[1]))
        elif job:
            _function, _study_id, payload, trial, _nonce = job
            self.jobs.append((payload, trial))
        return super().submit(function, *job)


class RecordingThreadPool(RecordingExecutorMixin, ThreadPoolExecutor):
    pass


class RecordingProcessPool(RecordingExecutorMixin, loky.ProcessPoolExecutor):
    pass


def run_comparison(instrumented=None, **options):
    task = (
        make_quadratic_task(step=instrumented.step, batches=instrumented.batches)
        if instrumented
        else make_quadratic_task()
    )
    return study.compare(task, "fsgd", [0.5, 1.5], seeds=4, progress=False, **options)


run_serial_comparison = functools.cache(run_comparison)


def assert_equals_serial(result):
    pd.testing.assert_frame_equal(result.runs, run_serial_comparison().runs, check_exact=True)
    pd.testing.assert_frame_equal(result.table, run_serial_comparison().table, check_exact=True)


@pytest.mark.release
def test_loky_workers_compile_once_and_worker_crash_loses_no_completed_run(tmp_path):
    instrumented, directory = InstrumentedTask(tmp_path, crashes=True), tmp_path / "study"
    with loky.ProcessPoolExecutor(1) as executor, pytest.raises(BrokenExecutor):
        run_comparison(instrumented, executor=executor, folder=directory)
    assert 0 < len(study.load_runs(directory)) < len(run_serial_comparison().runs)
    with RecordingProcessPool(2) as executor:
        assert_equals_serial(run_comparison(instrumented, executor=executor, folder=directory))
        assert 2 <= sum(bool(payload) for payload, _ in executor.jobs) <= len(executor.jobs) / 10
        assert (
            2
            <= len(instrumented.read_pids("received"))
            == len(set(instrumented.read_pids("received")))
        )
        instrumented.assert_workers_compiled_once()

        jax.config.update("jax_enable_x64", True)
        try:
            pd.testing.assert_frame_equal(
                run_sweep(executor=executor), run_sweep(), check_exact=True
            )
        finally:
            jax.config.update("jax_enable_x64", False)
        lock = threading.Lock()
        with pytest.raises(ValueError, match="cannot be pickled"):
            run_sweep(make_quadratic_task(batches=lambda rng: [lock.locked()]), executor=executor)


MUTABLE_TASK_SOURCE = """
import numpy as np
from tests.study.tasks import make_quadratic_task

TARGET = SCALE = BATCH = 1.0

def step(*arguments):
    return make_quadratic_task(TARGET).step(*arguments)

def evaluate(state, split):
    return SCALE * np.sum(np.asarray(state["w"]) ** 2)

def batches(rng):
    return [BATCH]

task = make_quadratic_task(step=step, evaluate=evaluate, batches=batches)
"""


@pytest.mark.release
def test_executor_rejects_worker_with_different_task(tmp_path, monkeypatch):
    (tmp_path / "mutable_task.py").write_text(MUTABLE_TASK_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module, directory = importlib.import_module("mutable_task"), tmp_path / "study"
    with study.local_workers(1) as executor:
        for name, cause in ("TARGET", "step"), ("BATCH", "data"), ("SCALE", "repeated"):
            with monkeypatch.context() as patch:
                patch.setattr(module, name, 5.0)
                with pytest.raises(ValueError, match=f"Fingerprint mismatch on a worker.*{cause}"):
                    run_sweep(module.task, executor=executor, folder=directory)
        assert not directory.exists()
        pd.testing.assert_frame_equal(
            run_sweep(module.task, executor=executor), run_sweep(module.task)
        )


def describe_worker():
    time.sleep(0.05)
    return os.getpid(), jnp.ones(1).device.id, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]


@pytest.mark.release
def test_local_workers_assign_devices_and_keep_large_task(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    instrumented, worker_descriptions = InstrumentedTask(tmp_path, megabytes=350), set()
    with study.local_workers(2) as executor:
        while len(worker_descriptions) < 2:
            worker_descriptions |= {
                x.result() for x in [executor.submit(describe_worker) for _ in range(4)]
            }
        time.sleep(1)  # At this interval, Loky restarts a worker that has grown by 300 MB.
        run_sweep(make_quadratic_task(step=instrumented.step), executor=executor)
    assert sorted(x[1:] for x in worker_descriptions) == [(0, "false"), (1, "false")]
    assert set(map(int, instrumented.read_pids("received"))) <= {x[0] for x in worker_descriptions}


@pytest.mark.release
def test_dask_executor_recovers_from_worker_crash(tmp_path):
    instrumented, loopback_host = InstrumentedTask(tmp_path, crashes=True), "127.0.0.1"
    options = {"host": loopback_host, "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            scheduler_kwargs={"dashboard_address": f"{loopback_host}:0"},
            **options,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_equals_serial(run_comparison(instrumented, executor=client.get_executor()))
    assert instrumented.read_pids("crashed")
    instrumented.assert_workers_compiled_once()


def test_thread_executor_sends_no_payload_and_batches_all_orders():
    with RecordingThreadPool(2) as executor:
        assert_equals_serial(run_comparison(executor=executor))
    payloads, trials = zip(*executor.jobs, strict=True)
    assert not any(payloads)
    assert len(trials) == len(run_serial_comparison().runs)
    assert {dict(trial.config)["nu"] for trial in trials[:9]} == {0.5, 1, 1.5}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_executor_rejects_forked_workers():
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor,
        pytest.raises(ValueError, match="forks its workers"),
    ):
        run_sweep(executor=executor)
