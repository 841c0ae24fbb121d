"""Every optimizer, combined with Flax, Equinox and Optax components."""

import functools
import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax import export

import fracax
from tests.helpers import (
    BASE_OPTIMIZERS,
    CHAIN_FACTORIES,
    apply_step,
    build_optimizer,
    compute_first_update,
    compute_reference_factor,
    get_16_bit_kwargs,
    make_random_grads,
    make_random_params,
    parametrize_all_optimizers,
    train_jitted,
)

PARAMS = make_random_params(0)
INPUTS, TARGETS = (np.random.default_rng(1).normal(size=(16, n)).astype(np.float32) for n in (8, 4))
STEP_COUNT = 4
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-6)


def compute_mse(prediction):
    return ((prediction - TARGETS) ** 2).mean()


def compute_dense_loss(params):
    return compute_mse(INPUTS @ params["kernel"] + params["bias"])


def minimize_loss(optimizer, params, loss_fn=compute_dense_loss, steps=STEP_COUNT):
    step = jax.jit(lambda p, s: apply_step(optimizer, p, s, jax.grad(loss_fn)(p)))
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


@functools.cache
def get_reference_params(name):
    params, _ = minimize_loss(build_optimizer(name), PARAMS)
    assert compute_dense_loss(params) < compute_dense_loss(PARAMS)
    return params


@parametrize_all_optimizers
def test_nnx_optimizer_matches_reference_training(name):
    model = nnx.Linear(8, 4, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    nnx.update(model, PARAMS)
    optimizer = nnx.Optimizer(model, build_optimizer(name), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: compute_mse(model(INPUTS)))(model))

    for _ in range(STEP_COUNT):
        train_step(model, optimizer)
    assert_trees_close(nnx.to_pure_dict(nnx.state(model)), get_reference_params(name))


@parametrize_all_optimizers
def test_linen_train_state_matches_reference_with_partitioned_params(name):
    partitioned_params = {
        **PARAMS,
        "kernel": nn.Partitioned(PARAMS["kernel"], names=(None, "model")),
    }
    state = TrainState.create(
        apply_fn=nn.Dense(4).apply, params=partitioned_params, tx=build_optimizer(name)
    )

    @jax.jit
    def train_step(state):
        grads = jax.grad(lambda p: compute_mse(state.apply_fn({"params": p}, INPUTS)))(state.params)
        return state.apply_gradients(grads=grads)

    for _ in range(STEP_COUNT):
        state = train_step(state)
    assert state.params["kernel"].names == (None, "model")
    assert_trees_close(nn.unbox(state.params), get_reference_params(name))


@parametrize_all_optimizers
def test_equinox_model_with_non_array_leaves_matches_reference(name):
    model = eqx.nn.MLP(8, 4, 1, depth=0, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, model, PARAMS["kernel"].T)
    model = eqx.tree_at(lambda m: m.layers[0].bias, model, PARAMS["bias"])
    optimizer = build_optimizer(name)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def train_step(model, state):
        grads = eqx.filter_grad(lambda model: compute_mse(jax.vmap(model)(INPUTS)))(model)
        updates, state = optimizer.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(STEP_COUNT):
        model, state = train_step(model, state)
    layer = model.layers[0]
    assert_trees_close({"kernel": layer.weight.T, "bias": layer.bias}, get_reference_params(name))


@parametrize_all_optimizers
def test_bfloat16_training_approximates_float32(name):
    optimizer = build_optimizer(name, 0.05, **get_16_bit_kwargs(name))
    initial_params = optax.tree.cast(PARAMS, jnp.bfloat16)
    bfloat16_params, _ = minimize_loss(optimizer, initial_params)
    float32_params, _ = minimize_loss(optimizer, optax.tree.cast(initial_params, jnp.float32))
    chex.assert_trees_all_equal_dtypes(bfloat16_params, initial_params)
    loss_reductions = [
        float(compute_dense_loss(initial_params) - compute_dense_loss(params))
        for params in (bfloat16_params, float32_params)
    ]
    assert loss_reductions[0] == pytest.approx(loss_reductions[1], rel=0.25)


@parametrize_all_optimizers
def test_zero_initialized_lora_adapter_becomes_nonzero(name):
    def compute_loss(adapter):
        return compute_mse(INPUTS @ (PARAMS["kernel"] + adapter["a"] @ adapter["b"]))

    initial_adapter = {
        "a": 0.3 * make_random_params(2, kernel_shape=(8, 2))["kernel"],
        "b": jnp.zeros((2, 4)),
    }
    order_kwargs = {"nu": jnp.float32(1.5)} if name.startswith("f") else {}
    # The docstring of `sparsifying_adam` recommends a higher learning rate.
    learning_rate = 0.05 if name in ("sparsifying_adam", "pruned") else 0.01
    pruning_kwargs = {"steps": 20} if name == "pruned" else {}
    adapter, _ = minimize_loss(
        build_optimizer(name, learning_rate, **order_kwargs, **pruning_kwargs),
        initial_adapter,
        compute_loss,
        steps=20,
    )
    assert np.any(adapter["b"] != 0) if name == "pruned" else np.all(adapter["b"] != 0)
    assert compute_loss(adapter) < 0.99 * compute_loss(initial_adapter)


@parametrize_all_optimizers
def test_chained_clipping_matches_update_on_clipped_gradient(name):
    grads = make_random_grads(PARAMS, 0)
    clipped = optax.tree.scale(0.5 / optax.tree.norm(grads), grads)
    chain = optax.chain(optax.clip_by_global_norm(0.5), build_optimizer(name))
    assert_trees_close(
        compute_first_update(chain, grads, PARAMS),
        compute_first_update(build_optimizer(name), clipped, PARAMS),
    )


@parametrize_all_optimizers
def test_apply_if_finite_skips_nan_gradient(name):
    optimizer = optax.apply_if_finite(build_optimizer(name), 3)
    step = jax.jit(functools.partial(apply_step, optimizer))
    params, state = PARAMS, optimizer.init(PARAMS)
    for grads in (
        make_random_grads(PARAMS, 0),
        optax.tree.full_like(PARAMS, np.nan),
        make_random_grads(PARAMS, 1),
    ):
        params, state = step(params, state, grads)
    assert_trees_close(params, train_jitted(build_optimizer(name), PARAMS, steps=2)[0])


@parametrize_all_optimizers
def test_lookahead_interpolates_slow_params(name):
    optimizer = optax.lookahead(build_optimizer(name), sync_period=STEP_COUNT, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(PARAMS)
    state = optimizer.init(params)
    step = jax.jit(lambda p, s: apply_step(optimizer, p, s, jax.grad(compute_dense_loss)(p.fast)))
    for _ in range(STEP_COUNT):
        params, state = step(params, state)
    assert_trees_close(
        params.slow, jax.tree.map(lambda a, b: (a + b) / 2, PARAMS, get_reference_params(name))
    )


@pytest.mark.parametrize("mask", [None, {"kernel": True, "bias": False}])
def test_inner_lookahead_is_rejected_with_correct_nesting(mask):
    inner = optax.lookahead(optax.sgd(0.1), sync_period=2, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(PARAMS)
    for optimizer in (
        fracax.fractional(inner, 0.5, mask=mask),
        optax.chain(fracax.scale_by_caputo(0.5), inner),
        optax.chain(fracax.scale_by_caputo(0.5, terminal="previous"), inner),
        optax.chain(fracax.scale_by_grunwald_letnikov(0.5), inner),
    ):
        with pytest.raises(ValueError, match=r"Reverse the nesting: optax.lookahead\(fracax"):
            compute_first_update(optimizer, PARAMS, params)


def wrap_in_sam(optimizer, is_opaque):
    adversarial_optimizer = optax.chain(optax.contrib.normalize(), optax.sgd(0.01))
    return optax.contrib.sam(optimizer, adversarial_optimizer, opaque_mode=is_opaque)


def test_inner_opaque_sam_is_rejected_with_correct_nesting():
    opaque_sam = wrap_in_sam(optax.sgd(0.1), is_opaque=True)
    for inner in (
        opaque_sam,
        optax.chain(optax.clip(1), opaque_sam),
        wrap_in_sam(opaque_sam, is_opaque=False),
    ):
        with pytest.raises(ValueError, match=r"Reverse the nesting: optax.contrib.sam\(fracax"):
            fracax.fractional(inner, 0.5).init(PARAMS)


def test_supported_sam_nestings_apply_the_factor():
    param, grad = jnp.full(2, 0.01), jnp.ones(2)
    outer_sam = wrap_in_sam(fracax.fsgd(0.1, nu=0.5), is_opaque=True)
    update, _ = outer_sam.update(grad, outer_sam.init(param), param, grad_fn=lambda *_: 3 * grad)
    np.testing.assert_allclose(update, -0.3 * compute_reference_factor(0.01, 0.5), rtol=1e-5)

    inner_sam = fracax.fractional(wrap_in_sam(optax.sgd(0.1), is_opaque=False), 0.5)
    perturbed_param, state = apply_step(inner_sam, param, inner_sam.init(param), grad)
    result, _ = apply_step(inner_sam, perturbed_param, state, grad)
    np.testing.assert_allclose(
        result, param - 0.1 * compute_reference_factor(perturbed_param, 0.5), rtol=1e-4
    )


@parametrize_all_optimizers
def test_schedule_free_applies_update_and_reduces_loss(name):
    optimizer = optax.contrib.schedule_free(build_optimizer(name), 0.01)
    _, state = minimize_loss(optimizer, PARAMS, steps=1)
    first_update = compute_first_update(
        build_optimizer(name), jax.grad(compute_dense_loss)(PARAMS), PARAMS
    )
    assert_trees_close(state.z, optax.apply_updates(PARAMS, first_update))
    params, state = minimize_loss(optimizer, PARAMS)
    assert compute_dense_loss(
        optax.contrib.schedule_free_eval_params(state, params)
    ) < compute_dense_loss(PARAMS)


CPU_ONLY_OPERATIONS = "callback", "custom_call", "bitcast_convert", "shift_right"


def export_stablehlo(optimizer, dtype, platform):
    params = jax.ShapeDtypeStruct((256, 256), dtype)
    arguments = params, jax.eval_shape(optimizer.init, params), params
    text = export.export(jax.jit(optimizer.update), platforms=[platform])(*arguments).mlir_module()
    # Newer versions of JAX lower lgamma to bit operations on scalars.
    ignored_pattern = r"#loc|.*stablehlo\.(bitcast_convert|shift_right\w+) .* : \(?tensor<[fi]32>"
    return "\n".join(line for line in text.splitlines() if not re.match(ignored_pattern, line))


@parametrize_all_optimizers
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerator_export_contains_no_cpu_kernel(mock_single_device, name, platform):
    text = export_stablehlo(build_optimizer(name), jnp.float32, platform)
    # Pruning ranks the weights by their bits, on every platform.
    for operation in set(CPU_ONLY_OPERATIONS) - (
        {"bitcast_convert"} if name == "pruned" else set()
    ):
        assert operation not in text
    # On a GPU, only the stacked results of `sum_arrays` are sliced.
    sliced_shapes = re.findall(r"stablehlo\.slice .*: \(tensor<(\w+)>", text)
    stacked_sum_shapes = set() if name == "pruned" else {"4x1x256xf32", "5x1x1xf32"}
    # The pruning threshold is two integers, and a scale, for each layer.
    threshold_shapes = {"2x1xi32", "3x1x1xi32"} if name == "pruned" else set()
    assert set(sliced_shapes) - threshold_shapes <= (
        stacked_sum_shapes if platform == "cuda" else set()
    )
    if name in BASE_OPTIMIZERS and name != "filtered":
        assert "stablehlo.power" in text


@pytest.mark.parametrize("name", ["fsgd", "from_previous", "filtered"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerator_export_with_traced_nu_contains_no_cpu_kernel(name, dtype, platform):
    optimizer = build_optimizer(name, nu=optax.linear_schedule(0.5, 1.5, 10))
    if name == "from_previous" and dtype == jnp.bfloat16:
        with pytest.raises(ValueError, match="requires float32 parameters"):
            export_stablehlo(optimizer, dtype, platform)
        return
    text = export_stablehlo(optimizer, dtype, platform)
    for operation in *CPU_ONLY_OPERATIONS, "dot_general", "dynamic_slice", "stablehlo.slice":
        assert operation not in text
    assert ("stablehlo.reduce" if name == "filtered" else "stablehlo.power") in text
    assert "bitcast_convert" in export_stablehlo(optimizer, dtype, "cpu")


@pytest.mark.parametrize("name", ["fadam", "frprop", *CHAIN_FACTORIES])
def test_symbolic_shape_export_matches_eager_training(name):
    optimizer = build_optimizer(name, nu=optax.linear_schedule(0.5, 1.5, 10))

    def apply_two_steps(param):
        updated_param, state = apply_step(optimizer, param, optimizer.init(param), param)
        return apply_step(optimizer, updated_param, state, param)[0]

    symbolic_param = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 4"), jnp.float32)
    program = export.export(jax.jit(apply_two_steps))(symbolic_param)
    assert_trees_close(program.call(PARAMS["kernel"]), apply_two_steps(PARAMS["kernel"]))
