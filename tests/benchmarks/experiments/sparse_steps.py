"""Test accuracy by step count of `sparsifying_adam` in `with_pruning`, and of three baselines.

For each step count, a study tunes every optimizer on the validation split, then scores it on
evaluation seeds. Runs are cached in the output directory, so repeating the command resumes it.
"""

import argparse
import functools
import math
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd

import fracax
from fracax import study
from tests.benchmarks.experiments import sparse_tasks
from tests.benchmarks.experiments.magnitude_pruning import with_magnitude_pruning

MAGNITUDE = "Adam, raw magnitude pruning"
ADAM = "Adam"
ADAM_L1 = "Adam with L1, tuned"
DEFAULTS = "sparsifying_adam, default l1"
TUNED = "sparsifying_adam, tuned"
LINE_FORMATS = {MAGNITUDE: "v:", ADAM: "^:", ADAM_L1: "s--", DEFAULTS: "o-", TUNED: "D-"}
PROBLEM_LOADERS = {
    "mnist": sparse_tasks.load_mnist_problem,
    "activities": sparse_tasks.load_har_problem,
    "questions": sparse_tasks.load_trec_problem,
}
EXPERIMENTS = [*PROBLEM_LOADERS, "dense-changes"]
# The Caputo factor shrinks the updates. The multiplier compensates for that, so that all
# optimizers can start from the same learning rate grid.
LEARNING_RATE_MULTIPLIERS = {MAGNITUDE: 1, ADAM: 1, ADAM_L1: 1, DEFAULTS: 4, TUNED: 4}
PRUNING_END_FRACTION = 0.7
SEED_COUNT = 5
DENSE_LEARNING_RATES = {"lora": 0.02, "biases": 0.04, "everything": 0.002}
HEAD_LEARNING_RATES = np.array([0.005, 0.02, 0.08])


def make_optimizer(label, problem, step_count, learning_rate, **hyperparams):
    """Returns the optimizer `label`. All but `MAGNITUDE` use `with_pruning`."""
    learning_rate = LEARNING_RATE_MULTIPLIERS[label] * learning_rate
    if label in (MAGNITUDE, ADAM):
        inner = optax.adam(learning_rate)
    else:
        overrides = {"nu": 1, "plain_ratio": 1} if label == ADAM_L1 else {}
        inner = fracax.sparsifying_adam(
            learning_rate, mask=problem.mask, **overrides, **hyperparams
        )
    add_pruning = with_magnitude_pruning if label == MAGNITUDE else fracax.with_pruning
    pruning_step_count = round(PRUNING_END_FRACTION * step_count)
    return add_pruning(inner, problem.sparsity, pruning_step_count, problem.mask)


def make_search_space(problem, step_count):
    """Returns the hyperparameter values to tune, with `l1` scaled by 1 / sqrt(step_count)."""
    l1_scale = math.sqrt(problem.step_counts[0] / step_count)
    search_space = {"l1": [float(f"{l1 * l1_scale:.2g}") for l1 in problem.l1_values]}
    if problem.b2_values:
        search_space["b2"] = problem.b2_values
    return search_space


def compare_optimizers(problem, step_count, output_directory):
    """Runs one study of `step_count` steps, and returns its table of scores and verdicts."""
    contenders = {}
    for label in LINE_FORMATS:
        search_space = make_search_space(problem, step_count) if label in (ADAM_L1, TUNED) else {}
        optimizer_factory = functools.partial(make_optimizer, label, problem, step_count)
        contenders[label] = study.Contender(optimizer_factory, search_space, problem.learning_rate)
    comparison = study.compare(
        problem.make_task(step_count),
        baselines=contenders,
        learning_rates=problem.learning_rate * np.array([0.5, 1, 2]),
        seeds=SEED_COUNT,
        folder=output_directory / str(step_count),
        progress=False,
    )
    table = comparison.against(MAGNITUDE).assign(steps=step_count, runs=len(comparison.runs))
    table.learning_rate *= table.optimizer.map(LEARNING_RATE_MULTIPLIERS)
    verdicts = comparison.against(ADAM_L1).set_index("optimizer").verdict
    table["verdict_against_l1"] = table.optimizer.map(verdicts)
    jax.clear_caches()
    return table


def interpolate_steps_to_accuracy(accuracy_by_step_count, target_accuracy):
    """Returns the step count that first reaches `target_accuracy`, interpolated in log space.

    The result is NaN if the shortest run exceeds the target, and infinity if no run reaches it.
    """
    best_accuracy = accuracy_by_step_count.cummax().drop_duplicates()
    log_step_count = np.interp(
        target_accuracy, best_accuracy, np.log(best_accuracy.index), left=np.nan, right=np.inf
    )
    return np.exp(log_step_count)


def measure_accuracy_curves(problem, output_directory):
    """Returns one row per optimizer and step count, with the steps of `MAGNITUDE` to match it."""
    table = pd.concat(
        compare_optimizers(problem, step_count, output_directory)
        for step_count in problem.step_counts
    )
    baseline_accuracy = table[table.optimizer == MAGNITUDE].set_index("steps").test
    baseline_steps = interpolate_steps_to_accuracy(baseline_accuracy, table.test)
    return table.assign(baseline_steps_to_match=baseline_steps, title=problem.title)


def measure_dense_fine_tuning(data_path, output_directory, step_count=400):
    """Scores LoRA, bias-only and full fine-tuning of the same MiniLM layer on TREC.

    Each method tunes the learning rate of its delta and, through `plain_ratio`, that of the head.
    """

    def make_adam(learning_rate, plain_ratio):
        return fracax.sparsifying_adam(
            learning_rate, nu=1, l1=0, plain_ratio=plain_ratio, mask=sparse_tasks.make_delta_mask
        )

    tables = []
    for method, learning_rate in DENSE_LEARNING_RATES.items():
        problem = sparse_tasks.load_trec_problem(data_path, method)
        search_space = {"plain_ratio": HEAD_LEARNING_RATES / learning_rate}
        comparison = study.compare(
            problem.make_task(step_count),
            baselines={method: study.Contender(make_adam, search_space, learning_rate)},
            seeds=SEED_COUNT,
            folder=output_directory / method,
        )
        train_inputs, _ = problem.splits[0]
        params = problem.model.init(jax.random.key(0), train_inputs[:1])["params"]
        is_delta = sparse_tasks.make_delta_mask(params)
        delta_bytes = sum(leaf.nbytes for name, leaf in params.items() if is_delta[name])
        tables.append(comparison.table.assign(bytes=delta_bytes))
    return pd.concat(tables)


def plot_accuracy_curves(tables, output_path):
    """Saves a figure with one subplot for each table from `measure_accuracy_curves`."""
    figure, axes_grid = plt.subplots(
        1, len(tables), figsize=(3.6 * len(tables), 3.1), layout="constrained", squeeze=False
    )
    for axes, table in zip(axes_grid[0], tables, strict=True):
        for label, line_format in LINE_FORMATS.items():
            rows = table[table.optimizer == label]
            axes.errorbar(
                rows.steps, 100 * rows.test, 100 * rows.spread, fmt=line_format, label=label
            )
        axes.set(xscale="log", xlabel="training steps")
        axes.set_title(table.title.iloc[0], fontsize="medium")
        ticks = table.steps.unique()
        axes.set_xticks(ticks, [f"{step_count:,}" for step_count in ticks])
        axes.minorticks_off()
    axes_grid[0, 0].set_ylabel("test accuracy, % ± s.d.")
    axes_grid[0, 0].legend(loc="lower right", fontsize="x-small")
    figure.savefig(output_path, dpi=130)


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.experiments.sparse_steps", description=__doc__
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=EXPERIMENTS,
        default=list(PROBLEM_LOADERS),
        help="experiments to run (default: all but dense-changes)",
    )
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path("fracax-results", "sparse-steps"),
        help="directory for the run cache, the CSV files and the figure (default: %(default)s)",
    )
    for name in PROBLEM_LOADERS:
        parser.add_argument(
            f"--{name}",
            metavar="PATH",
            help=f"local copy of the {name} dataset (default: download)",
        )
    return parser.parse_args()


def main():
    args = parse_arguments()
    accuracy_tables = []
    for name in args.only:
        experiment_directory = args.output_directory / name
        if name in PROBLEM_LOADERS:
            problem = PROBLEM_LOADERS[name](getattr(args, name))
            table = measure_accuracy_curves(problem, experiment_directory)
            accuracy_tables.append(table)
        else:
            table = measure_dense_fine_tuning(args.questions, experiment_directory)
        table.to_csv(args.output_directory / f"{name}.csv", index=False)
        print(table.to_string(index=False, float_format="{:.4g}".format), flush=True)
    if accuracy_tables:
        plot_accuracy_curves(accuracy_tables, args.output_directory / "sparse-steps.png")


if __name__ == "__main__":
    main()
