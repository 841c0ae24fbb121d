"""Figures of the Caputo factor and of a study's results."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from fracax._transforms.caputo import DEFAULT_EPS, caputo_factor
from fracax.study._report.comparison import Comparison
from fracax.study._report.run_groups import (
    RunGroup,
    fit_score_scale,
    group_by_config,
    select_best_groups,
    select_best_orders,
)
from fracax.study._report.tables import format_candidate_name
from fracax.study._tuning.statistics import NO_CLEAR_DIFFERENCE, ScoreScale

# The colorblind-safe palette of Okabe and Ito. Markers and line styles repeat the information.
_BLUE, _ORANGE, _GRAY = "#0072B2", "#E69F00", "#707070"
# Blue and orange come last, because in adjacent panels they denote low and high orders.
_LINE_COLORS = ("#009E73", "#CC79A7", _GRAY, "#56B4E9", "#000000", _BLUE, _ORANGE)
_VERDICT_STYLES = {
    "better": (_BLUE, "^"),
    "worse": (_ORANGE, "v"),
    NO_CLEAR_DIFFERENCE: (_GRAY, "o"),
}
# For each confidence interval: its legend label, its columns in the table and its line width.
_INTERVAL_STYLES = (
    ("adjusted", "low", "high", 1),
    ("unadjusted", "plain_low", "plain_high", 3.5),
)
_MAX_LEARNING_RATE_TICKS = 12


class _Curve(NamedTuple):
    group: RunGroup
    label: str
    line_style: dict[str, Any]


def plot_factor(
    orders: Iterable[float] = (0.1, 0.5, 1.0, 1.5, 1.9), eps: float = DEFAULT_EPS
) -> Figure:
    """Plots the Caputo factor against |θ|, with one line per order."""
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    theta = np.geomspace(eps / 100, max(10, 100 * eps), 200)
    for nu in orders:
        factor = caputo_factor(theta, nu, eps)
        axes.loglog(theta, factor, label=f"ν = {nu:g}", color=_get_order_color(nu))
    axes.axvline(eps, color="gray", linestyle=":", label=f"ε = {eps:g}")
    axes.set(xlabel="|θ|", ylabel="factor on the gradient")
    axes.minorticks_off()
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right upper")
    return figure


def plot_heatmap(runs: pd.DataFrame | Comparison) -> Figure:
    """Plots the mean validation score by order and learning rate.

    Each cell shows the best values of any additional hyperparameters. All panels share one color
    scale, which spans the best three quarters of the configs without a failed run. × marks the
    configs with one. For a comparison, the colors use the tuning seeds, which every config has,
    whereas × also includes the evaluation seeds.
    """
    runs = _get_runs_frame(runs)
    scale = fit_score_scale(runs)
    higher_is_better = scale.sign > 0
    cells = _compute_heatmap_cells(runs, scale)
    scale_cells = cells if cells.has_failure.all() else cells[~cells.has_failure]
    signed_limits = scale_cells.signed_score.quantile([0.25, 1])
    min_score, max_score = sorted(scale.from_signed(float(limit)) for limit in signed_limits)
    norm = (LogNorm if scale.is_log else Normalize)(min_score, max_score)
    colormap = "viridis" if higher_is_better else "viridis_r"

    figure = plt.figure(layout="constrained")
    for axes, rows in _add_optimizer_panels(figure, cells, share_axes=False):
        indexed_rows = rows.set_index(["learning_rate", "nu"])
        signed_scores = indexed_rows.signed_score.unstack()
        scores = scale.from_signed(signed_scores.to_numpy())
        image = axes.imshow(scores, colormap, norm, aspect="auto", origin="lower")
        has_failure = indexed_rows.has_failure.astype(float).unstack() > 0
        y, x = np.nonzero(has_failure.to_numpy())
        axes.scatter(x, y, s=28, marker="X", color="black", edgecolor="white", linewidth=0.5)

        orders, learning_rates = signed_scores.columns.to_numpy(float), signed_scores.index
        axes.set_xticks(range(len(orders)), ["" if math.isnan(nu) else f"{nu:g}" for nu in orders])
        tick_stride = math.ceil(len(learning_rates) / _MAX_LEARNING_RATE_TICKS)
        tick_labels = [f"{learning_rate:.3g}" for learning_rate in learning_rates[::tick_stride]]
        axes.set_yticks(range(0, len(learning_rates), tick_stride), tick_labels)
        axes.set(xlabel="ν" if rows.nu.notna().any() else "", ylabel="learning rate")
    extend = "min" if higher_is_better else "max"
    colorbar = figure.colorbar(image, ax=figure.axes, extend=extend, aspect=30)
    colorbar.set_label(f"validation {runs.metric.iloc[0]}", parse_math=False)
    figure.supxlabel("×: a run diverged or collapsed; white: not run", size="small")
    return figure


def plot_gain(comparison: Comparison, against: str | None = None) -> Figure:
    """Plots each order's paired gain over `nu=1`, or over the baseline `against`, by verdict.

    The thin line is the adjusted confidence interval, and the thick line the unadjusted one. An
    unbounded interval extends to the edge of the axes.
    """
    _validate_comparison(comparison)
    table = comparison.against(against).dropna(subset="nu")
    if table.empty:
        raise ValueError("comparison has only baselines, which have no order. Use plot_scores.")
    values = table[["gain", "low", "high"]].to_numpy()
    y_limit = 1.1 * np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    unit = ", in decades" if comparison.runs.log_scale.iloc[0] else ""
    y_label = f"gain in test {comparison.runs.metric.iloc[0]}\nover {against or 'ν = 1'}{unit}"

    figure = plt.figure(layout="constrained")
    for axes, optimizer_rows in _add_optimizer_panels(figure, table, y_label):
        axes.axhline(0, color="black", linewidth=0.8)
        for verdict, (color, marker) in _VERDICT_STYLES.items():
            rows = optimizer_rows[optimizer_rows.verdict == verdict]
            for _, low_column, high_column, line_width in _INTERVAL_STYLES:
                low = rows[low_column].clip(-y_limit, y_limit)
                high = rows[high_column].clip(-y_limit, y_limit)
                axes.vlines(rows.nu, low, high, colors=color, linewidth=line_width)
            axes.plot(rows.nu, rows.gain, marker, color=color, mec="white", ms=8, label=verdict)
        axes.set(xlabel="ν", xlim=(-0.1, 2), ylim=(-y_limit, y_limit))

    legend_handles, _ = axes.get_legend_handles_labels()
    for label, _, _, line_width in _INTERVAL_STYLES:
        legend_handles.append(Line2D([], [], color=_GRAY, linewidth=line_width, label=label))
    column_count = 3 if len(figure.axes) == 1 else 5
    figure.legend(handles=legend_handles, loc="outside lower center", ncols=column_count)
    return figure


def plot_scores(comparison: Comparison) -> Figure:
    """Plots the test score of every tuned candidate: one dot per evaluation seed, and the mean."""
    _validate_comparison(comparison)
    table, runs = comparison.table, comparison.runs
    scale = fit_score_scale(runs)
    groups = select_best_groups(runs, table)
    figure, axes = plt.subplots(figsize=(7, 1 + 0.26 * len(table)), layout="constrained")
    for row_index, (group, mean_score) in enumerate(zip(groups, table.test, strict=True)):
        color = _ORANGE if math.isnan(group.nu) else _GRAY if group.nu == 1 else _BLUE
        scores = scale.replace_zeros(group.runs.test[group.runs.stage == "confirm"])
        axes.plot(scores, np.full(len(scores), row_index), ".", color=color, alpha=0.45)
        axes.plot(scale.replace_zeros(mean_score), row_index, "D", color=color, mec="black", ms=6)
    axes.set_yticks(range(len(table)), list(map(_format_group_name, groups)), parse_math=False)
    axes.set(ylim=(len(table) - 0.5, -0.5), xscale="log" if scale.is_log else "linear")
    direction = "higher" if scale.sign > 0 else "lower"
    axes.set_xlabel(f"test {runs.metric.iloc[0]} ({direction} is better)", parse_math=False)
    axes.grid(axis="x", alpha=0.3)
    return figure


def plot_curves(runs: pd.DataFrame | Comparison) -> Figure:
    """Plots the validation score after each epoch, for each order at its best config.

    Each line is the mean over seeds, and its band spans the 10th to the 90th percentile. With
    several optimizers, a last panel overlays each at its best order, and the baselines. After a
    run diverges, its initial score is used. The legend gives the number of failed runs.
    """
    frame = _get_runs_frame(runs)
    if any(isinstance(curve, str) for curve in frame.curve):
        raise ValueError("runs has its curves as strings, as in a CSV file. Use load_runs(folder).")
    scale = fit_score_scale(frame)
    epoch_count = max(2, *map(len, frame.curve)) - 1
    groups = select_best_groups(frame, runs.table if isinstance(runs, Comparison) else None)
    best_groups = select_best_orders(groups, scale)

    titles = [group.label for group in best_groups if not math.isnan(group.nu)]
    panels = [
        [
            _Curve(group, f"ν = {group.nu:g}", {"color": _get_order_color(group.nu)})
            for group in groups
            if group.label == title
        ]
        for title in titles
    ]
    if len(best_groups) > 1 or not titles:
        titles.append("best config per optimizer")
        names = map(_format_group_name, best_groups)
        panels.append(list(map(_Curve, best_groups, names, _cycle_line_styles())))

    figure = plt.figure(layout="constrained")
    all_axes = _add_panels(figure, titles, f"validation {frame.metric.iloc[0]}")
    for axes, curves in zip(all_axes, panels, strict=True):
        for curve in curves:
            _draw_curve(axes, curve, epoch_count, scale)
        axes.set(xlabel="epoch", yscale="log" if scale.is_log else "linear")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        _add_literal_legend(axes)
    return figure


def _compute_heatmap_cells(runs: pd.DataFrame, scale: ScoreScale) -> pd.DataFrame:
    """Returns the best config's row for each optimizer, order and learning rate."""
    cells = pd.DataFrame(
        {
            "optimizer": group.label,
            "nu": group.nu,
            "learning_rate": group.runs.learning_rate.iloc[0],
            "signed_score": group.compute_validation_score(scale),
            "has_failure": any(group.runs.status != "ok"),
        }
        for group in group_by_config(runs)
    )
    worst_to_best = cells.sort_values("signed_score")
    return worst_to_best.drop_duplicates(["optimizer", "nu", "learning_rate"], keep="last")


def _draw_curve(axes: Axes, curve: _Curve, epoch_count: int, scale: ScoreScale) -> None:
    """Draws the mean over seeds, and the band between the 10th and 90th percentiles."""
    runs, label = curve.group.runs, curve.label
    if failure_count := (runs.status != "ok").sum():
        label += f" ({failure_count} of {len(runs)} failed)"
    scores = [
        _pad_curve(run_curve, status, epoch_count)
        for run_curve, status in zip(runs.curve, runs.status, strict=True)
    ]
    epochs = range(1, epoch_count + 1)
    mean_scores = scale.from_signed(scale.to_signed(scores).mean(axis=0))
    marker = "." if epoch_count < 12 else ""
    (line,) = axes.plot(epochs, mean_scores, marker=marker, label=label, **curve.line_style)
    low, high = np.quantile(scale.replace_zeros(scores), [0.1, 0.9], axis=0)
    axes.fill_between(epochs, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def _pad_curve(curve: list[float], status: str, epoch_count: int) -> list[float]:
    """Pads to one score per epoch, with the initial score or, for a solver, the final one."""
    fill_value = curve[0] if status == "diverged" else curve[-1]
    return curve[1:] + [fill_value] * (epoch_count + 1 - len(curve))


def _format_group_name(group: RunGroup) -> str:
    return format_candidate_name(group.label, group.nu, nu_symbol="ν")


def _cycle_line_styles() -> Iterator[dict[str, Any]]:
    colors, dashes = itertools.cycle(_LINE_COLORS), itertools.cycle(["-", "--", "-.", ":"])
    return ({"color": color, "linestyle": dash} for color, dash in zip(colors, dashes, strict=True))


def _get_order_color(nu: float) -> ColorType:
    """Returns black at nu=1, blue below and orange above, darker with the distance from 1."""
    if nu == 1:
        return "black"
    return plt.get_cmap("Blues" if nu < 1 else "Oranges")(0.35 + 0.5 * abs(nu - 1))


def _add_literal_legend(axes: Axes) -> None:
    """Adds a legend in which `$` does not start mathtext and a leading `_` hides no entry."""
    legend = axes.legend(axes.lines, [" "] * len(axes.lines), fontsize="small")
    for text, line in zip(legend.get_texts(), axes.lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def _validate_comparison(comparison: object) -> None:
    if not isinstance(comparison, Comparison):
        raise ValueError(
            f"comparison has type {type(comparison).__name__}. Pass the result of compare, which "
            "trains nothing when it is called again on a completed output directory."
        )


def _get_runs_frame(runs: pd.DataFrame | Comparison) -> pd.DataFrame:
    """Returns the validated runs, with defaults for the columns that format 1 lacks."""
    frame = runs.runs if isinstance(runs, Comparison) else runs
    if not isinstance(frame, pd.DataFrame) or "stage" not in frame or frame.empty:
        raise ValueError(
            f"runs is a {type(runs).__name__} that contains no runs. "
            "Pass the result of sweep, compare or load_runs."
        )
    return frame.assign(
        metric=frame.get("metric", "score"), log_scale=frame.get("log_scale", False)
    )


def _add_optimizer_panels(
    figure: Figure, frame: pd.DataFrame, y_label: str = "", share_axes: bool = True
) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """Adds one panel per optimizer, and returns each with that optimizer's rows of `frame`."""
    labels, row_groups = zip(*frame.groupby("optimizer"), strict=True)
    return zip(_add_panels(figure, labels, y_label, share_axes), row_groups, strict=True)


def _add_panels(
    figure: Figure, titles: Sequence[str], y_label: str, share_axes: bool = True
) -> list[Axes]:
    column_count = 2 if len(titles) == 4 else min(len(titles), 3)
    row_count = math.ceil(len(titles) / column_count)
    figure.set_size_inches(4.2 * column_count + 0.8, 3.3 * row_count + 0.5)
    for index, title in enumerate(titles):
        shared = figure.axes[0] if share_axes and index else None
        axes = figure.add_subplot(row_count, column_count, index + 1, sharex=shared, sharey=shared)
        axes.set_title(str(title), parse_math=False)
        if index % column_count == 0:
            axes.set_ylabel(y_label, parse_math=False)
        elif share_axes:
            axes.tick_params("y", which="both", labelleft=False)
    return list(figure.axes)
