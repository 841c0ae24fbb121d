"""The default mask, and the forms that a mask may take."""

import functools
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, traverse_util

import fracax
from fracax._pruning.selection import EXCLUDED_CLASSES, EXCLUDED_PATTERNS
from tests.helpers import apply_step, make_random_params, train_jitted
from tests.pruning.helpers import NO_UPDATE, count_zeros

# Parameter names of published checkpoints, and of Linen and Haiku modules.
PRUNABLE_NAMES = """
encoder.block.0.layer.0.SelfAttention.q.weight decoder.block.0.layer.2.DenseReluDense.wi_0.weight
transformer.h.0.attn.c_attn.weight transformer.h.0.mlp.c_fc.weight
model.layers.0.self_attn.o_proj.weight model.layers.0.mlp.gate_proj.weight
distilbert.transformer.layer.0.attention.q_lin.weight distilbert.transformer.layer.0.ffn.lin1.weight
vit.encoder.layer.0.attention.attention.value.weight vit.encoder.layer.0.output.dense.weight
vit.embeddings.patch_embeddings.projection.weight model.decoder.layers.0.fc1.weight
layer2.0.downsample.0.weight conv1.weight classifier.weight self_attn.in_proj_weight
MultiHeadDotProductAttention_0/value/kernel Dense_0/kernel/value shared/kernel scale/kernel
b/kernel transformer/~/mlp/linear_1/w lora_b embedding_network/Dense_0/kernel
posterior_encoder.weight normalizing_flow.0.weight bneck.0.weight
"""
EXCLUDED_NAMES = """
shared.weight lm_head.weight lm_head.decoder.weight cls.predictions.decoder.weight
encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight vocab_projector.weight
transformer.wte.weight transformer.wpe.weight transformer.h.0.attn.bias model.embed_tokens.weight
model.encoder.embed_positions.weight embeddings.token_type_embeddings.weight embeddings.0.weight
embeddings.cls_token embeddings.mask_token embeddings.position_embeddings pos_embed tok_emb.weight
attention.self.relative_position_bias_table encoder.pos_conv_embed.conv.weight_g
conv.parametrizations.weight.original1 layer_scale1.lambda1 ls1.gamma ln_1.weight bn1.weight
input_layernorm.weight Embed_0/embedding Embed_0/embedding/value cls posembed_input/pos_embedding
decoder/logits_dense/kernel LayerNorm_0/scale RMSNorm_0/weight embed/embeddings linear/b
layer_norm/offset bias_n norm1.weight positional_encoding cache/attention/cached_key
"""


def test_select_prunable_params_matches_checkpoint_names():
    expected = dict.fromkeys(PRUNABLE_NAMES.split(), True)
    expected |= dict.fromkeys(EXCLUDED_NAMES.split(), False)
    flat_params = dict.fromkeys(expected, np.ones((2, 2)))
    assert fracax.select_prunable_params(flat_params) == expected
    for name, is_selected in expected.items():
        nested = traverse_util.unflatten_dict({tuple(re.split(r"[./]", name)): np.ones((2, 2))})
        assert jax.tree.leaves(fracax.select_prunable_params(nested)) == [is_selected], name


def test_select_prunable_params_excludes_vectors_integers_and_stacked_vectors():
    params = {"vector": jnp.ones(4), "ids": jnp.ones((2, 2), int), "empty": jnp.ones((0, 2))}
    params["blocks"] = {"alpha": jnp.ones((3, 4)), "kernel": jnp.ones((3, 4, 4))}
    mask = fracax.select_prunable_params(params, layout={"blocks": fracax.Layout(stack_axes=0)})
    selected = [key for key, flag in traverse_util.flatten_dict(mask).items() if flag]
    assert selected == [("blocks", "kernel")]


def test_select_prunable_params_includes_b_as_a_low_rank_factor():
    params = dict.fromkeys("ab", jnp.ones((2, 2)))
    assert fracax.select_prunable_params(params) == {"a": True, "b": True}


def test_documentation_lists_every_exclusion():
    page = (Path(__file__).parents[2] / "docs" / "pruning.md").read_text("utf-8")
    names = [*EXCLUDED_CLASSES, *(x for patterns in EXCLUDED_PATTERNS.values() for x in patterns)]
    assert [name for name in names if f"`{name}`" not in page] == []


class CustomNorm(eqx.nn.LayerNorm):
    pass


@pytest.mark.parametrize(
    "make_module",
    [
        CustomNorm,
        eqx.nn.RMSNorm,
        functools.partial(eqx.nn.GroupNorm, 2),
        functools.partial(eqx.nn.BatchNorm, axis_name="batch", mode="ema"),
        lambda size: eqx.nn.Embedding(size, size, key=jax.random.key(0)),
        lambda size: eqx.nn.WeightNorm(eqx.nn.Linear(size, size, key=jax.random.key(0))),
    ],
    ids=["LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "Embedding", "WeightNorm"],
)
def test_default_mask_excludes_stacked_equinox_modules_from_penalty_and_pruning(make_module):
    block = [make_module(4), eqx.nn.Linear(4, 4, key=jax.random.key(0))]
    params = jax.tree.map(lambda x: jnp.stack([x] * 3), eqx.filter(block, eqx.is_inexact_array))
    optimizer = fracax.with_pruning(fracax.sparsifying_adam(0.1, l1=10), 0.75, 1)
    grads = optax.tree.full_like(params, -1)
    result, _ = apply_step(optimizer, params, optimizer.init(params), grads)
    for before, after in zip(*map(jax.tree.leaves, (params[0], result[0])), strict=True):
        np.testing.assert_allclose(after, before + 0.02, atol=1e-6)
    assert count_zeros(result[1].weight) == 36


def test_default_mask_excludes_linen_and_nnx_embeddings():
    linen_params = nn.Embed(4, 4).init(jax.random.key(0), jnp.zeros(1, int))
    nnx_params = nnx.state(nnx.Embed(4, 4, rngs=nnx.Rngs(0)))
    assert jax.tree.leaves(fracax.select_prunable_params([linen_params, nnx_params])) == [False] * 2


def test_default_mask_excludes_nnx_variables_that_are_not_parameters():
    attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache((1, 16, 8))
    names = fracax.compute_sparsity(attention).names
    assert sorted(names) == ["key/kernel", "out/kernel", "query/kernel", "value/kernel"]


def test_select_prunable_params_rejects_unknown_layout_path():
    with pytest.raises(ValueError, match="'block', which is missing"):
        fracax.select_prunable_params(make_random_params(0), layout={"block": fracax.Layout()})


def test_with_pruning_stores_one_byte_for_each_selected_weight():
    params = dict.fromkeys(["bias", "embedding", "kernel", "scale"], jnp.ones((2, 2)))
    result, state = train_jitted(fracax.with_pruning(NO_UPDATE, 0.5, 1), params)
    assert [key for key in result if not result[key].all()] == ["kernel"]
    assert sum(x.nbytes for x in jax.tree.leaves(optax.tree.get(state, "kept"))) == 4


def test_explicit_mask_can_select_a_vector():
    mask = {"kernel": False, "bias": True}
    result, _ = train_jitted(fracax.with_pruning(NO_UPDATE, 0.5, 1, mask), make_random_params(0))
    assert [count_zeros(result[key]) for key in mask] == [0, 2]


def select_by_suffix(params, suffix="kernel"):
    def has_suffix(path, _):
        return jax.tree_util.keystr(path, simple=True, separator="/").endswith(suffix)

    return jax.tree.map_with_path(has_suffix, params)


def select_all_but_bias(params):
    return jax.tree.map(lambda is_bias: not is_bias, select_by_suffix(params, "bias"))


@pytest.mark.parametrize("mask", [select_by_suffix, select_all_but_bias, "tree"])
def test_mask_selects_the_same_leaves_in_nnx_optimizer_as_on_plain_arrays(mask):
    model = nnx.Linear(8, 8, bias_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    mask = fracax.select_prunable_params(nnx.state(model)) if mask == "tree" else mask
    pruner = fracax.with_pruning(fracax.sparsifying_adam(0.01, mask=mask), 0.75, 1, mask)
    optimizer = nnx.Optimizer(model, pruner, wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(8)).sum())(model))
    assert (count_zeros(model.kernel), count_zeros(model.bias)) == (48, 0)


def test_mask_function_may_read_nnx_variables_in_a_loop_that_keeps_them():
    def select_kernels(params):
        return jax.tree.map_with_path(lambda path, _: path[-2].key == "kernel", params)

    params = nnx.state(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    result, _ = train_jitted(fracax.with_pruning(NO_UPDATE, 0.75, 1, select_kernels), params, 1)
    assert count_zeros(result["kernel"]) == 48


@pytest.mark.parametrize(
    "build_optimizer",
    [
        lambda mask: fracax.fadamw(0.1, nu=0.5, mask=mask),
        lambda mask: fracax.fadam(0.1, nu=0.5, caputo_mask=mask),
        lambda mask: fracax.sparsifying_adam(0.1, mask=mask),
        lambda mask: fracax.with_pruning(optax.adam(0.1), 0.5, 5, mask),
    ],
)
def test_map_params_accepts_optimizer_with_mask_function(build_optimizer):
    optimizer = build_optimizer(
        lambda params: traverse_util.path_aware_map(lambda path, _: path[-1] == "kernel", params)
    )
    state = optimizer.init({"dense": make_random_params(0)})
    mapped = optax.tree.map_params(optimizer, lambda leaf: leaf.shape, state)
    assert optax.tree.get(mapped, "mu") == {"dense": {"kernel": (8, 4), "bias": (4,)}}
