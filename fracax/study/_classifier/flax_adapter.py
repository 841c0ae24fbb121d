"""Converts a Flax model, Linen or NNX, to a pair of pure functions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import errors, linen
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike
from numpy.typing import NDArray

type FlaxModel = linen.Module | Callable[..., Any]
"""A Linen module, or a function from an `nnx.Rngs` to an NNX module."""
type ModelState = Any
"""The PyTree of non-trainable variables, such as batch statistics."""
type _Variables = Mapping[str, Any]

_TRAINING_FLAGS = ("train", "training", "is_train", "is_training")
_EVALUATION_FLAGS = ("deterministic", "use_running_average")


class PureModel(NamedTuple):
    """A model as pure functions.

    Attributes:
        init_fn: `init_fn(key)` returns `(params, model_state)`.
        apply_fn: `apply_fn(params, model_state, inputs, key, is_training)` returns
            `(logits, model_state)`.
    """

    init_fn: Callable[[jax.Array], tuple[optax.Params, ModelState]]
    apply_fn: Callable[..., tuple[jax.Array, ModelState]]


def make_pure_model(model: FlaxModel, sample_inputs: NDArray[Any]) -> PureModel:
    if isinstance(model, linen.Module):
        return _convert_linen_module(model, sample_inputs)
    return _convert_nnx_factory(model)


def _get_mode_flags(accepted_names: Container[str], is_training: bool) -> dict[str, Any]:
    """Returns the value of each training or evaluation flag that is in `accepted_names`."""
    flags = dict.fromkeys(_TRAINING_FLAGS, is_training)
    flags |= dict.fromkeys(_EVALUATION_FLAGS, not is_training)
    return {name: value for name, value in flags.items() if name in accepted_names}


def _get_call_parameters(module: object) -> Collection[str]:
    return inspect.signature(type(module).__call__).parameters.keys() if callable(module) else ()


def _has_mode_flag(module: object) -> bool:
    return bool(_get_mode_flags([*_get_call_parameters(module), *vars(module)], is_training=True))


def _validate_mode_is_settable(model: object, layers: Iterable[object]) -> None:
    """Raises if one of `layers` has a training mode, but `model` has no flag to set it."""
    if _has_mode_flag(model):
        return
    for layer in layers:
        dropout_rate = getattr(layer, "rate", getattr(layer, "dropout_rate", None))
        if dropout_rate != 0 and _has_mode_flag(layer):
            raise ValueError(
                f"model {type(model).__name__} contains a {type(layer).__name__}, whose training "
                "mode cannot be set. Add an argument `train` to the model's __call__, and pass it "
                "to that layer."
            )


def _convert_linen_module(model: linen.Module, sample_inputs: NDArray[Any]) -> PureModel:
    field_names = {field.name for field in dataclasses.fields(model)}
    call_parameters = set(_get_call_parameters(model)) - field_names

    def bind_mode(method_name: str, is_training: bool) -> Callable[..., Any]:
        module = model.clone(**_get_mode_flags(field_names, is_training))
        call_flags = _get_mode_flags(call_parameters, is_training)
        return functools.partial(getattr(module, method_name), **call_flags)

    def apply_training(
        variables: _Variables, inputs: ArrayLike, key: jax.Array, rng_streams: list[str]
    ) -> tuple[jax.Array, _Variables]:
        rngs = {name: jax.random.fold_in(key, index) for index, name in enumerate(rng_streams)}
        mutable = [collection for collection in variables if collection != "params"]
        apply = bind_mode("apply", is_training=True)
        logits, updated_variables = apply(variables, inputs, rngs=rngs, mutable=mutable)
        return logits, updated_variables

    def init_variables(key: jax.Array) -> _Variables:
        variables = dict(bind_mode("init", is_training=False)(key, sample_inputs))
        variables.pop("perturbations", None)  # Their shapes depend on the batch size.
        return variables

    abstract_variables = jax.eval_shape(init_variables, jax.random.key(0))

    def trace_training_step(rng_streams: list[str]) -> Any:
        """Returns the abstract mutable variables after a step on twice the sample's batch size."""
        inputs = np.concatenate([sample_inputs, sample_inputs])

        def update_variables(variables: _Variables) -> _Variables:
            return apply_training(variables, inputs, jax.random.key(0), rng_streams)[1]

        return jax.eval_shape(update_variables, abstract_variables)

    layers, rng_streams = _record_layers_and_rng_streams(
        lambda: trace_training_step(["dropout", "params"])
    )
    # A variable whose shape changes with the step or the batch size was sown, and is not state.
    initial_variables = flatten_dict(abstract_variables)
    state_paths = [
        path
        for path, value in flatten_dict(trace_training_step(rng_streams)).items()
        if path in initial_variables and _get_shapes(initial_variables[path]) == _get_shapes(value)
    ]

    def extract_model_state(variables: _Variables) -> ModelState:
        flat_variables = flatten_dict(variables)
        return unflatten_dict({path: flat_variables[path] for path in state_paths})

    def init_fn(key: jax.Array) -> tuple[optax.Params, ModelState]:
        variables = init_variables(key)
        return variables["params"], extract_model_state(variables)

    def apply_fn(
        params: optax.Params,
        model_state: ModelState,
        inputs: ArrayLike,
        key: jax.Array,
        is_training: bool,
    ) -> tuple[jax.Array, ModelState]:
        variables = {"params": params, **model_state}
        if is_training:
            logits, updated_variables = apply_training(variables, inputs, key, rng_streams)
            return logits, extract_model_state(updated_variables)
        try:
            return bind_mode("apply", is_training=False)(variables, inputs), model_state
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
            raise ValueError(
                f"model {type(model).__name__} draws random numbers or updates statistics in "
                "evaluation mode. Add an argument `train` to its __call__ that disables both."
            ) from error

    _validate_mode_is_settable(model, layers)
    return PureModel(init_fn, apply_fn)


def _record_layers_and_rng_streams(
    run_model: Callable[[], object],
) -> tuple[list[linen.Module], list[str]]:
    """Returns the modules that `run_model` calls, and the RNG streams that they request.

    Linen silently falls back to the "params" stream for a missing one. `nn.scan` rarely splits
    that stream, so every time step would get the same dropout mask.
    """
    layers: list[linen.Module] = []
    rng_streams = ["dropout"]

    def record_rng_request(name: str = "params") -> jax.Array:
        if name != "params" and name not in rng_streams:
            rng_streams.append(name)
        return jax.random.key(0)

    def intercept_call(
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: linen.module.InterceptorContext,
    ) -> Any:
        layers.append(context.module)
        # `context.module` is Linen's bound clone, so the user's module is not modified.
        vars(context.module)["make_rng"] = record_rng_request
        return method(*args, **kwargs)

    with linen.intercept_methods(intercept_call):
        run_model()
    return layers, [*rng_streams, "params"]


def _get_shapes(tree: object) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _convert_nnx_factory(factory: Any) -> PureModel:
    if isinstance(factory, type) and issubclass(factory, linen.Module):
        raise ValueError(f"model is a Linen class. Pass an instance: {factory.__name__}().")
    from flax import nnx  # Imported lazily, because Linen models do not need it.

    if isinstance(factory, nnx.Module) or not callable(factory):
        raise ValueError(
            f"model has type {type(factory).__name__}. Pass a Linen module or, because each seed "
            "needs new parameters, an NNX factory: lambda rngs: Model(rngs=rngs)."
        )

    constructor = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    has_rngs_keyword = "rngs" in inspect.signature(constructor).parameters

    def build_module(rngs: nnx.Rngs) -> Any:
        return factory(rngs=rngs) if has_rngs_keyword else factory(rngs)

    abstract_module = nnx.eval_shape(lambda: build_module(nnx.Rngs(0)))
    graphdef = nnx.graphdef(abstract_module)
    # `train()` and `eval()` set the mode of every layer that stores it as an attribute.
    layers_without_mode_attribute = (
        node
        for _, node in nnx.iter_graph(abstract_module)
        if isinstance(node, nnx.Module) and vars(node).keys().isdisjoint(_EVALUATION_FLAGS)
    )
    _validate_mode_is_settable(abstract_module, layers_without_mode_attribute)

    def init_fn(key: jax.Array) -> tuple[optax.Params, ModelState]:
        params, model_state = nnx.state(build_module(nnx.Rngs(key)), nnx.Param, ...)
        return params, model_state

    def apply_fn(
        params: optax.Params,
        model_state: ModelState,
        inputs: ArrayLike,
        key: jax.Array,
        is_training: bool,
    ) -> tuple[jax.Array, ModelState]:
        module = nnx.merge(graphdef, params, model_state, copy=True)
        if is_training:
            module.train()
        else:
            module.eval()
        call_parameters = _get_call_parameters(module)
        keywords = _get_mode_flags(call_parameters, is_training)
        if "rngs" in call_parameters:
            keywords["rngs"] = nnx.Rngs(key)
        logits = module(inputs, **keywords)
        # Keep only the existing paths: sown variables would grow the state at every step.
        updated_variables = dict(nnx.to_flat_state(nnx.state(module)))
        state_paths = (path for path, _ in nnx.to_flat_state(model_state))
        return logits, nnx.from_flat_state({path: updated_variables[path] for path in state_paths})

    return PureModel(init_fn, apply_fn)
