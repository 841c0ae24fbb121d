"""The fusion hints preserve values, and are lowered only where they apply."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fracax
from fracax._kernels.fusion_hints import (
    fuse_copy,
    multiply_in_fusible_order,
    select_bit_exact,
    serialize_leaves,
)
from tests.helpers import get_bytes

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_fuse_copy_is_bit_exact(put_on_devices, dtype):
    source, fused_output = np.array([[1.5, -0.0, np.inf, 3], [np.nan, 1, 2, 0]]).astype(dtype)
    assert get_bytes(
        fuse_copy(put_on_devices(source), put_on_devices(fused_output), 0)
    ) == get_bytes(source)


@pytest.mark.parametrize("is_output", [False, True])
def test_multiply_in_fusible_order_matches_product(put_on_devices, is_output):
    x, y = np.float32(RNG.normal(size=(2, 4, 1023)))
    actual = jax.jit(multiply_in_fusible_order, static_argnums=3)(
        0.3, put_on_devices(x), put_on_devices(y), is_output
    )
    np.testing.assert_allclose(actual, 0.3 * x * y, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_select_bit_exact_preserves_special_values(put_on_devices, dtype):
    on_true, on_false = np.array([[1e-40, -0.0, np.nan, 1], [2, np.inf, -1e-39, 0]]).astype(dtype)
    for predicate in True, False:
        assert get_bytes(
            jax.jit(select_bit_exact)(predicate, put_on_devices(on_true), put_on_devices(on_false))
        ) == get_bytes(on_true if predicate else on_false)


def test_serialize_leaves_is_bit_exact(put_on_devices):
    x = np.float32(RNG.normal(size=(512, 512)))
    tree = [put_on_devices(x), None, put_on_devices(x[:4]), put_on_devices(-x)]
    assert list(map(get_bytes, jax.tree.leaves(jax.jit(serialize_leaves)(tree)))) == [
        get_bytes(x),
        get_bytes(x[:4]),
        get_bytes(-x),
    ]


def list_lowered_operations(optimizer, platform):
    """Returns the (name, result shape) of each StableHLO operation in the lowered update."""
    param = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    traced = jax.jit(optimizer.update).trace(param, jax.eval_shape(optimizer.init, param), param)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"stablehlo\.(\w+).*tensor<((?:\d+x)*)\w+>$", text, re.MULTILINE)


@pytest.mark.parametrize("nesterov", [False, True])
def test_recompute_direction_matches_eager_update(mock_single_device, nesterov):
    optimizer = fracax.adamp(0.1, nesterov=nesterov, delta=1e6)
    param, *grads = np.float32(np.random.default_rng(0).integers(-9, 10, (3, 6, 4)))
    _, state = optimizer.update(grads[0], optimizer.init(param), param)
    arguments, jitted_update = (grads[1], state, param), jax.jit(optimizer.update)
    assert list_lowered_operations(optimizer, "cpu").count(("sqrt", "256x256x")) == 2
    chex.assert_trees_all_close(jitted_update(*arguments), optimizer.update(*arguments), atol=1e-6)


def test_recompute_direction_is_disabled_on_several_devices():
    assert list_lowered_operations(fracax.adamp(0.1), "cpu").count(("sqrt", "256x256x")) == 1


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_cpu_kernels_are_not_lowered_for_accelerators(mock_single_device, platform):
    operations = list_lowered_operations(fracax.adamp(0.1), platform)
    assert operations.count(("sqrt", "256x256x")) == 1
    assert ("slice", "1x32x256x") not in operations
    assert ("slice", "1x32x256x") in list_lowered_operations(fracax.adamp(0.1), "cpu")
    gpu_kernel_operations = {"concatenate", "optimization_barrier", "reshape", "slice"}
    assert gpu_kernel_operations & {name for name, _ in operations} == (
        gpu_kernel_operations if platform == "cuda" else set()
    )
