"""The models of the built-in tasks."""

import jax
from flax import linen as nn


class MLP(nn.Module):
    """A classifier with one hidden ReLU layer, for inputs of any shape."""

    hidden: int = 128
    classes: int = 10

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.hidden)(x.reshape(len(x), -1))
        logits: jax.Array = nn.Dense(self.classes)(nn.relu(x))
        return logits


class ActivityCNN(nn.Module):
    """Three strided 1-D convolutions with BatchNorm, for windows of shape (time, sensors)."""

    widths: tuple[int, ...] = (24, 32, 32)
    classes: int = 6

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for layer_index, width in enumerate(self.widths):
            kernel_size, stride = (8, 4) if layer_index == 0 else (4, 2)
            x = nn.Conv(width, (kernel_size,), stride, "VALID", use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        logits: jax.Array = nn.Dense(self.classes)(x.mean(axis=1))
        return logits
