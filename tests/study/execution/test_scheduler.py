import functools

import pandas as pd
import pytest

from fracax import study
from tests.study.tasks import make_quadratic_task


def test_max_runs_limits_each_call_until_study_is_complete(tmp_path, trained_trials):
    run_compare = functools.partial(
        study.compare, make_quadratic_task(), "fsgd", [0.5], seeds=2, progress=False
    )
    expected, limit = run_compare(), len(trained_trials) // 2
    for call_count in 1, 2:
        with pytest.raises(study.OutOfRuns, match=f"with {call_count * (limit - 1)} of"):
            run_compare(folder=tmp_path, max_runs=limit - 1)
    remaining_run_count = len(expected.runs) - len(study.load_runs(tmp_path))
    pd.testing.assert_frame_equal(
        run_compare(folder=tmp_path, max_runs=remaining_run_count).table, expected.table
    )
