"""Rprop with PyTorch's semantics. `optax.rprop` returns each update one step late."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from fracax._utils import validation
from fracax._utils.sharding import shard_like

_ETA_MINUS_RANGE = validation.Range(lambda x: (x > 0) & (x < 1), "strictly between 0 and 1")
_ETA_PLUS_RANGE = validation.Range(lambda x: (x > 1) & (x < jnp.inf), "finite and above 1")


class RpropState(NamedTuple):
    """The state of `rprop`.

    Attributes:
        step_sizes: The step size of each parameter, at the initial learning rate.
        signed_steps: The step size times the sign of the last gradient, or 0 after a sign change.
        first_rate: The learning rate at `init`.
    """

    step_sizes: optax.Updates
    signed_steps: optax.Updates
    first_rate: jax.Array


def rprop(
    learning_rate: ArrayLike,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike = 1e-6,
    max_step_size: ArrayLike = 50.0,
) -> optax.GradientTransformationExtraArgs:
    """Rprop, with the same updates as `torch.optim.Rprop`. It is intended for full-batch gradients.

    Each parameter θ moves against the sign of its gradient g, by its own step size s::

        s = s * eta_plus     # if g has the same sign as before
        s = s * eta_minus    # if g has changed sign; θ is then not updated in this step
        s = clip(s, min_step_size, max_step_size)
        θ = θ - s * sign(g)

    Args:
        learning_rate: The initial step size, a number. If `optax.inject_hyperparams` changes it
            later, the updates are scaled proportionally.
        eta_minus: The multiplier of the step size when the gradient changes sign.
        eta_plus: The multiplier of the step size when the gradient keeps its sign.
        min_step_size: The minimum step size.
        max_step_size: The maximum step size.

    Returns:
        A gradient transformation.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.rprop(0.1)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Riedmiller and Braun (1993), "A direct adaptive method for faster backpropagation learning:
        the RPROP algorithm".
    """
    # An injected learning rate is an array. It may decay to 0, so only `init` requires it to be
    # positive.
    is_array = isinstance(learning_rate, jax.Array)
    learning_rate_range = validation.NON_NEGATIVE if is_array else validation.POSITIVE
    validation.validate_range("learning_rate", learning_rate, learning_rate_range)
    validation.validate_range("eta_minus", eta_minus, _ETA_MINUS_RANGE)
    validation.validate_range("eta_plus", eta_plus, _ETA_PLUS_RANGE)
    validation.validate_range("min_step_size", min_step_size, validation.NON_NEGATIVE)
    validation.validate_scalar("max_step_size", max_step_size)
    if not validation.is_traced(min_step_size):
        max_step_size_range = validation.Range(
            lambda x: x >= min_step_size, f"at least min_step_size={min_step_size}"
        )
        validation.validate_range("max_step_size", max_step_size, max_step_size_range)

    def update_step_size(size: jax.Array, previous_step: jax.Array, sign: jax.Array) -> jax.Array:
        decrease, increase, min_size, max_size = (
            jnp.asarray(value, size.dtype)
            for value in (eta_minus, eta_plus, min_step_size, max_step_size)
        )
        sign_product = previous_step * sign
        # XLA updates the state in place if `where` is outermost, and copies it if `clip` is.
        return jnp.where(
            sign_product > 0,
            jnp.clip(size * increase, min_size, max_size),
            jnp.clip(jnp.where(sign_product < 0, size * decrease, size), min_size, max_size),
        )

    def compute_step(size: jax.Array, previous_step: jax.Array, sign: jax.Array) -> jax.Array:
        has_changed_sign = previous_step * sign < 0
        return size * jnp.where(has_changed_sign, 0, sign)

    def init_fn(params: optax.Params) -> RpropState:
        validation.validate_range("learning_rate", learning_rate, validation.POSITIVE)
        zeros = optax.tree.zeros_like(params)
        step_sizes = _map_real_components(
            lambda zero: zero + jnp.asarray(learning_rate, zero.dtype), zeros
        )
        return RpropState(step_sizes, zeros, jnp.array(learning_rate, float))

    def update_fn(
        updates: optax.Updates,
        state: RpropState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, RpropState]:
        del params, extra_args
        validation.validate_params(updates, state.step_sizes, "the state")
        signs = jax.tree.map(_compute_sign, state.step_sizes, updates)
        step_sizes = _map_real_components(
            update_step_size, state.step_sizes, state.signed_steps, signs
        )
        signed_steps = _map_real_components(compute_step, step_sizes, state.signed_steps, signs)
        learning_rate_ratio = jnp.asarray(learning_rate, state.first_rate.dtype) / state.first_rate
        updates = jax.tree.map(
            lambda step: step * -learning_rate_ratio.astype(step.dtype), signed_steps
        )
        return updates, state._replace(step_sizes=step_sizes, signed_steps=signed_steps)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _compute_sign(step_size: jax.Array, grad: optax.Updates) -> jax.Array:
    """Returns the sign of `grad` in the dtype of `step_size`, or zeros if there is no gradient."""
    if not validation.has_gradient(grad):
        return jnp.zeros_like(step_size)
    # Take the sign before casting, because the gradient may underflow in the state's dtype.
    sign = _map_real_components(jnp.sign, jnp.asarray(grad))
    return shard_like(sign.astype(step_size.dtype), step_size)


def _map_real_components(
    function: Callable[..., jax.Array], *trees: optax.Updates
) -> optax.Updates:
    """`jax.tree.map` that applies `function` separately to real and imaginary parts."""

    def map_leaf(*leaves: jax.Array) -> jax.Array:
        if not jnp.iscomplexobj(leaves[0]):
            return function(*leaves)
        real_part = function(*(leaf.real for leaf in leaves))
        imaginary_part = function(*(leaf.imag for leaf in leaves))
        return lax.complex(real_part, imaginary_part)

    return jax.tree.map(map_leaf, *trees)
