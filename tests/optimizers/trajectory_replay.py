"""Replays the recorded PyTorch runs with fracax, and asserts that the parameters agree.

As a script it replays all of them in a process with one CPU device, which pytest's process is not.
"""

import functools

import jax
import numpy as np

import fracax
from tests.helpers import apply_step
from tests.trajectory_cases import (
    RECORDING_PATH,
    SHAPES,
    STEP_COUNT,
    THRESHOLD_CASES,
    THRESHOLD_OPTIMIZERS,
    TRAJECTORY_CASES,
    make_grads,
    make_initial_params,
    make_threshold_case,
)

# The single-device reductions need large leaves. Stacked layers are projected independently, so a
# stack of copies of a recorded leaf is large and has the recorded trajectory in every copy. With
# these counts, some leaves exceed 2**16 elements (sliced sums) and some 2**18 (serialized sums).
TRAJECTORY_COPY_COUNT, THRESHOLD_COPY_COUNT = 11_000, 2048
# Large leaves are slow to compile, so only one case for each inner transformation is stacked.
STACKED_LABELS = {"fadamp", "adamp nesterov tuned", "fsgdp momentum"}


def load_recording(label):
    """Returns the recorded parameters, and the view that the authors' code used for each leaf."""
    with np.load(RECORDING_PATH) as recording:
        return recording[label], recording[f"{label} views"].tolist()


def convert_to_fracax(array, copy_count):
    """Converts a channels-first array to channels last, stacked `copy_count` times unless None."""
    return array.T if copy_count is None else np.repeat(array.T[None], copy_count, axis=0)


def convert_to_torch(leaf, copy_count):
    """Inverts `convert_to_fracax`, and asserts that all copies are equal."""
    leaf = np.asarray(leaf)
    if copy_count is None:
        return leaf.T
    np.testing.assert_allclose(np.ptp(leaf, axis=0), 0, atol=1e-13)
    return leaf[0].T


def get_layout_kwargs(copy_count):
    return {} if copy_count is None else {"layout": fracax.Layout(stack_axes=0)}


def assert_trajectory_matches_recording(label, copy_count=None):
    """Returns the StableHLO of the step that it ran."""
    case = TRAJECTORY_CASES[label]
    expected, views = load_recording(label)
    if case.has_projection:
        assert views == ["channel", "tensor", "neither"] * STEP_COUNT

    def convert_tree(tree):
        return {key: convert_to_fracax(array, copy_count) for key, array in tree.items()}

    optimizer = getattr(fracax, case.name)(**case.kwargs, **get_layout_kwargs(copy_count))
    torch_params = make_initial_params()
    params = convert_tree(torch_params)
    state = optimizer.init(params)
    lowered_step = jax.jit(functools.partial(apply_step, optimizer)).lower(params, state, params)
    compiled_step = lowered_step.compile()
    for step_index in range(STEP_COUNT):
        grads = convert_tree(make_grads(torch_params, step_index, case.nu))
        params, state = compiled_step(params, state, grads)
        torch_params = {key: convert_to_torch(params[key], copy_count) for key in SHAPES}
        actual = np.concatenate([param.ravel() for param in torch_params.values()])
        np.testing.assert_allclose(
            actual, expected[step_index], rtol=1e-10, atol=1e-12, err_msg=label
        )
    return lowered_step.as_text()


def assert_threshold_steps_match_recording(name, copy_count=None):
    expected, views = load_recording(f"{name} thresholds")
    assert views == [view for _, view in THRESHOLD_CASES.values()]
    _, delta = THRESHOLD_OPTIMIZERS[name]
    cases = [make_threshold_case(label, delta) for label in THRESHOLD_CASES]
    params = [convert_to_fracax(param, copy_count) for param, _ in cases]
    grads = [convert_to_fracax(grad, copy_count) for _, grad in cases]
    factory = getattr(fracax, name)
    optimizer = factory(0.1, weight_decay=0.1, delta=delta, **get_layout_kwargs(copy_count))
    params, _ = apply_step(optimizer, params, optimizer.init(params), grads)
    actual = [convert_to_torch(param, copy_count) for param in params]
    np.testing.assert_allclose(actual, expected, rtol=1e-10, err_msg=name)


def replay_on_single_device():
    """Replays every recording, and prints the label of each one that matches."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_enable_x64", True)
    assert jax.device_count() == 1
    for label, case in TRAJECTORY_CASES.items():
        is_stacked = label in STACKED_LABELS
        copy_count = TRAJECTORY_COPY_COUNT if is_stacked else None
        stablehlo = assert_trajectory_matches_recording(label, copy_count)
        # On a CPU, only `sum_arrays_on_cpu` slices, and only `recompute_direction` adds a barrier.
        assert ("stablehlo.slice" in stablehlo) == is_stacked, label
        assert ("optimization_barrier" in stablehlo) == (case.torch_name == "AdamP"), label
        print(label)
    for name in THRESHOLD_OPTIMIZERS:
        assert_threshold_steps_match_recording(name, THRESHOLD_COPY_COUNT)
        print(f"{name} thresholds")


if __name__ == "__main__":
    replay_on_single_device()
