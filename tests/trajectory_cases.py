"""The inputs of the recordings of PyTorch and of the AdamP authors' package, in tests/data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.helpers import compute_reference_factor, make_gradient_for_view

RECORDING_PATH = Path(__file__).parent / "data" / "trajectories.npz"
STEP_COUNT = 10
# Channels first. Each matrix is named for the view that passes the cosine test.
SHAPES = {"channel": (4, 2, 3), "tensor": (4, 5), "neither": (2, 3), "offset": (3,)}


class TrajectoryCase(NamedTuple):
    name: str
    kwargs: dict
    torch_name: str
    torch_kwargs: dict
    nu: float = 1.0

    @property
    def has_projection(self):
        return self.torch_name in ("AdamP", "SGDP")


def make_case(
    name, nu, torch_name, learning_rate, shared_kwargs=None, fracax_kwargs=None, torch_kwargs=None
):
    order_kwargs = {} if nu == 1 else {"nu": nu}
    shared_kwargs = shared_kwargs or {}
    fracax_kwargs = {
        "learning_rate": learning_rate,
        **order_kwargs,
        **shared_kwargs,
        **(fracax_kwargs or {}),
    }
    torch_kwargs = {"lr": learning_rate, **shared_kwargs, **(torch_kwargs or {})}
    return TrajectoryCase(name, fracax_kwargs, torch_name, torch_kwargs, nu)


NESTEROV_KWARGS, WEIGHT_DECAY_KWARGS = {"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.1}
NON_DEFAULT_KWARGS = {"eps": 0.05, "delta": 0.2, "wd_ratio": 0.4, "weight_decay": 0.3}
TRAJECTORY_CASES = {
    "fsgd": make_case("fsgd", 0.3, "SGD", 0.05),
    "fsgd momentum": make_case("fsgd", 1.6, "SGD", 0.02, {"momentum": 0.9}),
    "fsgd nesterov": make_case("fsgd", 0.8, "SGD", 0.02, NESTEROV_KWARGS),
    "fadam": make_case("fadam", 1.4, "Adam", 0.05),
    "fadamw": make_case("fadamw", 0.6, "AdamW", 0.05, WEIGHT_DECAY_KWARGS),
    "fadagrad": make_case(
        "fadagrad", 1.9, "Adagrad", 0.1, {"initial_accumulator_value": 0.1, "eps": 0}
    ),
    "fadadelta": make_case("fadadelta", 0.1, "Adadelta", 1.0, WEIGHT_DECAY_KWARGS),
    "frmsprop": make_case(
        "frmsprop", 1.2, "RMSprop", 0.01, {}, {"eps_in_sqrt": False}, {"alpha": 0.9}
    ),
    "frmsprop centered": make_case(
        "frmsprop",
        0.7,
        "RMSprop",
        0.01,
        {"centered": True, "momentum": 0.5},
        {"eps_in_sqrt": False, "decay": 0.99},
    ),
    "adamp": make_case("adamp", 1, "AdamP", 0.05),
    "adamp nesterov": make_case(
        "adamp", 1, "AdamP", 0.05, {"nesterov": True, "wd_ratio": 0.3, **WEIGHT_DECAY_KWARGS}
    ),
    "fadamp": make_case("fadamp", 1.3, "AdamP", 0.05, WEIGHT_DECAY_KWARGS),
    "adamp tuned": make_case(
        "adamp", 1, "AdamP", 0.05, NON_DEFAULT_KWARGS, {"b1": 0.7, "b2": 0.8}, {"betas": (0.7, 0.8)}
    ),
    "adamp nesterov tuned": make_case(
        "adamp",
        1,
        "AdamP",
        0.05,
        {"nesterov": True, **NON_DEFAULT_KWARGS},
        {"b1": 0.7, "b2": 0.8},
        {"betas": (0.7, 0.8)},
    ),
    "sgdp momentum": make_case(
        "sgdp", 1, "SGDP", 0.02, {"momentum": 0.8, "dampening": 0.3, **NON_DEFAULT_KWARGS}
    ),
    "fsgdp momentum": make_case(
        "fsgdp", 1.4, "SGDP", 0.02, {"momentum": 0.9, **WEIGHT_DECAY_KWARGS}
    ),
    "sgdp": make_case("sgdp", 1, "SGDP", 0.05, WEIGHT_DECAY_KWARGS),
    "sgdp nesterov": make_case(
        "sgdp", 1, "SGDP", 0.02, {"dampening": 0.3, **NESTEROV_KWARGS, **WEIGHT_DECAY_KWARGS}
    ),
    "fsgdp": make_case("fsgdp", 0.6, "SGDP", 0.02, NESTEROV_KWARGS | WEIGHT_DECAY_KWARGS),
    "rprop": make_case("rprop", 1, "Rprop", 0.05),
    "rprop clipped": make_case(
        "rprop",
        1,
        "Rprop",
        0.5,
        {},
        {"eta_minus": 0.3, "eta_plus": 1.5, "min_step_size": 0.02, "max_step_size": 0.1},
        {"etas": (0.3, 1.5), "step_sizes": (0.02, 0.1)},
    ),
    "frprop": make_case("frprop", 1.5, "Rprop", 0.05),
}


def make_pseudorandom_array(shape, phase):
    return np.sin(np.arange(np.prod(shape)) ** 2 * 0.7 + phase).reshape(shape)


def make_initial_params():
    return {
        key: make_pseudorandom_array(shape, index + 0.5)
        for index, (key, shape) in enumerate(SHAPES.items())
    }


def make_grads(params, step_index, nu):
    """Returns channels-first gradients that, once scaled, pass the view each leaf is named for."""
    grads = {}
    for key, param in params.items():
        noise = make_pseudorandom_array(param.shape, 2 * step_index)
        is_vector = key == "offset"
        scaled_grad = noise + param if is_vector else make_gradient_for_view(key, param, noise)
        grads[key] = scaled_grad / compute_reference_factor(param, nu)
    return grads


# label: (the cosines of four channels as multiples of their threshold, the expected view). The
# cosine of the whole tensor is their mean, and its threshold is half the channel threshold.
THRESHOLD_CASES = {
    "all below": ([0.99, 0.99, 0.99, 0.99], "channel"),
    "all below, of both signs": ([0.99, -0.99, 0.99, -0.99], "channel"),
    "all above": ([1.01, 1.01, 1.01, 1.01], "neither"),
    "one above": ([0, 0, 1.01, 0], "tensor"),
    "one above, negative": ([0, 0, 0, -1.01], "tensor"),
    "one below": ([0.99, -1.01, 1.01, -1.01], "tensor"),
    "tensor just below": ([1.98, 0, 0, 0], "tensor"),
    "tensor just above": ([2.02, 0, 0, 0], "neither"),
    "tensor just above, negative": ([0, -2.02, 0, 0], "neither"),
}
# name: (the class in the authors' package, delta)
THRESHOLD_OPTIMIZERS = {"adamp": ("AdamP", 0.1), "sgdp": ("SGDP", 0.5)}


def make_threshold_case(label, delta):
    """Returns a channels-first parameter and gradient with the cosines of the case `label`."""
    param = make_pseudorandom_array((4, 9), 0.5)
    tangent = make_gradient_for_view("channel", param, make_pseudorandom_array((4, 9), 2))
    radial_unit = param / np.linalg.norm(param, axis=1, keepdims=True)
    tangent_unit = tangent / np.linalg.norm(tangent, axis=1, keepdims=True)
    cosines = np.array(THRESHOLD_CASES[label][0])[:, None] * delta / 3
    grad = cosines * radial_unit + np.sqrt(1 - cosines**2) * tangent_unit
    return 2 * radial_unit.reshape(4, 3, 3), 5 * grad.reshape(4, 3, 3)
