import numpy as np
import pandas as pd
import pytest

from fracax import study
from tests.study.classifier.data import FRAME, LABELS
from tests.study.tasks import run_sweep


@pytest.mark.parametrize(
    ("invalid_split", "message"),
    [
        ((np.ones((4, 2)), np.eye(4, dtype=int)), "not one-hot"),
        ((np.ones((4, 2)), np.ones(4)), "dtype float64"),
        ((np.full((4, 2), np.nan), np.arange(4)), "NaN"),
        ((np.ones((4, 2)), np.arange(7, 11)), "maximum label is 10"),
        ((np.ones((4, 2)), np.arange(-1, 3)), "such as -1"),
        ((np.full((4, 2), 2**40), np.arange(4)), "too large for int32"),
        ((np.full((4, 2), "1"), np.arange(4)), "dtype <U1"),
    ],
)
def test_classifier_rejects_invalid_arrays(invalid_split, message):
    valid_split = np.ones((4, 2)), np.arange(4)
    with pytest.raises(ValueError, match=message):
        study.classifier(study.MLP(), invalid_split, valid_split, valid_split)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ((FRAME.drop(columns="b"), LABELS), "validation.*the column 'b' is in only one"),
        ((FRAME.assign(b="x"), LABELS), "the column 'b' of dtype.*get_dummies"),
        ((FRAME.assign(b=pd.array([None] * 40, "Int64")), LABELS), "NaN"),
        ((FRAME, LABELS[::-1]), "same index in different orders"),
        ((FRAME.to_numpy(float)[:, :3], LABELS), "shapes differ"),
    ],
)
def test_classifier_rejects_invalid_dataframe(validation, message):
    with pytest.raises(ValueError, match=message):
        study.classifier(study.MLP(), (FRAME, LABELS), validation, (FRAME, LABELS))


def test_classifier_aligns_columns_by_name_and_accepts_booleans():
    def compute_scores(*tables):
        task = study.classifier(study.MLP(8, 2), *((x, LABELS) for x in tables), batch_size=8)
        return run_sweep(task, orders=1, learning_rates=0.3, seeds=1)[
            ["validation", "test"]
        ].values.tolist()

    numbers = FRAME.to_numpy(float)
    mixed = compute_scores(
        FRAME, FRAME.iloc[:, ::-1], FRAME[["b", "flag", "a", "c"]].convert_dtypes()
    )
    assert mixed == compute_scores(numbers, numbers, numbers) == [[1, 1]]
