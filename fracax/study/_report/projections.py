"""`projection_table`: per-leaf diagnostics of the projection in AdamP and SGDP."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd

from fracax._transforms.caputo import DEFAULT_EPS, scale_by_caputo
from fracax._transforms.projection import compute_views
from fracax._utils import validation
from fracax._utils.layout import (
    Axes,
    flatten_layouts,
    get_layout,
    resolve_axes,
    validate_layout_names,
)
from fracax._utils.types import Layouts

_COLUMNS = ["shape", "channel_axes", "stack_axes", "view", "channel_ratio", "tensor_ratio"]


def projection_table(
    params: optax.Params,
    grads: optax.Updates,
    nu: float = 1.0,
    caputo_eps: float = DEFAULT_EPS,
    *,
    delta: float = 0.1,
    eps: float = 1e-8,
    layout: Layouts = None,
) -> pd.DataFrame:
    """Shows per leaf which axes `fadamp` and `fsgdp` use, and whether they project the update.

    Args:
        params: A PyTree of parameters.
        grads: Their gradients on one batch, in training mode, before the Caputo factor.
        nu: The order of the factor that precedes the scale invariance test. Keep the default for
            `adamp` and `sgdp`.
        caputo_eps: The factor's ε.
        delta: The threshold of the scale invariance test, as in `with_projection`.
        eps: A small constant that avoids division by a zero norm.
        layout: The channel and stack axes, where they cannot be inferred from names. See `Layout`.

    Returns:
        One row per leaf with a gradient, indexed by its path, or per layer of a stacked leaf. It
        has the leaf's `shape`, `channel_axes` and `stack_axes`, and the `view` that is projected:
        "channel", "tensor", "neither", or "exempt" for a leaf that is never tested.
        `channel_ratio` and `tensor_ratio` are each view's maximum cosine similarity divided by
        its threshold, so a view passes the test below 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fracax import study
        >>> params = {"kernel": jnp.array([[1.0], [4.0]]), "bias": jnp.ones(1)}
        >>> grads = {"kernel": jnp.array([[4.0], [-1.0]]), "bias": jnp.ones(1)}
        >>> study.projection_table(params, grads)["view"].to_dict()
        {'bias': 'exempt', 'kernel': 'channel'}
        >>> study.projection_table(params, grads, nu=0.5).loc["kernel", "view"]
        'neither'
    """
    validation.validate_range("caputo_eps", caputo_eps, validation.NORMAL_FLOAT32)
    validation.validate_scalar("nu", nu)
    for name, value in ("delta", delta), ("eps", eps):
        validation.validate_range(name, value, validation.NON_NEGATIVE)
    layouts = flatten_layouts(layout)
    validate_layout_names(layouts, params)
    caputo = scale_by_caputo(nu, caputo_eps)
    scaled_grads, _ = caputo.update(grads, caputo.init(params), params)

    treedef: Any
    grad_leaves, treedef = jax.tree.flatten_with_path(scaled_grads, validation.is_placeholder)
    rows: list[tuple[object, ...]] = []
    for (path, grad), param in zip(grad_leaves, treedef.flatten_up_to(params), strict=True):
        if not validation.has_gradient(grad):
            continue
        leaf_name = jax.tree_util.keystr(path, simple=True, separator="/")
        shape = np.shape(param)
        axes = resolve_axes(get_layout(layouts, path), path, shape)
        if axes is None:
            rows.append((leaf_name, shape, (), (), "exempt", np.nan, np.nan))
        else:
            rows += _build_layer_rows(leaf_name, grad, param, delta, eps, axes)
    return pd.DataFrame(rows, columns=["leaf", *_COLUMNS]).set_index("leaf")


def _build_layer_rows(
    leaf_name: str, grad: jax.Array, param: jax.Array, delta: float, eps: float, axes: Axes
) -> Iterator[tuple[object, ...]]:
    """Yields one row per layer of a stacked leaf, or a single row for any other leaf."""
    layer_axes = axes.channel + axes.fan_in
    stack_axes = tuple(axis for axis in range(param.ndim) if axis not in layer_axes)
    views = jax.device_get(compute_views(grad, grad, param, delta, eps, axes))
    is_channel_projected, is_tensor_projected = (
        view.is_projected.any(layer_axes) for view in views
    )
    with np.errstate(divide="ignore", invalid="ignore"):  # delta may be 0.
        view_ratios = [view.cosine.max(layer_axes) / view.threshold for view in views]
    for layer_index in np.ndindex(is_channel_projected.shape):
        if is_channel_projected[layer_index]:
            view_name = "channel"
        else:
            view_name = "tensor" if is_tensor_projected[layer_index] else "neither"
        row_name = f"{leaf_name}{list(layer_index)}" if stack_axes else leaf_name
        ratios = (float(ratio[layer_index]) for ratio in view_ratios)
        yield row_name, param.shape, axes.channel, stack_axes, view_name, *ratios
