"""The baseline pruner: one threshold on raw magnitudes, as `torch.nn.utils.prune` applies it.

It has the rounds and the cubic schedule of `fracax.with_pruning`, so only the ranking differs.
"""

import math

import jax
import jax.numpy as jnp
import optax

import fracax

ROUND_COUNT = 16


def find_threshold(magnitudes, pruned_count):
    """Returns the largest float32 with at most `pruned_count` of `magnitudes` below it."""

    def set_bit(index, bits):
        candidate = bits | (1 << (30 - index))
        threshold = jax.lax.bitcast_convert_type(candidate, jnp.float32)
        count = sum((leaf < threshold).sum() for leaf in jax.tree.leaves(magnitudes))
        return jnp.where((count <= pruned_count) & jnp.isfinite(threshold), candidate, bits)

    bits = jax.lax.fori_loop(0, 31, set_bit, jnp.int32(0))
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def with_magnitude_pruning(inner, sparsity, steps, mask):
    """Records the masks in a `PruningState`, which `study.classifier` then applies."""
    select_leaves = mask or fracax.select_prunable_params
    interval = math.ceil(steps / ROUND_COUNT)

    def init_fn(params):
        keep_masks = jax.tree.map(lambda param: jnp.ones_like(param, bool), params)
        return fracax.PruningState(jnp.zeros([], jnp.int32), keep_masks)

    def update_fn(updates, state, params):
        step = state.step + 1

        def run_round():
            magnitudes = jax.tree.map(
                lambda param, is_kept: jnp.where(is_kept, abs(param), -1), params, state.kept
            )
            fraction = sparsity * (1 - (1 - step / steps) ** 3)
            threshold = find_threshold(magnitudes, jnp.round(fraction * optax.tree.size(params)))
            return jax.tree.map(lambda magnitude: magnitude >= threshold, magnitudes)

        is_due = (step <= steps) & ((steps - step) % interval == 0) & (step > interval // 2)
        keep_masks = jax.lax.cond(is_due, run_round, lambda: state.kept)
        return updates, fracax.PruningState(step, keep_masks)

    pruner = optax.GradientTransformation(init_fn, update_fn)
    return optax.chain(inner, optax.masked(pruner, select_leaves))
