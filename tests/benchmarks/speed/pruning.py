"""Step and compile times of `with_pruning(sparsifying_adam(...))`, against Adam and PyTorch."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import torch
from torch.nn.utils import prune

import fracax
from tests.benchmarks import param_trees, timing
from tests.benchmarks.speed import optimizer_steps
from tests.benchmarks.speed.torch_baseline import DEVICE, synchronize_device

STEP_COUNT = 1000
STEPS_PER_ROUND = 20  # Consecutive steps of one implementation before the next one is timed.
PRUNING_END_STEP = 700
PRUNING_INTERVAL = math.ceil(PRUNING_END_STEP / 16)  # As in `with_pruning`.
SPARSITY = 0.99

LEARNING_RATE = 1e-3
L1 = 1e-4
NU = 0.5
CAPUTO_EPS = 1e-3
PLAIN_RATIO = 0.2


@torch.compile(dynamic=True)
def apply_torch_update(param, grad, first_moment, second_moment, bias_corrections, is_prunable):
    """Applies one `sparsifying_adam` step in place.

    Compiling the whole update into one kernel is faster than scaling around PyTorch's fused Adam.
    """
    if is_prunable:
        grad = grad + L1 * param.sign()
    first_moment.lerp_(grad, 0.1)
    second_moment.lerp_(grad * grad, 0.001)
    corrected_first_moment = first_moment / bias_corrections[0]
    corrected_second_moment = second_moment / bias_corrections[1]
    direction = corrected_first_moment / (corrected_second_moment.sqrt() + 1e-8)
    if is_prunable:
        scale = (param.abs() + CAPUTO_EPS) ** (1 - NU) / math.gamma(2 - NU)
    else:
        scale = PLAIN_RATIO
    param.sub_(LEARNING_RATE * scale * direction)


class TorchPruningRunner:
    """The PyTorch baseline. Each call runs one step, with `torch.nn.utils.prune` as the pruner.

    `prune` masks a weight in a forward pre-hook, and its gradient in the backward pass. Each leaf
    is therefore the weight of an identity module, and a step includes both masking operations.
    """

    def __init__(self, params, grads):
        self.step_count = 0
        self.pruned_count = 0
        self.grads = [torch.tensor(leaf, device=DEVICE) for leaf in jax.tree.leaves(grads)]
        self.layers = [torch.nn.Identity() for _ in self.grads]
        for layer, leaf in zip(self.layers, jax.tree.leaves(params), strict=True):
            layer.weight = torch.nn.Parameter(torch.tensor(leaf, device=DEVICE))
        self.moments = [
            (torch.zeros_like(grad).view(-1), torch.zeros_like(grad).view(-1))
            for grad in self.grads
        ]
        self.prunable_layers = [layer for layer in self.layers if layer.weight.ndim > 1]

    def __call__(self):
        self.step_count += 1
        self._update_params()
        remaining_steps = PRUNING_END_STEP - self.step_count
        if remaining_steps >= 0 and remaining_steps % PRUNING_INTERVAL == 0:
            self._prune_params(remaining_steps)
        synchronize_device()

    def _update_params(self):
        bias_corrections = 1 - torch.tensor([0.9, 0.999], device=DEVICE) ** self.step_count
        for layer, grad, moments in zip(self.layers, self.grads, self.moments, strict=True):
            (param,) = layer.parameters()
            if prune.is_pruned(layer):
                layer(None)  # Runs the forward pre-hook.
                (grad,) = torch.autograd.grad(layer.weight, param, grad)
            is_prunable = param.ndim > 1
            apply_torch_update(
                param.detach().view(-1), grad.view(-1), *moments, bias_corrections, is_prunable
            )

    def _prune_params(self, remaining_steps):
        """Prunes by global magnitude, up to the count that the cubic sparsity schedule gives."""
        prunable_count = sum(layer.weight.numel() for layer in self.prunable_layers)
        schedule_fraction = 1 - (remaining_steps / PRUNING_END_STEP) ** 3
        target_count = round(prunable_count * SPARSITY * schedule_fraction)
        with torch.no_grad():
            prune.global_unstructured(
                [(layer, "weight") for layer in self.prunable_layers],
                prune.L1Unstructured,
                amount=target_count - self.pruned_count,
            )
        self.pruned_count = target_count


def assert_same_first_step(initial_params, fracax_runner, torch_runner):
    final_leaves = {
        "fracax": jax.tree.leaves(fracax_runner.params),
        "torch": [layer.weight.detach().cpu().numpy() for layer in torch_runner.layers],
    }
    optimizer_steps.assert_params_close(jax.tree.leaves(initial_params), final_leaves, "float32")


def assert_same_pruned_count(fracax_runner, torch_runner):
    prunable_leaves = [leaf for leaf in jax.tree.leaves(fracax_runner.params) if leaf.ndim > 1]
    actual = sum(int(np.sum(leaf == 0)) for leaf in prunable_leaves)
    expected = sum(int((layer.weight_mask == 0).sum()) for layer in torch_runner.prunable_layers)
    assert actual == expected, f"fracax pruned {actual} weights, but PyTorch pruned {expected}."


def measure_tree(tree_name):
    """Returns the table row for the parameter tree `tree_name`."""
    params, grads = param_trees.sample_params_and_grads(tree_name)
    sparsifying_adam = fracax.sparsifying_adam(
        LEARNING_RATE, nu=NU, caputo_eps=CAPUTO_EPS, l1=L1, plain_ratio=PLAIN_RATIO
    )
    optimizers = {
        "pruned": fracax.with_pruning(sparsifying_adam, SPARSITY, PRUNING_END_STEP),
        "unpruned": sparsifying_adam,
        "adam": optax.adam(LEARNING_RATE),
    }
    device_params, device_grads = jax.tree.map(jnp.asarray, (params, grads))
    runners = {
        name: optimizer_steps.StepRunner(optimizer, device_params, device_grads)
        for name, optimizer in optimizers.items()
    }
    runners["torch"] = TorchPruningRunner(params, grads)
    for runner in runners.values():
        runner()
    assert_same_first_step(params, runners["pruned"], runners["torch"])

    total_seconds = collections.Counter()
    for _ in range(STEP_COUNT // STEPS_PER_ROUND):
        for name, runner in runners.items():
            total_seconds[name] += sum(timing.time_call(runner) for _ in range(STEPS_PER_ROUND))
    assert_same_pruned_count(runners["pruned"], runners["torch"])

    param_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    return {
        "tree": tree_name,
        "step time (ms)": 1e3 * total_seconds["pruned"] / STEP_COUNT,
        "time relative to Adam": total_seconds["pruned"] / total_seconds["adam"],
        "time relative to Adam, unpruned": total_seconds["unpruned"] / total_seconds["adam"],
        "speed-up over PyTorch": total_seconds["torch"] / total_seconds["pruned"],
        "temporary memory (× parameter size)": runners["pruned"].temporary_bytes / param_bytes,
    }


def measure_step_times(tree_names):
    return pd.DataFrame([measure_tree(tree_name) for tree_name in tree_names])


def measure_compile_times():
    """Returns the time to trace and compile a step, for many leaves of one shape."""
    rows = []
    for leaf_count, width in (100, 16), (1000, 16), (100, 256):
        params = [jnp.ones((width, width))] * leaf_count
        pruned = fracax.with_pruning(fracax.sparsifying_adam(LEARNING_RATE), SPARSITY, 700)
        adam_seconds, pruned_seconds = (
            optimizer_steps.StepRunner(optimizer, params, params).compile_seconds
            for optimizer in (optax.adam(LEARNING_RATE), pruned)
        )
        rows.append(
            {
                "leaves": f"{leaf_count} of {width} × {width}",
                "compile time (s)": pruned_seconds,
                "time relative to Adam": pruned_seconds / adam_seconds,
            }
        )
    return pd.DataFrame(rows)
