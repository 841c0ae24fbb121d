"""Validation of hyperparameters, masks and PyTree structure."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

_FLOAT32 = np.finfo(np.float32)

LOOKAHEAD_ERROR_MESSAGE = (
    "optax.lookahead keeps fast and slow parameters, but fracax needs the parameters at which the "
    "gradient was computed. Reverse the nesting: "
    "optax.lookahead(fracax.fractional(optimizer, nu), ...)."
)


class Range(NamedTuple):
    """The valid values of a hyperparameter."""

    contains: Callable[[Any], Any]  # Maps a float to a bool, and a traced scalar to a traced bool.
    description: str


ORDER = Range(
    lambda x: (x >= 0) & (x < 2),
    "at least 0 and below 2 (a constant gradient gives a zero update at 2, and ascent above 2)",
)
NORMAL_FLOAT32 = Range(
    lambda x: (x >= float(_FLOAT32.tiny)) & (x <= float(_FLOAT32.max)),
    f"finite and at least {_FLOAT32.tiny:.8e}, float32's smallest normal number",
)
POSITIVE = Range(lambda x: (x > 0) & (x < math.inf), "finite and above 0")
NON_NEGATIVE = Range(lambda x: (x >= 0) & (x < math.inf), "finite and at least 0")
DECAY = Range(lambda x: (x >= 0) & (x < 1), "at least 0 and below 1")
FRACTION = Range(lambda x: (x >= 0) & (x <= 1), "from 0 to 1")


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def has_gradient(leaf: object) -> bool:
    """Whether `leaf` is float or complex: not None, float0, `MaskedNode` or an integer."""
    return has_dtype_category(leaf, jnp.inexact)


def is_placeholder(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def has_dtype_category(value: object, category: type) -> bool:
    """Whether `value` is a number or an array whose dtype is a subtype of `category`."""
    if isinstance(value, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)):
        return jnp.issubdtype(value.dtype, category)
    return isinstance(value, (int, float, complex)) and jnp.issubdtype(type(value), category)


def validate_scalar(name: str, value: Any) -> None:
    """Raises unless `value` is a real scalar, concrete or traced."""
    is_real = has_dtype_category(value, jnp.floating) or has_dtype_category(value, jnp.integer)
    if not is_real or np.ndim(value):
        raise ValueError(f"{name} must be a real scalar, got {value!r}. Pass a single number.")


def validate_range(name: str, value: Any, valid_range: Range) -> None:
    """Raises unless `value` is a scalar in `valid_range`. A traced scalar always passes."""
    validate_scalar(name, value)
    if is_traced(value) or valid_range.contains(float(value)):
        return
    message = f"{name}={value} is out of range. Pass a value that is {valid_range.description}."
    if getattr(value, "itemsize", None) == 2:
        message += (
            " If inject_hyperparams rounded it to 16 bits, pass hyperparam_dtype=jnp.float32."
        )
    raise ValueError(message)


def validate_range_or_schedule(name: str, value: object, valid_range: Range) -> None:
    if not callable(value):
        validate_range(name, value, valid_range)


def validate_count(name: str, value: Any, min_value: int = 1, max_value: float = math.inf) -> None:
    """Raises unless `value` is an integer scalar from `min_value` to `max_value`, inclusive."""
    is_integer_scalar = has_dtype_category(value, jnp.integer) and not np.ndim(value)
    if is_integer_scalar and min_value <= int(value) <= max_value:
        return
    is_unbounded = max_value == math.inf
    bounds = f"of at least {min_value}" if is_unbounded else f"from {min_value} to {max_value}"
    raise ValueError(f"{name}={value!r} is not allowed. Pass an integer {bounds}.")


def validate_learning_rate(learning_rate: object) -> None:
    # For learning_rate=None, Optax omits the negation too, which gives gradient ascent.
    validate_range_or_schedule("learning_rate", learning_rate, NON_NEGATIVE)


def replace_invalid_with_nan(is_valid: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value` if `is_valid` and NaN otherwise, since a traced check cannot raise."""
    # The NaN is computed as 0 / 0: a NaN constant would trigger `jax.debug_nans` for valid values.
    one_or_zero = is_valid.astype(value.dtype)
    return value * one_or_zero / one_or_zero


def validate_transformation(name: str, value: object) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise ValueError(
            f"{name} must be an Optax transformation, got {value!r}. "
            "Call the factory function and pass its result, such as optax.adam(1e-3)."
        )


def validate_params(
    updates: optax.Updates, params: optax.Params | None, name: str = "params"
) -> None:
    """Raises unless `params` has an array of equal shape for each gradient leaf of `updates`.

    Error messages refer to `params` as `name`.
    """
    if params is None and name == "params":
        raise ValueError(
            "params is None, but this optimizer requires the current parameters. "
            "Call update(updates, state, params)."
        )
    if isinstance(params, optax.LookaheadParams) and not isinstance(updates, type(params)):
        raise ValueError(LOOKAHEAD_ERROR_MESSAGE)
    fix = "Pass the PyTree that the gradients were computed for."
    treedef: Any  # The stubs of `PyTreeDef` lack `flatten_up_to`.
    update_leaves, treedef = jax.tree.flatten_with_path(updates, is_leaf=is_placeholder)
    try:
        param_leaves = treedef.flatten_up_to(params)
    except ValueError as error:
        mismatch = _describe_structure_mismatch(updates, params, error)
        raise ValueError(f"{name} and updates differ in structure {mismatch}. {fix}") from None
    for (path, update), param in zip(update_leaves, param_leaves, strict=True):
        if has_gradient(update):
            is_numeric = has_dtype_category(param, jnp.number)
            if not is_numeric or np.shape(param) != np.shape(update):
                actual = f"shape {np.shape(param)}" if is_numeric else type(param).__name__
                raise ValueError(
                    f"updates{keystr(path)} has shape {np.shape(update)}, but {name} has {actual} "
                    f"at that path. {fix}"
                )
        elif has_gradient(param) and has_dtype_category(update, jnp.integer):
            raise ValueError(
                f"updates{keystr(path)} has an integer dtype, but its parameter has a "
                "floating-point dtype. Cast the update to the parameter's dtype."
            )


def _describe_structure_mismatch(
    updates: optax.Updates, params: optax.Params, error: ValueError
) -> str:
    def collect_paths(tree: optax.Params) -> set[str]:
        return {keystr(path) for path, _ in jax.tree.leaves_with_path(tree, is_placeholder)}

    update_paths, param_paths = collect_paths(updates), collect_paths(params)
    if missing_paths := update_paths - param_paths:
        return f"at updates{min(missing_paths)}, which is missing from params"
    if extra_paths := param_paths - update_paths:
        return f"at params{min(extra_paths)}, which is missing from updates"
    return f"({error})"
