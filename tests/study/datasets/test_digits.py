import numpy as np

from fracax import study


def test_load_digits_splits_are_disjoint_and_complete():
    data = study.load_digits()
    assert [len(x) for x, _ in data] == [1078, 359, 360]
    assert len(np.unique(np.concatenate([x for x, _ in data]), axis=0)) == 1797
