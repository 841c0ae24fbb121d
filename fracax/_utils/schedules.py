"""Evaluation of the order `nu`, which is a constant or a schedule."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fracax._utils import validation


def evaluate_order(nu: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    """Returns `nu(count)` as a JAX scalar if `nu` is a schedule, and otherwise `nu` itself."""
    if callable(nu):
        scheduled_order = nu(count)
        validation.validate_scalar("The value of the schedule nu", scheduled_order)
        return jnp.asarray(scheduled_order)
    constant_order: ArrayLike = nu
    return constant_order
