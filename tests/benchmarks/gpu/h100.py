"""Ahead-of-time compilation of optimizer steps for an H100, on a machine without a GPU."""

import functools

import jax
import numpy as np
from jax.experimental import topologies

from tests.benchmarks import hlo_analysis, param_trees

# The properties of an H100 SXM, which XLA would otherwise query from the CUDA driver.
DEVICE_PROPERTIES = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "cuda_compute_capability": "{major: 9}",
    "device_memory_size": 84_929_347_584,
    "fpus_per_core": 128,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}
FIVE_LEAF_SHAPES = [
    *param_trees.make_dense_shapes(1024, 3072),
    *param_trees.make_dense_shapes(1024, 1024),
    ("kernel", (3, 3, 256, 256)),
]
SHAPES = {
    "ten-leaves": FIVE_LEAF_SHAPES * 2,
    "resnet18": param_trees.SHAPES["resnet18"],
    "gpt2": param_trees.SHAPES["gpt2"],
}


@functools.cache
def make_sharding():
    """Returns a sharding on one compile-only H100 device."""
    device_info = " ".join(f"{key}: {value}" for key, value in DEVICE_PROPERTIES.items())
    target_config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "runtime_version {major: 12 minor: 9} dnn_version_info {major: 9 minor: 7} "
        f"gpu_device_info {{{device_info}}}"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target_config, topology="1x1x1"
    )
    mesh = jax.sharding.Mesh(np.array(topology.devices), "gpu")
    return jax.NamedSharding(mesh, jax.P())


def compute_optimizer_cost(optimizer, tree_name, dtype):
    """Compiles one step of `optimizer` on `SHAPES[tree_name]`, and returns its `StepCost`."""
    params = [
        {key: jax.ShapeDtypeStruct(shape, dtype, sharding=make_sharding())}
        for key, shape in SHAPES[tree_name]
    ]
    compiled_step = hlo_analysis.compile_step(optimizer, params)
    return hlo_analysis.compute_step_cost(compiled_step, params)


def format_table_row(labels, cost, base_cost):
    """Returns a Markdown table row, with the values of `base_cost` in parentheses."""
    cells = [
        *labels,
        f"{cost.kernel_count} ({base_cost.kernel_count})",
        f"{cost.memory_passes:.1f} ({base_cost.memory_passes:.1f})",
        f"{cost.temporary_memory:.2f} ({base_cost.temporary_memory:.2f})",
    ]
    return f"| {' | '.join(cells)} |"
