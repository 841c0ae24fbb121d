import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fracax.study._presets import PRESETS


@pytest.mark.parametrize("name", ["sparse", "irrelevant", "pruned"])
def test_adam_baselines_take_adam_steps(name):
    """Adam's first step has the magnitude of the learning rate, for any gradient."""
    weights = {"Dense_0": {"kernel": jnp.ones((20, 10))}}
    grads = optax.tree.scale(1 / 9, weights)
    for label, baseline in PRESETS[name].build_baselines(3).items():
        if "adam" in label or label == "gradual-pruning":
            optimizer = baseline.function(
                0.5, **{k: x[0] for k, x in baseline.hyperparameters.items()}
            )
            updates, _ = optimizer.update(grads, optimizer.init(weights), weights)
            np.testing.assert_allclose(updates["Dense_0"]["kernel"], -0.5, rtol=0.01, err_msg=label)


def test_baseline_grids_are_at_least_as_large_as_optimizer_grids():
    def count_configs(candidate):
        return np.prod([len(values) for values in candidate.hyperparameters.values()])

    for name in "sparse", "irrelevant", "pruned":
        preset = PRESETS[name]
        max_config_count = max(
            count_configs(preset.build_optimizers(1)[label]) for label in preset.optimizers
        )
        assert 0 in preset.orders
        assert all(
            count_configs(preset.build_baselines(1)[x]) >= max_config_count
            for x in ("adamw", "adam-l1")
        )
