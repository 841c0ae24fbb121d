"""Compares tuned fractional orders with `nu=1` and with baselines. Requires the `study` extra."""

try:
    from fracax.study._classifier.models import MLP, ActivityCNN
    from fracax.study._classifier.task import classifier
    from fracax.study._compare import compare
    from fracax.study._contender import Contender, Solver
    from fracax.study._datasets.dataset import Dataset
    from fracax.study._datasets.digits import load_digits
    from fracax.study._datasets.har import load_har
    from fracax.study._datasets.mnist import load_mnist
    from fracax.study._execution.process_pool import local_workers
    from fracax.study._execution.scheduler import OutOfRuns
    from fracax.study._report.comparison import Comparison
    from fracax.study._report.export import save_report
    from fracax.study._report.factors import factor_table
    from fracax.study._report.plots import (
        plot_curves,
        plot_factor,
        plot_gain,
        plot_heatmap,
        plot_scores,
    )
    from fracax.study._report.projections import projection_table
    from fracax.study._storage.store import load_runs
    from fracax.study._sweep import sweep
    from fracax.study._task import Task
except ModuleNotFoundError as error:
    # When `name` is this package, `python -m` prints the message without a traceback.
    raise ImportError(
        f"fracax.study requires {error.name}. "
        'In the fracax source directory, run: pip install ".[study]"',
        name=__name__,
    ) from error

__all__ = [
    "MLP",
    "ActivityCNN",
    "Comparison",
    "Contender",
    "Dataset",
    "OutOfRuns",
    "Solver",
    "Task",
    "classifier",
    "compare",
    "factor_table",
    "load_digits",
    "load_har",
    "load_mnist",
    "load_runs",
    "local_workers",
    "plot_curves",
    "plot_factor",
    "plot_gain",
    "plot_heatmap",
    "plot_scores",
    "projection_table",
    "save_report",
    "sweep",
]

# A pickle stores the module of its class. With the public one, private modules are free to move.
for _public_class in MLP, ActivityCNN, Comparison, Contender, Dataset, OutOfRuns, Solver, Task:
    _public_class.__module__ = __name__
