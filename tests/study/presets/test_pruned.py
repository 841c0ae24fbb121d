import functools
import gzip

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from fracax import study
from fracax.study.__main__ import main
from fracax.study._datasets import mnist
from fracax.study._presets import PRESETS
from tests.helpers import apply_step
from tests.study.datasets.synthetic import encode_idx


@pytest.fixture
def small_mnist_directory(tmp_path):
    (x, y), _, _ = study.load_digits()
    images = np.pad(255 * x.reshape(-1, 8, 8), [(0, 0), (10, 10), (10, 10)]).astype(np.uint8)
    for name, array in zip(mnist.SHA256_BY_NAME, [images, y.astype(np.uint8)] * 2, strict=True):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(encode_idx(array)))
    return tmp_path


def test_pruned_task_evaluates_largest_1_percent_of_first_kernel(small_mnist_directory):
    pruned, unpruned = (
        PRESETS[name].build_task(small_mnist_directory, 1) for name in ("pruned", "mnist")
    )
    state = unpruned.init(optax.sgd(0.3), jax.random.key(0))
    step = jax.jit(functools.partial(unpruned.step, optax.sgd(0.3)))
    for batch in 3 * list(unpruned.batches(np.random.default_rng(0))):
        state = step(state, batch)
    params = jax.tree.map(np.array, state.params)
    kernel = params["Dense_0"]["kernel"]
    kernel[abs(kernel) < np.sort(abs(kernel), None)[-1004]] = 0
    expected = float(unpruned.evaluate(state._replace(params=params), "test"))
    assert (
        float(pruned.evaluate(state, "test")) == expected < float(unpruned.evaluate(state, "test"))
    )


@pytest.mark.parametrize("epochs", [1, 3])
def test_gradual_pruning_reaches_target_sparsity_within_run(epochs):
    optimizer = PRESETS["pruned"].build_baselines(epochs)["gradual-pruning"].function(1e-6, l1=0.0)
    kernel = jnp.linspace(1, 2, 1000).reshape(10, 100)
    params = {"Dense_0": {"kernel": kernel}, "Dense_1": {"kernel": kernel}}

    def step(carry, _):
        params, state = apply_step(optimizer, *carry, carry[0])
        return (params, state), jnp.array([jnp.sum(x != 0) for x in jax.tree.leaves(params)])

    steps = epochs * (55_000 // 128)
    counts = jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[1]
    assert counts[steps // 2, 0] > 10
    assert counts[-1].tolist() == [10, 1000]


def test_main_runs_pruned_preset(small_mnist_directory):
    options = "--data pruned --optimizer gradual-pruning-with-factor --nu 1 --baseline --seeds 1"
    output_directory = small_mnist_directory / "out"
    paths = ["--data-path", str(small_mnist_directory), "--out", str(output_directory)]
    main([*options.split(), "--learning-rate", "0.01", *paths])
    assert pd.read_csv(output_directory / "comparison.csv").test[0] > 0.15
