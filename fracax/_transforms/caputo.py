"""The Caputo factor, f = (|θ − c| + ε)^(1−ν) / Γ(2−ν), and the transformation that applies it."""

import math
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fracax._kernels.fusion_hints import fuse_copy, multiply_in_fusible_order, serialize_leaves
from fracax._kernels.power import PreparedExponent, compute_power, prepare_exponent
from fracax._transforms.order_one import bypass_at_order_one
from fracax._utils import validation
from fracax._utils.dtypes import get_compute_dtype, upcast_leaf
from fracax._utils.schedules import evaluate_order
from fracax._utils.sharding import shard_like

DEFAULT_EPS = 1e-3

type Terminal = Literal["zero", "initial", "previous"]
_TERMINALS = get_args(Terminal.__value__)


class CaputoState(NamedTuple):
    """The state of `scale_by_caputo` with the terminal "initial" or "previous".

    Attributes:
        count: The number of updates so far.
        terminal: The copy of the parameters that distances are measured from.
    """

    count: jax.Array  # type: ignore[assignment]
    terminal: optax.Params


class _FactorConstants(NamedTuple):
    """The terms of the factor that do not depend on θ."""

    eps: ArrayLike
    exponent: PreparedExponent  # 1 − ν
    coefficient: ArrayLike  # 1 / Γ(2 − ν)
    is_order_one: jax.Array | None  # None if ν is statically not 1.


@jax.jit
def _scale_leaf(
    update: jax.Array, param: jax.Array, terminal: jax.Array | None, constants: _FactorConstants
) -> jax.Array:
    """Multiplies `update` by the factor of `param`. A `terminal` of None means zero."""
    compute_dtype = get_compute_dtype(update, param)
    if terminal is not None:
        update, param = shard_like(update, terminal), shard_like(param, terminal)
    upcast_update = upcast_leaf(update, compute_dtype)
    displacement = upcast_leaf(param, compute_dtype)
    if terminal is not None:
        displacement -= upcast_leaf(terminal, compute_dtype)
    distance = jnp.abs(displacement) + jnp.asarray(constants.eps, compute_dtype)
    distance_power = compute_power(distance, constants.exponent).astype(upcast_update.dtype)
    coefficient = jnp.asarray(constants.coefficient, upcast_update.dtype)
    scaled = multiply_in_fusible_order(
        coefficient, distance_power, upcast_update, is_output=constants.is_order_one is None
    )
    return bypass_at_order_one(constants.is_order_one, update, scaled.astype(update.dtype))


@jax.jit
def _compute_traced_constants(nu: ArrayLike, eps: ArrayLike) -> _FactorConstants:
    nu, eps = jnp.asarray(nu).astype(float), jnp.asarray(eps).astype(float)
    is_valid = validation.ORDER.contains(nu) & validation.NORMAL_FLOAT32.contains(eps)
    nu = validation.replace_invalid_with_nan(is_valid, nu)
    exponent = prepare_exponent(1 - nu)
    coefficient = jnp.exp(-jax.lax.lgamma(2 - nu))
    return _FactorConstants(eps, exponent, coefficient, is_order_one=nu == 1)


def _scale_updates(
    updates: optax.Updates,
    params: optax.Params,
    nu: ArrayLike,
    eps: ArrayLike,
    terminals: optax.Params | None = None,
) -> optax.Updates:
    """Multiplies each gradient leaf of `updates` by its factor. `terminals` defaults to zero."""
    if isinstance(nu, jax.Array) or isinstance(eps, jax.Array):
        constants = _compute_traced_constants(nu, eps)
    elif nu == 1:
        return updates
    else:
        # `ArrayLike` includes complex numbers, which validation has rejected.
        nu, eps = float(nu), float(eps)  # type: ignore[arg-type]
        exponent, coefficient = prepare_exponent(1 - nu), 1 / math.gamma(2 - nu)
        constants = _FactorConstants(eps, exponent, coefficient, is_order_one=None)

    def scale_gradient(
        update: optax.Updates, param: jax.Array, terminal: jax.Array | None = None
    ) -> optax.Updates:
        if not validation.has_gradient(update):
            return update
        return _scale_leaf(update, param, terminal, constants)

    trees = [updates, params] if terminals is None else [updates, params, terminals]
    return jax.tree.map(scale_gradient, *trees, is_leaf=validation.is_placeholder)


def _init_terminal(param: ArrayLike | jax.ShapeDtypeStruct) -> jax.Array | None:
    """Copies `param` into a new buffer, which stays valid when the parameters are donated."""
    if isinstance(param, jax.ShapeDtypeStruct):  # Optax's optimizers accept these in `init` too.
        param = jnp.zeros_like(param)
    return jnp.array(param, jnp.result_type(param)) if validation.has_gradient(param) else None


def _copy_params_like_terminals(
    updates: optax.Updates, params: optax.Params, terminals: optax.Params
) -> optax.Params:
    """Copies `params`, with the dtypes and shardings of `terminals`."""

    def copy_leaf(param: jax.Array, terminal: jax.Array) -> jax.Array:
        return shard_like(jnp.array(param, terminal.dtype), terminal)

    # Where `updates` has a placeholder, `params` and `terminals` may have an entire subtree.
    def copy_subtree(_: optax.Updates, param: optax.Params, terminal: optax.Params) -> optax.Params:
        if validation.is_placeholder(terminal):
            return terminal
        return jax.tree.map(copy_leaf, param, terminal)

    return jax.tree.map(copy_subtree, updates, params, terminals, is_leaf=validation.is_placeholder)


@jax.jit
def _select_initial_params(params: optax.Params, state: CaputoState) -> optax.Params:
    """Returns `params` at the first update, and the stored terminals at every later one."""
    # Unlike `jnp.where`, `cond` does not rewrite the terminals at every step.
    initial_params = jax.lax.cond(state.count == 0, lambda: params, lambda: state.terminal)
    # The output type of `cond` may lack the current mesh, which `vmap` needs. Arithmetic adds it.
    return jax.tree.map(lambda leaf: leaf * 1, initial_params)


def _copy_previous_params(
    scaled_updates: optax.Updates, params: optax.Params, state: CaputoState
) -> optax.Params:
    """Returns the next terminals for `terminal="previous"`: a copy of `params`."""

    def fuse_with_update(update: optax.Updates, param: optax.Params) -> optax.Params:
        return fuse_copy(param, update, state.count) if validation.has_gradient(update) else param

    copies = _copy_params_like_terminals(scaled_updates, params, state.terminal)
    return jax.tree.map(fuse_with_update, scaled_updates, copies, is_leaf=validation.is_placeholder)


def _validate_terminal_precision(
    updates: optax.Updates,
    params: optax.Params,
    state: CaputoState,
    nu: optax.ScalarOrSchedule,
    terminal: Terminal,
) -> None:
    """Rejects 16-bit parameters and terminals if `nu` can be below 1.

    There the factor is smallest at the terminal. An update that is lost to rounding leaves the
    distance at zero, so every later update is lost too.
    """

    def validate_leaf(update: optax.Updates, param: jax.Array, stored: jax.Array) -> None:
        for name, leaf in ("params", param), ("the state", stored):
            if validation.has_gradient(update) and jnp.result_type(leaf).itemsize < 4:
                raise ValueError(
                    f"terminal={terminal!r} requires float32 parameters, but {name} has "
                    f"{leaf.dtype}. Updates near the terminal would be lost to rounding, and "
                    "training would stall. Keep the parameters and the state in float32, and cast "
                    "the parameters inside the model."
                )

    if callable(nu) or validation.is_traced(nu) or float(nu) < 1:
        trees = updates, params, state.terminal
        jax.tree.map(validate_leaf, *trees, is_leaf=validation.is_placeholder)


def scale_by_caputo(
    nu: optax.ScalarOrSchedule, eps: ArrayLike = DEFAULT_EPS, *, terminal: Terminal = "zero"
) -> optax.GradientTransformationExtraArgs:
    """Scales each update by the Caputo factor of its parameter θ.

    The factor depends on the distance between the parameter and a terminal c::

        f = (|θ - c| + eps)**(1 - nu) / Γ(2 - nu)

    Chained before an optimizer, and with c = 0, this replaces the gradient with the Caputo
    derivative of order `nu` of Herrera-Alcántara (2022), doi:10.3390/app12189264.

    Updates keep their dtype, and leaves without a gradient are unchanged. A traced or scheduled
    value that is out of range cannot raise, so it makes every update NaN.

    Args:
        nu: The order, with 0 <= nu < 2: a number, a traced scalar or a schedule. Below 1,
            parameters far from c get the largest factor; above 1, those near c do; 1 is the
            identity. At 0 the factor is `|θ - c| + eps`.
        eps: A constant added to `|θ - c|`. It sets the factor of a parameter equal to its terminal.
        terminal: "zero" for c = 0, "initial" for the parameters at the first update, or "previous"
            for those at the previous update, in which case the first update has order 1. The last
            two store one copy of the parameters, and reject 16-bit parameters unless `nu` is a
            constant of at least 1.

    Returns:
        A gradient transformation whose `update` requires `params`. With c = 0 it is stateless,
        unless `nu` is a schedule.

    Raises:
        ValueError: If `nu` or `eps` is not a scalar or is out of range, or `terminal` is unknown.

    Examples:
        >>> import fracax, jax.numpy as jnp
        >>> params, grads = jnp.array([0.0, 0.25, -1.0]), jnp.ones(3)
        >>> transform = fracax.scale_by_caputo(nu=0.5)
        >>> updates, _ = transform.update(grads, transform.init(params), params)
        >>> [round(update, 3) for update in updates.tolist()]
        [0.036, 0.565, 1.129]
    """
    validation.validate_range_or_schedule("nu", nu, validation.ORDER)
    validation.validate_range("eps", eps, validation.NORMAL_FLOAT32)
    if not isinstance(terminal, str) or terminal not in _TERMINALS:
        raise ValueError(f"terminal={terminal!r} is unknown. Pass one of {_TERMINALS}.")

    def init_fn(params: optax.Params) -> optax.OptState:
        count = jnp.zeros([], jnp.int32)
        if terminal != "zero":
            return CaputoState(count, jax.tree.map(_init_terminal, params))
        return optax.ScaleByScheduleState(count) if callable(nu) else optax.EmptyState()

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        del extra_args
        validation.validate_params(updates, params)
        if terminal == "zero" and not callable(nu):
            return _scale_updates(updates, params, nu, eps), state
        order = evaluate_order(nu, state.count)
        count = optax.safe_increment(state.count)
        if terminal == "zero":
            return _scale_updates(updates, params, order, eps), optax.ScaleByScheduleState(count)

        validation.validate_params(updates, state.terminal, "the state")
        _validate_terminal_precision(updates, params, state, nu, terminal)
        if terminal == "initial":
            # The parameters passed to `init` may since have been replaced by pretrained ones.
            copies = _copy_params_like_terminals(updates, params, state.terminal)
            terminals = _select_initial_params(copies, state)
            updates = _scale_updates(updates, params, order, eps, terminals)
        else:
            # Use nu=1 at count 0, which has no previous parameters. An out-of-range nu still
            # yields NaN.
            order = jnp.where((state.count == 0) & validation.ORDER.contains(order), 1, order)
            updates = _scale_updates(updates, params, order, eps, serialize_leaves(state.terminal))
            terminals = _copy_previous_params(updates, params, state)
        return updates, CaputoState(count, terminals)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def caputo_factor(
    params: optax.Params,
    nu: ArrayLike,
    eps: ArrayLike = DEFAULT_EPS,
    *,
    terminal: optax.Params | None = None,
) -> optax.Params:
    """Returns the factor by which `scale_by_caputo(nu, eps)` scales each parameter's update.

    Args:
        params: A PyTree of parameters.
        nu: The order, with 0 <= nu < 2: a number or a traced scalar.
        eps: A constant added to `|θ - c|`.
        terminal: The parameters c that distances are measured from, such as the `terminal` of a
            `CaputoState`. Defaults to zero.

    Returns:
        A PyTree with the structure of `params`, in float32 or, for 64-bit parameters, float64. It
        holds None where `params` has integers or non-array leaves.

    Examples:
        >>> import fracax, jax.numpy as jnp
        >>> factors = fracax.caputo_factor({"w": jnp.array([0.0, 1.0])}, nu=1.5)
        >>> [round(factor, 2) for factor in factors["w"].tolist()]
        [17.84, 0.56]
    """
    validation.validate_range("nu", nu, validation.ORDER)
    validation.validate_range("eps", eps, validation.NORMAL_FLOAT32)
    if isinstance(terminal, str):
        raise ValueError(
            f"terminal={terminal!r} is a string, but caputo_factor requires parameter values. Pass "
            "a PyTree like params, such as the `terminal` of the optimizer's CaputoState."
        )

    def make_unit_update(param: jax.Array) -> jax.Array | None:
        if not validation.has_gradient(param):
            return None
        return jnp.ones_like(param, get_compute_dtype(param))

    unit_updates = jax.tree.map(make_unit_update, params)
    if terminal is not None:
        validation.validate_params(unit_updates, terminal, "terminal")
    return _scale_updates(unit_updates, params, nu, eps, terminal)
