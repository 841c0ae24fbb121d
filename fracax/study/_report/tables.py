"""Formats a comparison's ranking for a terminal and for LaTeX."""

import io
import math

import pandas as pd
from rich.console import Console
from rich.table import Table

from fracax.study._report.run_groups import count_evaluation_seeds
from fracax.study._storage.schema import decode_trial, get_config_columns
from fracax.study._trial import Value
from fracax.study._tuning.statistics import NO_CLEAR_DIFFERENCE

_REPORT_WIDTH = 100
_MAX_LABEL_WIDTH = 30  # Fits every built-in name, so that the hyperparameters wrap instead.
_MAX_COLUMN_WIDTH = 45


def sort_by_test_score(table: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Returns `table` with the best row first."""
    return table.sort_values("test", ascending=not runs.higher_is_better.iloc[0], kind="stable")


def format_candidate_name(label: object, nu: float, nu_symbol: str = "nu") -> str:
    return str(label) if math.isnan(nu) else f"{label} ({nu_symbol}={nu:g})"


def format_text_report(
    table: pd.DataFrame, baseline: str | None, runs: pd.DataFrame, verdict: str
) -> str:
    cells = _format_cells(table, runs, minus_sign="-", infinity_symbol="inf")
    label_width = max(map(len, ["optimizer", *cells.optimizer]))
    rich_table = Table(box=None, pad_edge=False)
    rich_table.add_column("optimizer", overflow="fold", width=min(_MAX_LABEL_WIDTH, label_width))
    for name in cells.columns[1:]:
        no_wrap = name != "config"
        rich_table.add_column(name, overflow="fold", no_wrap=no_wrap, max_width=_MAX_COLUMN_WIDTH)
    for row in cells.itertuples(index=False):
        rich_table.add_row(*row)

    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=_REPORT_WIDTH,
        markup=False,
        emoji=False,
        force_terminal=False,
        force_jupyter=False,
    )
    for renderable in _format_caption(baseline, runs), "", rich_table, "", verdict:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def format_latex_table(table: pd.DataFrame, baseline: str | None, runs: pd.DataFrame) -> str:
    cells = _format_cells(table, runs, minus_sign="$-$", infinity_symbol=r"$\infty$")
    headings = {"test": f"test {runs.metric.iloc[0]}", "gain": _format_gain_heading(baseline, runs)}
    styler = cells.rename(columns=headings).style.hide()
    # Without the braces, LaTeX would parse a leading [ or * as an argument of the preceding \\.
    styler = styler.format("{{{}}}", subset=["optimizer", "config"], escape="latex")
    styler = styler.format_index(escape="latex", axis=1)
    return styler.to_latex(column_format="llrrrl", hrules=True)


def _format_gain_heading(baseline: str | None, runs: pd.DataFrame) -> str:
    unit = " in decades" if runs.log_scale.iloc[0] else ""
    return f"gain{unit} over {'nu=1' if baseline is None else baseline}"


def _format_caption(baseline: str | None, runs: pd.DataFrame) -> str:
    mean_name = "geometric mean" if runs.log_scale.iloc[0] else "mean"
    return (
        f"Test {runs.metric.iloc[0]}, as the {mean_name} of {count_evaluation_seeds(runs)} "
        f"evaluation seeds, and the {_format_gain_heading(baseline, runs)}."
    )


def _format_config(values: dict[str, Value]) -> str:
    """Formats the learning rate and the additional hyperparameters, without `nu`."""
    parts = [f"lr={values['learning_rate']:.3g}"]
    for name, value in values.items():
        if name not in ("nu", "learning_rate"):
            parts.append(f"{name}={value:.10g}" if type(value) is float else f"{name}={value}")
    return " ".join(parts)


def _format_cells(
    table: pd.DataFrame, runs: pd.DataFrame, minus_sign: str, infinity_symbol: str
) -> pd.DataFrame:
    """Returns the ranking as a DataFrame of strings."""

    def format_number(value: float, format_spec: str = "#.2g") -> str:
        if math.isnan(value):
            return ""
        sign = minus_sign if value < 0 else ""
        if math.isinf(value):
            return sign + infinity_symbol
        return sign + format(abs(value), format_spec).removesuffix(".")

    config_columns = get_config_columns(runs.columns)
    rows = []
    for row in sort_by_test_score(table, runs).to_dict("records"):
        config = decode_trial({name: row[name] for name in config_columns if name in row}).config
        values = dict(config)
        interval = f"[{format_number(row['low'])}, {format_number(row['high'])}]"
        rows.append(
            {
                "optimizer": format_candidate_name(
                    row["optimizer"], float(values.get("nu", "nan"))
                ),
                "config": _format_config(values),
                "test": format_number(row["test"], "#.4g"),
                "gain": format_number(row["gain"]),
                "95% interval": "" if math.isnan(row["gain"]) else interval,
                "verdict": row["verdict"].replace(NO_CLEAR_DIFFERENCE, "unclear"),
            }
        )
    return pd.DataFrame(rows)
