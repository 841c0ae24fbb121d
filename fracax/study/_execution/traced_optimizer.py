"""Wraps an optimizer so that one compilation serves all values of its float hyperparameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from fracax._utils.validation import validate_transformation
from fracax.study._trial import Value

type TracedValues = dict[str, ArrayLike]

_CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_CONCRETIZATION_HINTS = {
    "learning_rate": "Build a schedule with a peak of 1, and pass "
    "lambda step: learning_rate * schedule(step).",
    "nu": "Use jax.scipy.special.gamma instead of math.gamma, and jnp.where instead of if. "
    "fracax's transformations accept a traced nu, and need no special case at 1.",
}
_DEFAULT_HINT = "Use jax.numpy operations on it, or pass integers, which are not traced."


def build_traced_optimizer(
    label: str,
    factory: Callable[..., optax.GradientTransformation],
    static_values: Mapping[str, Value],
    traced_values: TracedValues,
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer whose `init` stores `traced_values` in the state for `update` to read.

    Unlike `optax.inject_hyperparams`, it never casts them to the dtype of the parameters.

    Args:
        label: The candidate's label, for error messages.
        factory: Called as `factory(learning_rate, **other_values)`.
        static_values: A concrete value for every hyperparameter.
        traced_values: Replace the `static_values` of the same names.
    """

    def build_optimizer(values: TracedValues) -> optax.GradientTransformationExtraArgs:
        arguments = {**static_values, **values}
        optimizer = factory(arguments.pop("learning_rate"), **arguments)
        validate_transformation(f"The return value of the function of {label!r}", optimizer)
        return optax.with_extra_args_support(optimizer)

    def call_optimizer[Result](
        values: TracedValues, call: Callable[[optax.GradientTransformationExtraArgs], Result]
    ) -> Result:
        """Returns `call(optimizer)`. On a concretization error, names the hyperparameter."""
        try:
            return call(build_optimizer(values))
        except _CONCRETIZATION_ERRORS:
            call(build_optimizer({}))  # If this raises too, the cause is not a hyperparameter.
            for name, value in values.items():
                try:
                    call(build_optimizer({name: value}))
                except _CONCRETIZATION_ERRORS as error:
                    raise ValueError(
                        f"The function of {label!r} needs {name} as a Python number, but a study "
                        f"traces it. {_CONCRETIZATION_HINTS.get(name, _DEFAULT_HINT)}"
                    ) from error
            raise

    def init_fn(params: optax.Params) -> optax.OptState:
        inner_state = call_optimizer(traced_values, lambda optimizer: optimizer.init(params))
        return traced_values, inner_state

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        values, inner_state = state
        new_updates, new_inner_state = call_optimizer(
            values, lambda optimizer: optimizer.update(updates, inner_state, params, **extra_args)
        )
        return new_updates, (values, new_inner_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
