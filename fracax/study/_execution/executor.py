"""Dispatches trials to a `concurrent.futures.Executor`, and verifies each worker's task."""

import contextlib
import functools
import os
import queue
import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import cloudpickle

from fracax.study._execution.jax_context import JaxContext
from fracax.study._execution.runner import TrialRunner
from fracax.study._storage.fingerprint import (
    StudyFingerprint,
    describe_component_mismatch,
    describe_score_mismatch,
    have_same_scores,
)
from fracax.study._trial import Outcome, Trial

type _WorkerId = str
type _Reply = Outcome | _WorkerId

_MAX_CACHED_RUNNERS = 3  # Evicting the oldest runner frees its task's data.

# The state of a worker process.
_cached_runners: dict[str, TrialRunner] = {}  # By study ID.
_cache_lock = threading.Lock()
_worker_id = uuid.uuid4().hex
_submitter_pids: set[int] = set()  # A forked worker inherits its parent's entry.


class TrialExecutor:
    """Runs trials serially, on threads or on worker processes.

    An `Executor` cannot address a specific worker. A worker process that lacks the task therefore
    replies with its ID, and the trial is resubmitted with the pickled task as its payload.
    """

    def __init__(
        self, runner: TrialRunner, executor: Executor | None, skip_repeated_runs: bool
    ) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise ValueError(
                f"executor has type {type(executor).__name__}. Pass a concurrent.futures.Executor, "
                "such as that of study.local_workers(2) or a Dask client's get_executor()."
            )
        self._runner = runner
        self._executor = executor
        self._skip_repeated_runs = skip_repeated_runs
        self._study_id = uuid.uuid4().hex
        _submitter_pids.add(os.getpid())

    @functools.cached_property
    def _payload(self) -> bytes:
        """The pickled runner, with the fingerprint and outcomes that a worker must reproduce."""
        runner, fingerprint = self._runner, self._runner.fingerprint
        expected_outcomes = {
            trial: runner.run_trial(trial)
            for trial in runner.example_trials
            if trial.compile_key in fingerprint.opaque_compile_keys and not self._skip_repeated_runs
        }
        try:
            return bytes(cloudpickle.dumps((runner, fingerprint, expected_outcomes)))
        except Exception as error:
            raise ValueError(
                f"The task and its optimizers cannot be pickled for the executor ({error}). "
                "Create files, locks and connections inside the task's functions, or use threads."
            ) from error

    def run_trials(self, trials: Iterable[Trial]) -> Iterator[tuple[Trial, Outcome]]:
        """Yields each trial with its outcome, in order of completion."""
        if self._executor is None:
            return ((trial, self._runner.run_trial(trial)) for trial in trials)
        return self._run_concurrently(self._executor, trials)

    def _run_concurrently(
        self, executor: Executor, trials: Iterable[Trial]
    ) -> Iterator[tuple[Trial, Outcome]]:
        uses_threads = isinstance(executor, ThreadPoolExecutor)
        call_in_context = JaxContext(include_devices=uses_threads).call_function
        completed: queue.SimpleQueue[Future[_Reply]] = queue.SimpleQueue()
        # Each future's trial and, if it carries the payload, the worker that requested that.
        pending: dict[Future[_Reply], tuple[Trial, _WorkerId | None]] = {}
        workers_awaiting_payload: set[_WorkerId | None] = set()

        def submit_trial(trial: Trial, requester: _WorkerId | None) -> None:
            future: Future[_Reply]
            if uses_threads:
                future = executor.submit(call_in_context, self._runner.run_trial, trial)
            else:
                payload = self._payload if requester else None
                nonce = uuid.uuid4().int  # Dask would return a cached reply for equal arguments.
                arguments: tuple[object, ...] = self._study_id, payload, trial, nonce
                future = executor.submit(call_in_context, _run_trial_on_worker, *arguments)
            pending[future] = trial, requester
            future.add_done_callback(completed.put)

        try:
            for trial in trials:
                submit_trial(trial, None)
            while pending:
                future = completed.get()
                trial, requester = pending.pop(future)
                reply = future.result()
                workers_awaiting_payload.discard(requester)
                if isinstance(reply, Outcome):
                    yield trial, reply
                else:
                    # Keep at most one payload in flight per worker.
                    submit_trial(trial, None if reply in workers_awaiting_payload else reply)
                    workers_awaiting_payload.add(reply)
        finally:
            for future in pending:
                future.cancel()
            if pending:
                # Loky's shutdown can deadlock if the last queued jobs were cancelled, so append a
                # no-op. That raises RuntimeError if the executor is broken or already shut down.
                with contextlib.suppress(RuntimeError):
                    executor.submit(int)


def _run_trial_on_worker(study_id: str, payload: bytes | None, trial: Trial, _nonce: int) -> _Reply:
    """Returns the trial's outcome, or this worker's ID to request the payload."""
    if _submitter_pids - {os.getpid()}:
        raise ValueError(
            "executor forks its workers, and JAX deadlocks after a fork. Use study.local_workers, "
            'or pass mp_context=multiprocessing.get_context("spawn").'
        )
    with _cache_lock:
        if study_id not in _cached_runners:
            if payload is None:
                return _worker_id
            # By default each process preallocates most of a GPU's memory on first use.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            _cached_runners[study_id] = _load_verified_runner(payload)
            if len(_cached_runners) > _MAX_CACHED_RUNNERS:
                oldest_study_id = next(iter(_cached_runners))
                del _cached_runners[oldest_study_id]
        runner = _cached_runners[study_id]
    return runner.run_trial(trial)


def _load_verified_runner(payload: bytes) -> TrialRunner:
    """Unpickles the runner. Raises unless it reproduces the caller's fingerprint and outcomes."""
    runner: TrialRunner
    expected_fingerprint: StudyFingerprint
    runner, expected_fingerprint, expected_outcomes = cloudpickle.loads(payload)
    hint = (
        "Each worker imports the task's module again. The module must not depend on unseeded "
        "randomness, the working directory or changes after import. Restart workers after an edit."
    )
    trials = (trial._replace(seed=seed) for trial in runner.example_trials for seed in runner.seeds)
    for trial in trials:
        actual = runner.fingerprint.get_trial_fingerprint(trial)
        for component, expected in expected_fingerprint.get_trial_fingerprint(trial).items():
            if actual.get(component) != expected:
                description = describe_component_mismatch(component, trial.label)
                raise ValueError(f"Fingerprint mismatch on a worker: {description}. {hint}")
    for trial, expected_outcome in expected_outcomes.items():
        if not have_same_scores(runner.run_trial(trial), expected_outcome):
            raise ValueError(
                f"Fingerprint mismatch on a worker: {describe_score_mismatch(trial.label)}. {hint} "
                "If only its device's rounding differs, pass trust_folder=True (--trust-folder)."
            )
    return runner
