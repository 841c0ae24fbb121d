"""A float64 reference for the ranking, which sorts, and loops for the pruning tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.helpers import apply_step

NO_UPDATE = optax.set_to_zero()


def flatten_leaves(tree):
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


def count_zeros(tree):
    return int((flatten_leaves(tree) == 0).sum())


def prune_by_sorting(layers, sparsity):
    """Prunes the lowest normalized magnitudes, except the last maximum of each layer."""
    scores = []
    for layer in layers:
        magnitudes = np.abs(flatten_leaves(layer))
        scores.append(magnitudes / np.linalg.norm(magnitudes))
        scores[-1][np.argsort(magnitudes, kind="stable")[-1]] = np.inf
    weights = flatten_leaves(list(layers))
    weights[np.argsort(np.concatenate(scores), kind="stable")[: round(sparsity * weights.size)]] = 0
    return weights


def draw_normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def record_params(optimizer, params, step_count, state=None):
    """Returns the parameters after each step on the gradient cos(w) + 1, along a new first axis."""

    def run_step(carry, _):
        grads = jax.tree.map(lambda weight: jnp.cos(weight) + 1, carry[0])
        carry = apply_step(optimizer, *carry, grads)
        return carry, carry[0]

    state = optimizer.init(params) if state is None else state
    return jax.device_get(jax.lax.scan(run_step, (params, state), length=step_count)[1])


def minimize_loss(optimizer, params, compute_loss, step_count):
    """Returns the parameters and the state. `compute_loss` takes the parameters and the step."""

    def run_step(index, carry):
        return apply_step(optimizer, *carry, jax.grad(compute_loss)(carry[0], index))

    return jax.lax.fori_loop(0, step_count, run_step, (params, optimizer.init(params)))
