import math

import pandas as pd
import pytest

from fracax import study
from tests.study.tasks import (
    build_tagged_optimizer,
    compute_parabola,
    make_quadratic_task,
    make_scripted_task,
)


def test_verdict_reports_failed_runs():
    result = study.compare(
        make_quadratic_task(),
        "fsgd",
        [0.5, 1 + 2e-16],
        [1e20, 2e20, 4e20],
        baselines="sgd",
        search=False,
        progress=False,
    )
    assert "collapsed: 10 for fsgd (nu=0.5), 10 for fsgd (nu=1), 10 for sgd." in result.verdict
    assert (result.table.low[0], result.table.high[0]) == (-math.inf, math.inf)


def test_verdict_reports_that_only_nu_1_was_run():
    result = study.compare(
        make_quadratic_task(), "fsgd", [1], [0.1], search=False, seeds=1, progress=False
    )
    assert result.verdict == "fsgd: only nu = 1 was run, so nothing is compared."
    assert pd.isna(result.table.spread[0])


@pytest.mark.parametrize(("shifts", "is_reported"), [([0.0, 1, 2], True), ([1.0, 2, 3], False)])
def test_verdict_reports_baseline_selected_on_grid_boundary(shifts, is_reported):
    task = make_scripted_task(
        lambda learning_rate, tag, noise, split: 1 + abs(tag - 5) - compute_parabola(learning_rate)
    )
    baselines = {"b": study.Contender(build_tagged_optimizer, {"shift": shifts})}
    result = study.compare(
        task, {"f": build_tagged_optimizer}, [1], baselines=baselines, seeds=1, progress=False
    )
    assert ("b (best at shift = 2)" in result.verdict) == is_reported
