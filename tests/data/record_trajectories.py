"""Records PyTorch's optimizers on scaled gradients, for tests/optimizers/test_trajectories.py.

With the `bench` extra installed: python -m tests.data.record_trajectories
"""

import adamp
import numpy as np
import torch

from tests.helpers import compute_reference_factor
from tests.trajectory_cases import (
    RECORDING_PATH,
    STEP_COUNT,
    THRESHOLD_CASES,
    THRESHOLD_OPTIMIZERS,
    TRAJECTORY_CASES,
    make_grads,
    make_initial_params,
    make_threshold_case,
)


def instrument_projection(optimizer, views):
    """Appends to `views` the view that the authors' code uses, inferred from its calls."""
    original_cosine, original_projection, cosine_calls = (
        optimizer._cosine_similarity,
        optimizer._projection,
        [],
    )
    optimizer._cosine_similarity = lambda *args: cosine_calls.append(1) or original_cosine(*args)

    def project_and_record(param, grad, direction, *args):
        cosine_calls.clear()
        # Without Nesterov, their SGDP passes the momentum buffer itself, and so projects it in
        # place. The published algorithm does not, and a copy makes their code follow it.
        direction, decay_ratio = original_projection(param, grad, direction.clone(), *args)
        views.append(
            "neither" if decay_ratio == 1 else "channel" if len(cosine_calls) == 1 else "tensor"
        )
        return direction, decay_ratio

    optimizer._projection = project_and_record


def record_trajectory(case):
    params = {key: torch.tensor(value) for key, value in make_initial_params().items()}
    library = adamp if case.has_projection else torch.optim
    optimizer = getattr(library, case.torch_name)(list(params.values()), **case.torch_kwargs)
    views, trajectory = [], []
    if case.has_projection:
        instrument_projection(optimizer, views)
    for step_index in range(STEP_COUNT):
        previous_params = {key: param.numpy().copy() for key, param in params.items()}
        factors = {
            key: compute_reference_factor(value, case.nu) for key, value in previous_params.items()
        }
        for key, grad in make_grads(previous_params, step_index, case.nu).items():
            params[key].grad = torch.tensor(grad * factors[key])
        optimizer.step()
        if case.torch_name == "Rprop":  # frprop scales the update, not the gradient.
            for key, param in params.items():
                scaled_update = (param.numpy() - previous_params[key]) * factors[key]
                param.copy_(torch.tensor(previous_params[key] + scaled_update))
        trajectory.append(np.concatenate([param.numpy().ravel() for param in params.values()]))
    return np.array(trajectory), np.array(views, str)


def record_thresholds(torch_name, delta):
    params, views = [], []
    for label in THRESHOLD_CASES:
        param, grad = map(torch.tensor, make_threshold_case(label, delta))
        param.grad = grad
        params.append(param)
    optimizer = getattr(adamp, torch_name)(params, 0.1, weight_decay=0.1, delta=delta)
    instrument_projection(optimizer, views)
    optimizer.step()
    return torch.stack(params).numpy(), np.array(views)


if __name__ == "__main__":
    arrays = {}
    for label, case in TRAJECTORY_CASES.items():
        arrays[label], arrays[f"{label} views"] = record_trajectory(case)
    for name, torch_config in THRESHOLD_OPTIMIZERS.items():
        arrays[f"{name} thresholds"], arrays[f"{name} thresholds views"] = record_thresholds(
            *torch_config
        )
    np.savez_compressed(RECORDING_PATH, **arrays)
