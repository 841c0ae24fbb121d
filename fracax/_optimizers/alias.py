"""The named fractional optimizers: the Caputo factor chained with a base optimizer."""

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from fracax._optimizers.adamp import adamp, sgdp
from fracax._optimizers.rprop import RpropState, rprop
from fracax._transforms.caputo import DEFAULT_EPS, Terminal, scale_by_caputo
from fracax._utils import masks, validation
from fracax._utils.masks import apply_mask
from fracax._utils.types import Layouts, Mask


def fractional(
    optimizer: optax.GradientTransformation,
    nu: optax.ScalarOrSchedule,
    eps: ArrayLike = DEFAULT_EPS,
    mask: Mask = None,
    *,
    terminal: Terminal = "zero",
) -> optax.GradientTransformationExtraArgs:
    """Makes any Optax optimizer fractional, by chaining `scale_by_caputo` before it.

    For each parameter θ with gradient g and terminal c, `optimizer` receives h in place of g::

        h = g * (|θ - c| + eps)**(1 - nu) / Γ(2 - nu)

    `optax.lookahead` and opaque `optax.contrib.sam` must wrap the result rather than be wrapped by
    it. With the terminal "previous", so must `optax.MultiSteps`. `init` raises a `ValueError` for
    these, and for Rprop, which is invariant to the scale of the gradient.

    Args:
        optimizer: The optimizer that receives the scaled gradient.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1,
            parameters far from c get the largest factor; above 1, those near c do; 1 is the
            identity.
        eps: A constant added to `|θ - c|`. The named optimizers call it `caputo_eps`.
        mask: The leaves to scale, as in `optax.masked`. Defaults to all leaves. The others are
            trained at order 1. The named optimizers call it `caputo_mask`.
        terminal: "zero" for c = 0, "initial" for the parameters at the first update, or "previous"
            for those at the previous update. The last two store one copy of the parameters.

    Returns:
        An optimizer whose state is the pair (the factor's state, the state of `optimizer`).

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fractional(optax.sgd(0.3), nu=0.8, terminal="previous")
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.
    """
    validation.validate_transformation("optimizer", optimizer)
    scale_by_factor = apply_mask(scale_by_caputo(nu, eps, terminal=terminal), "mask", mask)

    def init_fn(params: optax.Params) -> optax.OptState:
        state = optimizer.init(params)
        _validate_inner_optimizer(state, terminal)
        return scale_by_factor.init(params), state

    return optax.chain(scale_by_factor, optimizer)._replace(init=init_fn)


def _validate_inner_optimizer(state: optax.OptState, terminal: Terminal) -> None:
    """Raises if `state` contains the state of an optimizer that is incompatible with the factor."""

    def validate_node(node: object) -> bool:
        if isinstance(node, optax.LookaheadState):
            raise ValueError(validation.LOOKAHEAD_ERROR_MESSAGE)
        if isinstance(node, optax.contrib.SAMState) and node.cache is None:
            raise ValueError(
                "optimizer is SAM with opaque_mode=True, which computes its own gradient, so nu "
                "would not affect the update. Reverse the nesting: "
                "optax.contrib.sam(fracax.fractional(optimizer, nu), ...)."
            )
        if isinstance(node, (RpropState, optax.ScaleByRpropState)):
            raise ValueError(
                "optimizer is Rprop, which uses only the sign of the gradient, so nu would have no "
                "effect. Use fracax.frprop, which applies the factor after Rprop."
            )
        if terminal == "previous" and isinstance(node, (optax.MultiStepsState, optax.ApplyEvery)):
            raise ValueError(
                "optimizer accumulates gradients without changing the parameters, so "
                "terminal='previous' would measure a distance of 0. Reverse the nesting: "
                "optax.MultiSteps(fracax.fractional(optimizer, nu, terminal='previous'), ...)."
            )
        return False

    jax.tree.leaves(state, is_leaf=validate_node)  # `is_leaf` is called on internal nodes too.


def _build_caputo_transform(
    nu: optax.ScalarOrSchedule, caputo_eps: ArrayLike, caputo_mask: Mask
) -> optax.GradientTransformationExtraArgs:
    """Returns the masked `scale_by_caputo`. Errors use the named optimizers' argument names."""
    validation.validate_range("caputo_eps", caputo_eps, validation.NORMAL_FLOAT32)
    return apply_mask(scale_by_caputo(nu, caputo_eps), "caputo_mask", caputo_mask)


def fsgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional gradient descent, with optional momentum.

    For each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        b = momentum * b + h
        θ = θ - learning_rate * b

    The batch that g is computed on makes this full-batch, mini-batch or stochastic gradient
    descent. The factor rescales the update, so retune `learning_rate` for each `nu`.

    Args:
        learning_rate: The learning rate, a number or a schedule.
        momentum: The decay rate of the momentum buffer b. If None, there is no buffer and b = h.
        nesterov: Whether to use Nesterov momentum, which replaces b with `h + momentum * b`.
        accumulator_dtype: The dtype of the momentum buffer. Defaults to that of the parameters.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to
            `optax.sgd`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fsgd(0.1, momentum=0.5, nu=0.5)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.
    """
    validation.validate_learning_rate(learning_rate)
    base = optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype)
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def fadam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional Adam: both moments average the scaled gradient.

    At step t, counted from 1, for each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        m = b1 * m + (1 - b1) * h
        v = b2 * v + (1 - b2) * h**2
        d = m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
        θ = θ - learning_rate * d

    Adam's normalization cancels a slowly varying factor, so `nu` has much less effect than in
    `fsgd`. To preserve its effect, chain `scale_by_caputo` after `optax.scale_by_adam`.

    Args:
        learning_rate: The learning rate, a number or a schedule.
        b1: The exponential decay rate of the first moment, m.
        b2: The exponential decay rate of the second moment, v.
        eps: A small constant added to the denominator, outside the square root.
        eps_root: A small constant added inside the square root, for differentiating through the
            optimizer.
        mu_dtype: The dtype of the first moment. Defaults to that of the parameters.
        nesterov: Whether to use Nesterov momentum, as in NAdam.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to
            `optax.adam`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fadam(0.1, b1=0.5, nu=0.9)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Kingma and Ba (2014), "Adam: a method for stochastic optimization", arXiv:1412.6980.
    """
    validation.validate_learning_rate(learning_rate)
    base = optax.adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def fadamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional AdamW: `fadam` with a weight decay that the factor does not scale.

    At step t, counted from 1, for each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        m = b1 * m + (1 - b1) * h
        v = b2 * v + (1 - b2) * h**2
        d = m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
        θ = θ - learning_rate * (d + weight_decay * θ)

    Adam's normalization cancels a slowly varying factor, so `nu` has much less effect than in
    `fsgd`.

    Args:
        learning_rate: The learning rate, a number or a schedule.
        b1: The exponential decay rate of the first moment, m.
        b2: The exponential decay rate of the second moment, v.
        eps: A small constant added to the denominator, outside the square root.
        eps_root: A small constant added inside the square root, for differentiating through the
            optimizer.
        mu_dtype: The dtype of the first moment. Defaults to that of the parameters.
        weight_decay: The strength of the decoupled weight decay, a number or a schedule.
        mask: The leaves to apply weight decay to. Defaults to all leaves.
        nesterov: Whether to use Nesterov momentum, as in NAdam.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to
            `optax.adamw`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fadamw(0.1, b1=0.5, weight_decay=0.01, nu=1.1)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Loshchilov and Hutter (2019), "Decoupled weight decay regularization", arXiv:1711.05101.
    """
    validation.validate_learning_rate(learning_rate)
    base = optax.adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )
    base = masks.add_mask_validation(base, "mask", mask)
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def fadagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional Adagrad: normalizes by the accumulated squares of the scaled gradients.

    For each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        v = v + h**2
        θ = θ - learning_rate * h / sqrt(v + eps)

    Args:
        learning_rate: The learning rate, a number or a schedule.
        initial_accumulator_value: The initial value of the accumulator v.
        eps: A small constant added inside the square root.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to
            `optax.adagrad`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fadagrad(0.5, nu=0.9)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Duchi, Hazan and Singer (2011), "Adaptive subgradient methods for online learning and
        stochastic optimization", JMLR 12.
    """
    validation.validate_learning_rate(learning_rate)
    base = optax.adagrad(learning_rate, initial_accumulator_value, eps)
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def fadadelta(
    learning_rate: optax.ScalarOrSchedule,
    rho: ArrayLike = 0.9,
    eps: ArrayLike = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    *,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional Adadelta: scales each update by the root mean square of past updates.

    For each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g + weight_decay * θ
        v = rho * v + (1 - rho) * h**2
        d = h * sqrt(u + eps) / sqrt(v + eps)
        u = rho * u + (1 - rho) * d**2
        θ = θ - learning_rate * d

    Args:
        learning_rate: The learning rate, a number or a schedule. Unlike in Optax, it is required.
            The original method uses 1.0.
        rho: The decay rate of both moving averages, v and u.
        eps: A small constant added inside both square roots. It sets the size of the first updates.
        weight_decay: The strength of the coupled weight decay, a number or a schedule. The factor
            does not scale it.
        weight_decay_mask: The leaves to apply weight decay to. Defaults to all leaves.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to
            `optax.adadelta`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fadadelta(1.0, eps=1e-2, nu=0.9)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Zeiler (2012), "ADADELTA: an adaptive learning rate method", arXiv:1212.5701.
    """
    validation.validate_learning_rate(learning_rate)
    base = optax.adadelta(learning_rate, rho, eps, weight_decay, weight_decay_mask)
    base = masks.add_mask_validation(base, "weight_decay_mask", weight_decay_mask)
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def frmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional RMSProp: divides the scaled gradient by its moving root mean square.

    For each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        v = decay * v + (1 - decay) * h**2
        θ = θ - learning_rate * h / sqrt(v + eps)

    Args:
        learning_rate: The learning rate, a number or a schedule.
        decay: The decay rate of the moving average v.
        eps: A small constant that avoids division by zero.
        initial_scale: The initial value of the accumulator v.
        eps_in_sqrt: Whether `eps` is added inside the square root. PyTorch adds it outside.
        centered: Whether to subtract the squared moving average of h from v. As in Optax, rounding
            can make the difference negative, and the update NaN.
        momentum: The decay rate of the momentum that is applied to the final updates. If None,
            momentum is not used.
        nesterov: Whether to use Nesterov momentum.
        bias_correction: Whether to apply Adam's bias correction to the moving averages.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to
            `optax.rmsprop`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.frmsprop(0.07, nu=0.9)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Hinton (2012), "Overview of mini-batch gradient descent", lecture slides.
    """
    validation.validate_learning_rate(learning_rate)
    base = optax.rmsprop(
        learning_rate,
        decay,
        eps,
        initial_scale,
        eps_in_sqrt,
        centered,
        momentum,
        nesterov,
        bias_correction,
    )
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def fadamp(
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
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional AdamP: `fadamw` with projected updates for scale-invariant parameters.

    At step t, counted from 1, for each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        m = b1 * m + (1 - b1) * h
        v = b2 * v + (1 - b2) * h**2
        d = m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
        if |cos(θ, h)| < delta / sqrt(size):
            d = d - θ * dot(θ, d) / dot(θ, θ)
            θ = θ - learning_rate * (d + wd_ratio * weight_decay * θ)
        else:
            θ = θ - learning_rate * (d + weight_decay * θ)

    The test must hold in every channel or, failing that, over the whole tensor; see
    `with_projection`. It uses the scaled gradient, so it passes less often as `nu` moves away
    from 1.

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
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to `adamp`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fadamp(0.1, b1=0.5, weight_decay=0.01, nu=0.95)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Heo et al. (2021), "AdamP: slowing down the slowdown for momentum optimizers on
        scale-invariant weights", arXiv:2006.08217.
    """
    base = adamp(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        weight_decay,
        mask,
        nesterov=nesterov,
        delta=delta,
        wd_ratio=wd_ratio,
        layout=layout,
    )
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def fsgdp(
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
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional SGDP: `fsgd` with projected updates for scale-invariant parameters.

    For each parameter θ with gradient g::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        h = f * g
        d = b = momentum * b + (1 - dampening) * h
        decay = weight_decay / (1 - momentum)
        if |cos(θ, h)| < delta / sqrt(size):
            d = d - θ * dot(θ, d) / dot(θ, θ)
            θ = θ - learning_rate * (d + wd_ratio * decay * θ)
        else:
            θ = θ - learning_rate * (d + decay * θ)

    The test must hold in every channel or, failing that, over the whole tensor; see
    `with_projection`. It uses the scaled gradient, so it passes less often as `nu` moves away
    from 1. The momentum buffer b is never projected.

    Args:
        learning_rate: The learning rate, a number or a schedule.
        momentum: The decay rate of the momentum buffer b.
        nesterov: Whether to use Nesterov momentum, `d = h + momentum * b`.
        accumulator_dtype: The dtype of the momentum buffer. Defaults to that of the parameters.
        weight_decay: The strength of the decoupled weight decay, a number or a schedule.
        mask: The leaves to apply weight decay to. Defaults to all leaves.
        dampening: The dampening of the momentum: gradients enter b scaled by `1 - dampening`.
        eps: A small constant that avoids division by a zero norm.
        delta: The threshold of the scale-invariance test. At 0 nothing is projected.
        wd_ratio: The multiplier of the weight decay for projected parameters.
        layout: The channel and stack axes, overriding those inferred from names. See `Layout`.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to `sgdp`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.fsgdp(0.1, momentum=0.5, nu=0.95)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Heo et al. (2021), "AdamP: slowing down the slowdown for momentum optimizers on
        scale-invariant weights", arXiv:2006.08217.
    """
    base = sgdp(
        learning_rate,
        momentum,
        nesterov,
        accumulator_dtype,
        weight_decay,
        mask,
        dampening=dampening,
        eps=eps,
        delta=delta,
        wd_ratio=wd_ratio,
        layout=layout,
    )
    return optax.chain(_build_caputo_transform(nu, caputo_eps, caputo_mask), base)


def frprop(
    learning_rate: ArrayLike,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike = 1e-6,
    max_step_size: ArrayLike = 50.0,
    *,
    nu: optax.ScalarOrSchedule,
    caputo_eps: ArrayLike = DEFAULT_EPS,
    caputo_mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Fractional Rprop, for full-batch gradients. This is an unpublished extension by fracax.

    For each parameter θ with gradient g and step size s::

        f = (|θ| + caputo_eps)**(1 - nu) / Γ(2 - nu)
        s = s * eta_plus     # if g has the same sign as before
        s = s * eta_minus    # if g has changed sign; θ is then not updated in this step
        s = clip(s, min_step_size, max_step_size)
        θ = θ - f * s * sign(g)

    Rprop uses only the sign of the gradient, so a positive factor before it would have no effect.
    Unlike in the other optimizers, the factor is therefore applied last and scales the update.

    Args:
        learning_rate: The initial step size, a number. If `optax.inject_hyperparams` changes it
            later, the updates are scaled proportionally.
        eta_minus: The multiplier of the step size when the gradient changes sign.
        eta_plus: The multiplier of the step size when the gradient keeps its sign.
        min_step_size: The minimum step size.
        max_step_size: The maximum step size.
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1, large
            parameters get the largest factor; above 1, small ones do; 1 is equivalent to `rprop`.
        caputo_eps: A constant added to `|θ|`. It sets the factor of a zero-valued parameter.
        caputo_mask: The leaves to scale: a PyTree of booleans, or a function that returns one given
            the parameters. Defaults to all leaves. The others are trained at order 1.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        >>> import fracax, jax, jax.numpy as jnp, optax
        >>> optimizer = fracax.frprop(0.1, nu=0.9)
        >>> params = jnp.array([0.5, 2.0])
        >>> state = optimizer.init(params)
        >>> for _ in range(20):
        ...     grads = jax.grad(lambda w: ((w - 1) ** 2).sum())(params)
        ...     updates, state = optimizer.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params.round(1))
        [1. 1.]

    References:
        Herrera-Alcántara (2022), "Fractional derivative gradient-based optimizers for neural
        networks and human activity recognition", doi:10.3390/app12189264.

        Riedmiller and Braun (1993), "A direct adaptive method for faster backpropagation learning:
        the RPROP algorithm".
    """
    base = rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    return optax.chain(base, _build_caputo_transform(nu, caputo_eps, caputo_mask))
