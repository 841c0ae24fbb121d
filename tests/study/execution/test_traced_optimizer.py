import math

import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import fracax
from fracax import study
from tests.helpers import compute_reference_factor
from tests.study.tasks import run_sweep


def test_traced_optimizer_keeps_nu_precision_in_bfloat16_train_state():
    def init(optimizer, key):
        return TrainState.create(apply_fn=None, params={"w": np.ones(2, "bfloat16")}, tx=optimizer)

    def step(optimizer, state, batch):
        return state.apply_gradients(grads=state.params)

    task = study.Task(init, step, lambda state, split: state.params["w"][0], higher_is_better=False)
    runs = run_sweep(
        task, orders=[1.997], learning_rates=[64], seeds=1
    )  # In bfloat16 that order is 2.
    assert runs.test[0] == pytest.approx(1 - 64 * compute_reference_factor(1, 1.997), rel=0.01)


def build_with_warmup(learning_rate, nu):
    return fracax.fsgd(optax.warmup_cosine_decay_schedule(0, learning_rate, 2, 4), nu=nu)


def build_with_math_gamma_in_update(learning_rate, nu):
    return optax.stateless(lambda grads, _: -learning_rate * grads / math.gamma(2 - nu))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (build_with_warmup, "needs learning_rate as.*peak of 1"),
        (
            lambda learning_rate, nu: optax.sgd(learning_rate / math.gamma(2 - nu)),
            "needs nu as.*special.gamma",
        ),
        (
            lambda learning_rate, nu: optax.sgd(learning_rate if nu == 1 else 0.1),
            "needs nu as.*jnp.where",
        ),
        (build_with_math_gamma_in_update, "needs nu as"),
        (
            study.Contender(
                lambda learning_rate, nu, a: optax.sgd(learning_rate * np.exp(a)), {"a": 0.5}
            ),
            "needs a as",
        ),
    ],
)
def test_concretization_error_names_traced_hyperparameter(function, message):
    with pytest.raises(ValueError, match=f"'custom' {message}"):
        run_sweep(optimizers={"custom": function})
