"""The behaviour that all optimizers share."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fracax
from tests.helpers import (
    BASE_OPTIMIZERS,
    FRACTIONAL_OPTIMIZERS,
    NAMED_OPTIMIZER_KWARGS,
    OPTIMIZER_KWARGS,
    apply_step,
    build_optimizer,
    compute_first_update,
    compute_reference_factor,
    get_16_bit_kwargs,
    get_factory,
    make_random_grads,
    make_random_params,
    parametrize_all_optimizers,
    parametrize_fractional_optimizers,
    parametrize_named_optimizers,
    parametrize_optimizers_with_base,
    train_eagerly,
    train_jitted,
)

PARAMS = make_random_params(0)
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=2e-5, atol=1e-6)


@functools.cache
def get_trained_params(name):
    return train_jitted(build_optimizer(name), PARAMS)[0]


@functools.cache
def get_order_one_params(name):
    return train_jitted(build_optimizer(name, nu=1), PARAMS)[0]


def test_optimizer_table_lists_every_public_optimizer():
    functions = (getattr(fracax, name) for name in fracax.__all__)
    optimizer_names = {
        function.__name__
        for function in functions
        if "learning_rate" in inspect.signature(function).parameters
    }
    assert optimizer_names == set(NAMED_OPTIMIZER_KWARGS)


@parametrize_fractional_optimizers
def test_fractional_signature_extends_base_signature(name):
    def describe_parameters(function):
        return [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(function).parameters.values()
        ]

    keyword_only, required = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    (_, kind, _), *base_parameters = describe_parameters(FRACTIONAL_OPTIMIZERS[name][0])
    assert describe_parameters(getattr(fracax, name)) == [
        ("learning_rate", kind, required),
        *base_parameters,
        ("nu", keyword_only, required),
        ("caputo_eps", keyword_only, 1e-3),
        ("caputo_mask", keyword_only, None),
    ]


@parametrize_fractional_optimizers
def test_fractional_optimizer_forwards_every_argument_to_base(name, monkeypatch):
    base = FRACTIONAL_OPTIMIZERS[name][0]
    signature, received = inspect.signature(base), {}

    def record_arguments(*args, **kwargs):
        received.update(signature.bind(*args, **kwargs).arguments)
        return optax.identity()

    base_module = optax if base.__module__.startswith("optax") else inspect.getmodule(fracax.fsgd)
    monkeypatch.setattr(base_module, base.__name__, record_arguments)
    arguments = {
        key: [index] if "mask" in key else float(index)
        for index, key in enumerate(signature.parameters)
    }
    getattr(fracax, name)(**arguments, nu=1)
    assert received == arguments


@parametrize_optimizers_with_base
def test_optimizer_equals_base_at_order_one(name):
    base, kwargs = BASE_OPTIMIZERS[name]
    chex.assert_trees_all_equal(
        get_order_one_params(name), train_jitted(base(0.01, **kwargs), PARAMS)[0]
    )


@parametrize_optimizers_with_base
def test_optimizer_equals_base_at_traced_order_one(name):
    # Outside jit, since XLA may round two different programs differently.
    base, kwargs = BASE_OPTIMIZERS[name]
    optimizers = build_optimizer(name, nu=jnp.float32(1)), base(0.01, **kwargs)
    chex.assert_trees_all_equal(*(train_eagerly(optimizer, PARAMS) for optimizer in optimizers))


@parametrize_optimizers_with_base
def test_valid_order_schedule_does_not_trigger_debug_nans(name):
    optimizer = build_optimizer(name, nu=optax.linear_schedule(0, 1, 1))
    with jax.disable_jit(), jax.debug_nans(True):
        chex.assert_tree_all_finite(train_eagerly(optimizer, PARAMS, steps=2))


@parametrize_optimizers_with_base
def test_caputo_mask_trains_excluded_leaves_at_order_one(name):
    masked_params, _ = train_jitted(
        build_optimizer(name, caputo_mask={"kernel": True, "bias": False}), PARAMS
    )
    assert_trees_close(masked_params["kernel"], get_trained_params(name)["kernel"])
    assert_trees_close(masked_params["bias"], get_order_one_params(name)["bias"])


@parametrize_optimizers_with_base
def test_vmap_over_nu_matches_unbatched_training(name):
    results = jax.vmap(lambda nu: train_jitted(build_optimizer(name, nu=nu), PARAMS)[0])(
        jnp.array([1.4, 0.7])
    )
    assert_trees_close(jax.tree.map(lambda x: x[1], results), get_trained_params(name))
    assert not np.allclose(*results["kernel"], rtol=1e-5)


@parametrize_all_optimizers
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_update_traces_once_and_preserves_dtypes(name, dtype):
    optimizer, params, traces = (
        build_optimizer(name, **get_16_bit_kwargs(name)),
        make_random_params(0, dtype),
        [],
    )

    @jax.jit
    def update_fn(grads, state):
        traces.append(1)
        return optimizer.update(grads, state, params, loss=1.0)

    state = initial_state = optimizer.init(params)
    for index in range(3):
        updates, state = update_fn(make_random_grads(params, index), state)
    assert len(traces) == 1
    chex.assert_trees_all_equal_shapes_and_dtypes(state, initial_state)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    chex.assert_tree_all_finite(updates)


@parametrize_all_optimizers
def test_update_keeps_float32_under_x64_and_strict_promotion(
    name, enable_x64, enable_strict_promotion
):
    params = make_random_params(0, kernel_shape=(64, 64))
    # Optax's own bias correction raises a float to an int32 power.
    if "adam" in name or name == "pruned":
        with jax.numpy_dtype_promotion("standard"):
            updates = compute_first_update(build_optimizer(name), params, params)
    else:
        updates = compute_first_update(build_optimizer(name), params, params)
    chex.assert_trees_all_equal_dtypes(updates, params)


@parametrize_all_optimizers
def test_scan_and_eager_training_match_jit(name):
    optimizer = build_optimizer(name)
    grads = [make_random_grads(PARAMS, index) for index in range(3)]
    eager_carry = initial_carry = PARAMS, optimizer.init(PARAMS)
    for step_grads in grads:
        eager_carry = apply_step(optimizer, *eager_carry, step_grads)
    stacked_grads = jax.tree.map(lambda *xs: jnp.stack(xs), *grads)
    scan_carry, _ = jax.lax.scan(
        lambda carry, g: (apply_step(optimizer, *carry, g), 0), initial_carry, stacked_grads
    )
    assert_trees_close(scan_carry[0], eager_carry[0], get_trained_params(name))


@parametrize_all_optimizers
def test_inject_hyperparams_preserves_training_result(name):
    injected = optax.inject_hyperparams(get_factory(name))(0.01, **OPTIMIZER_KWARGS[name])
    assert_trees_close(train_jitted(injected, PARAMS)[0], get_trained_params(name))


@parametrize_all_optimizers
def test_inject_hyperparams_preserves_initial_state(name):
    injected = optax.inject_hyperparams(get_factory(name))(0.01, **OPTIMIZER_KWARGS[name])
    expected, actual = build_optimizer(name).init(PARAMS), injected.init(PARAMS).inner_state
    chex.assert_trees_all_equal_shapes_and_dtypes(expected, actual)
    assert_trees_close(expected, actual)


@parametrize_all_optimizers
def test_eager_update_does_not_recompile(name, caplog):
    optimizer = build_optimizer(name)
    train_eagerly(optimizer, PARAMS)
    with jax.log_compiles():
        train_eagerly(optimizer, PARAMS)
    assert "Compiling" not in caplog.text


@parametrize_all_optimizers
def test_update_accepts_params_loaded_after_init(name):
    optimizer = build_optimizer(name)
    for placeholder in make_random_params(1), jax.eval_shape(lambda: PARAMS):
        assert_trees_close(
            train_jitted(optimizer, PARAMS, state=optimizer.init(placeholder))[0],
            get_trained_params(name),
        )


def get_float16_eps_kwargs(name):
    """Optax rejects an eps that float16 would round to zero."""
    return {"eps": 1e-3} if "eps" in inspect.signature(get_factory(name)).parameters else {}


@parametrize_all_optimizers
@pytest.mark.parametrize("magnitude", [1e-8, 1e5])
def test_update_keeps_float32_gradient_range_with_float16_params(name, magnitude):
    optimizer = build_optimizer(name, **get_16_bit_kwargs(name), **get_float16_eps_kwargs(name))
    float16_params = make_random_params(0, jnp.float16)
    grads = optax.tree.scale(magnitude, make_random_grads(PARAMS, 0))
    expected = compute_first_update(optimizer, grads, optax.tree.cast(float16_params, jnp.float32))
    actual = optax.tree.cast(compute_first_update(optimizer, grads, float16_params), jnp.float32)
    chex.assert_trees_all_close(actual, expected, rtol=0.01, atol=0)


@parametrize_optimizers_with_base
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_update_changes_or_rejects_16_bit_params_at_order_zero(name, dtype):
    eps_kwargs = {} if name == "filtered" else {"caputo_eps": 1e-3}
    optimizer = build_optimizer(name, 0.05, nu=0, **eps_kwargs, **get_float16_eps_kwargs(name))
    params = make_random_params(0, dtype)
    if name.startswith("from_"):
        with pytest.raises(
            ValueError, match=r"requires float32 parameters, but params has b?float16"
        ):
            compute_first_update(optimizer, params, params)
    else:
        updated_params, _ = apply_step(optimizer, params, optimizer.init(params), params)
        assert (updated_params["kernel"] != params["kernel"]).mean() > 0.5


@parametrize_fractional_optimizers
def test_fractional_depends_on_nu_or_rejects_rprop(name):
    base, kwargs = FRACTIONAL_OPTIMIZERS[name]
    low_order_optimizer, high_order_optimizer = (
        fracax.fractional(base(0.01, **kwargs), nu) for nu in (0, 1.9)
    )
    if name == "frprop":
        for optimizer in (
            low_order_optimizer,
            fracax.fractional(optax.chain(optax.clip(1), optax.rprop(0.1)), 0),
        ):
            with pytest.raises(ValueError, match=r"Use fracax\.frprop"):
                optimizer.init(PARAMS)
    else:
        assert not np.allclose(
            *(
                train_eagerly(optimizer, PARAMS)["kernel"]
                for optimizer in (low_order_optimizer, high_order_optimizer)
            )
        )


@pytest.mark.parametrize("terminal", ["zero", "initial", "previous"])
def test_fractional_commutes_with_multi_steps_or_rejects_it(terminal):
    make_fractional = functools.partial(fracax.fractional, nu=1.5, terminal=terminal)
    accumulating_inner, accumulating_outer = (
        make_fractional(optax.MultiSteps(optax.sgd(0.1), 2)),
        optax.MultiSteps(make_fractional(optax.sgd(0.1)), 2),
    )
    if terminal == "previous":
        for optimizer in (
            accumulating_inner,
            make_fractional(optax.chain(optax.sgd(0.1), optax.apply_every(2))),
        ):
            with pytest.raises(ValueError, match=r"Reverse the nesting: optax\.MultiSteps\(fracax"):
                optimizer.init(PARAMS)
    else:
        assert_trees_close(
            *(
                train_jitted(optimizer, PARAMS, steps=4)[0]
                for optimizer in (accumulating_inner, accumulating_outer)
            )
        )


@parametrize_optimizers_with_base
def test_injected_integer_nu_can_be_replaced_with_float(name):
    injected = optax.inject_hyperparams(get_factory(name))(
        0.01, **OPTIMIZER_KWARGS[name] | {"nu": 1}
    )
    assert_trees_close(train_jitted(injected, PARAMS)[0], get_order_one_params(name))
    state = injected.init(PARAMS)
    state.hyperparams["nu"] = jnp.float32(0.7)
    assert_trees_close(train_jitted(injected, PARAMS, state=state)[0], get_trained_params(name))


@parametrize_all_optimizers
def test_masked_and_partition_train_only_selected_leaves(name):
    masked_params, _ = train_jitted(
        optax.masked(build_optimizer(name), {"kernel": True, "bias": False}), PARAMS
    )
    assert_trees_close(masked_params["kernel"], get_trained_params(name)["kernel"])
    transforms = {"on": build_optimizer(name), "off": optax.set_to_zero()}
    partitioned_params, _ = train_jitted(
        optax.partition(transforms, {"kernel": "on", "bias": "off"}), PARAMS
    )
    assert_trees_close(
        partitioned_params, {"kernel": get_trained_params(name)["kernel"], "bias": PARAMS["bias"]}
    )


@parametrize_all_optimizers
def test_multi_steps_matches_update_on_mean_gradient(name):
    mean_grads = jax.tree.map(
        lambda a, b: (a + b) / 2, make_random_grads(PARAMS, 0), make_random_grads(PARAMS, 1)
    )
    expected = optax.apply_updates(
        PARAMS, compute_first_update(build_optimizer(name), mean_grads, PARAMS)
    )
    assert_trees_close(
        train_jitted(optax.MultiSteps(build_optimizer(name), 2), PARAMS, steps=2)[0], expected
    )


@parametrize_all_optimizers
def test_map_params_visits_every_non_scalar_state_leaf(name):
    optimizer = build_optimizer(name)
    labelled_state = optax.tree.map_params(optimizer, lambda _: "weight", optimizer.init(PARAMS))
    leaves = jax.tree.leaves(labelled_state)
    assert any(isinstance(leaf, str) for leaf in leaves)
    assert all(isinstance(leaf, str) or leaf.shape == () for leaf in leaves)


@parametrize_named_optimizers
@pytest.mark.parametrize("learning_rate", [None, -0.1, np.nan, [0.1]], ids=str)
def test_optimizer_rejects_invalid_learning_rate(name, learning_rate):
    with pytest.raises(ValueError, match=r"^learning_rate"):
        build_optimizer(name, learning_rate)


@parametrize_fractional_optimizers
def test_invalid_caputo_eps_error_names_the_argument(name):
    with pytest.raises(ValueError, match=r"^caputo_eps=0"):
        build_optimizer(name, caputo_eps=0)


@parametrize_all_optimizers
def test_update_rejects_gradient_shape_mismatch(name):
    with pytest.raises(ValueError, match=r"updates\['kernel'\] has shape \(4,\)"):
        compute_first_update(build_optimizer(name), {**PARAMS, "kernel": PARAMS["bias"]}, PARAMS)


parametrize_mask_arguments = pytest.mark.parametrize(
    ("name", "argument"),
    [
        (name, argument)
        for name in NAMED_OPTIMIZER_KWARGS
        for argument in inspect.signature(get_factory(name)).parameters
        if "mask" in argument
    ],
)


def make_matrix_mask(tree):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)


@parametrize_mask_arguments
def test_init_rejects_mask_structure_mismatch(name, argument):
    with pytest.raises(ValueError, match=rf"^{argument}={{'weight': True}} does not match params"):
        build_optimizer(name, **{argument: {"weight": True}}).init(PARAMS)
    with pytest.raises(ValueError, match=rf"^{argument}=<function .* does not match params"):
        build_optimizer(name, **{argument: lambda path, leaf: True}).init(PARAMS)


@parametrize_mask_arguments
@pytest.mark.parametrize("leaf_type", [bool, int, np.asarray])
def test_init_rejects_injected_mask_function(name, argument, leaf_type):
    arguments = NAMED_OPTIMIZER_KWARGS[name] | {
        argument: lambda tree: jax.tree.map(leaf_type, make_matrix_mask(tree))
    }
    with pytest.raises(ValueError, match=f"^{argument}=.*static_args='{argument}'"):
        optax.inject_hyperparams(get_factory(name))(0.01, **arguments).init(PARAMS)


@pytest.mark.parametrize(
    ("name", "argument"),
    [("fsgdp", "caputo_mask"), ("fadamw", "mask"), ("fadadelta", "weight_decay_mask")],
)
def test_inject_hyperparams_accepts_static_mask_function(name, argument):
    arguments = NAMED_OPTIMIZER_KWARGS[name] | {argument: make_matrix_mask, "weight_decay": 0.1}
    injected = optax.inject_hyperparams(get_factory(name), static_args=argument)(0.01, **arguments)
    assert_trees_close(
        train_eagerly(injected, PARAMS), train_eagerly(build_optimizer(name, **arguments), PARAMS)
    )


def test_fractional_mask_error_names_the_argument():
    with pytest.raises(ValueError, match=r"^mask=False is a single value"):
        fracax.fractional(optax.sgd(0.1), 0.5, mask=False)
    with pytest.raises(ValueError, match=r"^mask=\[True\] does not match"):
        fracax.fractional(optax.sgd(0.1), 0.5, mask=[True]).init(PARAMS)


def test_range_error_suggests_hyperparam_dtype_for_rounded_value():
    with pytest.raises(ValueError, match=r"^b2=1.*hyperparam_dtype"):
        optax.inject_hyperparams(fracax.adamp)(0.01).init(jnp.ones(2, jnp.bfloat16))


def test_fadadelta_first_update_is_nonzero_for_huge_gradient():
    # The first update of Adadelta has size sqrt(eps / (1 - rho)), however large the gradient.
    update = compute_first_update(fracax.fadadelta(1.0, nu=0.7), jnp.float32(1e19), 1.0)
    assert update == pytest.approx(-(1e-5**0.5), rel=1e-4)


def test_fractional_accepts_any_transformation_and_rejects_factory():
    grads = make_random_grads(PARAMS, 0)
    updates = compute_first_update(fracax.fractional(optax.scale(3.0), 1.2, 0.1), grads, PARAMS)
    assert_trees_close(
        updates,
        {key: 3 * grads[key] * compute_reference_factor(PARAMS[key], 1.2, 0.1) for key in PARAMS},
    )
    assert not compute_first_update(
        fracax.fractional(optax.MultiSteps(optax.sgd(1), 2), 0.5), 1.0, 1.0
    )
    with pytest.raises(ValueError, match="optimizer must be an Optax transformation"):
        fracax.fractional(optax.adam, 0.5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend")
# Optax's own Adadelta stores two temporaries. For the other two, see the next test.
@pytest.mark.parametrize(
    "name",
    [name for name in OPTIMIZER_KWARGS if name not in ("fadadelta", "from_previous", "pruned")],
)
@pytest.mark.parametrize("scheduled", [False, True])
def test_step_allocates_no_parameter_sized_temporary(mock_single_device, name, scheduled):
    schedule_kwargs = (
        {"nu": optax.linear_schedule(0.7, 0.9, 10)} if scheduled and name in BASE_OPTIMIZERS else {}
    )
    optimizer, params = build_optimizer(name, **schedule_kwargs), jnp.ones((512, 512))
    step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    memory = step.lower(params, optimizer.init(params), params).compile().memory_analysis()
    has_projection = name.endswith(("adamp", "sgdp"))
    assert memory.temp_size_in_bytes < params.nbytes * (0.6 if has_projection else 0.01)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes XLA's CPU backend")
@pytest.mark.parametrize("name", ["from_previous", "pruned"])
def test_step_reuses_one_temporary_across_leaves(mock_single_device, name):
    optimizer, params = build_optimizer(name), [jnp.ones((512, 512))] * 8
    if name == "from_previous":  # With momentum it needs no temporary, so use plain SGD.
        if jax.__version_info__ < (0, 12):
            pytest.skip("XLA in JAX 0.11 allocates a temporary for each leaf, in any order")
        optimizer = fracax.fractional(optax.sgd(0.1), 0.7, terminal="previous")
    step = jax.jit(functools.partial(apply_step, optimizer), donate_argnums=(0, 1))
    memory = step.lower(params, optimizer.init(params), params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.6 * 8 * params[0].nbytes
