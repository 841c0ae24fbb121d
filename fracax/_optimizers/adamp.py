"""AdamP and SGDP: the projection applied to the updates of Adam and of SGD with momentum."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from fracax._kernels.fusion_hints import RecomputableAdam
from fracax._transforms.projection import with_projection
from fracax._utils import validation
from fracax._utils.types import Layouts, Mask


def adamp(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    delta: ArrayLike = 0.1,
    wd_ratio: ArrayLike = 0.1,
    layout: Layouts = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamP: AdamW with a projection that limits the norm growth of scale-invariant parameters.

    At step t, counted from 1, for each parameter θ with gradient g::

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        d = m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
        if |cos(θ, g)| < delta / sqrt(size):
            d = d - θ * dot(θ, d) / dot(θ, θ)
            θ = θ - learning_rate * (d + wd_ratio * weight_decay * θ)
        else:
            θ = θ - learning_rate * (d + weight_decay * θ)

    The test must hold in every output channel or, failing that, over the whole tensor. Vectors,
    such as biases, are never projected.

    Args:
        learning_rate: The learning rate, a number or a schedule.
        b1: The exponential decay rate of the first moment, m.
        b2: The exponential decay rate of the second moment, v.
        eps: A small constant added to the denominator, outside the square root, and to the norms in
            the projection.
        eps_root: A small constant added inside the square root, for differentiating through the
            optimizer.
        mu_dtype: The dtype of the first moment. Defaults to that of the parameters.
        weight_decay: The strength of the decoupled weight decay, a number or a schedule.
        mask: The leaves to apply weight decay to. Defaults to all leaves.
        nesterov: Whether to use Nesterov momentum, with the bias correction of the AdamP authors
            rather than Optax's.
        delta: The threshold of the scale-invariance test. At 0 nothing is projected.
        wd_ratio: The multiplier of the weight decay for projected parameters.
        layout: The channel and stack axes, overriding those inferred from names. See `Layout`.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        This loss is scale-invariant. The parameter rotates, and its norm stays close to 1:

        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.adamp(0.02)
        >>> weight = jnp.array([[0.6], [0.8]])
        >>> state = optimizer.init(weight)
        >>> for _ in range(100):
        ...     grad = jax.grad(lambda w: -w[0, 0] / jnp.linalg.norm(w))(weight)
        ...     update, state = optimizer.update(grad, state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> print(abs(weight).ravel().round(1))
        [1. 0.]

    References:
        Heo et al. (2021), "AdamP: slowing down the slowdown for momentum optimizers on
        scale-invariant weights", arXiv:2006.08217.
    """
    validation.validate_learning_rate(learning_rate)
    validation.validate_range("b1", b1, validation.DECAY)
    validation.validate_range("b2", b2, validation.DECAY)
    validation.validate_range("eps_root", eps_root, validation.NON_NEGATIVE)
    scale_by_adam = _scale_by_nesterov_adam if nesterov else optax.scale_by_adam
    inner = RecomputableAdam(*scale_by_adam(b1, b2, eps, eps_root, mu_dtype))
    return optax.chain(
        with_projection(
            inner, weight_decay, mask, delta=delta, wd_ratio=wd_ratio, eps=eps, layout=layout
        ),
        optax.scale_by_learning_rate(learning_rate),
    )


def sgdp(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike = 0.0,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    dampening: ArrayLike = 0.0,
    eps: ArrayLike = 1e-8,
    delta: ArrayLike = 0.1,
    wd_ratio: ArrayLike = 0.1,
    layout: Layouts = None,
) -> optax.GradientTransformationExtraArgs:
    """SGDP: SGD with a projection that limits the norm growth of scale-invariant parameters.

    For each parameter θ with gradient g::

        d = b = momentum * b + (1 - dampening) * g
        decay = weight_decay / (1 - momentum)
        if |cos(θ, g)| < delta / sqrt(size):
            d = d - θ * dot(θ, d) / dot(θ, θ)
            θ = θ - learning_rate * (d + wd_ratio * decay * θ)
        else:
            θ = θ - learning_rate * (d + decay * θ)

    The test must hold in every output channel or, failing that, over the whole tensor. Vectors,
    such as biases, are never projected. As in the published algorithm, neither is the momentum
    buffer b. The authors' `adamp` package does project it, unless `nesterov` is set.

    Args:
        learning_rate: The learning rate, a number or a schedule.
        momentum: The decay rate of the momentum buffer b.
        nesterov: Whether to use Nesterov momentum, `d = g + momentum * b`.
        accumulator_dtype: The dtype of the momentum buffer. Defaults to that of the parameters.
        weight_decay: The strength of the decoupled weight decay, a number or a schedule. It is
            divided by `1 - momentum`, to match the coupled weight decay of SGD with momentum.
        mask: The leaves to apply weight decay to. Defaults to all leaves.
        dampening: The dampening of the momentum: gradients enter b scaled by `1 - dampening`.
        eps: A small constant that avoids division by a zero norm.
        delta: The threshold of the scale-invariance test. At 0 nothing is projected.
        wd_ratio: The multiplier of the weight decay for projected parameters.
        layout: The channel and stack axes, overriding those inferred from names. See `Layout`.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        This loss is scale-invariant. The parameter rotates, and its norm stays close to 1:

        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.sgdp(0.01, momentum=0.9)
        >>> weight = jnp.array([[0.6], [0.8]])
        >>> state = optimizer.init(weight)
        >>> for _ in range(100):
        ...     grad = jax.grad(lambda w: -w[0, 0] / jnp.linalg.norm(w))(weight)
        ...     update, state = optimizer.update(grad, state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> print(abs(weight).ravel().round(1))
        [1. 0.]

    References:
        Heo et al. (2021), "AdamP: slowing down the slowdown for momentum optimizers on
        scale-invariant weights", arXiv:2006.08217.
    """
    validation.validate_learning_rate(learning_rate)
    validation.validate_range("momentum", momentum, validation.DECAY)
    validation.validate_range("dampening", dampening, validation.FRACTION)
    validation.validate_range_or_schedule("weight_decay", weight_decay, validation.NON_NEGATIVE)

    def compute_scheduled_decay(count: jax.Array) -> optax.ScalarOrSchedule:
        return weight_decay(count) / (1 - momentum)

    decay = compute_scheduled_decay if callable(weight_decay) else weight_decay / (1 - momentum)
    inner = _trace_with_dampening(momentum, dampening, nesterov, accumulator_dtype)
    return optax.chain(
        with_projection(inner, decay, mask, delta=delta, wd_ratio=wd_ratio, eps=eps, layout=layout),
        optax.scale_by_learning_rate(learning_rate),
    )


def _scale_by_nesterov_adam(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike, mu_dtype: DTypeLike | None
) -> optax.GradientTransformation:
    """Nesterov Adam that bias-corrects both terms at step t. Optax uses t + 1 for the momentum."""
    adam = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype)

    def promote_moment(moment: jax.Array, grad: jax.Array) -> jax.Array:
        return moment.astype(jnp.result_type(moment, grad))

    def normalize_moment(first_moment: jax.Array, second_moment: jax.Array) -> jax.Array:
        denominator = jnp.sqrt(second_moment + eps_root) + eps
        return first_moment / denominator.astype(first_moment.dtype)

    def update_fn(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        _, state = adam.update(updates, state, params)
        first_moment = jax.tree.map(promote_moment, state.mu, updates)
        nesterov_moment = optax.tree.update_moment(updates, first_moment, b1, 1)
        corrected_first_moment = optax.tree.bias_correction(nesterov_moment, b1, state.count)
        corrected_second_moment = optax.tree.bias_correction(state.nu, b2, state.count)
        directions = jax.tree.map(normalize_moment, corrected_first_moment, corrected_second_moment)
        return directions, state

    return optax.GradientTransformation(adam.init, update_fn)


def _trace_with_dampening(
    momentum: ArrayLike, dampening: ArrayLike, nesterov: bool, dtype: DTypeLike | None
) -> optax.GradientTransformation:
    """`optax.trace`, with dampening of the momentum buffer but not of Nesterov's gradient term."""
    trace = optax.trace(momentum, nesterov, dtype)

    def update_fn(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        dampened_grads = optax.tree.scale(1 - dampening, updates)
        directions, state = trace.update(dampened_grads, state, params)
        if nesterov:
            directions = jax.tree.map(
                lambda direction, grad: direction + dampening * grad, directions, updates
            )
        return directions, state

    return optax.GradientTransformation(trace.init, update_fn)
