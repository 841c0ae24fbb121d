import optax
import pytest

import fracax
from fracax import study
from tests.study.tasks import make_quadratic_task


def build_repeatedly_scaled_sgd(learning_rate, repeat_count, nesterov):
    scalings = [optax.scale(2.0)] * repeat_count
    return optax.chain(*scalings, optax.sgd(learning_rate, momentum=0.0, nesterov=nesterov))


@pytest.fixture(scope="module")
def tuned_comparison():
    def init(optimizer, key, scale):
        return make_quadratic_task().init(optimizer, key)

    task = make_quadratic_task(init=init, hyperparameters={"scale": 1.0})
    grids = {"repeat_count": [0, 2], "nesterov": True}
    baselines = {"scaled": study.Contender(build_repeatedly_scaled_sgd, grids)}
    options = {"eps": 0.1, "search": False, "seeds": 1, "progress": False}
    return study.compare(task, "fsgd", [0.5], [0.01, 0.1], baselines=baselines, **options)


def test_get_hyperparameters_returns_arguments_with_original_types(tuned_comparison):
    """The loss falls fastest at an effective learning rate of 0.5, and 0.1 * 2**2 is closest."""
    arguments = tuned_comparison.get_hyperparameters("scaled")
    assert arguments == {"learning_rate": 0.1, "nesterov": True, "repeat_count": 2}
    assert list(map(type, arguments.values())) == [float, bool, int]
    optimizer = build_repeatedly_scaled_sgd(**arguments)
    assert optimizer.update(1.0, optimizer.init(0.0))[0] == pytest.approx(-0.4)


def test_get_hyperparameters_includes_nu_and_eps_in_a_new_dict(tuned_comparison):
    tuned_comparison.get_hyperparameters("fsgd", nu=0.5).clear()
    arguments = tuned_comparison.get_hyperparameters("fsgd", nu=0.5)
    assert arguments == {"learning_rate": 0.1, "nu": 0.5, "caputo_eps": 0.1}
    assert isinstance(fracax.fsgd(**arguments), optax.GradientTransformation)


@pytest.mark.parametrize(("label", "nu"), [("fsgd", None), ("fsgd", 0.7), ("scaled", 1), ("a", 1)])
def test_get_hyperparameters_rejects_unknown_row(tuned_comparison, label, nu):
    with pytest.raises(ValueError, match=rf"optimizer='{label}' with nu={nu}.*\('fsgd', 0.5\)"):
        tuned_comparison.get_hyperparameters(label, nu)
