"""Traces a task's functions, to compute a study's fingerprint and to validate `init`."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import optax

from fracax.study._contender import Contender
from fracax.study._execution.batches import iterate_epochs
from fracax.study._execution.trainer import Trainer, get_init_arguments
from fracax.study._storage import schema
from fracax.study._storage.digest import digest_array, digest_batches, digest_jaxpr, digest_values
from fracax.study._storage.fingerprint import StudyFingerprint, make_sgd_trial
from fracax.study._task import Task


class _TraceResult(NamedTuple):
    digests: dict[str, str]  # By fingerprint component.
    is_traceable: bool  # Whether the digests cover all of the code.


def compute_fingerprint(task: Task, trainers: Iterable[Trainer], seeds: range) -> StudyFingerprint:
    batch_digests = {
        seed: digest_batches(batch for epoch in iterate_epochs(task, seed) for batch in epoch)
        for seed in seeds
    }
    fingerprint = StudyFingerprint(int(task.epochs), list(task.hyperparameters), batch_digests)
    # `step` has one jaxpr per batch shape, such as that of a smaller last batch.
    first_epoch = next(iterate_epochs(task, seed=0))
    batches_by_type = {str(jax.tree.map(jax.typeof, batch)): batch for batch in first_epoch}
    example_batches = batches_by_type.values()

    for trainer in trainers:
        compile_key = trainer.example_trial.compile_key
        trace = _trace_trainer(trainer, example_batches)
        fingerprint.optimizer_digests[compile_key] = digest_values(trace.digests)
        if trainer.is_solver or not trace.is_traceable:
            fingerprint.opaque_compile_keys.add(compile_key)

        sgd_trial = make_sgd_trial(trainer.example_trial, task.hyperparameters)
        if sgd_trial.compile_key not in fingerprint.task_digests:
            # A task that reads its optimizer state may fail with SGD. The optimizer digest, which
            # includes the task's functions, then detects changes on its own.
            with contextlib.suppress(Exception):
                sgd_trainer = Trainer(task, Contender(optax.sgd), sgd_trial)
                sgd_trace = _trace_trainer(sgd_trainer, example_batches)
                fingerprint.task_digests[sgd_trial.compile_key] = sgd_trace.digests
                fingerprint.is_task_traceable = sgd_trace.is_traceable
    return fingerprint


def _trace_trainer(trainer: Trainer, example_batches: Iterable[Any]) -> _TraceResult:
    task = trainer.task
    opaque_objects: list[object] = []
    init_arguments = get_init_arguments(trainer.example_trial)
    init_digests = digest_jaxpr(trainer.init_fn.trace(*init_arguments).jaxpr, opaque_objects)
    abstract_state = jax.eval_shape(trainer.init_fn, *init_arguments)
    step_digests = [
        digest_jaxpr(trainer.step_fn.trace(abstract_state, batch).jaxpr, opaque_objects)
        for batch in example_batches
    ]

    initial_state = trainer.init_fn(*init_arguments)
    evaluate_digests = []
    for split in "validation", "test":
        # Call `evaluate` on a concrete state first, so that no cache inside it stores a tracer.
        task.evaluate(initial_state, split)
        try:
            # A new lambda bypasses JAX's trace cache, which would hide changed held-out data.
            trace_evaluate = jax.make_jaxpr(lambda state, split=split: task.evaluate(state, split))
            evaluate_digests.append(digest_jaxpr(trace_evaluate(abstract_state), opaque_objects))
        except Exception as error:  # Each library raises its own exception type on a tracer.
            opaque_objects.append(error)

    # JAX options such as jax_random_seed_offset change these bits, but not the jaxpr.
    random_bits = jax.random.bits(jax.random.key(0), (3,), "uint32")
    baseline = None if task.baseline is None else float(task.baseline)
    digests = {
        schema.INIT_JAXPR: digest_values(init_digests, digest_array(random_bits)),
        schema.STEP_JAXPR: digest_values(step_digests),
        schema.EVALUATE_JAXPR: digest_values(
            evaluate_digests, bool(task.higher_is_better), baseline
        ),
    }
    return _TraceResult(digests, is_traceable=not opaque_objects)


def validate_deterministic_init(trainer: Trainer) -> None:
    """Raises unless tracing `init` again gives the same jaxpr and constants."""

    def digest_init(trainer: Trainer) -> list[str]:
        traced = trainer.init_fn.trace(*get_init_arguments(trainer.example_trial))
        return digest_jaxpr(traced.jaxpr, opaque_objects=[])

    # A new Trainer has an empty jit cache.
    new_trainer = Trainer(trainer.task, trainer.candidate, trainer.example_trial)
    if digest_init(trainer) != digest_init(new_trainer):
        raise ValueError(
            "init(optimizer, key) returned different states for the same key, so runs would not be "
            "paired. Draw all randomness from key with jax.random. init is jitted, so a value from "
            "NumPy's or Python's generator becomes a constant that differs between optimizers."
        )
