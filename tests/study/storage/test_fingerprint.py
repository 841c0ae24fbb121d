import copy
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from fracax import study
from fracax.study._execution.runner import TrialRunner
from tests.study.storage.files import FIXTURE_DIRECTORY
from tests.study.tasks import SINGLE_RUN, make_quadratic_task, run_sweep


def test_fingerprint_detects_held_out_data_mutated_in_place(tmp_path):
    data = {"validation": jnp.ones(4), "test": jnp.ones(4)}
    task = make_quadratic_task(
        evaluate=lambda state, split: ((state["w"] - data[split]) ** 2).sum()
    )
    run_sweep(task, folder=tmp_path, **SINGLE_RUN)
    data["test"] = jnp.zeros(4)
    with pytest.raises(ValueError, match="metric"):
        run_sweep(task, folder=tmp_path, **SINGLE_RUN)


def test_fingerprint_detects_change_in_any_classifier_split(tmp_path, trained_trials):
    x, y = np.random.default_rng(0).normal(size=(9, 2)), np.arange(9) % 2
    model = nn.Dense(2, kernel_init=nn.initializers.zeros)  # Initially it ignores its inputs.

    def run(*splits):
        return run_sweep(
            study.classifier(model, *splits, batch_size=4), folder=tmp_path, **SINGLE_RUN
        )

    run((x, y), (x, y), (x, y))
    run((x.copy(), y), (x.copy(), y), (x.copy(), y))
    assert len(trained_trials) == 1
    for index in range(3):
        for changed in (-x, y), (x, y[[1, 0, *range(2, 9)]]):
            with pytest.raises(ValueError, match="test data" if index else "training data"):
                run(*[changed if i == index else (x, y) for i in range(3)])


def test_fingerprint_is_invariant_to_edits_that_preserve_jaxpr(tmp_path, trained_trials):
    base_task = make_quadratic_task(evaluate=lambda state, split: (state["w"] ** 2).sum())
    run_sweep(base_task, folder=tmp_path, **SINGLE_RUN)

    @jax.jit
    def compute_renamed_loss(weights):
        jax.debug.print("{}", jnp.cos(weights))
        return (weights**2).sum()

    edited = copy.replace(
        base_task,
        step=lambda *x: base_task.step(*x),
        evaluate=lambda s, _: compute_renamed_loss(s["w"]),
        metric="loss",
    )
    assert run_sweep(edited, folder=tmp_path, **SINGLE_RUN).metric[0] == "loss"
    assert len(trained_trials) == 1


def run_large_projection_sweep(directory):
    """The projection and the factor both have faster paths, for large leaves on one device."""

    def init(optimizer, key):
        weights = jax.random.normal(key, (256, 256))
        return {"w": weights, "opt": optimizer.init(weights)}

    return run_sweep(
        make_quadratic_task(init=init), ["fadamp", "fsgdp"], folder=directory, **SINGLE_RUN
    )


@pytest.mark.release
def test_fingerprint_is_invariant_to_process_and_device_count(tmp_path, trained_trials):
    code = f"from {__name__} import *; assert jax.device_count() == 1; "
    code += f"run_large_projection_sweep('{tmp_path.as_posix()}')"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    subprocess.run(
        [sys.executable, "-c", code], cwd=FIXTURE_DIRECTORY.parents[1], env=environment, check=True
    )
    assert len(run_large_projection_sweep(tmp_path)) == 2
    assert not trained_trials


def test_fingerprint_detects_changed_seed_offset(tmp_path):
    task = make_quadratic_task(evaluate=lambda state, split: (state["w"] ** 2).sum())
    run_sweep(task, folder=tmp_path, **SINGLE_RUN)
    jax.config.update("jax_random_seed_offset", 7)
    try:
        with pytest.raises(ValueError, match="initial parameters"):
            run_sweep(task, folder=tmp_path, **SINGLE_RUN)
    finally:
        jax.config.update("jax_random_seed_offset", 0)


def test_fingerprint_fully_covers_task_that_creates_prng_key(tmp_path, monkeypatch):
    def evaluate(state, split):
        return ((state["w"] - jax.random.normal(jax.random.key(0), (4,))) ** 2).sum()

    task = make_quadratic_task(evaluate=evaluate)
    expected = run_sweep(task, folder=tmp_path, **SINGLE_RUN)
    monkeypatch.setattr(TrialRunner, "run_trial", lambda *_: pytest.fail("A run was repeated."))
    assert run_sweep(task, folder=tmp_path, **SINGLE_RUN).equals(expected)
