"""Validates and evaluates the masks that restrict a transformation to some leaves."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from fracax._utils import validation
from fracax._utils.flax_metadata import unwrap_nnx_variables
from fracax._utils.types import Mask


def is_mask_function(mask: Mask) -> bool:
    # An Equinox model of booleans is callable too, but its leaves are not.
    return callable(mask) and any(map(callable, jax.tree.leaves(mask)))


def validate_mask_type(name: str, mask: Mask) -> None:
    """Raises if `mask`, the argument `name`, is a single value."""
    # `inject_hyperparams` treats a mask function as a schedule and passes on its scalar result,
    # which would silently disable the masked transformation.
    if validation.has_dtype_category(mask, np.generic) or isinstance(mask, str):
        raise ValueError(
            f"{name}={mask} is a single value. Pass a PyTree of booleans or a function; under "
            f"inject_hyperparams, a function also needs static_args={name!r}."
        )


def resolve_mask(name: str, mask: Mask, params: optax.Params) -> optax.Params:
    """Returns a PyTree like `params` with a Python bool for each leaf.

    A PyTree `mask` applies whether or not it and `params` have their leaves in NNX variables.
    """

    def broadcast_flag(flag: object, subtree: optax.Params) -> optax.Params:
        return jax.tree.map(lambda _: bool(flag), subtree)

    with _explain_mismatch(name, mask):
        mask_tree = mask(params) if is_mask_function(mask) else mask
        flags = jax.tree.map(
            broadcast_flag,
            unwrap_nnx_variables(mask_tree),
            unwrap_nnx_variables(params),
            is_leaf=lambda node: node is None,
        )
    for path, leaf in jax.tree.leaves_with_path(mask_tree):
        if isinstance(leaf, str):  # Any non-empty label would count as True.
            raise ValueError(
                f"{name} leaves must be bool, got str {leaf!r} at {name}{keystr(path)}. "
                "Pass one boolean for each leaf."
            )
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(flags))


@contextlib.contextmanager
def _explain_mismatch(name: str, mask: Mask) -> Iterator[None]:
    try:
        yield
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{name}={textwrap.shorten(repr(mask), 120)} does not match params. "
            "Pass one boolean for each leaf, in a PyTree of the same type as params, or a "
            "function such as lambda params: jax.tree.map(is_included, params)."
        ) from error


def add_mask_validation(
    transformation: optax.GradientTransformationExtraArgs, name: str, mask: Mask
) -> optax.GradientTransformationExtraArgs:
    """Rejects a scalar `mask`, and makes `init` validate `mask` against the parameters.

    Error messages refer to `mask` as `name`.
    """
    if mask is None:
        return transformation
    validate_mask_type(name, mask)

    def init_fn(params: optax.Params) -> optax.OptState:
        # `optax.tree.map_params` passes a placeholder without leaves, which no mask expects.
        if jax.tree.leaves(params):
            resolve_mask(name, mask, params)
            with _explain_mismatch(name, mask):
                optax.masked(optax.identity(), mask).init(params)
        return transformation.init(params)

    return transformation._replace(init=init_fn)


def apply_mask(
    inner: optax.GradientTransformation, name: str, mask: Mask
) -> optax.GradientTransformationExtraArgs:
    """`optax.masked` for an `inner` that reads the parameters. Errors refer to `mask` as `name`."""
    if mask is None:
        return inner
    wrapped = add_mask_validation(optax.masked(inner, mask), name, mask)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        validation.validate_params(updates, params)
        # Optax rejects a whole Equinox model, which has functions where its gradient has None.
        params = jax.tree.map(
            lambda grad, param: None if grad is None else param,
            updates,
            params,
            is_leaf=lambda grad: grad is None,
        )
        updates, state = wrapped.update(updates, state, params, **extra_args)
        return updates, state

    return wrapped._replace(update=update_fn)
