"""The description of a study that the command line can run."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from fracax.study._compare import DEFAULT_ORDERS
from fracax.study._contender import Contender
from fracax.study._task import Task


@dataclasses.dataclass(frozen=True)
class Preset:
    """A task with its default command-line options.

    Attributes:
        build_task: Called as `build_task(data_path, epochs)`.
        epochs: The default of `--epochs`.
        reads_files: Whether the task accepts `--data-path`.
        optimizers: The default of `--optimizer`.
        orders: The default of `--nu`.
        baselines: The default of `--baseline`.
        build_optimizers: Maps the number of epochs to task-specific optimizers, which override
            the registry entries of the same name.
        build_baselines: The same for baselines.
    """

    build_task: Callable[[Path | None, int], Task]
    epochs: int
    reads_files: bool = False
    optimizers: tuple[str, ...] = ("fsgd", "fadam")
    orders: tuple[float, ...] = DEFAULT_ORDERS
    baselines: tuple[str, ...] = ()
    build_optimizers: Callable[[int], Mapping[str, Contender]] = lambda epochs: {}
    build_baselines: Callable[[int], Mapping[str, Contender]] = lambda epochs: {}
