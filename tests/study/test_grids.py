import tracemalloc

import numpy as np
import optax
import pytest

from fracax import study
from tests.study.tasks import make_quadratic_task


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"seed": [1]}, "name 'seed'"),
        ({"nu": [0.5]}, "name 'nu'"),
        ({"a": []}, "a is empty"),
        ({"a": [0.1, np.nan]}, "a=nan"),
        ({"a": [0.1, None]}, "mixed types or None"),
        ([0.1], "Pass a dict"),
    ],
)
def test_contender_rejects_invalid_hyperparameters(values, message):
    with pytest.raises(ValueError, match=message):
        study.Contender(optax.sgd, values)


def test_compare_rejects_oversized_study_before_allocating():
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        study.compare(make_quadratic_task(), "fsgd", seeds=10**7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
