"""A small BatchNorm CNN, whose convolution kernels are scale-invariant."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import fracax
from fracax import study
from tests.helpers import compute_reference_factor, compute_reference_projection

# name: (the optimizer without the projection, the optimizer with it)
OPTIMIZER_PAIRS = {
    "adam": (optax.adam(0.01), fracax.adamp(0.01)),
    "sgd": (optax.sgd(0.3, 0.9), fracax.sgdp(0.3, 0.9)),
}


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x.reshape(-1, 8, 8, 1)
        for width in 8, 16, 16:
            x = nn.Conv(width, (3, 3), padding="VALID", use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False)(x))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


@jax.jit
def compute_grads(params, images, labels):
    def compute_loss(params):
        logits, _ = CNN().apply({"params": params}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return jax.grad(compute_loss)(params)


init_variables = jax.jit(CNN().init)


class TrainingResult(NamedTuple):
    norm_growth: float  # The final norm of all convolution kernels over their initial norm.
    views: list[str]  # The view that passes the cosine test, for each step and kernel.


def get_conv_kernels(params):
    """Returns the convolution kernels, channels first."""
    return [np.asarray(params[f"Conv_{index}"]["kernel"]).T for index in range(3)]


def train_cnn(optimizer, steps, tested_order=1.0):
    """Trains on digits. `tested_order` scales the gradient that `views` is computed from."""
    images, labels = study.load_digits().train
    params = init_variables(jax.random.key(0), images[:2])["params"]
    initial_norm = optax.tree.norm(get_conv_kernels(params))
    state, update_fn = optimizer.init(params), jax.jit(optimizer.update)
    views = []
    for batch_indices in np.random.default_rng(0).integers(len(images), size=(steps, 64)):
        grads = compute_grads(params, images[batch_indices], labels[batch_indices])
        for kernel, grad in zip(get_conv_kernels(params), get_conv_kernels(grads), strict=True):
            scaled_grad = grad * compute_reference_factor(kernel, tested_order)
            _, view = compute_reference_projection(grad, kernel, scaled_grad)
            views.append(view)
        updates, state = update_fn(grads, state, params)
        params = jax.tree.map(jnp.add, params, updates)
    final_norm = optax.tree.norm(get_conv_kernels(params))
    return TrainingResult(float(final_norm / initial_norm), views)
