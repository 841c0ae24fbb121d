"""The projection of AdamP and SGDP (Heo et al., ICLR 2021).

A parameter w is treated as scale-invariant if its gradient g is nearly orthogonal to it:

    |cos(w, g)| < δ / √dim(w).

The radial component of its update s is then removed: s − (ŵ·s) ŵ, with ŵ = w / (‖w‖ + ε). The
vectors are the output channels if all of them pass the test, and otherwise the whole tensor.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fracax._kernels.fusion_hints import recompute_direction
from fracax._kernels.reductions import sum_arrays
from fracax._utils import masks, sharding, validation
from fracax._utils.dtypes import get_compute_dtype, upcast_leaf
from fracax._utils.layout import (
    Axes,
    flatten_layouts,
    get_layout,
    resolve_axes,
    validate_layout_names,
    validate_replicated,
)
from fracax._utils.types import KeyPath, Layouts, Mask


class ProjectionState(NamedTuple):
    """The states of the inner transformation and of the weight decay."""

    inner_state: optax.OptState
    decay_state: optax.OptState


class ViewStatistics(NamedTuple):
    """The scale-invariance test for a parameter viewed as one vector per channel, or as one."""

    cosine: jax.Array  # |cos(w, g)| of each vector.
    threshold: jax.Array  # δ / √dim(w)
    radial_coefficient: jax.Array  # The radial component of the update is this multiple of w.
    is_projected: jax.Array


@functools.partial(jax.jit, static_argnames="axes")
def compute_views(
    direction: jax.Array,
    grad: jax.Array,
    param: jax.Array,
    delta: ArrayLike,
    eps: ArrayLike,
    axes: Axes,
) -> tuple[ViewStatistics, ViewStatistics]:
    """Tests the channel view and the tensor view of `param`. The channel view takes precedence."""
    compute_dtype = get_compute_dtype(direction, param)
    direction, grad, param = (
        sharding.shard_like(upcast_leaf(leaf, compute_dtype), direction)
        for leaf in (direction, grad, param)
    )
    delta = jnp.asarray(delta).astype(compute_dtype)
    eps = jnp.asarray(eps).astype(compute_dtype)

    def compute_norm(squared_norm: jax.Array) -> jax.Array:
        # The norm of a zero vector does not affect the result, and 1 keeps the derivatives finite.
        return jnp.sqrt(jnp.where(squared_norm > 0, squared_norm, 1))

    def compute_statistics(
        inner_products: list[jax.Array], vector_axes: tuple[int, ...]
    ) -> ViewStatistics:
        param_dot_param, grad_dot_grad, param_dot_grad, param_dot_direction = inner_products
        param_norm, grad_norm = compute_norm(param_dot_param), compute_norm(grad_dot_grad)
        cosine = jnp.abs(param_dot_grad) / (
            jnp.maximum(param_norm, eps) * jnp.maximum(grad_norm, eps)
        )
        dimension = math.prod(param.shape[axis] for axis in vector_axes)
        threshold = delta / jnp.sqrt(jnp.asarray(dimension).astype(compute_dtype))
        radial_coefficient = param_dot_direction / (param_norm + eps) ** 2
        return ViewStatistics(cosine, threshold, radial_coefficient, cosine < threshold)

    operand_pairs = (param, param), (grad, grad), (param, grad), (param, direction)
    products = [(left.conj() * right).real for left, right in operand_pairs]
    channel_sums = sum_arrays(products, axes.fan_in)
    channel_view = compute_statistics(channel_sums, axes.fan_in)

    is_failed_channel = (~channel_view.is_projected).astype(compute_dtype)
    *tensor_sums, failed_channel_count = sum_arrays(
        [*channel_sums, is_failed_channel], axes.channel
    )
    tensor_view = compute_statistics(tensor_sums, axes.fan_in + axes.channel)
    return channel_view._replace(is_projected=failed_channel_count == 0), tensor_view


@jax.jit
def _project_and_decay(
    direction: jax.Array,
    decay: jax.Array,
    param: jax.Array,
    channel_view: ViewStatistics,
    tensor_view: ViewStatistics,
    wd_ratio: ArrayLike,
) -> jax.Array:
    """Removes the radial component from `direction` if a view passed, and adds the weight decay."""
    output_dtype, compute_dtype = direction.dtype, get_compute_dtype(direction, param)
    direction, decay, param = (
        upcast_leaf(leaf, compute_dtype) for leaf in (direction, decay, param)
    )
    tensor_coefficient = jnp.where(tensor_view.is_projected, tensor_view.radial_coefficient, 0)
    radial_coefficient = jnp.where(
        channel_view.is_projected, channel_view.radial_coefficient, tensor_coefficient
    )
    is_projected = channel_view.is_projected | tensor_view.is_projected
    decay_scale = jnp.where(is_projected, jnp.asarray(wd_ratio).astype(compute_dtype), 1)
    projected = direction - radial_coefficient.astype(param.dtype) * param
    return (projected + decay_scale.astype(param.dtype) * decay).astype(output_dtype)


def with_projection(
    inner: optax.GradientTransformation,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    delta: ArrayLike = 0.1,
    wd_ratio: ArrayLike = 0.1,
    eps: ArrayLike = 1e-8,
    layout: Layouts = None,
) -> optax.GradientTransformationExtraArgs:
    """Projects the updates of `inner` for scale-invariant parameters, and adds weight decay.

    A parameter is treated as scale-invariant if the incoming gradient is nearly orthogonal to it:
    `|cos| < delta / sqrt(size)` in every channel or, failing that, over the whole tensor. The
    component parallel to the parameter is then removed from its update, which limits the growth of
    its norm, and its weight decay is multiplied by `wd_ratio`. See Heo et al. (ICLR 2021),
    arXiv:2006.08217.

    Args:
        inner: A transformation from gradients to an ascent direction, such as
            `optax.scale_by_adam()`. Chain the learning rate after the projection, or the weight
            decay has the wrong sign.
        weight_decay: The strength of the decoupled weight decay, a number or a schedule.
        mask: The leaves to apply weight decay to, as in `optax.add_decayed_weights`. Defaults to
            all leaves.
        delta: The threshold of the scale-invariance test. At 0 nothing is projected.
        wd_ratio: The multiplier of the weight decay for projected parameters.
        eps: A small constant that avoids division by a zero norm.
        layout: The channel and stack axes, overriding those inferred from names. See `Layout`.

    Returns:
        A gradient transformation whose `update` requires `params`.

    Examples:
        Fractional AdamP that tests the raw gradient rather than the scaled one:

        >>> import fracax, optax
        >>> inner = fracax.fractional(optax.scale_by_adam(), nu=0.8)
        >>> optimizer = optax.chain(fracax.with_projection(inner), optax.scale(-1e-3))
    """
    validation.validate_transformation("inner", inner)
    validation.validate_range_or_schedule("weight_decay", weight_decay, validation.NON_NEGATIVE)
    for name, value in ("delta", delta), ("wd_ratio", wd_ratio), ("eps", eps):
        validation.validate_range(name, value, validation.NON_NEGATIVE)
    layouts = flatten_layouts(layout)
    inner_transform = optax.with_extra_args_support(inner)
    decay_transform = optax.add_decayed_weights(weight_decay, mask)

    def init_fn(params: optax.Params) -> ProjectionState:
        validate_layout_names(layouts, params)
        return ProjectionState(inner_transform.init(params), decay_transform.init(params))

    def update_leaf(
        path: KeyPath,
        grad: optax.Updates,
        param: jax.Array,
        direction: jax.Array,
        recomputed_direction: jax.Array,
        decay: jax.Array,
    ) -> optax.Updates:
        if not validation.has_gradient(grad):
            return direction
        leaf_layout = get_layout(layouts, path)
        axes = resolve_axes(leaf_layout, path, jnp.shape(param))
        if axes is None:
            return direction + jnp.asarray(decay, jnp.result_type(direction))
        validate_replicated(leaf_layout, path, param, "the projection")
        views = compute_views(recomputed_direction, grad, param, delta, eps, axes)
        return _project_and_decay(direction, decay, param, *views, wd_ratio)

    def update_fn(
        updates: optax.Updates,
        state: ProjectionState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ProjectionState]:
        validation.validate_params(updates, params)
        directions, inner_state = inner_transform.update(
            updates, state.inner_state, params, **extra_args
        )
        recomputed_directions = recompute_direction(directions, inner, updates, state.inner_state)
        zeros = optax.tree.zeros_like(directions)
        decays, decay_state = decay_transform.update(zeros, state.decay_state, params)
        trees = updates, params, directions, recomputed_directions, decays
        updates = jax.tree.map_with_path(update_leaf, *trees, is_leaf=validation.is_placeholder)
        return updates, ProjectionState(inner_state, decay_state)

    transformation = optax.GradientTransformationExtraArgs(init_fn, update_fn)
    return masks.add_mask_validation(transformation, "mask", mask)
