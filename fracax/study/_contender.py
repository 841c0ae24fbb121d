"""The candidates of a study: optimizers and solvers, each with its hyperparameter grids."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fracax._utils import validation
from fracax.study._grids import build_grids


@dataclasses.dataclass(frozen=True)
class Contender:
    """An optimizer with additional hyperparameters, which are tuned with its learning rate.

    Attributes:
        function: Builds the optimizer. It is called as `function(learning_rate, nu=nu, **values)`,
            and without `nu` for a baseline.
        hyperparameters: Maps the name of each additional argument to the values to try. Floats
            are traced; each integer, boolean or string triggers a compilation.
        typical_rate: The learning rate at which the search starts. By default that of the fracax
            or Optax optimizer of the same name, or else 0.01.

    Examples:
        >>> import optax
        >>> from fracax import study
        >>> adamw = study.Contender(optax.adamw, {"weight_decay": [0.01, 0.1, 1.0]})
    """

    function: Callable[..., Any]
    hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    typical_rate: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(
                f"function must be callable, got {type(self.function).__name__}. Pass the "
                "function that builds the optimizer, such as optax.adamw, without calling it."
            )
        object.__setattr__(self, "hyperparameters", build_grids(self.hyperparameters))
        if self.typical_rate is not None:
            validation.validate_range("typical_rate", self.typical_rate, validation.POSITIVE)


class Solver(Contender):
    """A baseline that takes no gradient steps, such as the Lasso.

    Its function is called as `function(state, strength, **values)` with the task's initial state,
    and returns a state for the task to evaluate. It is not jitted, so it may use any library.
    `strength` is a positive number, such as a regularization coefficient. It is searched like a
    learning rate, starting from `typical_rate`, and is reported in the `learning_rate` column.
    """
