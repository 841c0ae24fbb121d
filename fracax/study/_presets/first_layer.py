"""Selects and modifies the first layer's kernel in the presets' MLP."""

import copy
from collections.abc import Callable

import jax
import optax

from fracax._utils.types import Mask
from fracax.study._classifier.task import ClassifierState
from fracax.study._task import Task

_LAYER_NAME = "Dense_0"


def build_kernel_mask(params: optax.Params) -> Mask:
    mask = jax.tree.map(lambda _: False, params)
    return {**mask, _LAYER_NAME: {**mask[_LAYER_NAME], "kernel": True}}


def map_kernel(
    state: ClassifierState, transform: Callable[[jax.Array], jax.Array]
) -> ClassifierState:
    layer = state.params[_LAYER_NAME]
    new_layer = {**layer, "kernel": transform(layer["kernel"])}
    return state._replace(params={**state.params, _LAYER_NAME: new_layer})


def add_scale_hyperparameter(task: Task) -> Task:
    """Returns `task` with the hyperparameter `first_scale`, which scales the initial kernel."""

    def init_state(
        optimizer: optax.GradientTransformation, key: jax.Array, first_scale: jax.Array
    ) -> ClassifierState:
        state = map_kernel(task.init(optimizer, key), lambda kernel: first_scale * kernel)
        # Initialize the optimizer again, because its state may hold a copy of the parameters.
        return state._replace(opt_state=optimizer.init(state.params))

    return copy.replace(task, init=init_state, hyperparameters={"first_scale": [0.01, 1.0]})
