"""Reads and writes a study directory: a manifest, one JSON file per run, and overrides."""

import json
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fracax.study._storage import schema
from fracax.study._trial import Outcome

type PathLike = str | os.PathLike[str]

# Matching exactly 16 hex digits excludes the conflict copies that file sync tools create.
_RUN_FILE_PATTERN = f"{schema.RUNS_DIRECTORY}/{'[0-9a-f]' * 16}.json"
_OUTPUT_PATTERNS = (schema.RUNS_DIRECTORY, "*.csv", "*.png", "*.pdf", "*.tex")


def resolve_local_path(directory: PathLike) -> Path:
    """Expands `~`. Raises if `directory` is a URL."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(directory)):  # Path collapses "://" to ":/".
        raise ValueError(
            f"The output directory {directory} is a URL, but only local paths are supported. "
            "Mount the bucket and pass the mount path, or upload a local directory afterwards."
        )
    return Path(directory).expanduser()


def load_runs(folder: PathLike) -> pd.DataFrame:
    """Loads every saved run of a finished or interrupted study, in the format of `sweep`."""
    store = RunStore(folder)
    if not store.records and not store.manifest:
        raise ValueError(
            f"{folder} has no {schema.MANIFEST_FILE}. Pass the output directory of a study."
        )
    return schema.build_runs_frame(store.records.values())


class RunStore:
    """A study directory. Each run file has its own fingerprint, so writers need no lock.

    Attributes:
        directory: The path of the directory, which is created by the first write.
        manifest: The content of the manifest, or an empty dict.
        records: The runs that were saved when the store was opened, by run key.
        overrides: The digests and outcomes that `trust_folder` accepted in place of saved ones.
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = directory = resolve_local_path(directory)
        if directory.is_file():
            raise ValueError(f"{directory} is a file. Pass a directory for the study's output.")
        manifest_path = directory / schema.MANIFEST_FILE
        # List the outputs before checking the manifest: a concurrent study writes that first.
        output_paths = [path for pattern in _OUTPUT_PATTERNS for path in directory.glob(pattern)]
        run_paths = sorted(directory.glob(_RUN_FILE_PATTERN))
        if output_paths and not run_paths and not manifest_path.exists():
            raise ValueError(
                f"{directory} contains {output_paths[0].name} but no {schema.MANIFEST_FILE}. "
                "Use another directory, or move its contents."
            )

        self.manifest = _read_json(manifest_path, [schema.FORMAT_KEY])
        format_version = self.manifest.get(schema.FORMAT_KEY, schema.FORMAT_VERSION)
        if format_version not in range(1, schema.FORMAT_VERSION + 1):
            raise ValueError(
                f"{directory} has format {format_version}, but this version reads formats 1 to "
                f"{schema.FORMAT_VERSION}. Upgrade fracax."
            )
        self.overrides = _read_json(directory / schema.OVERRIDES_FILE, [])

        self.records: dict[str, schema.Record] = {}
        self._run_paths: dict[str, Path] = {}  # Format 1 does not name files by run key.
        for path in run_paths:
            if record := _read_json(path, schema.REQUIRED_RECORD_KEYS):
                run_key = schema.compute_run_key(schema.decode_trial(record))
                self.records[run_key] = record
                self._run_paths[run_key] = path

    def get_saved_fingerprint(self, record: schema.Record) -> schema.Fingerprint:
        format_1_fingerprint = self.manifest.get(schema.FORMAT_1_FINGERPRINT_KEY, {})
        return dict(record.get(schema.FINGERPRINT_KEY, format_1_fingerprint))

    def get_expected_outcome(self, run_key: str) -> Outcome:
        """Returns the outcome that repeating a saved run must reproduce."""
        if run_key in self.overrides:
            return schema.decode_outcome_override(self.overrides[run_key])
        return schema.decode_outcome(self.records[run_key])

    def save_record(self, record: schema.Record, fingerprint: schema.Fingerprint) -> None:
        if self.manifest.get(schema.FORMAT_KEY) != schema.FORMAT_VERSION:
            self.manifest[schema.FORMAT_KEY] = schema.FORMAT_VERSION
            _write_json_atomically(self.directory / schema.MANIFEST_FILE, self.manifest)
        run_key = schema.compute_run_key(schema.decode_trial(record))
        default_path = self.directory / schema.RUNS_DIRECTORY / f"{run_key}.json"
        path = self._run_paths.get(run_key, default_path)
        # A directory can mix formats, so each run stores its own.
        versioned_fingerprint = fingerprint | {schema.FORMAT_KEY: schema.FORMAT_VERSION}
        _write_json_atomically(path, record | {schema.FINGERPRINT_KEY: versioned_fingerprint})

    def save_overrides(self, new_overrides: Mapping[str, object]) -> None:
        overrides = {**self.overrides, **new_overrides}
        _write_json_atomically(self.directory / schema.OVERRIDES_FILE, overrides)


def _read_json(path: Path, required_keys: Iterable[str]) -> dict[str, Any]:
    """Returns an empty dict if the file is missing, or empty as after a power failure."""
    if not path.exists() or not path.stat().st_size:
        return {}
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        # This raises TypeError unless the content is an object, and KeyError for a missing key.
        return content | {key: content[key] for key in required_keys}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is corrupt ({type(error).__name__}: {error}). "
            "Delete it, and the next call recreates it."
        ) from None


def _write_json_atomically(path: Path, content: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    temporary_path.write_text(json.dumps(content), encoding="utf-8")
    temporary_path.replace(path)
