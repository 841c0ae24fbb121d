import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd

from tests.study.tasks import make_quadratic_task, run_sweep


def test_threads_inherit_jax_options_and_default_device():
    device, observed = jax.devices("cpu")[2], set()

    def evaluate(state, split):
        observed.add((*state["w"].devices(), jax.config.jax_numpy_rank_promotion))
        return 1.0

    with (
        jax.default_device(device),
        jax.numpy_rank_promotion("warn"),
        ThreadPoolExecutor(2) as pool,
    ):
        run_sweep(make_quadratic_task(evaluate=evaluate), executor=pool)
    assert observed == {(device, "warn")}


def test_threads_inherit_mesh():
    def step(optimizer, state, batch):
        weights = jax.lax.with_sharding_constraint(state["w"], jax.P("data"))
        return make_quadratic_task().step(optimizer, {**state, "w": weights}, batch)

    task, mesh = make_quadratic_task(step=step), jax.sharding.Mesh(jax.devices("cpu"), "data")
    with jax.set_mesh(mesh), ThreadPoolExecutor(1) as pool:
        pd.testing.assert_frame_equal(run_sweep(task, executor=pool), run_sweep(task))


def test_threads_keep_their_own_default_device():
    devices, observed, barrier = jax.devices("cpu")[1:3], set(), threading.Barrier(2, timeout=60)

    def claim_device():
        jax.default_device(devices.pop()).__enter__()
        barrier.wait()

    def evaluate(state, split):
        observed.update(state["w"].devices())
        return np.sum(np.asarray(state["w"]) ** 2)

    with ThreadPoolExecutor(2, initializer=claim_device) as executor:
        run_sweep(make_quadratic_task(evaluate=evaluate), executor=executor)
    assert observed == set(jax.devices("cpu")[1:3])
