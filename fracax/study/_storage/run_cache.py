"""The cache of completed runs, which lets a study train each trial at most once."""

from collections.abc import Mapping

import pandas as pd

from fracax.study._storage import schema
from fracax.study._trial import Outcome, Trial


class RunCache:
    """The records of the trials that the current call has requested, and of saved ones."""

    def __init__(self, saved_records: Mapping[str, schema.Record]) -> None:
        self._saved_records = saved_records  # By run key.
        self._requested_records: dict[Trial, schema.Record] = {}

    def __contains__(self, trial: Trial) -> bool:
        return trial in self._requested_records

    def __len__(self) -> int:
        return len(self._requested_records)

    def add_record(self, trial: Trial, record: schema.Record) -> None:
        self._requested_records[trial] = record

    def get_outcome(self, trial: Trial) -> Outcome:
        return schema.decode_outcome(self._requested_records[trial])

    def find_saved_outcome(self, trial: Trial) -> Outcome | None:
        record = self._saved_records.get(schema.compute_run_key(trial))
        return None if record is None else schema.decode_outcome(record)

    def build_runs_frame(self) -> pd.DataFrame:
        """Returns the requested runs. Saved runs that this call did not request are omitted."""
        return schema.build_runs_frame(self._requested_records.values())
