"""Cross-validates Adam's learning rate over the subjects of the activity recognition dataset.

The table shows whether other validation subjects would separate the learning rates more clearly.

    python -m tests.benchmarks.experiments.activity_folds DATA_PATH
"""

import copy
import sys
from unittest import mock

import pandas as pd

from fracax import study
from fracax.study._datasets import har
from fracax.study._presets.classic import HAR

LEARNING_RATES = [0.001 * 2**exponent for exponent in range(8)]
FOLD_COUNT = 5


def make_fold_task(data_path, validation_subjects):
    """Returns a task that holds out `validation_subjects`, and never scores the test split."""
    with mock.patch.object(har, "VALIDATION_SUBJECTS", validation_subjects):
        task = HAR.build_task(data_path, HAR.epochs)

    def evaluate_on_validation(state, split):
        return task.evaluate(state, "validation")

    return copy.replace(task, evaluate=evaluate_on_validation)


def cross_validate_learning_rates(data_path):
    """Returns validation accuracy by fold and learning rate, over the 21 non-test subjects."""
    subjects = [subject for subject in range(1, 31) if subject not in har.TEST_SUBJECTS]
    fold_tables = []
    for fold_index in range(FOLD_COUNT):
        validation_subjects = subjects[fold_index::FOLD_COUNT]
        task = make_fold_task(data_path, validation_subjects)
        runs = study.sweep(task, "fadam", [1], LEARNING_RATES, seeds=2, progress=False)
        fold_tables.append(runs.assign(validation_subjects=str(validation_subjects)))
    return pd.concat(fold_tables).pivot_table(
        values="validation", index="validation_subjects", columns="learning_rate", margins=True
    )


if __name__ == "__main__":
    print(cross_validate_learning_rates(sys.argv[1]).round(3).to_string())
