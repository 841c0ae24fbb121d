import jax
import numpy as np
import optax

from fracax.study._presets import PRESETS


def test_first_scale_scales_kernel_in_params_and_optimizer_state():
    task = PRESETS["irrelevant"].build_task(None, 1)
    param_storing_optimizer = optax.GradientTransformation(lambda params: params, None)
    scaled_state, unscaled_state = (
        task.init(param_storing_optimizer, jax.random.key(0), scale) for scale in (0.01, 1.0)
    )
    expected = 0.01 * unscaled_state.params["Dense_0"]["kernel"]
    assert expected.shape == (64 + 448, 32)
    for tree in scaled_state.params, scaled_state.opt_state:
        np.testing.assert_allclose(tree["Dense_0"]["kernel"], expected)
