"""False positive rate and power of the study's search and statistics, on synthetic scores."""

import pandas as pd

from tests.study import simulation


def measure_verdict_rates(study_count=300):
    """Returns one row for each simulated curve of score against learning rate."""
    rows = []
    for curve_name in simulation.SCORE_CURVES:
        row = {"score curve": curve_name}
        for noise in 0.01, 0.3, 1:
            false_positive_rate = simulation.measure_verdict_rate(
                curve_name, noise, 0.0, study_count
            )
            row[f"false positive rate, noise {noise}"] = f"{false_positive_rate:.1%}"
        for true_gain in 1, 3, 8:
            power = simulation.measure_verdict_rate(curve_name, 0.3, true_gain, study_count)
            row[f"power, true gain {true_gain}"] = f"{power:.1%}"
        rows.append(row)
    return pd.DataFrame(rows)
