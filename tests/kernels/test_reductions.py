"""The CPU and GPU reductions, against NumPy. The GPU implementation runs on any device."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fracax
from fracax._kernels import reductions
from fracax._kernels.reductions import compute_weighted_sum
from fracax._transforms import projection
from tests.helpers import (
    apply_step,
    compute_first_update,
    compute_reference_projection,
    make_gradient_for_view,
)

RNG = np.random.default_rng(0)

parametrize_implementation = pytest.mark.parametrize(
    "implementation",
    [reductions.sum_arrays_on_cpu, reductions.sum_arrays_on_gpu],
    ids=["cpu", "gpu"],
)


def make_integer_arrays(shape):
    """Returns three integer-valued float32 arrays, whose sums are exact in any order."""
    return list(np.random.default_rng(0).integers(-9, 10, (3, *shape)).astype(np.float32))


@parametrize_implementation
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((6, 5), (0,)),
        ((256, 256), (0,)),
        ((256, 256), (1,)),
        ((512, 512), (0,)),
        ((307, 256), (0,)),
        ((3, 3, 100, 96), (0, 1, 2)),
        ((96, 100, 3, 3), (1, 2, 3)),
        ((2, 192, 4, 48), (1,)),
    ],
    ids=str,
)
def test_sum_arrays_matches_numpy_on_one_device(
    mock_single_device, enable_strict_promotion, implementation, shape, axes
):
    arrays = make_integer_arrays(shape)
    arrays[0].flat[7], arrays[1].flat[-1] = np.nan, np.inf
    actual = jax.jit(implementation, static_argnums=1)(arrays, axes)
    np.testing.assert_array_equal(actual, [x.sum(axes, keepdims=True) for x in arrays])


@parametrize_implementation
def test_sum_arrays_supports_vmap_and_grad(mock_single_device, implementation):
    def compute_sum_of_squares(arrays):
        return sum((x**2).sum() for x in implementation(arrays, (0,)))

    arrays = make_integer_arrays((2, 512, 512))
    expected = [np.broadcast_to(2 * x.sum(1, keepdims=True), x.shape) for x in arrays]
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(jax.grad(compute_sum_of_squares)))(arrays), expected
    )


@parametrize_implementation
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("row_count", "spec"), [(256, P("x", "y")), (288, P(("x", "y"))), (268, P(("x", "y")))], ids=str
)
def test_sum_arrays_uses_only_all_reduce_on_several_devices(
    implementation, axis_type, row_count, spec
):
    mesh = Mesh(
        np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=(axis_type, axis_type)
    )
    arrays = make_integer_arrays((row_count, 256))
    sharded = jax.device_put(arrays, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        compiled = jax.jit(implementation, static_argnums=1).lower(sharded, (0,)).compile()
    np.testing.assert_array_equal(compiled(sharded), [x.sum(0, keepdims=True) for x in arrays])
    collectives = re.findall(
        r" (all-\w+(?:-all)?|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    assert set(collectives) == {"all-reduce"}


def test_sum_arrays_does_not_split_axes_sharded_over_abstract_mesh(mock_single_device):
    sharding = NamedSharding(jax.sharding.AbstractMesh((64,), ("x",)), P("x"))
    array = jax.ShapeDtypeStruct((256, 256), jnp.float32, sharding=sharding)
    for implementation in reductions.sum_arrays_on_cpu, reductions.sum_arrays_on_gpu:
        assert "reshape" not in str(
            jax.jit(implementation, static_argnums=1).trace([array], (0,)).jaxpr
        )


def test_with_projection_matches_reference_with_gpu_reduction(mock_single_device, monkeypatch):
    monkeypatch.setattr(projection, "sum_arrays", reductions.sum_arrays_on_gpu)
    param, noise, direction = np.random.default_rng(0).normal(size=(3, 256, 320))
    transform = fracax.with_projection(optax.stateless(lambda *_: jnp.float32(direction + param).T))
    for view in "channel", "tensor", "neither":
        grad = make_gradient_for_view(view, param, noise)
        expected, reference_view = compute_reference_projection(direction + param, param, grad)
        assert reference_view == view
        np.testing.assert_allclose(
            compute_first_update(transform, grad.T, param.T).T, expected, atol=5e-6
        )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend")
def test_sum_arrays_reuses_one_buffer_per_leaf(mock_single_device):
    optimizer, params = fracax.fadamp(0.1, nu=0.7), [jnp.ones((512, 512))] * 2
    step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    memory = step.lower(params, optimizer.init(params), params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.2 * 2 * params[0].nbytes


@pytest.mark.parametrize("term_count", [1, 12, 13, 17])
def test_compute_weighted_sum_matches_tensordot(put_on_devices, term_count):
    weights, stack = (
        np.float32(RNG.normal(size=term_count)),
        np.float16(RNG.normal(size=(term_count, 8, 3))),
    )
    actual = jax.jit(compute_weighted_sum)(weights, put_on_devices(stack, axis=1))
    assert actual.dtype == jnp.float32
    np.testing.assert_allclose(actual, np.tensordot(weights, np.float64(stack), 1), atol=3e-6)
