import numpy as np

from fracax import study
from tests.helpers import compute_reference_factor


def test_factor_table_matches_reference_statistics():
    weights = np.array([0, 5e-4, -0.1, 2], np.float32)
    table = study.factor_table({"layer": {"w": weights, "count": np.arange(2)}}, 1.5)
    factor = compute_reference_factor(weights, 1.5)
    assert table.index.tolist() == ["layer/w"]
    expected = [4, factor.min(), np.median(factor), factor.mean(), factor.max(), 0.5]
    np.testing.assert_allclose(table.iloc[0], expected, rtol=4e-6)
