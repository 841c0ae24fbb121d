"""Counts kernels and memory traffic on an H100 for the Caputo terminals and the gradient filter.

No GPU is needed. Run it in the virtual environment that `optimizer_counts` describes:

    python -m tests.benchmarks.gpu.derivative_counts
"""

import argparse
import itertools

import jax

from tests.benchmarks import derivative_cases
from tests.benchmarks.gpu import h100


def list_derivatives(dtype):
    terminals = [derivative_cases.ZERO_TERMINAL]
    if dtype == "float32":  # The stored terminals reject 16-bit parameters at nu < 1.
        terminals += derivative_cases.STORED_TERMINALS
    return [*terminals, derivative_cases.FILTER, derivative_cases.Derivative(history=100)]


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.gpu.derivative_counts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--tree", nargs="+", choices=h100.SHAPES, default=["ten-leaves"])
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    return parser.parse_args()


def main():
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")  # Compilation needs no initialized GPU backend.

    print(f"jax {jax.__version__}; base optimizer in parentheses\n")
    print("| Tree | Dtype | Optimizer | Derivative | Kernels | Memory passes | Temporary memory |")
    print("|---|---|---|---|--:|--:|--:|")
    for tree_name, dtype in itertools.product(args.tree, args.dtype):
        for base_name, base_factory in derivative_cases.BASE_OPTIMIZERS.items():
            base_optimizer = base_factory(derivative_cases.LEARNING_RATE)
            base_cost = h100.compute_optimizer_cost(base_optimizer, tree_name, dtype)
            for derivative in list_derivatives(dtype):
                optimizer = derivative_cases.make_optimizers(derivative, base_name)["fracax"]
                cost = h100.compute_optimizer_cost(optimizer, tree_name, dtype)
                labels = [tree_name, dtype, base_name, str(derivative)]
                print(h100.format_table_row(labels, cost, base_cost), flush=True)


if __name__ == "__main__":
    main()
