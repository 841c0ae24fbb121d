"""`with_pruning`: its schedule, its composition with Optax, and its errors."""

import functools
import json
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import serialization
from sklearn.datasets import load_digits

import fracax
from tests.helpers import (
    apply_step,
    compute_first_update,
    load_from_changelog,
    make_random_params,
    train_jitted,
)
from tests.pruning.helpers import (
    NO_UPDATE,
    count_zeros,
    draw_normal,
    minimize_loss,
    record_params,
)

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("start_step", "steps"), [(0, 1), (0, 2), (0, 16), (0, 17), (0, 33), (0, 100), (40, 100)]
)
def test_sparsity_follows_cubic_schedule_and_is_exact_at_steps(start_step, steps):
    weights = jnp.linspace(1, 100, 1000).reshape(10, 100)
    optimizer = fracax.with_pruning(NO_UPDATE, 0.9, steps, start_step=start_step)
    zero_counts = (record_params(optimizer, weights, 110) == 0).sum((1, 2))
    assert (zero_counts[steps - 1 :] == 900).all()
    rounds = np.flatnonzero(np.diff(zero_counts, prepend=0)) + 1
    assert min(steps, 8) <= len(rounds) <= 16
    cubic = 900 * (1 - (1 - (rounds - start_step) / (steps - start_step)) ** 3)
    assert rounds[0] > start_step
    assert (zero_counts[rounds - 1] <= np.ceil(cubic)).all()
    assert (zero_counts[rounds - 1] >= 0.96 * cubic - 1).all()


@pytest.mark.parametrize(("steps", "first_round"), [(91, 7), (93, 9), (94, 4)])
def test_first_round_comes_after_half_an_interval(steps, first_round):
    params = [jnp.zeros((4, 4)), jnp.linspace(0.01, 1, 1024).reshape(32, 32)]
    head, body = record_params(fracax.with_pruning(optax.sgd(0.1), 0.9, steps), params, 10)
    assert (body == 0).any((1, 2)).argmax() + 1 == first_round
    assert head[-1].all()


@pytest.mark.parametrize("per_leaf", [False, True])
def test_all_zero_leaf_is_pruned_in_a_round_after_it_becomes_nonzero(per_leaf):
    params = [jnp.zeros((4, 5)), draw_normal(0, 8, 10)]
    optimizer = fracax.with_pruning(optax.sgd(0.1), 0.9, 1, per_leaf=per_leaf)
    head, body = record_params(optimizer, params, 11)
    assert head[:10].all()
    assert head[10].any()
    assert count_zeros([head[10], body[10]]) == 90


def test_resumed_run_reaches_higher_sparsity_after_steps():
    build_pruner = functools.partial(fracax.with_pruning, optax.adam(0.01), steps=7)
    params, state = train_jitted(build_pruner(0.5), draw_normal(0, 10, 10), 12)
    higher = record_params(build_pruner(0.9), params, 10, state)[-1]
    assert count_zeros(higher) == 90
    assert not higher[params == 0].any()
    assert count_zeros(record_params(build_pruner(0.1), params, 10, state)[-1]) == 50


@pytest.mark.parametrize(("sparsity", "expected_zero_count"), [(0.9, 378), (0.5, 320)])
def test_keep_zeros_preserves_sparse_checkpoint_and_trains_zero_layer(
    sparsity, expected_zero_count
):
    params = [fracax.prune_params(draw_normal(0, 20, 20), 0.8), jnp.zeros((4, 5))]
    options = {"steps": 40, "start_step": 10}
    optimizer = fracax.with_pruning(optax.adam(0.01), sparsity, keep_zeros=True, **options)
    sparse, head = record_params(optimizer, params, 50)
    assert not sparse[:, params[0] == 0].any()
    assert head[0].all()
    assert count_zeros([sparse[-1], head[-1]]) == expected_zero_count
    by_default = fracax.with_pruning(optax.adam(0.01), sparsity, **options)
    assert record_params(by_default, params, 1)[0].all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "inner", [optax.sgd(0.1, 0.9), optax.adamw(0.1, weight_decay=0.5), fracax.sparsifying_adam(0.1)]
)
def test_pruned_weights_stay_zero(inner, dtype):
    history = record_params(fracax.with_pruning(inner, 0.75, 5), make_random_params(0, dtype), 16)
    is_zero = history["kernel"] == 0
    assert is_zero[4].sum() == 24
    assert (is_zero[4:] == is_zero[4]).all()
    assert (is_zero[:-1] <= is_zero[1:]).all()
    assert history["bias"].all()


def test_remaining_weights_train_as_without_pruning():
    params, inner = make_random_params(0), optax.adam(0.1)
    actual, _ = train_jitted(fracax.with_pruning(inner, 0.5, 2), params)
    expected, _ = train_jitted(inner, params)
    expected["kernel"] *= actual["kernel"] != 0
    chex.assert_trees_all_close(actual, expected, rtol=1e-6)


def test_pruned_weight_stays_pruned_when_kept_weights_are_zero():
    optimizer = fracax.with_pruning(NO_UPDATE, 0.75, steps=3)
    weights = jnp.array([[8.0, 7, 6, 5, 4, 3, 2, 1]])
    weights, state = apply_step(optimizer, weights, optimizer.init(weights), weights)
    assert optax.tree.get(state, "kept").tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]]
    _, state = train_jitted(optimizer, weights.at[0, 1:].set(0), 2, state)
    assert optax.tree.get(state, "kept").tolist() == [[1, 0, 1, 0, 0, 0, 0, 0]]


def test_16_bit_or_nan_update_still_cancels_pruned_weight():
    weights, grads = jnp.array([[1 / 3, 2]]), jnp.array([[np.nan, 1]], jnp.bfloat16)
    optimizer = fracax.with_pruning(optax.scale(-1), 0.5, 1)
    assert apply_step(optimizer, weights, optimizer.init(weights), grads)[0].tolist() == [[0, 1]]


def test_setting_count_by_name_does_not_skip_pruning():
    optimizer, params = fracax.with_pruning(optax.adam(0.1), 0.5, 3), make_random_params(0)
    state = optax.tree.set(optimizer.init(params), count=jnp.int32(1000))
    assert count_zeros(train_jitted(optimizer, params, state=state)[0]["kernel"]) == 16


def test_sam_around_pruner_reaches_target_sparsity():
    pruner = fracax.with_pruning(optax.adam(0.01), 0.5, steps=5)
    optimizer = optax.contrib.sam(pruner, optax.chain(optax.contrib.normalize(), optax.sgd(0.01)))
    params, state = train_jitted(optimizer, draw_normal(0, 10, 10), 20)
    assert count_zeros(params) == 50
    assert count_zeros(fracax.apply_pruning_mask(jnp.ones((10, 10)), state)) == 50


FREEZE_MASK = {"frozen": True, "trained": False}
CLIP, ADAM = optax.clip_by_global_norm(1.0), optax.adam(0.01)
FREEZING_OPTIMIZERS = {
    "partition": optax.partition({True: NO_UPDATE, False: ADAM}, FREEZE_MASK),
    "selective": optax.chain(CLIP, optax.selective_transform(ADAM, freeze_mask=FREEZE_MASK)),
    "freeze last": optax.chain(ADAM, optax.freeze(FREEZE_MASK)),
    "freeze between": optax.chain(CLIP, optax.freeze(FREEZE_MASK), ADAM),
    "freeze first": optax.chain(optax.freeze(FREEZE_MASK), CLIP, ADAM),
    "freeze before penalty": optax.chain(
        optax.freeze(FREEZE_MASK), fracax.sparsifying_adam(0.01, l1=0.1)
    ),
}


@pytest.mark.parametrize("name", FREEZING_OPTIMIZERS)
def test_frozen_leaf_raises_unless_mask_excludes_it(name):
    params = dict(zip(FREEZE_MASK, draw_normal(0, 2, 4, 4), strict=True))
    build_pruner = functools.partial(fracax.with_pruning, FREEZING_OPTIMIZERS[name], 0.5, 1)
    with pytest.raises(ValueError, match=r"^inner freezes params\['frozen'\], which"):
        train_jitted(build_pruner(), params, 1)
    result, _ = train_jitted(build_pruner({"frozen": False, "trained": True}), params, 1)
    np.testing.assert_array_equal(result["frozen"], params["frozen"])
    assert count_zeros(result["trained"]) == 8


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_raises_unless_layout_is_local(check_vma):
    def prune_in_shard_map(layout):
        optimizer = fracax.with_pruning(NO_UPDATE, 0.5, 1, layout=layout)
        return jax.shard_map(
            lambda shard: apply_step(optimizer, shard, optimizer.init(shard), shard)[0],
            mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "x"),
            in_specs=jax.P("x"),
            out_specs=jax.P("x"),
            check_vma=check_vma,
        )(jnp.arange(1.0, 9.0).reshape(2, 4))

    with pytest.raises(ValueError, match=r"params may be sharded .* pruning .* local=True"):
        prune_in_shard_map(None)
    actual = jax.jit(lambda: prune_in_shard_map(fracax.Layout(local=True)))()
    assert actual.tolist() == [[0, 0, 3, 4], [0, 0, 7, 8]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sparsity": 90}, r"^sparsity=90 .* 0\.9 for 90%"),
        ({"sparsity": 1}, "^sparsity=1 "),
        ({"sparsity": -0.1}, r"^sparsity=-0\.1 "),
        ({"sparsity": 0.99}, "would prune 32 of the 32 weights"),
        ({"sparsity": "99%"}, "^sparsity must be a real scalar"),
        ({"sparsity": jnp.bfloat16(0.99)}, "static_args='sparsity'"),
        ({"steps": 0}, "^steps=0 "),
        ({"steps": 0.7}, r"^steps=0\.7 .* integer"),
        ({"start_step": 3}, "^start_step=3 .* from 0 to 2"),
        ({"start_step": -1}, "^start_step=-1 "),
        ({"layout": {"blocks": fracax.Layout()}}, "'blocks', which is missing"),
        ({"inner": optax.adam}, "^inner must be an Optax transformation"),
        ({"mask": True}, "^mask=True is a single value"),
        ({"mask": "kernel"}, "^mask=kernel is a single value"),
        ({"mask": {"w": True}}, "does not match params"),
        ({"mask": {"kernel": "prune", "bias": "dense"}}, "one boolean for each leaf"),
        ({"mask": {"kernel": np.ones((8, 4), bool), "bias": False}}, "one boolean for each leaf"),
        ({"mask": lambda leaf: leaf.ndim > 1}, "one boolean for each leaf"),
        ({"mask": {"kernel": False, "bias": False}}, "^mask selects no weights"),
    ],
)
def test_with_pruning_rejects_invalid_argument_by_init(overrides, message):
    arguments = {"inner": NO_UPDATE, "sparsity": 0.5, "steps": 3} | overrides
    with pytest.raises(ValueError, match=message):
        fracax.with_pruning(**arguments).init(make_random_params(0))


def test_update_rejects_state_of_another_mask():
    params = make_random_params(0)
    state = fracax.with_pruning(NO_UPDATE, 0.5, 1, {"kernel": False, "bias": True}).init(params)
    with pytest.raises(ValueError, match=r"params\['kernel'\].* no keep mask"):
        fracax.with_pruning(NO_UPDATE, 0.5, 1).update(params, state, params)


def test_invalid_traced_argument_gives_nan_updates():
    @jax.jit
    def compute_update(sparsity, steps, start_step=0):
        optimizer = fracax.with_pruning(NO_UPDATE, sparsity, steps, start_step=start_step)
        return compute_first_update(optimizer, jnp.ones((2, 2)), jnp.ones((2, 2)))

    for arguments in (90.0, 3, 0), (0.9, 3, 0), (0.5, 0, 0), (0.5, 3, 3):
        assert np.isnan(compute_update(*arguments)).all()
    assert compute_update(0.5, 1, 0).sum() == -2


def test_global_threshold_rejects_more_weights_than_int32_counts():
    def trace_update(per_leaf):
        params = [jax.ShapeDtypeStruct((2**15, 2**15), jnp.bfloat16)] * 2
        optimizer = fracax.with_pruning(NO_UPDATE, 0.5, 1, per_leaf=per_leaf)
        return jax.eval_shape(functools.partial(compute_first_update, optimizer), params, params)

    with pytest.raises(ValueError, match=r"2,147,483,648 weights.*per_leaf=True"):
        trace_update(per_leaf=False)
    assert len(trace_update(per_leaf=True)) == 2


def test_checkpoint_of_0_3_with_pruned_embedding_restores_and_continues(tmp_path):
    def build_optimizer(mask):
        return fracax.with_pruning(fracax.sparsifying_adam(0.01, mask=mask), 0.75, 6, mask)

    def convert_lists(tree):
        return jax.tree.map(jnp.asarray, tree, is_leaf=lambda node: isinstance(node, list))

    path = ROOT / "tests" / "data" / "pruned-embedding-0.3.0.json"
    stored = convert_lists(json.loads(path.read_text()))
    params, optimizer = stored["params"], build_optimizer(load_from_changelog("select_like_0_3"))
    state = serialization.from_state_dict(optimizer.init(params), stored["state"])
    chex.assert_trees_all_equal(serialization.to_state_dict(state), stored["state"])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", optimizer.init(params))

    was_pruned = params["embed"]["embedding"] == 0
    assert was_pruned.any()
    result, _ = train_jitted(optimizer, params, 4, state)
    assert count_zeros(result) == 24
    assert not result["embed"]["embedding"][was_pruned].any()
    result, _ = train_jitted(build_optimizer(None), params, 4, state)
    assert count_zeros(result["dense"]["kernel"]) == 12
    np.testing.assert_array_equal(result["embed"]["embedding"] == 0, was_pruned)


def test_defaults_train_equinox_model_whose_embedding_has_a_larger_scale():
    keys = jax.random.split(jax.random.key(0), 4)
    tokens = jax.random.randint(keys[0], (256,), 0, 200)
    embedding, hidden = eqx.nn.Embedding(200, 32, key=keys[1]), eqx.nn.Linear(32, 64, key=keys[2])
    model = embedding, hidden, eqx.nn.Linear(64, 4, key=keys[3])

    def compute_loss(model, _):
        logits = jax.vmap(lambda token: model[2](jax.nn.relu(model[1](model[0](token)))))(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens % 4).mean()

    optimizer = fracax.with_pruning(optax.adam(1e-3), 0.8, 700)
    model, _ = minimize_loss(optimizer, model, compute_loss, 1000)
    assert compute_loss(model, 0) < 1  # Chance is log(4) = 1.39.


def test_defaults_train_classifier_with_zero_initialized_head():
    inputs, labels = map(jnp.asarray, load_digits(return_X_y=True))
    head = nn.Dense(10, kernel_init=nn.initializers.zeros)
    model = nn.Sequential([lambda x: x / 16, nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, head])
    batches = jax.random.randint(jax.random.key(1), (300, 64), 0, 1400)

    def compute_loss(params, step):
        logits = model.apply(params, inputs[batches[step]])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[batches[step]]).mean()

    inner = fracax.sparsifying_adam(optax.cosine_decay_schedule(5e-3, 300))
    params = model.init(jax.random.key(0), inputs[:1])
    params, _ = minimize_loss(fracax.with_pruning(inner, 0.9, 210), params, compute_loss, 300)
    assert (model.apply(params, inputs[1400:]).argmax(-1) == labels[1400:]).mean() > 0.7


def test_injected_states_have_the_hyperparameters_of_0_3_after_the_upgrade_steps():
    params = make_random_params(0)
    inject = optax.inject_hyperparams
    pruner = inject(fracax.with_pruning, static_args="start_step")(NO_UPDATE, 0.5, 3)
    assert set(pruner.init(params).hyperparams) == {"sparsity", "steps"}
    hyperparams = inject(fracax.sparsifying_adam)(0.1, l1=1e-5).init(params).hyperparams
    expected = "learning_rate b1 b2 eps eps_root nu caputo_eps l1 plain_ratio"
    assert set(hyperparams) == set(expected.split())
