"""The Caputo terminals and the Grünwald-Letnikov filter, in fracax and in hand-written JAX."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fracax

NU = 0.7
LEARNING_RATE = 1e-3
BASE_OPTIMIZERS = {"sgd": optax.sgd, "adam": optax.adam}


class Derivative(NamedTuple):
    """Either Caputo scaling with a `terminal`, or a Grünwald-Letnikov filter of `history` terms."""

    terminal: str | None = None
    history: int | None = None

    def __str__(self):
        return f"terminal {self.terminal}" if self.terminal else f"filter, history {self.history}"


ZERO_TERMINAL = Derivative(terminal="zero")
STORED_TERMINALS = [Derivative(terminal="initial"), Derivative(terminal="previous")]
FILTER = Derivative(history=10)


def compute_filter_coefficients(history):
    """Returns the filter's coefficients for the lags 0 to `history - 1`."""
    ratios = [1 - NU / lag for lag in range(1, history)]
    return np.cumprod([1, *ratios]).tolist()


def make_handwritten_caputo(terminal):
    def scale_leaf(grad, param, terminal_value=0):
        return grad * (jnp.abs(param - terminal_value) + 1e-3) ** (1 - NU) / math.gamma(2 - NU)

    if terminal == "zero":
        return optax.stateless_with_tree_map(scale_leaf)

    def init_fn(params):
        return jnp.array(True), jax.tree.map(jnp.copy, params)

    def update_fn(grads, state, params):
        is_first_step, terminal_values = state
        scaled_grads = jax.tree.map(scale_leaf, grads, params, terminal_values)
        if terminal == "initial":
            return scaled_grads, state
        updates = jax.tree.map(
            lambda grad, scaled_grad: jnp.where(is_first_step, grad, scaled_grad),
            grads,
            scaled_grads,
        )
        return updates, (jnp.array(False), params)

    return optax.GradientTransformation(init_fn, update_fn)


def make_handwritten_filter(history):
    """Returns a filter that shifts its whole gradient history by one row in each step."""

    def init_fn(params):
        return jax.tree.map(lambda param: jnp.zeros((history, *param.shape), param.dtype), params)

    def prepend_grad(grad, grad_history):
        return jnp.concatenate([grad[None], grad_history[:-1]])

    def update_fn(grads, grad_histories, params):
        grad_histories = jax.tree.map(prepend_grad, grads, grad_histories)
        coefficients = jnp.array(compute_filter_coefficients(history))

        def filter_leaf(grad_history):
            return jnp.tensordot(coefficients, grad_history, 1).astype(grad_history.dtype)

        return jax.tree.map(filter_leaf, grad_histories), grad_histories

    return optax.GradientTransformation(init_fn, update_fn)


def make_optimizers(derivative, base_name):
    """Returns the "fracax" chain, its "base" optimizer and a "handwritten" equivalent."""
    if derivative.terminal:
        fracax_transform = fracax.scale_by_caputo(NU, terminal=derivative.terminal)
        handwritten_transform = make_handwritten_caputo(derivative.terminal)
    else:
        fracax_transform = fracax.scale_by_grunwald_letnikov(NU, derivative.history)
        handwritten_transform = make_handwritten_filter(derivative.history)
    base_optimizer = BASE_OPTIMIZERS[base_name](LEARNING_RATE)
    return {
        "fracax": optax.chain(fracax_transform, base_optimizer),
        "base": base_optimizer,
        "handwritten": optax.chain(handwritten_transform, base_optimizer),
    }
