"""The optimizers under test, training loops, and NumPy references that share no fracax code."""

import functools
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fracax

# name: (the equivalent optimizer at nu=1, keyword arguments that enable all of its state)
FRACTIONAL_OPTIMIZERS = {
    "fsgd": (optax.sgd, {"momentum": 0.9}),
    "fadam": (optax.adam, {}),
    "fadamw": (optax.adamw, {"weight_decay": 0.1}),
    "fadagrad": (optax.adagrad, {}),
    "fadadelta": (optax.adadelta, {"eps": 0.1}),
    "frmsprop": (optax.rmsprop, {"momentum": 0.5}),
    "fadamp": (fracax.adamp, {"weight_decay": 0.1}),
    "fsgdp": (fracax.sgdp, {"momentum": 0.9, "weight_decay": 0.1}),
    "frprop": (fracax.rprop, {}),
}
NAMED_OPTIMIZER_KWARGS = {
    **{name: {**kwargs, "nu": 0.7} for name, (_, kwargs) in FRACTIONAL_OPTIMIZERS.items()},
    **{name: FRACTIONAL_OPTIMIZERS[f"f{name}"][1] for name in ("adamp", "sgdp", "rprop")},
    "sparsifying_adam": {"l1": 0.01},
}


def make_terminal_factory(terminal):
    def build_fractional_sgd(learning_rate, *, nu, caputo_eps=0.1, caputo_mask=None):
        base = optax.sgd(learning_rate, 0.9)
        return fracax.fractional(base, nu, caputo_eps, caputo_mask, terminal=terminal)

    return build_fractional_sgd


def build_filtered_sgd(learning_rate, *, nu, history=2, tempering=0.1, caputo_mask=None):
    transform = fracax.scale_by_grunwald_letnikov(nu, history, tempering)
    if caputo_mask is not None:
        transform = optax.masked(transform, caputo_mask)
    return optax.chain(transform, optax.sgd(learning_rate, 0.9))


def build_pruned_adam(learning_rate, *, sparsity, steps=2, eps=1e-8):
    return fracax.with_pruning(fracax.sparsifying_adam(learning_rate, eps=eps), sparsity, steps)


# The derivatives that have no named optimizer, each chained before SGD with momentum.
CHAIN_FACTORIES = {
    "from_initial": make_terminal_factory("initial"),
    "from_previous": make_terminal_factory("previous"),
    "filtered": build_filtered_sgd,
}
OPTIMIZER_KWARGS = {
    **NAMED_OPTIMIZER_KWARGS,
    **{name: {"nu": 0.7} for name in CHAIN_FACTORIES},
    "pruned": {"sparsity": 0.25},
}
# Like `FRACTIONAL_OPTIMIZERS`, for every optimizer that equals a base optimizer at nu=1.
BASE_OPTIMIZERS = {
    **FRACTIONAL_OPTIMIZERS,
    **dict.fromkeys(CHAIN_FACTORIES, FRACTIONAL_OPTIMIZERS["fsgd"]),
}
# The outcomes of the projection's cosine test.
VIEWS = ["channel", "tensor", "neither"]

parametrize_all_optimizers = pytest.mark.parametrize("name", OPTIMIZER_KWARGS)
parametrize_named_optimizers = pytest.mark.parametrize("name", NAMED_OPTIMIZER_KWARGS)
parametrize_fractional_optimizers = pytest.mark.parametrize("name", FRACTIONAL_OPTIMIZERS)
parametrize_optimizers_with_base = pytest.mark.parametrize("name", BASE_OPTIMIZERS)
# On CPU, small and large leaves use different power kernels.
parametrize_leaf_size = pytest.mark.parametrize("size", [64, 4096], ids=["small", "large"])


def get_factory(name):
    if name == "pruned":
        return build_pruned_adam
    return CHAIN_FACTORIES.get(name) or getattr(fracax, name)


def build_optimizer(name, learning_rate=0.01, **overrides):
    return get_factory(name)(learning_rate, **OPTIMIZER_KWARGS[name] | overrides)


def get_16_bit_kwargs(name):
    """Returns overrides that allow 16-bit parameters, which a stored terminal rejects at nu < 1."""
    return {"nu": 1.3} if name.startswith("from_") else {}


def get_bytes(array):
    return np.asarray(array).tobytes()


def compute_reference_factor(theta, nu, eps=1e-3):
    magnitude = np.abs(np.asarray(theta).astype(complex))
    return (magnitude + eps) ** (1 - nu) / math.gamma(2 - nu)


def compute_reference_projection(direction, param, grad, delta=0.1, eps=1e-8):
    """Applies Heo et al.'s rule to channels-first arrays. Returns the update and the view used."""
    for view, row_count in ("channel", len(param)), ("tensor", 1):
        direction_rows, param_rows, grad_rows = (
            np.asarray(array, float).reshape(row_count, -1) for array in (direction, param, grad)
        )
        param_norms = np.linalg.norm(param_rows, axis=1, keepdims=True)
        grad_norms = np.linalg.norm(grad_rows, axis=1, keepdims=True)
        cosines = np.sum(
            param_rows / np.maximum(param_norms, eps) * grad_rows / np.maximum(grad_norms, eps),
            axis=1,
        )
        if np.abs(cosines).max() < delta / math.sqrt(param_rows.shape[1]):
            unit_rows = param_rows / (param_norms + eps)
            radial_rows = unit_rows * (unit_rows * direction_rows).sum(axis=1, keepdims=True)
            return (direction_rows - radial_rows).reshape(param.shape), view
    return direction, "neither"


def make_gradient_for_view(view, param, noise):
    """Returns a channels-first gradient for which `view` is the first to pass the cosine test."""
    param_rows = np.asarray(param, float).reshape(len(param), -1)
    noise_rows = np.asarray(noise, float).reshape(len(param), -1)
    squared_norms = (param_rows * param_rows).sum(axis=1, keepdims=True)
    inner_products = (param_rows * noise_rows).sum(axis=1, keepdims=True)
    grad_rows = noise_rows - param_rows * inner_products / squared_norms
    if view != "channel":
        radial = param_rows / squared_norms * np.linalg.norm(grad_rows) * np.abs(param_rows).mean()
        # With an even channel count, alternating signs cancel over the whole tensor.
        signs = np.resize([1, -1], len(param)) if view == "tensor" else np.ones(len(param))
        grad_rows = grad_rows + signs[:, None] * radial
    return grad_rows.reshape(param.shape)


def make_normal_array(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def make_random_params(seed, dtype=jnp.float32, kernel_shape=(8, 4)):
    rng = np.random.default_rng(seed)
    shapes = {"kernel": kernel_shape, "bias": kernel_shape[-1:]}
    return {key: jnp.asarray(rng.normal(size=shape), dtype) for key, shape in shapes.items()}


def make_random_grads(params, step_index):
    rng = np.random.default_rng(100 + step_index)
    return jax.tree.map(lambda param: rng.normal(size=param.shape).astype(param.dtype), params)


def compute_first_update(optimizer, grads, params):
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    return updates


def apply_step(optimizer, params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train_jitted(optimizer, params, steps=3, state=None, first_step=0):
    """Runs jitted steps on seeded random gradients. Returns the parameters and the state."""
    state = optimizer.init(params) if state is None else state
    jitted_step = jax.jit(functools.partial(apply_step, optimizer))
    for step_index in range(first_step, first_step + steps):
        params, state = jitted_step(params, state, make_random_grads(params, step_index))
    return params, state


def train_eagerly(optimizer, params, steps=3):
    """Runs the steps of `train_jitted` without `jit`, and returns only the parameters."""
    state = optimizer.init(params)
    for step_index in range(steps):
        params, state = apply_step(optimizer, params, state, make_random_grads(params, step_index))
    return params


def load_from_changelog(name):
    """Executes the changelog's code block that defines `name`, and returns that definition."""
    changelog = (Path(__file__).parents[1] / "docs" / "changelog.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", changelog, re.DOTALL)
    (source,) = (block for block in blocks if f" {name}(" in block)
    namespace = {}
    exec(source, namespace)
    return namespace[name]
