"""Time of a full Flax training step, relative to the same step with the base optimizer."""

import functools

import jax
import numpy as np
import optax
import pandas as pd
from flax import linen as nn
from flax.training.train_state import TrainState

import fracax
from fracax import study
from tests.benchmarks import timing
from tests.helpers import FRACTIONAL_OPTIMIZERS

LEARNING_RATE = 1e-5


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(1000, 256)(tokens)
        for _ in range(4):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(axis=1))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, inputs, labels):
    def compute_loss(params):
        logits = state.apply_fn(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(compute_loss)(state.params))


def make_step_fn(model, optimizer, inputs, labels):
    """Returns a function that runs one training step and blocks until it has finished."""
    params = jax.jit(model.init)(jax.random.key(0), inputs)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    def run_step():
        nonlocal state
        state = jax.block_until_ready(train_step(state, inputs, labels))

    run_step()  # Compile before timing.
    return run_step


def measure_step_times(round_count):
    rng = np.random.default_rng(0)
    workloads = {
        "MLP 100k, batch 128": (study.MLP(), rng.random((128, 784), np.float32)),
        "transformer 3.4M, 8 × 128 tokens": (Transformer(), rng.integers(1000, size=(8, 128))),
    }
    rows = []
    for workload_name, (model, inputs) in workloads.items():
        labels = rng.integers(10, size=len(inputs))
        batch = jax.device_put((inputs, labels))
        for optimizer_name in "fsgd", "fadam", "fadamp":
            base_factory, _ = FRACTIONAL_OPTIMIZERS[optimizer_name]
            optimizer = getattr(fracax, optimizer_name)(LEARNING_RATE, nu=0.7)
            step_fns = {
                "fracax": make_step_fn(model, optimizer, *batch),
                "base": make_step_fn(model, base_factory(LEARNING_RATE), *batch),
            }
            times_ms = timing.time_interleaved(step_fns, 3 * round_count)
            relative_time = timing.compute_median_ratio(times_ms["fracax"], times_ms["base"])
            rows.append(
                {
                    "model": workload_name,
                    "optimizer": optimizer_name,
                    "step time (ms)": timing.format_times(times_ms["fracax"]),
                    "time relative to the base optimizer": relative_time,
                }
            )
    return pd.DataFrame(rows)
