import pytest

from fracax import study
from tests.study.tasks import make_quadratic_task


def test_task_requires_higher_is_better():
    task = make_quadratic_task()
    with pytest.raises(TypeError, match="higher_is_better"):
        study.Task(task.init, task.step, task.evaluate)


def test_task_rejects_hyperparameter_missing_from_init_signature():
    with pytest.raises(ValueError, match=r"init cannot be called.*'scale'"):
        make_quadratic_task(hyperparameters={"scale": 1.0})
