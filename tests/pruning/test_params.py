"""`prune_params`, `apply_pruning_mask` and `compute_sparsity`."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, Mesh
from optax import contrib

import fracax
from tests.helpers import apply_step, make_random_params, train_jitted
from tests.pruning.helpers import (
    NO_UPDATE,
    count_zeros,
    draw_normal,
    flatten_leaves,
    prune_by_sorting,
)


def make_matrices(distribution, dtype):
    rng = np.random.default_rng(0)
    draw = {
        "distinct": lambda shape: rng.normal(size=shape) * 10 ** rng.uniform(-3, 3),
        "few values": lambda shape: rng.choice([-2, -1, 1, 2], shape),
        "all equal": np.ones,
    }[distribution]
    return [jnp.asarray(draw(shape), dtype) for shape in [(7, 13), (3, 5, 4), (264, 256)]]


@pytest.mark.parametrize("distribution", ["distinct", "few values", "all equal"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("per_leaf", [False, True])
def test_prune_params_matches_stable_sort(distribution, dtype, per_leaf):
    params = make_matrices(distribution, dtype)
    for sparsity in 0.001, 0.63, 0.99 if per_leaf else 0.9995:
        groups = [[leaf] for leaf in params] if per_leaf else [params]
        expected = np.concatenate([prune_by_sorting(group, sparsity) for group in groups])
        actual = fracax.prune_params(params, sparsity, per_leaf=per_leaf)
        chex.assert_trees_all_equal_dtypes(actual, params)
        np.testing.assert_array_equal(flatten_leaves(actual), expected)


@pytest.mark.parametrize("per_leaf", [False, True])
def test_with_pruning_in_one_step_equals_prune_params(per_leaf):
    params = make_matrices("distinct", jnp.float32)
    actual, _ = train_jitted(fracax.with_pruning(NO_UPDATE, 0.63, 1, per_leaf=per_leaf), params, 1)
    chex.assert_trees_all_equal(actual, fracax.prune_params(params, 0.63, per_leaf=per_leaf))


def test_prune_params_keeps_largest_weight_of_a_layer_below_the_threshold():
    params = [1 + 0.01 * draw_normal(0, 40, 40), draw_normal(1, 4, 4)]
    large, small = fracax.prune_params(params, 1 - 8 / 1616)
    assert large[large != 0].tolist() == [params[0].max()]
    assert jnp.count_nonzero(small) == 7


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("stack_axes", [(0,), (1,), (0, 2)])
def test_prune_params_ranks_each_stacked_layer_as_a_leaf(stack_axes, per_leaf):
    stacked = draw_normal(0, 3, 4, 5, 80) * 10 ** draw_normal(1, 3, 4, 5, 1)

    def unstack(array):
        moved = np.moveaxis(array, stack_axes, range(len(stack_axes)))
        return list(moved.reshape(-1, *moved.shape[len(stack_axes) :]))

    layout = fracax.Layout(stack_axes=stack_axes)
    actual = fracax.prune_params(stacked, 0.9, per_leaf=per_leaf, layout=layout)
    groups = [[layer] for layer in unstack(stacked)] if per_leaf else [unstack(stacked)]
    expected = np.concatenate([prune_by_sorting(group, 0.9) for group in groups])
    np.testing.assert_array_equal(flatten_leaves(unstack(actual)), expected)


def test_prune_params_counts_existing_zeros_as_pruned():
    params = [jnp.zeros((4, 5)), draw_normal(0, 8, 10).at[0].set(0)]
    assert count_zeros(fracax.prune_params(params, 0.5)) == 50
    chex.assert_trees_all_equal(fracax.prune_params(params, 0.1), params)


def test_prune_params_count_is_exact_for_an_axis_longer_than_float32_can_count():
    weights = (jnp.arange(2**24 + 3, dtype=jnp.int32) % 2 + 1).astype(jnp.bfloat16)[None]
    pruned = fracax.prune_params(weights, 1 - 2 / weights.size)
    assert np.count_nonzero(np.asarray(pruned)) == 2
    assert fracax.compute_sparsity(pruned).zero_counts[0] == 2**24 + 1


@pytest.mark.parametrize(
    ("per_leaf", "message"),
    [(True, r"32 of the 32 weights in params\['head'\]"), (False, "at most 62/64")],
)
def test_prune_params_rejects_sparsity_that_would_empty_a_layer(per_leaf, message):
    params = {"head": jnp.ones((32, 1)), "hidden": jnp.ones((4, 8))}
    prune = functools.partial(fracax.prune_params, params, per_leaf=per_leaf)
    with pytest.raises(ValueError, match=message):
        prune(0.99)
    assert count_zeros(prune(62 / 64)) == 62
    assert np.isnan(flatten_leaves(jax.jit(prune)(0.99))).all()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_prune_params_on_sharded_stack_axis_equals_unsharded(axis_type):
    weights, layout = draw_normal(0, 4, 64, 64), fracax.Layout(stack_axes=0)
    prune = jax.jit(functools.partial(fracax.prune_params, sparsity=0.9, layout=layout))
    expected = np.asarray(prune(weights))
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        actual = prune(jax.device_put(weights, jax.P("x", None, "y")))
        assert fracax.compute_sparsity(actual).total == pytest.approx(0.9, abs=1e-4)
    np.testing.assert_array_equal(actual, expected)


def make_model(library):
    """Returns an MLP with 96 matrix weights, and its parameters as the optimizer sees them."""
    if library == "linen":
        kernel_init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        model = nn.Sequential([nn.Dense(8, kernel_init=kernel_init), nn.LayerNorm(), nn.Dense(8)])
        return (model.init(jax.random.key(0), jnp.ones(4)),) * 2
    if library == "equinox":
        model = eqx.nn.MLP(4, 8, 8, 1, key=jax.random.key(0))
        return model, eqx.filter(model, eqx.is_array)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 8, rngs=rngs))
    return model, nnx.state(model, nnx.Param)


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_pruning_functions_accept_library_trees_with_and_without_jit(library):
    model, params = make_model(library)
    optimizer = fracax.with_pruning(NO_UPDATE, 0.75, 1)
    _, state = apply_step(optimizer, params, optimizer.init(params), params)

    def prune_and_measure(tree):
        pruned = fracax.prune_params(tree, 0.75, fracax.select_prunable_params(tree))
        masked = fracax.apply_pruning_mask(tree, state)
        return pruned, masked, fracax.compute_sparsity(pruned)

    for pruned, masked, report in prune_and_measure(model), jax.jit(prune_and_measure)(params):
        assert (report.total, sum(report.sizes)) == (0.75, 96)
        arrays = [jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (pruned, masked)]
        chex.assert_trees_all_equal(*arrays)
    assert jax.tree.structure(pruned) == jax.tree.structure(params)


def test_apply_pruning_mask_reads_the_state_of_an_nnx_optimizer():
    model, dense_params = make_model("nnx")
    dense_params = nnx.clone(dense_params)
    optimizer = nnx.Optimizer(model, fracax.with_pruning(NO_UPDATE, 0.75, 1), wrt=nnx.Param)
    optimizer.update(model, dense_params)
    actual = fracax.apply_pruning_mask(dense_params, optimizer.opt_state)
    chex.assert_trees_all_equal(actual, nnx.state(model, nnx.Param))
    assert fracax.compute_sparsity(dense_params).total == 0


@pytest.mark.parametrize("wrapper", ["plateau", "schedule", "lookahead", "schedule_free", "ema"])
def test_apply_pruning_mask_zeroes_evaluation_params_of_wrapped_pruner(wrapper):
    params, target = draw_normal(0, 2, 10, 10)
    pruner = fracax.with_pruning(optax.adam(0.01, b1=0.0), 0.9, 70)
    optimizer = {
        "plateau": optax.chain(pruner, contrib.reduce_on_plateau(patience=5)),
        "schedule": optax.chain(pruner, optax.scale_by_schedule(lambda _: 0.1)),
        "lookahead": optax.with_extra_args_support(optax.lookahead(pruner, 6, 0.5)),
        "schedule_free": fracax.with_pruning(contrib.schedule_free_adamw(0.01), 0.9, 70),
        "ema": optax.chain(pruner, optax.ema(0.9)),
    }[wrapper]
    params = optax.LookaheadParams.init_synced(params) if wrapper == "lookahead" else params

    def run_step(_, carry):
        params, state = carry
        grads = getattr(params, "fast", params) - target
        updates, state = optimizer.update(grads, state, params, value=1.0)
        return optax.apply_updates(params, updates), state

    params, state = jax.lax.fori_loop(0, 102, run_step, (params, optimizer.init(params)))
    if wrapper == "schedule_free":
        params = contrib.schedule_free_eval_params(state[0], params)
    masked = fracax.apply_pruning_mask(params, state)
    assert count_zeros(getattr(params, "slow", params)) < 90
    assert count_zeros(getattr(masked, "slow", masked)) == 90


def test_apply_pruning_mask_applies_every_pruner_of_a_partition():
    params = {"first": draw_normal(0, 4, 4), "second": draw_normal(1, 4, 4)}
    pruners = {s: fracax.with_pruning(NO_UPDATE, float(s), 1) for s in ("0.25", "0.5")}
    optimizer = optax.partition(pruners, {"first": "0.25", "second": "0.5"})
    masked = fracax.apply_pruning_mask(params, train_jitted(optimizer, params, 1)[1])
    assert fracax.compute_sparsity(masked).per_leaf == {"first": 0.25, "second": 0.5}


def test_apply_pruning_mask_rejects_state_without_pruner_and_other_params():
    params = make_random_params(0)
    with pytest.raises(ValueError, match="contains no PruningState"):
        fracax.apply_pruning_mask(params, optax.adam(0.1).init(params))
    state = fracax.with_pruning(NO_UPDATE, 0.5, 1).init(params)
    for other_params in {"params": params}, make_random_params(0, kernel_shape=(1, 4)):
        with pytest.raises(ValueError, match=r"shape \(8, 4\) at 'kernel'"):
            fracax.apply_pruning_mask(other_params, state)


def test_compute_sparsity_reports_total_leaves_and_table():
    params = {
        "dense": {"kernel": jnp.eye(100), "bias": jnp.zeros(100)},
        "head": jnp.ones((100, 25)),
    }
    report = fracax.compute_sparsity(params)
    assert report.total == 9900 / 12500
    assert report.per_leaf == {"dense/kernel": 0.99, "head": 0}
    assert [line.split() for line in str(report).splitlines()] == [
        ["leaf", "weights", "nonzero", "sparsity"],
        ["dense/kernel", "10,000", "100", "99.00%"],
        ["head", "2,500", "2,500", "0.00%"],
        ["total", "12,500", "2,600", "79.20%"],
    ]
    assert fracax.compute_sparsity(params, {"dense": True, "head": False}).total == 10000 / 10100
    traced_total = jax.jit(lambda tree: fracax.compute_sparsity(tree).total)(params)
    assert traced_total == pytest.approx(0.792)
