"""`sparsifying_adam`, against a float64 statement of its rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import fracax
from tests.helpers import (
    compute_reference_factor,
    make_random_grads,
    make_random_params,
    train_eagerly,
    train_jitted,
)
from tests.pruning.helpers import draw_normal, minimize_loss

DOCUMENTED_DEFAULTS = {
    **{"b1": 0.9, "b2": 0.999, "eps": 1e-8, "eps_root": 0},
    **{
        "nu": 0.5,
        "caputo_eps": 1e-3,
        "l1": lambda count: 1e-4 * min(count / 100, 1),
        "plain_ratio": 0.2,
    },
}
OVERRIDES = {
    **{"b1": 0.8, "b2": 0.9, "eps": 0.02, "eps_root": 0.03},
    **{"nu": 0.3, "caputo_eps": 0.01, "l1": 0.4, "plain_ratio": 0.7},
}


@pytest.mark.parametrize(
    ("overrides", "mask"),
    [
        ({}, None),
        ({"l1": lambda count: count % 3 / 4}, None),
        (OVERRIDES, None),
        (OVERRIDES, {"kernel": False, "bias": True}),
    ],
)
def test_sparsifying_adam_matches_float64_reference(enable_x64, overrides, mask):
    params = make_random_params(0, jnp.float64)
    optimizer = fracax.sparsifying_adam(
        lambda count: 0.1 / (1.0 + count.astype(float)), mask=mask, **overrides
    )
    actual, _ = train_jitted(optimizer, params, 104)
    b1, b2, eps, eps_root, nu, caputo_eps, l1, ratio = (DOCUMENTED_DEFAULTS | overrides).values()
    for key, weight in jax.device_get(params).items():
        is_selected, mean, square = key == ("bias" if mask else "kernel"), 0, 0
        for step in range(1, 105):
            penalty = l1(step - 1) if callable(l1) else l1
            grad = (
                make_random_grads(params, step - 1)[key] + penalty * np.sign(weight) * is_selected
            )
            mean, square = b1 * mean + (1 - b1) * grad, b2 * square + (1 - b2) * grad**2
            direction = mean / (1 - b1**step) / (np.sqrt(square / (1 - b2**step) + eps_root) + eps)
            factor = compute_reference_factor(weight, nu, caputo_eps) if is_selected else ratio
            weight = weight - 0.1 / step * factor * direction
        np.testing.assert_allclose(actual[key], weight, rtol=1e-11)


def test_sparsifying_adam_without_penalty_and_factor_equals_adam():
    options = {"mu_dtype": jnp.bfloat16, "nesterov": True}
    optimizer = fracax.sparsifying_adam(0.1, nu=1, l1=0, plain_ratio=1, **options)
    # Under jit the two are fused differently, which changes the last bit on some CPUs.
    actual = train_eagerly(optimizer, make_random_params(0))
    expected = train_eagerly(optax.adam(0.1, **options), make_random_params(0))
    chex.assert_trees_all_equal(actual, expected)


@pytest.mark.parametrize(
    "overrides", [{"l1": -1}, {"plain_ratio": np.nan}, {"caputo_eps": 0}, {"nu": 2}, {"b2": 1}]
)
def test_sparsifying_adam_rejects_invalid_argument(overrides):
    with pytest.raises(ValueError, match=f"^{next(iter(overrides))}="):
        fracax.sparsifying_adam(0.1, **overrides)


def test_sparsifying_adam_rejects_empty_selection():
    with pytest.raises(ValueError, match=r"^mask selects no weights"):
        fracax.sparsifying_adam(0.1).init({"weights": jnp.ones(8), "bias": jnp.zeros(())})


def test_sparsifying_adam_leaves_unused_embedding_rows_unchanged():
    table, kernel = 0.1 * draw_normal(0, 2, 16, 16)
    params = {"embed_tokens": {"weight": table}, "projection": {"weight": kernel}}

    def compute_loss(params, _):
        outputs = params["embed_tokens"]["weight"][:4] @ params["projection"]["weight"]
        return ((outputs - 1) ** 2).mean()

    params, _ = minimize_loss(fracax.sparsifying_adam(5e-3), params, compute_loss, 300)
    np.testing.assert_array_equal(params["embed_tokens"]["weight"][4:], table[4:])


class Block(nn.Module):
    @nn.compact
    def __call__(self, inputs, _):
        hidden = nn.gelu(nn.Dense(32)(nn.LayerNorm()(inputs)))
        return inputs + nn.Dense(16, kernel_init=nn.initializers.zeros)(hidden), None


class Network(nn.Module):
    """An embedding, scanned blocks with norms, and layers that start at zero."""

    @nn.compact
    def __call__(self, pairs):
        features = nn.Embed(8, 8)(pairs).reshape(len(pairs), 16)
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return nn.Dense(8, kernel_init=nn.initializers.zeros)(blocks()(features, None)[0])


def test_sparsifying_adam_defaults_train_residual_network():
    pairs = np.indices((8, 8)).reshape(2, -1).T

    def compute_loss(params, _):
        logits = Network().apply(params, pairs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, pairs.sum(1) % 8).mean()

    @jax.jit
    def compute_final_loss(learning_rate):
        optimizer = fracax.sparsifying_adam(optax.cosine_decay_schedule(learning_rate, 400))
        params = Network().init(jax.random.key(0), pairs)
        return compute_loss(minimize_loss(optimizer, params, compute_loss, 400)[0], 0)

    # Sums modulo 8 are not linear, so without the blocks the loss stays near log(8) = 2.1.
    assert max(map(compute_final_loss, (0.02, 0.05, 0.1))) < 0.1
