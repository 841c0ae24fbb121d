import jax.numpy as jnp
import numpy as np
import pytest

from tests.study.tasks import make_quadratic_task, run_sweep


def make_task_with_weights(draw_weights):
    def init(optimizer, key):
        return {**make_quadratic_task().init(optimizer, key), "w": jnp.asarray(draw_weights())}

    return make_quadratic_task(init=init)


def test_sweep_rejects_init_that_draws_from_shared_numpy_generator(trained_trials):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"init\(optimizer, key\).*would not be paired"):
        run_sweep(make_task_with_weights(lambda: rng.normal(size=4)))
    assert not trained_trials


def test_sweep_accepts_init_with_deterministic_numpy_constants():
    runs = run_sweep(make_task_with_weights(lambda: np.random.default_rng(0).normal(size=4)))
    expected_loss = ((np.random.default_rng(0).normal(size=4) - 1) ** 2).sum()
    np.testing.assert_allclose([curve[0] for curve in runs.curve], expected_loss, rtol=1e-6)
