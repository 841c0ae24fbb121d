"""Writes a comparison's tables and figures to files."""

import csv
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from fracax.study._report import plots
from fracax.study._report.comparison import Comparison
from fracax.study._storage.store import PathLike, resolve_local_path

_SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_OPTIONAL_FILES = ("against.csv", "against.tex", "gain.png", "gain.pdf")


def save_report(comparison: Comparison, folder: PathLike) -> None:
    """Writes the tables as CSV and LaTeX, and the figures as PNG and PDF, to `folder`.

    The files are `runs.csv`, `comparison.csv` and `comparison.tex`, and the figures `heatmap`,
    `gain`, `scores` and `curves`. With baselines, `against.csv` and `against.tex` have the table
    against each. In a CSV file, a string that a spreadsheet would evaluate as a formula is
    prefixed with an apostrophe.
    """
    directory = resolve_local_path(folder)
    figures = {
        "scores": plots.plot_scores(comparison),
        "heatmap": plots.plot_heatmap(comparison),
        "curves": plots.plot_curves(comparison),
    }
    if comparison.table.nu.notna().any():
        figures["gain"] = plots.plot_gain(comparison)

    directory.mkdir(parents=True, exist_ok=True)
    for file_name in _OPTIONAL_FILES:  # Remove stale files of a previous report.
        (directory / file_name).unlink(missing_ok=True)
    _save_csv(comparison.runs, directory / "runs.csv")
    _save_csv(comparison.table, directory / "comparison.csv")
    (directory / "comparison.tex").write_text(comparison.to_latex(), encoding="utf-8")
    baseline_tables = {
        label: table for label, table in comparison.tables().items() if label is not None
    }
    if baseline_tables:
        combined_table = pd.concat(baseline_tables, names=["against"]).reset_index(0)
        _save_csv(combined_table, directory / "against.csv")
        latex = "\n".join(map(comparison.to_latex, baseline_tables))
        (directory / "against.tex").write_text(latex, encoding="utf-8")
    for name, figure in figures.items():
        save_figure(figure, directory / name)


def save_figure(figure: Figure, path_without_suffix: Path) -> None:
    """Saves `figure` as PNG and PDF, and closes it."""
    figure.savefig(path_without_suffix.with_suffix(".png"), dpi=120)
    figure.set_layout_engine("none")  # Reuse the layout, which takes as long as the drawing.
    with plt.rc_context({"pdf.fonttype": 42}):  # Publishers reject the default Type 3 fonts.
        figure.savefig(path_without_suffix.with_suffix(".pdf"))
    plt.close(figure)


def _save_csv(frame: pd.DataFrame, path: Path) -> None:
    frame.map(_escape_formula).to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(_SPREADSHEET_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
