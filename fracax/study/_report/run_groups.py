"""Groups a DataFrame of runs by config, and selects each candidate's best config."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from fracax.study._storage.schema import decode_outcome, decode_trial
from fracax.study._trial import Config, Outcome
from fracax.study._tuning.score_grid import ScoreGrid
from fracax.study._tuning.statistics import ScoreScale


class RunGroup(NamedTuple):
    """The runs of one candidate at one config."""

    label: str
    config: Config
    runs: pd.DataFrame

    @property
    def nu(self) -> float:
        return float(dict(self.config).get("nu", math.nan))

    @property
    def tuning_runs(self) -> pd.DataFrame:
        return self.runs[self.runs.stage != "confirm"]

    def compute_validation_score(self, scale: ScoreScale) -> float:
        """Returns the mean signed validation score of the tuning runs."""
        return float(scale.to_signed(self.tuning_runs.validation).mean())


def fit_score_scale(runs: pd.DataFrame) -> ScoreScale:
    # A DataFrame that was read from CSV has its curves as strings.
    initial_scores = [curve[0] for curve in runs.curve if not isinstance(curve, str)] or [0]
    scores = runs[["validation", "test"]].to_numpy()
    higher_is_better, log_scale = runs.higher_is_better.iloc[0], runs.log_scale.iloc[0]
    return ScoreScale.from_scores(higher_is_better, log_scale, initial_scores, scores)


def count_evaluation_seeds(runs: pd.DataFrame) -> int:
    return runs.seed[runs.stage == "confirm"].nunique()


def group_by_config(runs: pd.DataFrame) -> list[RunGroup]:
    """Excludes the runs of the `recheck` stage, and configs without tuning runs."""
    runs = runs[runs.stage != "recheck"]
    row_indices = collections.defaultdict(list)
    # Config columns precede `seed`, so this slice excludes any column that the user has appended.
    for index, row in enumerate(runs.loc[:, :"seed"].to_dict("records")):
        row_indices[_get_group_key(row)].append(index)
    groups = (
        RunGroup(label, config, runs.iloc[indices])
        for (label, config), indices in row_indices.items()
    )
    return [group for group in groups if len(group.tuning_runs)]


def select_best_groups(runs: pd.DataFrame, table: pd.DataFrame | None) -> list[RunGroup]:
    """Returns one group per optimizer and order: that of `table`, or the best on validation."""
    groups = {(group.label, group.config): group for group in group_by_config(runs)}
    if table is not None:
        return [groups[_get_group_key(row)] for row in table.loc[:, :"test"].to_dict("records")]

    outcomes = collections.defaultdict[tuple[str, str], dict[Config, list[Outcome]]](dict)
    for group in groups.values():
        candidate_key = group.label, str(group.nu)  # As a float, NaN would not equal itself.
        records = group.tuning_runs.to_dict("records")
        outcomes[candidate_key][group.config] = list(map(decode_outcome, records))
    scale = fit_score_scale(runs)
    return [
        groups[label, ScoreGrid(candidate_outcomes, "validation", scale).best_config]
        for (label, _), candidate_outcomes in outcomes.items()
    ]


def select_best_orders(groups: Iterable[RunGroup], scale: ScoreScale) -> list[RunGroup]:
    """Returns each optimizer's group with the best validation score, sorted by label."""
    worst_to_best = sorted(groups, key=lambda group: group.compute_validation_score(scale))
    best_by_label = {group.label: group for group in worst_to_best}
    return [best_by_label[label] for label in sorted(best_by_label)]


def _get_group_key(row: Mapping[Any, Any]) -> tuple[str, Config]:
    trial = decode_trial(row)
    return trial.label, trial.config
