"""Verifies that the saved runs in a directory belong to the current study."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fracax.study._storage import schema
from fracax.study._storage.fingerprint import (
    StudyFingerprint,
    describe_component_mismatch,
    describe_score_mismatch,
    have_same_scores,
)
from fracax.study._storage.store import RunStore
from fracax.study._trial import Outcome, Trial

# A run whose validation score moved by less than this fraction says little about the optimizer.
_MIN_RELATIVE_SCORE_CHANGE = 0.01


class _Mismatch(NamedTuple):
    description: str
    override_key: str
    override_value: object  # The current study's value, which `trust_folder` stores.


def load_reusable_records(
    store: RunStore,
    fingerprint: StudyFingerprint,
    run_trial: Callable[[Trial], Outcome],
    has_improved: Callable[[Sequence[float]], bool],
    override_mismatches: bool,
) -> dict[str, schema.Record]:
    """Returns the saved records by run key, after verifying them against `fingerprint`.

    Args:
        store: The study directory.
        fingerprint: The fingerprint of the current study.
        run_trial: Trains a trial, to verify what the digests do not cover.
        has_improved: Whether a validation curve has the status "ok" in the current task.
        override_mismatches: Whether to store each mismatch as an override instead of raising.
    """
    # Format 1 did not store the actual scores of a failed run, so such a run is trained again.
    records = {
        run_key: record
        for run_key, record in store.records.items()
        if not schema.is_format_1(record)
        or (record["status"] == "ok" and has_improved(record["curve"]))
    }
    new_overrides = {}
    for mismatch in _find_mismatches(store, records, fingerprint, run_trial):
        if not override_mismatches:
            raise ValueError(
                f"Fingerprint mismatch in {store.directory}: {mismatch.description}. Use another "
                "directory. If the data, model, metric and optimizers are known to be unchanged, "
                "pass trust_folder=True (--trust-folder) once."
            )
        new_overrides[mismatch.override_key] = mismatch.override_value
    if new_overrides:
        store.save_overrides(new_overrides)
    return records


def _find_mismatches(
    store: RunStore,
    records: Mapping[str, schema.Record],
    fingerprint: StudyFingerprint,
    run_trial: Callable[[Trial], Outcome],
) -> Iterator[_Mismatch]:
    """Compares all digests first, and then repeats runs that the digests do not fully cover."""
    current_compile_keys = fingerprint.optimizer_digests.keys()
    saved_compile_keys = set[str]()
    has_outdated_digests = False
    # The records that need a repeated run, by compile key and run key.
    outdated_records = collections.defaultdict[str, dict[str, schema.Record]](dict)
    opaque_records = collections.defaultdict[str, dict[str, schema.Record]](dict)
    for run_key, record in records.items():
        trial = schema.decode_trial(record)
        saved_compile_keys.add(trial.compile_key)
        current = fingerprint.get_trial_fingerprint(trial)
        saved = store.get_saved_fingerprint(record)
        is_outdated = not current.keys() <= saved.keys()  # Formats 1 and 2 lack components.
        for component, mismatch in _find_digest_mismatches(store, trial.label, current, saved):
            if schema.FORMAT_KEY not in saved and component in schema.VERSION_DEPENDENT_COMPONENTS:
                is_outdated = has_outdated_digests = True  # A repeated run decides instead.
            else:
                yield mismatch
        if is_outdated and trial.compile_key in current_compile_keys:
            outdated_records[trial.compile_key][run_key] = record
        elif trial.compile_key in fingerprint.opaque_compile_keys:
            opaque_records[trial.compile_key][run_key] = record

    has_shared_candidate = not saved_compile_keys.isdisjoint(current_compile_keys)
    task_needs_repeat = has_outdated_digests or not fingerprint.is_task_traceable
    if records and task_needs_repeat and not has_shared_candidate:
        description = (
            "the call includes none of the saved optimizers, and the task can only be verified by "
            "repeating a saved run (keep one saved optimizer in the call)"
        )
        yield _Mismatch(description, schema.DISJOINT_CANDIDATES_OVERRIDE_KEY, None)

    repeated_run_keys = []
    for group in outdated_records.values():
        repeated_run_keys.append(_select_most_stable_run(_filter_informative_runs(store, group)))
    for group in opaque_records.values():
        repeated_run_keys += _select_extreme_and_best_runs(_filter_informative_runs(store, group))
    for run_key in repeated_run_keys:
        trial = schema.decode_trial(records[run_key])
        outcome = run_trial(trial)
        if not have_same_scores(outcome, store.get_expected_outcome(run_key)):
            description = describe_score_mismatch(trial.label)
            yield _Mismatch(description, run_key, schema.encode_outcome(outcome))


def _find_digest_mismatches(
    store: RunStore, label: str, current: schema.Fingerprint, saved: schema.Fingerprint
) -> Iterator[tuple[str, _Mismatch]]:
    """Yields each shared component that differs, with its mismatch. Raises if the epochs do."""
    current_epochs = current[schema.EPOCHS]
    saved_epochs = saved.get(schema.EPOCHS, current_epochs)
    if saved_epochs != current_epochs:
        raise ValueError(
            f"Fingerprint mismatch in {store.directory}: the saved runs have "
            f"epochs={saved_epochs}, but this task has epochs={current_epochs}. "
            "Use another directory."
        )
    for component, current_value in current.items():
        if component in saved:
            override_key = schema.compute_override_key(component, saved[component])
            if current_value != store.overrides.get(override_key, saved[component]):
                description = describe_component_mismatch(component, label)
                yield component, _Mismatch(description, override_key, current_value)


def _filter_informative_runs(
    store: RunStore, records: Mapping[str, schema.Record]
) -> dict[str, schema.Record]:
    """Narrows `records` by each criterion in turn, unless that would leave none."""

    def has_moved(curve: Sequence[float]) -> bool:
        return not math.isclose(curve[0], curve[-1], rel_tol=_MIN_RELATIVE_SCORE_CHANGE)

    # Runs with an override come first, so that one `trust_folder` call suffices.
    run_keys = [key for key in records if key in store.overrides] or list(records)
    run_keys = [key for key in run_keys if records[key]["status"] == "ok"] or run_keys
    run_keys = [key for key in run_keys if has_moved(records[key]["curve"])] or run_keys
    return {key: records[key] for key in run_keys}


def _select_extreme_and_best_runs(records: Mapping[str, schema.Record]) -> list[str]:
    """Returns the keys of the runs with the lowest, the highest and the best learning rate."""

    def get_signed_score(key: str) -> float:
        return float(records[key]["validation"]) * (1 if records[key]["higher_is_better"] else -1)

    run_keys = sorted(records, key=lambda key: records[key]["learning_rate"])
    return list(dict.fromkeys([run_keys[0], run_keys[-1], max(run_keys, key=get_signed_score)]))


def _select_most_stable_run(records: Mapping[str, schema.Record]) -> str:
    """Returns the key of the run with the lowest order and then the lowest learning rate.

    An equivalent jaxpr may round differently, which high orders and learning rates amplify into
    different scores. nu=1 is the last choice, because it would hide a change of the Caputo factor.
    """

    def get_sort_key(run_key: str) -> tuple[bool, float, float]:
        nu = records[run_key].get("nu", 1)
        return nu == 1, nu, records[run_key]["learning_rate"]

    return min(records, key=get_sort_key)
