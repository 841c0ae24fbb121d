import jax.numpy as jnp
import numpy as np
import pytest

from fracax import Layout, study
from tests.helpers import compute_reference_factor
from tests.trajectory_cases import THRESHOLD_CASES, make_threshold_case

WEIGHTS, GRADS = map(
    np.stack, zip(*(make_threshold_case(x, 0.3) for x in THRESHOLD_CASES), strict=True)
)


COSINES, VIEWS = map(list, zip(*THRESHOLD_CASES.values(), strict=True))


def test_projection_table_reports_view_and_ratios_per_stacked_layer():
    layout = {"blocks": Layout(stack_axes=0)}
    params, grads = {"blocks.weight": WEIGHTS}, {"blocks.weight": GRADS}
    table = study.projection_table(params, grads, delta=0.3, layout=layout)
    assert table["view"].tolist() == VIEWS
    np.testing.assert_allclose(table.channel_ratio, np.abs(COSINES).max(1), atol=1e-5)
    np.testing.assert_allclose(table.tensor_ratio, 2 * np.abs(np.mean(COSINES, 1)), atol=1e-5)
    assert table.loc["blocks.weight[2]"].tolist()[:3] == [WEIGHTS.shape, (1,), (0,)]


def test_projection_table_applies_caputo_factor_before_invariance_test():
    params = [weight.T for weight in WEIGHTS]
    grads = [
        (grad / compute_reference_factor(weights, 0.2, 0.1)).T
        for weights, grad in zip(WEIGHTS, GRADS, strict=True)
    ]
    assert study.projection_table(params, grads, 0.2, 0.1, delta=0.3)["view"].tolist() == VIEWS
    assert study.projection_table(params, grads, delta=0.3)["view"].tolist() != VIEWS


def test_projection_table_marks_exempt_leaves_and_omits_frozen_ones():
    params = {"bias": jnp.ones((2, 2)), "frozen": jnp.ones((2, 2)), "kernel": jnp.ones((2, 2))}
    grads = {**params, "frozen": None}
    table = study.projection_table(params, grads, delta=0)
    assert table["view"].to_dict() == {"bias": "exempt", "kernel": "neither"}
    assert study.projection_table(params, grads, eps=100).loc["kernel", "view"] == "channel"


@pytest.mark.parametrize(
    "invalid_argument",
    [{"nu": 2}, {"caputo_eps": 0}, {"delta": -1}, {"eps": -1}, {"layout": {"a": Layout()}}],
)
def test_projection_table_rejects_invalid_argument(invalid_argument):
    with pytest.raises(ValueError, match=f"^{next(iter(invalid_argument))}"):
        study.projection_table({"w": jnp.ones(2)}, {"w": jnp.ones(2)}, **invalid_argument)
