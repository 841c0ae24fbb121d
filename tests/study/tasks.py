"""Cheap tasks with known results."""

import copy
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from fracax import study


def make_quadratic_task(target=1.0, **overrides):
    """Minimizes the squared distance of four weights from `target`, with a NumPy metric.

    Each SGD step multiplies the loss by (1 − 2 × learning_rate)².
    """

    def compute_loss(weights):
        return ((weights - target) ** 2).sum()

    def init(optimizer, key):
        weights = jax.random.normal(key, (4,))
        return {"w": weights, "opt": optimizer.init(weights), "best": jnp.inf}

    def step(optimizer, state, batch):
        grads = jax.grad(compute_loss)(state["w"])
        updates, opt_state = optimizer.update(grads, state["opt"], state["w"])
        return {**state, "w": optax.apply_updates(state["w"], updates), "opt": opt_state}

    def evaluate(state, split):
        return compute_loss(np.array(state["w"], float)) * (2 if split == "test" else 1)

    task = study.Task(init, step, evaluate, epochs=4, higher_is_better=False)
    return copy.replace(task, **overrides)


def make_minimization_task(loss_fn, initial_params, steps=200, **task_options):
    """Takes full-batch steps on `loss_fn`, from a random point near `initial_params`."""

    def init(optimizer, key):
        params = jnp.array(initial_params) + 0.01 * jax.random.normal(key, (len(initial_params),))
        return params, optimizer.init(params)

    def step(optimizer, state, batch):
        def apply_update(_, state):
            params, opt_state = state
            updates, opt_state = optimizer.update(jax.grad(loss_fn)(params), opt_state, params)
            return params + updates, opt_state

        return jax.lax.fori_loop(0, steps, apply_update, state)

    jitted_loss_fn = jax.jit(loss_fn)

    def evaluate(state, split):
        return jitted_loss_fn(state[0])

    return study.Task(init, step, evaluate, higher_is_better=False, **task_options)


def compute_rastrigin_loss(params):
    return (10 + params**2 - 10 * jnp.cos(2 * jnp.pi * params)).sum()


def make_two_gaussians_task(rng, validation_size, distance=0.6):
    """Logistic regression on 100 examples. On a small validation split, many scores tie."""
    labels = rng.integers(0, 2, 2100 + validation_size)
    inputs = rng.normal(size=(len(labels), 10)) + distance * (2 * labels[:, None] - 1)
    splits = [(inputs[rows], labels[rows]) for rows in np.s_[:100, 2100:, 100:2100]]
    model = nn.Dense(2, kernel_init=nn.initializers.zeros)
    return study.classifier(model, *splits, epochs=10, batch_size=20)


def run_sweep(task=None, optimizers="fsgd", orders=(0.5, 1), learning_rates=(0.1, 0.2), **options):
    options = {"seeds": 2, "progress": False} | options
    return study.sweep(task or make_quadratic_task(), optimizers, orders, learning_rates, **options)


def build_biased_sgd(learning_rate, nu=1.0):
    """SGD with a harmful weight decay: 0 at nu=0.5, 1 at nu=1 and 2 at nu=1.5."""
    return optax.chain(optax.add_decayed_weights(2 * nu - 1), optax.sgd(learning_rate))


@functools.cache
def get_known_gain_comparison():
    """Its labels are invalid mathtext and LaTeX, or are a spreadsheet formula."""
    base_task = make_quadratic_task()

    def init(optimizer, key):  # Start far below the target, so that no run overshoots it.
        return {**base_task.init(optimizer, key), "w": -50 + jax.random.normal(key, (4,))}

    def step(optimizer, state, batch):
        def apply_update(_, state):
            return base_task.step(optimizer, state, batch)

        return jax.lax.fori_loop(0, 10, apply_update, state)

    task = make_quadratic_task(init=init, step=step, metric="$loss_$")
    optimizers, baselines = {"$x_%": build_biased_sgd}, {"=1+1": build_biased_sgd}
    return study.compare(task, optimizers, [0.5, 1.5], baselines=baselines, seeds=4, progress=False)


def compute_parabola(learning_rate, optimum=0.01):
    return -0.1 * math.log2(learning_rate / optimum) ** 2


def make_scripted_task(compute_score, **options):
    """Returns a task whose score is `compute_score(learning_rate, tag, noise, split)`.

    `tag` identifies the candidate, and `noise` is drawn per seed.
    """

    def init(optimizer, key):
        return jnp.zeros(2), optimizer.init(jnp.zeros(2)), jax.random.normal(key, (8,))

    def step(optimizer, state, batch):
        return optimizer.update(*state[:2], state[0])[0], *state[1:]

    def evaluate(state, split):
        learning_rate, tag = np.asarray(state[0], float)
        if not learning_rate:  # The initial state.
            return 100.0
        return compute_score(learning_rate, tag, np.asarray(state[2], float), split)

    return study.Task(init, step, evaluate, higher_is_better=False, **options)


def build_tagged_optimizer(learning_rate, nu=3.0, shift=0.0):
    return optax.stateless(lambda *_: jnp.array([learning_rate, nu + shift]))


SINGLE_RUN = {"orders": 0.5, "learning_rates": 0.1, "seeds": 1}


def draw_initial_weights(seed):
    return np.asarray(jax.random.normal(jax.random.key(seed), (4,)), float)
