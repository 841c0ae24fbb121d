"""One of the two processes of `test_two_process_training_matches_single_device`."""

import sys

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.helpers import CHAIN_FACTORIES, apply_step, build_optimizer

# One optimizer for each kind of state, and those that communicate between devices.
OPTIMIZER_NAMES = ["fadam", "fadamp", "fsgdp", "frprop", "pruned", *CHAIN_FACTORIES]
# The normalization makes the first kernel scale-invariant, so it is projected.
MODEL = nn.Sequential([nn.Dense(64, use_bias=False), nn.LayerNorm(), nn.tanh, nn.Dense(2)])


def train_all_optimizers(devices):
    """Returns each optimizer's first kernel after three steps, with all arrays sharded by row."""
    mesh, rng = Mesh(devices, "rows"), np.random.default_rng(0)

    def make_sharded_array(shape):
        value = rng.normal(size=shape).astype(np.float32)
        sharding = NamedSharding(mesh, PartitionSpec("rows"))
        return jax.make_array_from_callback(shape, sharding, lambda index: value[index])

    inputs, targets = make_sharded_array((16, 64)), make_sharded_array((16, 2))
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), np.zeros((1, 64), np.float32))
    initial_params = jax.tree.map(lambda leaf: make_sharded_array(leaf.shape), shapes)
    compute_grads = jax.grad(
        lambda params, inputs, targets: ((MODEL.apply(params, inputs) - targets) ** 2).mean()
    )

    def train_kernel(name, params, inputs, targets):
        optimizer = build_optimizer(name)
        params, _ = jax.lax.fori_loop(
            0,
            3,
            lambda _, carry: apply_step(
                optimizer, *carry, compute_grads(carry[0], inputs, targets)
            ),
            (params, optimizer.init(params)),
        )
        return params["params"]["layers_0"]["kernel"]

    train_kernel = jax.jit(
        train_kernel, static_argnums=0, out_shardings=NamedSharding(mesh, PartitionSpec())
    )
    return {
        name: np.asarray(train_kernel(name, initial_params, inputs, targets).addressable_data(0))
        for name in OPTIMIZER_NAMES
    }


if __name__ == "__main__":
    address, output_path, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert (jax.process_count(), jax.device_count()) == (2, 2)
    results = train_all_optimizers(jax.devices())
    if rank == "0":
        np.savez(output_path, **results)
