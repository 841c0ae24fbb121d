"""Adam with an L1 penalty before it and the Caputo factor after it."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from fracax._kernels.fusion_hints import materialize_scalar
from fracax._pruning.selection import get_selected_leaves, resolve_init_selection, resolve_selection
from fracax._transforms.caputo import DEFAULT_EPS, scale_by_caputo
from fracax._utils import masks, validation
from fracax._utils.types import Mask

# Adam rescales a penalty that exceeds the gradient to a full-size step. Without the warmup, that
# erases the layers behind a zero-initialized one before they receive a gradient.
_DEFAULT_L1 = optax.linear_schedule(0.0, 1e-4, transition_steps=100)


def add_l1_penalty(l1: ArrayLike) -> optax.GradientTransformation:
    def add_penalty(grad: jax.Array, weight: jax.Array) -> jax.Array:
        dtype = jnp.result_type(grad)
        return grad + jnp.asarray(l1).astype(dtype) * jnp.sign(weight).astype(dtype)

    return optax.stateless_with_tree_map(add_penalty)


def sparsifying_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu: optax.ScalarOrSchedule = 0.5,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    l1: optax.ScalarOrSchedule | None = None,
    plain_ratio: ArrayLike = 0.2,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with an L1 penalty and the Caputo factor, for use inside `with_pruning`.

    For each weight θ under `mask`, with gradient g::

        d = adam_direction(g + l1 * sign(θ))
        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        θ = θ - learning_rate * f * d

    The other leaves, such as biases and the scales of norms, take plain Adam steps::

        θ = θ - learning_rate * plain_ratio * adam_direction(g)

    The penalty shrinks unimportant weights, and the factor gives large weights larger steps. With
    `nu=1` and `plain_ratio=1` this is Adam with an L1 penalty. On its own it makes weights small,
    but not zero.

    Args:
        learning_rate: A scalar or a schedule. Start from 0.05 with a cosine decay when training
            from scratch; the factor makes the steps shorter than Adam's.
        b1: The decay rate of Adam's first moment.
        b2: The decay rate of Adam's second moment.
        eps: Added to the square root of the second moment.
        eps_root: Added inside that square root, for differentiating through the optimizer.
        mu_dtype: The dtype of the first moment. Defaults to that of the parameters.
        nesterov: Whether Nesterov momentum is used, as in NAdam.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule.
        caputo_eps: Added to `|θ|`. It sets how fast a weight that is zero can grow.
        l1: The coefficient of the penalty, a scalar or a schedule. A weight decays if its mean
            gradient is smaller than this. The default is 1e-4, reached by a linear warmup over 100
            updates, which zero-initialized layers need. Tune it in factors of 3, up to 1e-2.
        plain_ratio: The learning rate of the leaves outside `mask`, relative to `learning_rate`.
        mask: The leaves that get the penalty and the factor, as a PyTree of bools or a function
            from the parameters to one. The default is `select_prunable_params`.

    Returns:
        An Optax transformation whose `update` needs `params`. Its `init` raises `ValueError` if
        `mask` selects nothing.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.sparsifying_adam(optax.cosine_decay_schedule(0.1, 100), l1=0.01)
        >>> params = jnp.array([[0.5, 0.5]])
        >>> state = optimizer.init(params)
        >>> for _ in range(100):
        ...     grads = jax.grad(lambda w: (w[0, 0] - 1) ** 2)(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(abs(params).round(1))
        [[1. 0.]]
    """
    validation.validate_learning_rate(learning_rate)
    validation.validate_range("caputo_eps", caputo_eps, validation.NORMAL_FLOAT32)
    for name, value in ("b1", b1), ("b2", b2):
        validation.validate_range(name, value, validation.DECAY)
    penalty = _DEFAULT_L1 if l1 is None else l1
    validation.validate_range_or_schedule("l1", penalty, validation.NON_NEGATIVE)
    validation.validate_range("plain_ratio", plain_ratio, validation.NON_NEGATIVE)
    masks.validate_mask_type("mask", mask)

    def select_penalized(params: optax.Params) -> optax.Params:
        return resolve_selection(mask, params)

    def select_unpenalized(params: optax.Params) -> optax.Params:
        return jax.tree.map(operator.not_, select_penalized(params))

    def scale_by_plain_ratio(direction: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.asarray(plain_ratio).astype(direction.dtype) * direction

    plain_scale = optax.stateless_with_tree_map(scale_by_plain_ratio)
    after_penalty = (
        optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        masks.apply_mask(scale_by_caputo(nu, caputo_eps), "mask", select_penalized),
        masks.apply_mask(plain_scale, "mask", select_unpenalized),
        optax.scale_by_learning_rate(learning_rate),
    )

    def build_chain(coefficient: ArrayLike) -> optax.GradientTransformationExtraArgs:
        add_penalty = masks.apply_mask(add_l1_penalty(coefficient), "mask", select_penalized)
        return optax.chain(add_penalty, *after_penalty)

    def init_fn(params: optax.Params) -> optax.OptState:
        if jax.tree.leaves(params):  # `optax.tree.map_params` passes a placeholder without leaves.
            get_selected_leaves(resolve_init_selection(mask, params), params)
        return build_chain(0.0).init(params)

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        # A schedule reads Adam's count, so that the state has one structure for every `l1`.
        _, adam_state, *_ = state
        coefficient = (
            materialize_scalar(penalty(adam_state.count)) if callable(penalty) else penalty
        )
        updates, state = build_chain(coefficient).update(updates, state, params, **extra_args)
        return updates, state

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
