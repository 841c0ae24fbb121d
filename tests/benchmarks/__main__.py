"""Runs the speed benchmarks and the statistical experiments, and prints Markdown tables.

Requires the `bench` extra, and a C++ compiler for torch.compile. The GPU kernel counts need a
separate virtual environment, and therefore have separate commands:

    python -m tests.benchmarks.gpu.optimizer_counts
    python -m tests.benchmarks.gpu.derivative_counts
"""

import argparse
import importlib
import os

# Leave GPU memory for PyTorch, which runs in the same process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import optax
import torch

from tests.benchmarks import param_trees
from tests.benchmarks.derivative_cases import BASE_OPTIMIZERS
from tests.benchmarks.speed import derivatives, import_time, optimizer_steps, training
from tests.benchmarks.speed.optimizer_steps import VARIANTS, BenchmarkCase
from tests.helpers import FRACTIONAL_OPTIMIZERS

DENSE_TREE_NAMES = ["dense-4m", "dense-25m"]


def generate_step_cases(args):
    for tree_name in args.tree or param_trees.SHAPES:
        for optimizer_name in args.optimizer or FRACTIONAL_OPTIMIZERS:
            yield BenchmarkCase(optimizer_name, tree_name)
            if optimizer_name in ("fadamp", "fsgdp") and tree_name.startswith("dense"):
                yield BenchmarkCase(optimizer_name, tree_name, "projected")


def generate_variant_cases(args):
    for tree_name in args.tree or ["resnet18"]:
        for optimizer_name in args.optimizer or ["fsgd", "fadam"]:
            for variant in args.variant:
                yield BenchmarkCase(optimizer_name, tree_name, variant)


def import_benchmark(module_name):
    """Imports a module on demand, because some modules load a dataset at import time."""
    return importlib.import_module(f"tests.benchmarks.{module_name}")


def import_experiment(module_name):
    return import_benchmark(f"experiments.{module_name}")


# Each function takes the parsed arguments and returns a DataFrame.
SECTIONS = {
    "steps": lambda args: optimizer_steps.measure_step_times(
        generate_step_cases(args), args.rounds
    ),
    "variants": lambda args: optimizer_steps.measure_step_times(
        generate_variant_cases(args), args.rounds
    ),
    "derivatives": lambda args: derivatives.measure_step_times(
        args.tree or DENSE_TREE_NAMES, args.base, args.rounds
    ),
    "pruning": lambda args: import_benchmark("speed.pruning").measure_step_times(
        args.tree or DENSE_TREE_NAMES
    ),
    "pruning-compile": lambda _: import_benchmark("speed.pruning").measure_compile_times(),
    "history": lambda _: derivatives.measure_compile_times(),
    "training": lambda args: training.measure_step_times(args.rounds),
    "import": lambda args: import_time.measure_import_time(args.rounds),
    "study": lambda args: import_benchmark("speed.study_runtime").measure_study_times(args.rounds),
    "verdicts": lambda _: import_experiment("simulated_verdicts").measure_verdict_rates(),
    "null-studies": lambda _: import_experiment("null_studies").count_false_positives(),
    "projection": lambda _: import_experiment("projection_effects").measure_cnn_projection(),
    "pretrained-projection": lambda _: import_experiment(
        "projection_effects"
    ).measure_resnet_projection(),
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
        default=list(SECTIONS),
        help="sections to run (default: all)",
    )
    parser.add_argument(
        "--optimizer",
        nargs="+",
        choices=FRACTIONAL_OPTIMIZERS,
        help="optimizers for the steps and variants sections",
    )
    parser.add_argument(
        "--tree",
        nargs="+",
        choices=param_trees.SHAPES,
        help="parameter PyTrees for the steps, variants, derivatives and pruning sections",
    )
    parser.add_argument(
        "--variant",
        nargs="+",
        choices=VARIANTS,
        default=VARIANTS,
        help="configurations for the variants section (default: all)",
    )
    parser.add_argument(
        "--base",
        nargs="+",
        choices=BASE_OPTIMIZERS,
        default=list(BASE_OPTIMIZERS),
        help="base optimizers for the derivatives section (default: all)",
    )
    parser.add_argument(
        "--rounds", type=int, default=7, help="number of timing rounds (default: %(default)s)"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    versions = [f"{library.__name__} {library.__version__}" for library in (jax, optax, torch)]
    print(jax.devices()[0].device_kind, f"{os.cpu_count()} CPU cores", *versions, sep=", ")
    for section in args.only:
        table = SECTIONS[section](args)
        print(f"\n{section}\n\n{table.to_markdown(index=False, floatfmt='.2f')}", flush=True)


if __name__ == "__main__":
    main()
