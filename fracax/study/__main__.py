"""Compares fractional orders with nu = 1 and with baseline optimizers, all equally tuned."""

import argparse
import copy
import functools
import gc
import math
import pkgutil
import signal
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from fracax import study
from fracax._transforms.caputo import DEFAULT_EPS
from fracax._utils import validation
from fracax.study._arguments import OptimizerSpec
from fracax.study._compare import DEFAULT_ORDERS, DEFAULT_SEED_COUNT
from fracax.study._execution.process_pool import MAX_WORKER_COUNT
from fracax.study._grids import build_float_grid, validate_run_count
from fracax.study._presets import PRESETS
from fracax.study._presets.preset import Preset
from fracax.study._registry import BASELINES, FRACTIONAL_OPTIMIZERS
from fracax.study._report.export import save_figure
from fracax.study._storage.digest import digest_values
from fracax.study._storage.store import resolve_local_path

_OUT_OF_RUNS_EXIT_STATUS = 3


class _SingleLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _SingleLineErrorParser(prog="python -m fracax.study", description=__doc__)
    task_source = parser.add_mutually_exclusive_group()
    task_source.add_argument(
        "--data", choices=PRESETS, help="built-in task; default: digits, which needs no download"
    )
    task_source.add_argument(
        "--task", metavar="MODULE:NAME", help="a custom study.Task, or a function that returns one"
    )
    parser.add_argument(
        "--data-path", type=Path, metavar="PATH", help="local copy of the mnist or har dataset"
    )
    add_list_argument = functools.partial(parser.add_argument, nargs="+", action="extend")
    add_list_argument(
        "--optimizer",
        nargs="*",
        metavar="NAME",
        help=f"optimizers that take nu: {', '.join(FRACTIONAL_OPTIMIZERS)}, or MODULE:NAME; "
        "default: depends on the task",
    )
    add_list_argument(
        "--baseline",
        nargs="*",
        metavar="NAME",
        help=f"optimizers without nu: {', '.join(BASELINES)}, or MODULE:NAME; "
        "default: depends on the task",
    )
    add_list_argument(
        "--nu",
        type=float,
        metavar="X",
        help="orders to compare with nu = 1; default: the task's, or "
        + " ".join(map(str, DEFAULT_ORDERS)),
    )
    add_list_argument(
        "--learning-rate",
        type=float,
        metavar="X",
        help="fixed grid of learning rates; default: adaptive search",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        default=DEFAULT_SEED_COUNT,
        metavar="N",
        help="number of evaluation seeds; default: %(default)s",
    )
    default_epochs = ", ".join(f"{preset.epochs} for {name}" for name, preset in PRESETS.items())
    parser.add_argument(
        "--epochs", type=int, metavar="N", help=f"epochs per run; default: {default_epochs}"
    )
    parser.add_argument(
        "--eps",
        type=float,
        metavar="X",
        help=f"caputo_eps of each optimizer; default: {DEFAULT_EPS}, unless the task tunes it",
    )
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="number of worker processes; default: 1"
    )
    parser.add_argument(
        "--max-runs",
        type=int,
        metavar="N",
        help=f"stop after N new runs, with exit status {_OUT_OF_RUNS_EXIT_STATUS}",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="output directory; default: a subdirectory of fracax-results/"
    )
    parser.add_argument(
        "--trust-folder",
        action="store_true",
        help="reuse the runs in the output directory even if their fingerprint does not match",
    )
    options = parser.parse_args(argv)
    if not options.data and not options.task:
        options.data = "digits"
    return options


def _validate_options(options: argparse.Namespace) -> None:
    """Raises before any download, with the command-line name of the invalid option."""
    if options.nu:
        build_float_grid("--nu", options.nu, validation.ORDER)
    if options.learning_rate:
        build_float_grid("--learning-rate", options.learning_rate, validation.POSITIVE)
    for name, max_value in ("seeds", math.inf), ("epochs", math.inf), ("jobs", MAX_WORKER_COUNT):
        value = getattr(options, name)
        if value is not None:
            validation.validate_count(f"--{name}", value, max_value=max_value)
    validation.validate_count("--max-runs", options.max_runs or 0, min_value=0)
    validate_run_count(run_count=options.seeds, seed_count=options.seeds)
    if options.eps is not None:
        validation.validate_range("--eps", options.eps, validation.NORMAL_FLOAT32)
    file_presets = [name for name, preset in PRESETS.items() if preset.reads_files]
    if options.data_path and options.data not in file_presets:
        raise ValueError(
            f"--data-path {options.data_path} requires --data {' or '.join(file_presets)}."
        )


def _import_object(option: str, qualified_name: str) -> Any:
    try:
        return pkgutil.resolve_name(qualified_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{option} {qualified_name} could not be imported ({error}). "
            "Pass MODULE:NAME, such as my_study:task for `task` in ./my_study.py."
        ) from error


def _load_custom_preset(qualified_name: str) -> Preset:
    imported = _import_object("--task", qualified_name)
    task = imported() if callable(imported) else imported
    if not isinstance(task, study.Task):
        raise ValueError(
            f"--task {qualified_name} has type {type(task).__name__}. Pass a study.Task."
        )

    def build_task(data_path: Path | None, epochs: int) -> study.Task:
        if epochs != task.epochs:
            raise ValueError(
                f"--epochs {epochs} cannot override --task {qualified_name}, whose schedule may "
                f"depend on its epochs={task.epochs}. Change epochs in the task."
            )
        return task

    return Preset(build_task, task.epochs)


def _resolve_names(
    option: str, names: Sequence[str], registry: Mapping[str, study.Contender]
) -> dict[str, OptimizerSpec]:
    """Maps each name to its registry entry or, for MODULE:NAME, to the imported object."""
    for name in names:
        if ":" not in name and name not in registry:
            raise ValueError(
                f"{option} {name} is unknown. Pass MODULE:NAME or one of {', '.join(registry)}."
            )
    return {name: _import_object(option, name) if ":" in name else registry[name] for name in names}


def _remove_eps_grid(optimizer: OptimizerSpec) -> OptimizerSpec:
    if not isinstance(optimizer, study.Contender):
        return optimizer
    grids = dict(optimizer.hyperparameters)
    grids.pop("caputo_eps", None)
    return copy.replace(optimizer, hyperparameters=grids)


def _get_output_directory(options: argparse.Namespace, epochs: int) -> Path:
    if options.out:
        return resolve_local_path(options.out)
    # The name omits seeds, orders and optimizers, so that adding any of them reuses saved runs.
    task_name = options.data or options.task.replace(":", ".")
    task_digest = digest_values(str(options.data_path), epochs, options.eps)[:6]
    return Path("fracax-results", f"{task_name}-{task_digest}")


def _run_study(options: argparse.Namespace, executor: Executor | None) -> None:
    preset = _load_custom_preset(options.task) if options.task else PRESETS[options.data]
    epochs = options.epochs or preset.epochs

    optimizer_names = preset.optimizers if options.optimizer is None else options.optimizer
    optimizer_registry = {**FRACTIONAL_OPTIMIZERS, **preset.build_optimizers(epochs)}
    optimizers = _resolve_names("--optimizer", optimizer_names, optimizer_registry)
    if options.eps is not None:
        optimizers = {label: _remove_eps_grid(spec) for label, spec in optimizers.items()}

    baseline_names = preset.baselines if options.baseline is None else options.baseline
    baseline_registry = {**BASELINES, **preset.build_baselines(epochs)}
    baselines = _resolve_names("--baseline", baseline_names, baseline_registry)

    output_directory = _get_output_directory(options, epochs)
    comparison = study.compare(
        preset.build_task(options.data_path, epochs),
        optimizers,
        options.nu or preset.orders,
        options.learning_rate,
        baselines=baselines,
        search=options.learning_rate is None,
        seeds=options.seeds,
        eps=options.eps,
        folder=output_directory,
        trust_folder=options.trust_folder,
        max_runs=options.max_runs,
        executor=executor,
    )
    print(f"\n{comparison}\n")
    study.save_report(comparison, output_directory)
    if orders := sorted(set(comparison.table.nu.dropna())):
        factor_figure = study.plot_factor(orders, options.eps or DEFAULT_EPS)
        save_figure(factor_figure, output_directory / "factor")
    print(f"Saved the tables (CSV, LaTeX) and figures (PNG, PDF) in {output_directory}")


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse_arguments(argv)
    resume_hint = "Completed runs are saved. Run the same command to resume."
    try:
        _validate_options(options)
        with study.local_workers(options.jobs) if options.jobs > 1 else nullcontext() as executor:
            _run_study(options, executor)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except study.OutOfRuns as error:
        print(error, file=sys.stderr)
        sys.exit(_OUT_OF_RUNS_EXIT_STATUS)
    except BrokenExecutor:
        sys.exit(f"error: A worker process terminated, possibly out of memory. {resume_hint}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {resume_hint}")


if __name__ == "__main__":
    gc.freeze()  # Excluding the imported libraries from garbage collection saves about a second.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM raises KeyboardInterrupt.
    main()
