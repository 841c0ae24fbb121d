"""Counts the kernels and memory traffic of each named optimizer's step on an H100.

No GPU is needed. Run it in a separate virtual environment:

    pip install ".[dev]" jax-cuda12-plugin nvidia-cuda-nvcc-cu12
    python -m tests.benchmarks.gpu.optimizer_counts

Memory passes (bytes read and written) and temporary memory are multiples of the parameters' size
in bytes. They are counted in the compiled HLO; nothing is timed.
"""

import argparse
import itertools

import jax
import optax

import fracax
from tests.benchmarks.gpu import h100
from tests.helpers import FRACTIONAL_OPTIMIZERS

LEARNING_RATE = 1e-3
# fracax name: (base optimizer factory, keyword arguments for both optimizers)
OPTIMIZERS = FRACTIONAL_OPTIMIZERS | {"sparsifying_adam": (optax.adam, {})}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.gpu.optimizer_counts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--optimizer", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--tree", nargs="+", choices=h100.SHAPES, default=list(h100.SHAPES))
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--scheduled", action="store_true", help="use a linear schedule for nu")
    return parser.parse_args()


def main():
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")  # Compilation needs no initialized GPU backend.
    nu = optax.linear_schedule(0.7, 0.9, 1000) if args.scheduled else 0.7

    print(f"jax {jax.__version__}, optax {optax.__version__}; base optimizer in parentheses\n")
    print("| Tree | Dtype | Optimizer | Kernels | Memory passes | Temporary memory |")
    print("|---|---|---|--:|--:|--:|")
    for tree_name, dtype, name in itertools.product(args.tree, args.dtype, args.optimizer):
        base_factory, optimizer_kwargs = OPTIMIZERS[name]
        optimizer = getattr(fracax, name)(LEARNING_RATE, nu=nu, **optimizer_kwargs)
        base_optimizer = base_factory(LEARNING_RATE, **optimizer_kwargs)
        cost = h100.compute_optimizer_cost(optimizer, tree_name, dtype)
        base_cost = h100.compute_optimizer_cost(base_optimizer, tree_name, dtype)
        print(h100.format_table_row([tree_name, dtype, name], cost, base_cost), flush=True)


if __name__ == "__main__":
    main()
