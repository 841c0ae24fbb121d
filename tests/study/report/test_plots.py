import matplotlib.pyplot as plt
import numpy as np
import pytest

from fracax import study
from tests.helpers import compute_reference_factor
from tests.study.tasks import make_quadratic_task, run_sweep


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_plots_match_comparison_data(comparison):
    runs, table = comparison.runs, comparison.table
    tuning = runs[(runs.stage == "tune") & (runs.optimizer == "$x_%")]
    markers = study.plot_heatmap(runs).axes[0].collections[0].get_offsets()
    assert len(markers) == (tuning.status != "ok").sum() > 0
    for against, expected_rows in comparison.tables().items():
        (axes,) = study.plot_gain(comparison, against).axes
        points = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        assert points["worse"] == [[1.5, expected_rows.gain[2]]]
        interval_bounds = [x.get_segments()[0][:, 1].tolist() for x in axes.collections[2:4]]
        assert (
            interval_bounds
            == expected_rows.loc[2, ["low", "high", "plain_low", "plain_high"]]
            .values.reshape(2, 2)
            .tolist()
        )
        assert "$loss_$" in axes.get_ylabel()
    means = study.plot_scores(comparison).axes[0].lines[1::2]
    assert [line.get_xdata()[0] for line in means] == table.test.tolist()
    seed_scores = study.plot_scores(comparison).axes[0].lines[0].get_xdata()
    selected_runs = runs[(runs.nu == 0.5) & (runs.learning_rate == table.learning_rate[0])]
    assert list(seed_scores) == selected_runs.test[selected_runs.seed >= 1].tolist()
    orders, overlay = study.plot_curves(comparison).axes
    assert orders.lines[2].get_ydata()[-1] == pytest.approx(table.test[2] / 2, rel=0.01)
    assert get_legend_labels(overlay) == ["$x_% (ν=0.5)", "=1+1"]
    assert orders.get_shared_y_axes().joined(orders, overlay)
    theta, values = study.plot_factor([0.5], 0.1).axes[0].lines[0].get_data()
    np.testing.assert_allclose(values, compute_reference_factor(theta, 0.5, 0.1), rtol=4e-6)


def test_plot_curves_uses_geometric_mean_on_log_scale():
    runs = run_sweep(
        make_quadratic_task(log_scale=True), {"_a": "fsgd", "b": "fadam"}, orders=1, seeds=5
    )
    optimizer_axes, _, overlay = study.plot_curves(runs).axes
    curves = np.array(runs.query("optimizer == '_a' and learning_rate == 0.2").curve.tolist())[
        :, 1:
    ]
    assert optimizer_axes.get_yscale() == "log"
    np.testing.assert_allclose(optimizer_axes.lines[0].get_ydata(), curves.prod(axis=0) ** (1 / 5))
    band = optimizer_axes.collections[0].get_paths()[0].vertices
    final_bounds = band[band[:, 0] == 4, 1]
    assert [final_bounds.min(), final_bounds.max()] == pytest.approx(
        np.quantile(curves[:, -1], [0.1, 0.9])
    )
    assert get_legend_labels(overlay) == ["_a (ν=1)", "b (ν=1)"]
    plt.close("all")


def test_plots_mark_failures_on_evaluation_seeds(comparison):
    runs = comparison.runs.copy()
    markers = len(study.plot_heatmap(comparison).axes[0].collections[0].get_offsets())
    expected_rows = runs[
        (runs.nu == 0.5) & (runs.learning_rate == comparison.table.learning_rate[0])
    ]
    failed_index = expected_rows.index[-1]
    initial_score = runs.curve[failed_index][0]
    runs.at[failed_index, "status"], runs.at[failed_index, "curve"] = (
        "diverged",
        [initial_score, 1e30],
    )
    assert len(study.plot_heatmap(runs).axes[0].collections[0].get_offsets()) == markers + 1
    line = study.plot_curves(study.Comparison(comparison.table, runs)).axes[0].lines[0]
    assert line.get_label() == "ν = 0.5 (1 of 5 failed)"
    assert line.get_ydata()[-1] == pytest.approx(
        (expected_rows.validation[:-1].sum() + initial_score) / 5
    )


def test_plot_heatmap_aligns_failure_markers_for_filtered_runs(comparison):
    runs = comparison.runs
    with_evaluation_runs = study.plot_heatmap(runs[(runs.nu != 0.5) | (runs.stage == "confirm")])
    without_evaluation_runs = study.plot_heatmap(runs[runs.nu != 0.5])
    markers = [
        factor.axes[0].collections[0].get_offsets().tolist()
        for factor in (with_evaluation_runs, without_evaluation_runs)
    ]
    assert markers[0] == markers[1] != []


def test_plots_reject_wrong_argument_type(comparison):
    with pytest.raises(ValueError, match=r"comparison has type DataFrame\. Pass the result of"):
        study.plot_gain(comparison.runs)
    with pytest.raises(ValueError, match="runs is a DataFrame that contains no runs"):
        study.plot_heatmap(comparison.table)
    with pytest.raises(ValueError, match=r"curves as strings.*load_runs"):
        study.plot_curves(comparison.runs.astype({"curve": str}))


def test_plots_accept_zero_on_log_scale_and_hyperparameter_named_rank():
    exact = study.Solver(lambda state, x, rank: {**state, "w": np.ones(4)}, {"rank": [2, 4]})
    result = study.compare(
        make_quadratic_task(log_scale=True),
        "fsgd",
        [1],
        [0.1],
        baselines={"s": exact},
        search=False,
        seeds=2,
    )
    assert result.table.test[1] == 0
    min_score = result.runs.validation[result.runs.validation > 0].min()
    assert min_score / 100 < study.plot_curves(result).axes[0].get_ylim()[0] < min_score
    assert min_score / 100 < study.plot_scores(result).axes[0].get_xlim()[0] < min_score
    assert study.plot_heatmap(result).axes[0].images[0].norm.vmin > min_score / 100
    plt.close("all")
