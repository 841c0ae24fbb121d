"""The text summary of a comparison: its verdicts and any warnings."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from fracax.study._report.run_groups import count_evaluation_seeds, fit_score_scale
from fracax.study._report.tables import format_candidate_name, sort_by_test_score
from fracax.study._storage.schema import get_config_columns
from fracax.study._tuning.search import MAX_UNTRIED_BASE_CONFIGS
from fracax.study._tuning.statistics import NO_CLEAR_DIFFERENCE

_VERDICT_PHRASES = {
    "better": "better than",
    "worse": "worse than",
    NO_CLEAR_DIFFERENCE: f"{NO_CLEAR_DIFFERENCE} from",
}


def summarize_verdicts(
    table: pd.DataFrame, baseline_tables: Mapping[str, pd.DataFrame], runs: pd.DataFrame
) -> Iterator[str]:
    """Yields the lines of `Comparison.verdict`."""
    for label, rows in table[table.nu.notna()].groupby("optimizer", sort=False):
        clauses = _describe_orders(rows, has_baselines=bool(baseline_tables))
        yield f"{label}: {'; '.join(clauses)}."
    yield from _describe_best_candidate(table, baseline_tables, runs)
    yield from _describe_warnings(table, baseline_tables, runs)


def _describe_orders(rows: pd.DataFrame, has_baselines: bool) -> Iterator[str]:
    """Yields one clause per verdict on the orders of a single optimizer."""
    orders = rows.groupby("verdict").nu.agg(lambda values: ", ".join(f"{nu:g}" for nu in values))
    if "better" in orders:
        yield f"better than nu = 1 at nu = {orders['better']}"
    elif len(rows) > 1:
        yield "no order was shown to beat nu = 1"
    else:
        yield "only nu = 1 was run" + ("" if has_baselines else ", so nothing is compared")
    for verdict in "worse", NO_CLEAR_DIFFERENCE:
        if verdict in orders:
            yield f"{verdict} at nu = {orders[verdict]}"


def _describe_best_candidate(
    table: pd.DataFrame, baseline_tables: Mapping[str, pd.DataFrame], runs: pd.DataFrame
) -> Iterator[str]:
    """Compares the best candidate with `nu != 1`, or else the best of all, with each baseline."""
    ranking = sort_by_test_score(table, runs)
    fractional_rows = ranking[ranking.nu.notna() & (ranking.nu != 1)]
    best_index = (ranking if fractional_rows.empty else fractional_rows).index[0]
    clauses = []
    for verdict, phrase in _VERDICT_PHRASES.items():
        labels = [
            label for label, rows in baseline_tables.items() if rows.verdict[best_index] == verdict
        ]
        if labels:
            clauses.append(f"{phrase} {', '.join(labels)}")
    if clauses:
        subject = "The best" if fractional_rows.empty else "The best fractional optimizer"
        best_name = format_candidate_name(table.optimizer[best_index], table.nu[best_index])
        yield f"{subject} is {best_name}: {'; '.join(clauses)}."


def _describe_warnings(
    table: pd.DataFrame, baseline_tables: Mapping[str, pd.DataFrame], runs: pd.DataFrame
) -> Iterator[str]:
    failed_rows = table[table.failed > 0]
    if len(failed_rows):
        names = map(format_candidate_name, failed_rows.optimizer, failed_rows.nu)
        counts = (
            f"{count} for {name}" for name, count in zip(names, failed_rows.failed, strict=True)
        )
        seed_count = count_evaluation_seeds(runs)
        yield f"Of {seed_count} evaluation runs, these diverged or collapsed: {', '.join(counts)}."

    if any(np.isinf(rows.high - rows.low).any() for rows in (table, *baseline_tables.values())):
        yield (
            "A confidence interval is unbounded with one seed; if a best learning rate failed, is "
            "on the boundary of its grid or is over a factor of 4 from a neighbor; or if over "
            f"{MAX_UNTRIED_BASE_CONFIGS} combinations of a candidate's hyperparameters were not "
            "run. Add seeds, enable the search, or use smaller grids."
        )

    noise_floor = fit_score_scale(runs).noise_floor
    if (table.test.abs() < noise_floor).sum() > 1:
        yield (
            f"Scores under {noise_floor:.1g} may be rounding error. "
            "jax_enable_x64 lowers that bound."
        )

    if boundary_values := list(_describe_boundary_values(table, baseline_tables, runs)):
        yield f"A wider hyperparameter grid may improve: {', '.join(boundary_values)}."


def _describe_boundary_values(
    table: pd.DataFrame, baselines: Iterable[str], runs: pd.DataFrame
) -> Iterator[str]:
    """Yields each baseline hyperparameter whose selected value is its grid's minimum or maximum."""
    additional_names = get_config_columns(runs.columns)[3:]
    for label, name in itertools.product(baselines, additional_names):
        values = runs.loc[runs.optimizer == label, name]
        selected_value = table.loc[table.optimizer == label, name].iloc[0]
        is_numeric_range = values.nunique() > 2 and pd.api.types.is_numeric_dtype(values)
        if (
            is_numeric_range
            and selected_value != 0
            and selected_value in (values.min(), values.max())
        ):
            yield f"{label} (best at {name} = {selected_value:g})"
