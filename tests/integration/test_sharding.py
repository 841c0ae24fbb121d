"""Every optimizer on four simulated CPU devices, and in two processes."""

import contextlib
import functools
import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fracax
from tests.helpers import (
    CHAIN_FACTORIES,
    OPTIMIZER_KWARGS,
    build_optimizer,
    compute_first_update,
    make_gradient_for_view,
    make_random_params,
    parametrize_all_optimizers,
    train_eagerly,
)
from tests.integration import distributed_worker

PROJECTED_OPTIMIZERS = ["adamp", "sgdp", "fadamp", "fsgdp"]
SPECS = {"both": P("x", "y"), "rows": P(("x", "y"), None), "bias": P("y")}
SHAPES = {"both": (256, 256), "rows": (260, 256), "bias": (256,)}
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-6)


def make_mesh(axis_type):
    return Mesh(
        np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(axis_type, axis_type)
    )


@functools.cache
def get_grads_and_params():
    rng = np.random.default_rng(0)
    params, grads = (
        {key: rng.normal(size=shape) for key, shape in SHAPES.items()} for _ in range(2)
    )
    for key, view in ("both", "channel"), ("rows", "tensor"):
        grads[key] = make_gradient_for_view(view, params[key].T, grads[key].T).T
    return jax.tree.map(np.float32, (grads, params))


@functools.cache
def get_unsharded_updates(name):
    return jax.jit(functools.partial(compute_first_update, build_optimizer(name)))(
        *get_grads_and_params()
    )


def list_collective_sizes(compiled):
    """Returns the (name, element count) of each collective operation in `compiled`."""
    collective_pattern = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return [
        (collective, math.prod(int(n) for n in dims.split(",") if n))
        for shapes, collective in re.findall(
            rf"= (.*?) ({collective_pattern})(?:-start)?\(", compiled.as_text()
        )
        for dims in re.findall(r"\[([\d,]*)\]", shapes)
    ]


@parametrize_all_optimizers
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_update_preserves_values_and_shardings(name, axis_type):
    mesh, optimizer = make_mesh(axis_type), build_optimizer(name)
    shardings = {key: NamedSharding(mesh, spec) for key, spec in SPECS.items()}
    grads, params = (jax.device_put(tree, shardings) for tree in get_grads_and_params())
    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        state = optimizer.init(params)
        compiled = jax.jit(optimizer.update).lower(grads, state, params).compile()
        updates, state = compiled(grads, state, params)
    assert_trees_close(jax.device_get(updates), get_unsharded_updates(name))
    for path, leaf in jax.tree.leaves_with_path((updates, state)):
        if leaf.ndim:
            key = path[-1].key
            history_axis = [None] * (leaf.ndim - len(SHAPES[key]))
            expected = NamedSharding(mesh, P(*history_axis, *SPECS[key]))
            assert leaf.sharding.is_equivalent_to(expected, leaf.ndim)
    collectives = list_collective_sizes(compiled)
    assert bool(collectives) == (name in [*PROJECTED_OPTIMIZERS, "pruned"])
    assert all(collective == "all-reduce" and size <= 256 for collective, size in collectives), (
        collectives
    )


@parametrize_all_optimizers
def test_update_accepts_sharded_state_with_replicated_params(name):
    """NNX's `optimizer_sharding` produces this combination."""
    order_kwargs = {"nu": optax.constant_schedule(0.7)} if "nu" in OPTIMIZER_KWARGS[name] else {}
    optimizer, mesh = build_optimizer(name, **order_kwargs), make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        grads, params = jax.device_put(get_grads_and_params(), P())
        initial_state = optimizer.init(jax.device_put(params, SPECS))
        updates, state = jax.jit(optimizer.update)(grads, initial_state, params)
    assert_trees_close(jax.device_get(updates), get_unsharded_updates(name))
    for initial_leaf, updated_leaf in zip(
        *map(jax.tree.leaves, (initial_state, state)), strict=True
    ):
        assert updated_leaf.sharding.is_equivalent_to(initial_leaf.sharding, updated_leaf.ndim)


@parametrize_all_optimizers
def test_nnx_optimizer_sharding_does_not_change_result(name):
    def train_kernel(**annotation):
        metadata = {"out_sharding": (None, None), **annotation}
        model = nnx.Linear(8, 4, use_bias=False, kernel_metadata=metadata, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, build_optimizer(name), wrt=nnx.Param)
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
        for _ in range(2):
            step(model, optimizer)
        return np.asarray(model.kernel[...])

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        assert_trees_close(train_kernel(optimizer_sharding=("x", None)), train_kernel())


@pytest.mark.parametrize("name", ["fsgd", *CHAIN_FACTORIES])
def test_vmap_over_sharded_nu_matches_unbatched_training(name):
    def train_bias(nu):
        return train_eagerly(build_optimizer(name, nu=nu), make_random_params(0), steps=2)["bias"]

    orders = np.float32([0, 0.5, 1, 1.5])
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        sharded_results = jax.jit(jax.vmap(train_bias))(jax.device_put(orders, P(("x", "y"))))
    assert_trees_close(np.asarray(sharded_results)[1], train_bias(0.5))


def test_filter_state_extends_linen_partition_spec():
    params = {"kernel": nn.Partitioned(jnp.ones((4, 6)), names=("x", "y")), "bias": jnp.ones(6)}
    state = jax.eval_shape(fracax.scale_by_grunwald_letnikov(0.5, history=3).init, params)
    assert nn.get_partition_spec(state).gradients == {"kernel": P(None, "x", "y"), "bias": P()}


def test_filter_state_extends_nnx_partition_spec():
    mesh = make_mesh(AxisType.Auto)
    with jax.set_mesh(mesh):
        kernel_init = nnx.with_partitioning(nnx.initializers.ones, ("x", "y"))
        model = nnx.Linear(4, 6, use_bias=False, kernel_init=kernel_init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, build_optimizer("filtered", history=3), wrt=nnx.Param)
        specs = nnx.get_partition_spec(nnx.state(optimizer))
        assert P(None, "x", "y") in jax.tree.leaves(specs, lambda x: isinstance(x, P))
        optimizer.update(model, nnx.state(model))
        np.testing.assert_allclose(model.kernel[...], 0.99)


def test_filter_state_extends_partition_spec_of_nnx_inside_linen():
    kernel_init = nnx.with_partitioning(nnx.initializers.ones, ("x", "y"))
    model = nnx.bridge.ToLinen(nnx.Linear, args=(8, 4), kwargs={"kernel_init": kernel_init})
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        params = model.init(jax.random.key(0), jnp.ones((2, 8)))["params"]
        transform = fracax.scale_by_grunwald_letnikov(0.5, history=6)
        _, state = transform.update(params, transform.init(params))
        assert nn.get_partition_spec(state).gradients["kernel"] == P(None, "x", "y")


def wrap_in_shard_map(optimizer, specs, check_vma=True):
    compute_update = functools.partial(compute_first_update, optimizer)
    mesh = make_mesh(AxisType.Auto)
    return jax.jit(
        jax.shard_map(
            compute_update, mesh=mesh, in_specs=(specs,) * 2, out_specs=specs, check_vma=check_vma
        )
    )


@parametrize_all_optimizers
def test_shard_map_update_matches_unsharded_or_raises(name):
    if name in [*PROJECTED_OPTIMIZERS, "pruned"]:
        for check_vma in True, False:
            with pytest.raises(ValueError, match=r"params\['both'\] may be sharded"):
                wrap_in_shard_map(build_optimizer(name), SPECS, check_vma)(*get_grads_and_params())
    sharded = wrap_in_shard_map(
        build_optimizer(name), P() if name in [*PROJECTED_OPTIMIZERS, "pruned"] else SPECS
    )
    compiled = sharded.lower(*get_grads_and_params()).compile()
    assert_trees_close(
        jax.device_get(compiled(*get_grads_and_params())), get_unsharded_updates(name)
    )
    assert not list_collective_sizes(compiled)


def test_long_filter_in_shard_map_uses_no_collectives():
    sharded = wrap_in_shard_map(build_optimizer("filtered", history=13), SPECS)
    compiled = sharded.lower(*get_grads_and_params()).compile()
    assert_trees_close(
        jax.device_get(compiled(*get_grads_and_params())), get_unsharded_updates("filtered")
    )
    assert not list_collective_sizes(compiled)


def test_gradient_in_nu_under_shard_map_matches_unsharded():
    def sum_factors(nu, params):
        return fracax.caputo_factor(params, nu).sum()

    params = get_grads_and_params()[1]["both"]
    sharded = jax.shard_map(
        lambda nu, p: jax.lax.psum(sum_factors(nu, p), ("x", "y")),
        mesh=make_mesh(AxisType.Auto),
        in_specs=(P(), SPECS["both"]),
        out_specs=P(),
    )
    for nu in 0.7, 1.0:
        assert_trees_close(
            *(jax.device_get(jax.jit(jax.grad(f))(nu, params)) for f in (sharded, sum_factors))
        )


def test_local_layout_enables_projection_in_pmap():
    params = make_random_params(0)
    grads = jax.tree.map(jnp.zeros_like, params)
    optimizer = build_optimizer("sgdp", layout=fracax.Layout(local=True))
    copies = jax.tree.map(lambda x: np.stack([x] * 4), (grads, params))
    updates = jax.pmap(functools.partial(compute_first_update, optimizer), backend="cpu")(*copies)
    assert_trees_close(
        jax.tree.map(lambda x: np.asarray(x)[3], updates),
        compute_first_update(optimizer, grads, params),
    )


@pytest.mark.release
def test_two_process_training_matches_single_device(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        "tests.integration.distributed_worker",
        address,
        tmp_path / "result.npz",
    ]
    workers = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    try:
        expected = distributed_worker.train_all_optimizers(jax.devices("cpu")[:1])
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    with np.load(tmp_path / "result.npz") as actual:
        assert_trees_close(dict(actual), expected)
