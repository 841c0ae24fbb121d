"""Every file name and key of a study directory, and the conversion of runs to and from records.

Saved directories depend on the strings in this module. None of them is derived from a Python
identifier, so renaming code cannot change a file. Changing one requires a new `FORMAT_VERSION`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from fracax.study._storage.digest import digest_text, digest_values
from fracax.study._trial import Outcome, Trial, make_config

type Record = dict[str, Any]
"""One run: its DataFrame columns and, in a file, its fingerprint."""
type Fingerprint = dict[str, int | str]
"""Maps each component below to its digest, or for `EPOCHS` to the number of epochs."""

FORMAT_VERSION = 4

MANIFEST_FILE = "study.json"
OVERRIDES_FILE = "vouched.json"
RUNS_DIRECTORY = "runs"

# Keys of the manifest.
FORMAT_KEY = "format"  # From format 4, also a key of each saved fingerprint.
FORMAT_1_FINGERPRINT_KEY = "design"  # Format 1 has one fingerprint for the whole directory.

# Keys of a record. Every key that is not listed here is a hyperparameter.
FINGERPRINT_KEY = "fingerprint"
_OUTCOME_KEYS = ("status", "validation", "test", "curve")
_RUN_KEYS = ("seed", "status", "validation", "test", "stage", "higher_is_better", "curve")
_FORMAT_1_DEFAULTS = {"metric": "score", "log_scale": False}  # Format 1 lacks these keys.
REQUIRED_RECORD_KEYS = ("optimizer", "learning_rate", *_RUN_KEYS)
NON_CONFIG_KEYS = {"optimizer", FINGERPRINT_KEY, *_RUN_KEYS, *_FORMAT_1_DEFAULTS}

# Components of a fingerprint.
EPOCHS = "epochs"
BATCHES = "batches"
INIT_JAXPR = "start"
STEP_JAXPR = "training"
EVALUATE_JAXPR = "scoring"
OPTIMIZER_JAXPR = "contender"
# These also cover fracax's own code, whose jaxprs changed after format 3.
VERSION_DEPENDENT_COMPONENTS = (INIT_JAXPR, STEP_JAXPR, OPTIMIZER_JAXPR)

# The override that accepts a call which shares no candidate with the directory.
DISJOINT_CANDIDATES_OVERRIDE_KEY = "contenders"


def compute_run_key(trial: Trial) -> str:
    """Returns the stem of the run's file name, which is also its key in the overrides."""
    fields = f"label={trial.label!r}, setting={trial.config!r}, seed={trial.seed!r}"
    return digest_text(f"(Trial({fields}),)")


def compute_override_key(component: str, saved_value: int | str) -> str:
    """Returns the key under which the overrides hold a replacement for `saved_value`."""
    return digest_values(component, saved_value)


def encode_record(
    trial: Trial, outcome: Outcome, stage: str, higher_is_better: bool, metric: str, log_scale: bool
) -> Record:
    return {
        "optimizer": trial.label,
        **dict(trial.config),
        "seed": trial.seed,
        **dict(zip(_OUTCOME_KEYS, encode_outcome(outcome), strict=True)),
        "stage": stage,
        "higher_is_better": bool(higher_is_better),
        "metric": str(metric),
        "log_scale": bool(log_scale),
    }


def encode_outcome(outcome: Outcome) -> list[str | float | list[float]]:
    """Returns the values of `_OUTCOME_KEYS`, the form in which the overrides hold an outcome."""
    return [outcome.status, outcome.validation, outcome.test, outcome.curve]


def decode_outcome_override(values: Iterable[Any]) -> Outcome:
    return decode_outcome(dict(zip(_OUTCOME_KEYS, values, strict=True)))


def decode_outcome(record: Mapping[Any, Any]) -> Outcome:
    return Outcome(
        status=record["status"],
        validation=record["validation"],
        test=record["test"],
        curve=record["curve"],
    )


def decode_trial(record: Mapping[Any, Any]) -> Trial:
    """Also accepts a DataFrame row, which has NaN for the hyperparameters of other candidates."""
    values = {
        name: value
        for name, value in record.items()
        if name not in NON_CONFIG_KEYS and pd.notna(value)
    }
    return Trial(record["optimizer"], make_config(values), record.get("seed", 0))


def is_format_1(record: Record) -> bool:
    return "metric" not in record


def get_config_columns(names: Iterable[str]) -> list[str]:
    """Returns `optimizer`, `nu`, `learning_rate`, then the other hyperparameters in `names`."""
    leading_columns = ["optimizer", "nu", "learning_rate"]
    return leading_columns + sorted(set(names) - NON_CONFIG_KEYS - set(leading_columns))


def build_runs_frame(records: Iterable[Record]) -> pd.DataFrame:
    """Returns the DataFrame that `sweep` documents, sorted by config and seed."""
    rows = [_FORMAT_1_DEFAULTS | record for record in records]
    config_columns = get_config_columns(name for row in rows for name in row)
    frame = pd.DataFrame(rows, columns=[*config_columns, *_RUN_KEYS, *_FORMAT_1_DEFAULTS])
    return frame.sort_values([*config_columns, "seed"], ignore_index=True)
