"""The channel and stack axes that the projection infers, or takes from a `Layout`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import fracax
from fracax import Layout
from tests.helpers import (
    compute_first_update,
    make_normal_array,
)


def infer_fan_in_axes(params, wrap=lambda transform: transform, layout=None):
    """Maps the name of each projected leaf to the axes that the projection reduces over.

    A zero gradient passes the channel test. For parameters of ones, the projection then subtracts
    the mean over the fan-in axes, so the removed component is constant along exactly those axes.
    """
    ones = jax.tree.map(lambda param: jnp.ones(param.shape), params)
    noise_transform = optax.stateless(
        lambda updates, _: jax.tree.map(
            lambda leaf: jnp.asarray(make_normal_array(leaf.shape)), updates
        )
    )
    transform = wrap(functools.partial(fracax.with_projection, noise_transform, layout=layout))
    transform = transform() if callable(transform) else transform
    axes_by_name = {}
    for path, update in jax.tree.leaves_with_path(
        compute_first_update(transform, optax.tree.zeros_like(ones), ones)
    ):
        removed_component = make_normal_array(update.shape) - update
        constant_axes = tuple(
            axis for axis in range(update.ndim) if np.ptp(removed_component, axis=axis).max() < 1e-5
        )
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if np.abs(removed_component).max() > 1e-5 and update.any():
            axes_by_name[name.removesuffix("/value")] = constant_axes
    return axes_by_name


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        return nn.Dense(6, name="dense")(x), None


class Transformer(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, tokens):
        block = Block
        if self.scanned:
            block = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
        init = nn.with_partitioning(nn.initializers.ones, (None, None))
        return block(name="block")(nn.Embed(5, 6, embedding_init=init, name="embed")(tokens), None)


def get_expected_transformer_axes(stack_axis_count):
    return {
        "embed/embedding": (1,),
        "block/dense/kernel": (stack_axis_count,),
        "block/attention/out/kernel": (stack_axis_count, stack_axis_count + 1),
        **{
            f"block/attention/{name}/kernel": (stack_axis_count,)
            for name in ("query", "key", "value")
        },
    }


@pytest.mark.parametrize("scanned", [False, True])
def test_layout_infers_linen_axes(scanned):
    variables = jax.eval_shape(Transformer(scanned).init, jax.random.key(0), jnp.zeros((1, 2), int))
    layout = {"block": Layout(stack_axes=0)} if scanned else None
    assert infer_fan_in_axes(variables["params"], layout=layout) == get_expected_transformer_axes(
        int(scanned)
    )


@pytest.mark.parametrize("scanned", [False, True])
def test_layout_infers_nnx_axes(scanned):
    class NNXBlock(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(6, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
            self.dense = nnx.Linear(6, 6, rngs=rngs)

    class Model(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(5, 6, rngs=nnx.Rngs(0))
            build_stacked_blocks = nnx.vmap(lambda key: NNXBlock(nnx.Rngs(key)))
            keys = jax.random.split(jax.random.key(0), 3)
            self.block = build_stacked_blocks(keys) if scanned else NNXBlock(nnx.Rngs(0))

    params = jax.eval_shape(lambda: nnx.state(Model(), nnx.Param))
    layout = {"block": Layout(stack_axes=0)} if scanned else None
    assert infer_fan_in_axes(params, layout=layout) == get_expected_transformer_axes(int(scanned))


def test_layout_infers_equinox_axes():
    def build_model(key):
        return [
            eqx.nn.Conv2d(2, 3, 2, key=key),
            eqx.nn.MLP(3, 2, 4, 0, key=key),
            eqx.nn.Embedding(5, 4, key=key),
            eqx.nn.GRUCell(2, 3, key=key),
        ]

    params = jax.eval_shape(
        lambda key: eqx.filter(build_model(key), eqx.is_array), jax.random.key(0)
    )
    assert infer_fan_in_axes(params, layout={1: {"layers": Layout(channel_axes=1)}}) == {
        "0/weight": (1, 2, 3),
        "1/layers/0/weight": (0,),
        **dict.fromkeys(["2/weight", "3/weight_ih", "3/weight_hh"], (1,)),
    }


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("layer1.0.conv1.weight", (1, 2)),
        ("rnn.weight_ih_l0", (1, 2)),
        ("conv.weight_v", (1, 2)),
        ("rnn.weight_hh_l11_reverse", (1, 2)),
        ("attention.in_proj_weight", (1, 2)),
        ("model/embed/embeddings", (1, 2)),
        ("model/embed/embeddings:0", (1, 2)),
        ("embed/embedding/value", (1, 2)),
        (("embed", "embedding"), (1, 2)),
        ("block/attention/query/kernel", (0,)),
        ("block.attention.value.kernel", (0,)),
        ("block/attention/query/w", (0, 1)),
        ("weight/kernel", (0, 1)),
        ("weights_of_experts", (0, 1)),
        ("block/attention/query/bias", None),
        ("norm.scale", None),
        ("batch_norm/offset", None),
    ],
    ids=str,
)
def test_layout_infers_axes_from_flat_keys(name, axes):
    assert list(infer_fan_in_axes({name: np.ones((2, 3, 4))}).values()) == ([axes] if axes else [])


def test_layout_uses_last_axis_of_2d_attention_kernel():
    assert infer_fan_in_axes({"query/kernel": np.ones((2, 3))}) == {"query/kernel": (0,)}


def test_layout_matches_flat_and_nested_keys():
    leaf, channels_first = np.ones((2, 3)), Layout(0)
    nested, flat = {"a": {"b": leaf, "c": leaf}}, {"a.b": leaf, "a.c": leaf}
    for params in nested, flat:
        for layout in (
            {"a": {"b": channels_first}},
            {"a/b": channels_first},
            {"a.*": channels_first, "a.c": Layout()},
        ):
            assert list(infer_fan_in_axes(params, layout=layout).values()) == [(1,), (0,)]


NESTED_PARAMS = {
    "a": {"w": np.ones((2, 3, 4)), "v": np.ones((2, 3))},
    "b": np.ones((2, 3)),
    "c": np.ones(2),
}


@pytest.mark.parametrize(
    ("wrap", "masked_paths"),
    [
        (lambda factory: factory(), []),
        (lambda factory: optax.inject_hyperparams(factory)(), []),
        (lambda factory: optax.masked(factory(), {"a": False, "b": True, "c": True}), ["a/w"]),
        (
            lambda factory: optax.partition(
                {0: factory(), 1: optax.set_to_zero()}, {"a": 0, "b": 1, "c": 0}
            ),
            ["b"],
        ),
    ],
    ids=["unwrapped", "injected", "masked", "partition"],
)
def test_per_leaf_layout_applies_inside_optax_wrappers(wrap, masked_paths):
    layout = {"a": {"w": Layout((0, -1)), "v": Layout(project=False)}, "b": Layout(0)}
    expected = {
        key: axes for key, axes in {"a/w": (1,), "b": (1,)}.items() if key not in masked_paths
    }
    assert infer_fan_in_axes(NESTED_PARAMS, wrap, layout) == expected


def test_layout_entry_overrides_wildcard():
    layout = {"*": Layout(0), "a": {"v": Layout(project=False)}}
    assert infer_fan_in_axes(NESTED_PARAMS, layout=layout) == {"a/w": (1, 2), "b": (1,)}


def test_single_layout_applies_to_all_leaves():
    assert infer_fan_in_axes(NESTED_PARAMS, layout=Layout(0)) == {
        "a/w": (1, 2),
        "a/v": (1,),
        "b": (1,),
    }


def test_map_params_supports_optimizer_with_layout():
    optimizer = fracax.sgdp(0.1, layout={"b": Layout(0)})
    labelled_state = optax.tree.map_params(
        optimizer, lambda _: "weight", optimizer.init(NESTED_PARAMS)
    )
    assert jax.tree.leaves(labelled_state) == ["weight"] * 4


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(2), r"channel_axes=2 .*params\['a'\]\['v'\], of shape \(2, 3\)"),
        ({"b": Layout(stack_axes=-3)}, r"stack_axes=-3 .*params\['b'\]"),
        (Layout(0, 0), r"overlap for params\['a'\]\['w'\]"),
        ({"a": {"typo": Layout(0)}}, "layout has the path 'a/typo', which is missing from params"),
    ],
)
def test_with_projection_rejects_invalid_layout(layout, message):
    with pytest.raises(ValueError, match=message):
        infer_fan_in_axes(NESTED_PARAMS, layout=layout)


def test_layout_rejects_non_integer_axis():
    with pytest.raises(ValueError, match="channel_axes='last'"):
        Layout("last")
