"""Run time of the default study, against the same runs in a JAX loop and in PyTorch."""

import functools
import math

import jax
import numpy as np
import optax
import pandas as pd
import torch

import fracax
from fracax import study
from fracax.study._presets.classic import DIGITS, DIGITS_BATCH_SIZE, DIGITS_MODEL
from tests.benchmarks import timing

SPLITS = study.load_digits()
TRAIN_INPUTS, TRAIN_LABELS = SPLITS.train
STEPS_PER_EPOCH = len(TRAIN_INPUTS) // DIGITS_BATCH_SIZE
MAX_MEDIAN_ACCURACY_ERROR = 0.003


def generate_epoch_indices(seed):
    """Yields each epoch's example indices, with shape `(STEPS_PER_EPOCH, DIGITS_BATCH_SIZE)`."""
    rng = np.random.default_rng(seed)
    for _ in range(DIGITS.epochs):
        indices = rng.permutation(len(TRAIN_INPUTS))[: STEPS_PER_EPOCH * DIGITS_BATCH_SIZE]
        yield indices.reshape(STEPS_PER_EPOCH, -1)


def run_fracax_study():
    """Runs the default study, and returns its table of runs."""
    task = DIGITS.build_task(None, DIGITS.epochs)
    return study.compare(task, DIGITS.optimizers, progress=False).runs


def replay_runs_in_jax(runs):
    """Repeats `runs` in a JAX loop, and returns their test accuracies.

    The training step is compiled once per config; initialization and evaluation only once.
    """
    init_fn = jax.jit(DIGITS_MODEL.init)
    schedule = optax.cosine_decay_schedule(1.0, STEPS_PER_EPOCH * DIGITS.epochs)
    cosine_decay = optax.scale_by_schedule(schedule)

    @jax.jit
    def compute_accuracy(params, inputs, labels):
        return (DIGITS_MODEL.apply(params, inputs).argmax(-1) == labels).mean()

    def compute_loss(params, inputs, labels):
        logits = DIGITS_MODEL.apply(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def train_step(optimizer, params, opt_state, inputs, labels):
        grads = jax.grad(compute_loss)(params, inputs, labels)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    test_accuracies = []
    seeds_by_config = runs.groupby(["optimizer", "nu", "learning_rate"]).seed
    for (optimizer_name, nu, learning_rate), seeds in seeds_by_config:
        optimizer = getattr(fracax, optimizer_name)(float(learning_rate), nu=float(nu))
        optimizer = optax.chain(optimizer, cosine_decay)
        step_fn = jax.jit(functools.partial(train_step, optimizer))
        for seed in seeds:
            params = init_fn(jax.random.key(seed), TRAIN_INPUTS[:2])
            opt_state = optimizer.init(params)
            for epoch_indices in generate_epoch_indices(seed):
                for indices in epoch_indices:
                    batch = TRAIN_INPUTS[indices], TRAIN_LABELS[indices]
                    params, opt_state = step_fn(params, opt_state, *batch)
                # The study validates after each epoch, so the baselines do too.
                float(compute_accuracy(params, *SPLITS.validation))
            test_accuracies.append(float(compute_accuracy(params, *SPLITS.test)))
    return test_accuracies


def replay_runs_in_torch(runs, initial_leaves_by_seed):
    """Repeats `runs` in PyTorch, and returns their test accuracies."""
    (train_inputs, train_labels), validation_split, test_split = (
        (torch.tensor(inputs), torch.tensor(labels).long()) for inputs, labels in SPLITS
    )

    def compute_logits(params, inputs):
        hidden_bias, hidden_kernel, output_bias, output_kernel = params
        hidden = torch.addmm(hidden_bias, inputs, hidden_kernel).relu()
        return torch.addmm(output_bias, hidden, output_kernel)

    @torch.no_grad()
    def compute_accuracy(params, inputs, labels):
        return (compute_logits(params, inputs).argmax(-1) == labels).float().mean().item()

    def scale_grads(params, nu):
        for param in params:
            power = param.detach().abs().add_(1e-3).pow_(1 - nu)
            param.grad.mul_(power.div_(math.gamma(2 - nu)))

    test_accuracies = []
    for run in runs.itertuples():
        initial_leaves = initial_leaves_by_seed[run.seed]
        params = [torch.tensor(leaf, requires_grad=True) for leaf in initial_leaves]
        optimizer_class = torch.optim.SGD if run.optimizer == "fsgd" else torch.optim.Adam
        optimizer = optimizer_class(params, run.learning_rate, fused=True)
        for epoch, epoch_indices in enumerate(generate_epoch_indices(run.seed)):
            first_step = epoch * STEPS_PER_EPOCH
            for step, indices in enumerate(torch.tensor(epoch_indices), start=first_step):
                cosine_decay = (1 + math.cos(math.pi * step / STEPS_PER_EPOCH / DIGITS.epochs)) / 2
                optimizer.param_groups[0]["lr"] = run.learning_rate * cosine_decay
                optimizer.zero_grad()
                logits = compute_logits(params, train_inputs[indices])
                torch.nn.functional.cross_entropy(logits, train_labels[indices]).backward()
                if run.nu != 1:
                    scale_grads(params, run.nu)
                optimizer.step()
            compute_accuracy(params, *validation_split)
        test_accuracies.append(compute_accuracy(params, *test_split))
    return test_accuracies


def make_initial_leaves(seed):
    params = DIGITS_MODEL.init(jax.random.key(seed), TRAIN_INPUTS[:2])
    return jax.tree.leaves(jax.device_get(params))


def measure_study_times(round_count):
    initial_leaves_by_seed = {seed: make_initial_leaves(seed) for seed in range(20)}
    results = {}
    # The study comes first, because both baselines replay its runs.
    functions = {
        "fracax.study": lambda: results.update(runs=run_fracax_study()),
        "JAX, one jit per config": lambda: results.update(jax=replay_runs_in_jax(results["runs"])),
        "PyTorch": lambda: results.update(
            torch=replay_runs_in_torch(results["runs"], initial_leaves_by_seed)
        ),
    }
    times_ms = timing.time_interleaved(
        functions, max(1, round_count // 3), lambda _: jax.clear_caches()
    )
    for baseline_name in "jax", "torch":
        # Use the median, because runs with too high a learning rate amplify rounding errors.
        median_error = np.median(np.abs(results["runs"].test - results[baseline_name]))
        assert median_error < MAX_MEDIAN_ACCURACY_ERROR, (
            f"The test accuracies of the {baseline_name} baseline differ from the study's by a "
            f"median of {median_error:.4f}; the tolerance is {MAX_MEDIAN_ACCURACY_ERROR}."
        )
    study_ms = times_ms["fracax.study"]
    return pd.DataFrame(
        {
            "implementation": name,
            "runs": len(results["runs"]),
            "time (s)": timing.format_times(elapsed_ms / 1e3),
            "time relative to fracax.study": timing.compute_median_ratio(elapsed_ms, study_ms),
        }
        for name, elapsed_ms in times_ms.items()
    )
