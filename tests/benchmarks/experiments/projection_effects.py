"""Norm growth and projection frequency of AdamP and SGDP, on a BatchNorm CNN and on ResNet-18.

Requires the `bench` extra:

    python -m tests.benchmarks.experiments.projection_effects
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import linen as nn
from jax import lax
from sklearn.datasets import load_sample_images

import fracax
from fracax import study
from tests.batch_norm import OPTIMIZER_PAIRS, train_cnn

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STDDEV = [0.229, 0.224, 0.225]
RESNET_NU_VALUES = [0.0, 0.5, 0.8, 0.9, 0.95, 0.99, 1.0, 1.01, 1.05, 1.1, 1.2, 1.5]


class ProjectionCase(NamedTuple):
    name: str
    optimizer: optax.GradientTransformation
    nu: float = 1.0
    criterion_nu: float = 1.0  # The order of the gradient in the cosine similarity criterion.
    has_projection: bool = True


def make_cnn_cases():
    cases = [
        ProjectionCase(f"optax.{name}", base_optimizer, has_projection=False)
        for name, (base_optimizer, _) in OPTIMIZER_PAIRS.items()
    ]
    for name, (_, projected_optimizer) in OPTIMIZER_PAIRS.items():
        cases.append(ProjectionCase(f"{name}p", projected_optimizer))
    for nu in 0.5, 0.8, 0.9, 0.95, 1.05, 1.1, 1.2, 1.5:
        cases.append(ProjectionCase("fadamp", fracax.fadamp(0.01, nu=nu), nu, criterion_nu=nu))
    for nu in 0.5, 1.5:
        fractional_adam = fracax.fractional(optax.scale_by_adam(), nu)
        optimizer = optax.chain(fracax.with_projection(fractional_adam), optax.scale(-0.01))
        cases.append(ProjectionCase("fadamp, criterion on unscaled gradient", optimizer, nu))
    return cases


def measure_cnn_projection(step_count=300):
    """Returns each optimizer's kernel norm growth, and the fraction projected in each view."""
    rows = []
    for case in make_cnn_cases():
        norm_growth, views = train_cnn(case.optimizer, step_count, case.criterion_nu)
        row = {"optimizer": case.name, "nu": case.nu, "norm growth": norm_growth}
        if case.has_projection:
            for view in "channel", "tensor":
                row[f"{view} view"] = views.count(view) / len(views)
        rows.append(row)
    return pd.DataFrame(rows)


def apply_resnet18(params, images):
    """Returns the logits in training mode. `params` has timm's names, and `images` is NCHW."""

    def apply_conv_norm(x, conv_name, norm_name, stride=1):
        kernel = params[f"{conv_name}.weight"]
        padding = kernel.shape[-1] // 2
        x = lax.conv_general_dilated(x, kernel, (stride, stride), [(padding, padding)] * 2)
        scale = params[f"{norm_name}.weight"][:, None, None]
        bias = params[f"{norm_name}.bias"][:, None, None]
        return jax.nn.standardize(x, (0, 2, 3), epsilon=1e-5) * scale + bias

    def apply_residual_block(x, prefix):
        has_downsample = f"{prefix}.downsample.0.weight" in params
        stride = 2 if has_downsample else 1
        hidden = nn.relu(apply_conv_norm(x, f"{prefix}.conv1", f"{prefix}.bn1", stride))
        if has_downsample:
            x = apply_conv_norm(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", stride)
        return nn.relu(x + apply_conv_norm(hidden, f"{prefix}.conv2", f"{prefix}.bn2"))

    x = nn.relu(apply_conv_norm(images, "conv1", "bn1", stride=2))
    pooled_nhwc = nn.max_pool(jnp.moveaxis(x, 1, -1), (3, 3), (2, 2), [(1, 1)] * 2)
    x = jnp.moveaxis(pooled_nhwc, -1, 1)
    for stage in range(1, 5):
        for block_index in range(2):
            x = apply_residual_block(x, f"layer{stage}.{block_index}")
    return x.mean((2, 3)) @ params["fc.weight"].T + params["fc.bias"]


def sample_image_crops(rng, crop_count, crop_size=128):
    """Returns random NCHW crops of scikit-learn's two sample images, normalized as for ImageNet."""
    images = np.stack(load_sample_images().images)
    image_count, height, width, _ = images.shape
    upper_bounds = [image_count, height - crop_size, width - crop_size]
    crops = [
        images[image_index, top : top + crop_size, left : left + crop_size]
        for image_index, top, left in rng.integers(upper_bounds, size=(crop_count, 3))
    ]
    normalized_crops = (np.stack(crops) / 255 - IMAGENET_MEAN) / IMAGENET_STDDEV
    return np.moveaxis(normalized_crops, -1, 1).astype(np.float32)


def load_resnet18_params():
    """Downloads the pretrained parameters, and omits BatchNorm's running statistics."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    checkpoint = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return {
        name: jnp.asarray(array)
        for name, array in checkpoint.items()
        if name.endswith(("weight", "bias"))
    }


def measure_resnet_projection(batch_count=5, batch_size=32):
    """Returns, for each `nu`, the fraction of convolution kernels projected in each view.

    All 20 kernels are followed by BatchNorm, and are therefore scale-invariant.
    """

    def compute_loss(params, images, labels):
        logits = apply_resnet18(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    params = load_resnet18_params()
    kernels = {name: param for name, param in params.items() if param.ndim == 4}
    grad_fn = jax.jit(jax.grad(compute_loss))
    rng = np.random.default_rng(0)
    views_by_nu = {nu: [] for nu in RESNET_NU_VALUES}
    for _ in range(batch_count):
        images = sample_image_crops(rng, batch_size)
        labels = rng.integers(1000, size=batch_size)
        grads = grad_fn(params, images, labels)
        kernel_grads = {name: grads[name] for name in kernels}
        for nu, views in views_by_nu.items():
            views.extend(study.projection_table(kernels, kernel_grads, nu)["view"])

    rows = []
    for nu, views in views_by_nu.items():
        row = {"nu": nu}
        for view in "channel", "tensor", "neither":
            row[view] = views.count(view) / len(views)
        rows.append(row)
    return pd.DataFrame(rows)


def main():
    experiments = {
        "pretrained ResNet-18": measure_resnet_projection,
        "small CNN": measure_cnn_projection,
    }
    for title, measure_fn in experiments.items():
        table = measure_fn()
        print(f"\n{title}\n\n{table.to_markdown(index=False, floatfmt='.2f')}", flush=True)


if __name__ == "__main__":
    main()
