"""Time of `update` plus `apply_updates`, against Optax, hand-written JAX and PyTorch."""

import functools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import fracax
from tests.benchmarks import param_trees, timing
from tests.benchmarks.speed.torch_baseline import TorchBaseline
from tests.helpers import FRACTIONAL_OPTIMIZERS, apply_step, compute_reference_factor

LEARNING_RATE = 1e-3
MAX_GRAD_NORM = 100
CHECKED_LEAF_COUNT = 20
VARIANTS = [
    "nu=1.6",
    "scheduled",
    "injected",
    "bfloat16",
    "not donated",
    "clipped",
    "eager",
    "512-bit",
]


class BenchmarkCase(NamedTuple):
    """One table row. The field names are its first column headings."""

    optimizer: str
    tree: str
    variant: str = ""


def make_handwritten_caputo(nu):
    """Returns Caputo scaling written directly with `**`. `nu` is a scalar or a schedule."""

    def scale_updates(updates, params, nu):
        gamma = math.gamma(2 - nu) if isinstance(nu, float) else jax.scipy.special.gamma(2 - nu)

        def scale_leaf(grad, param):
            return (grad * (jnp.abs(param) + 1e-3) ** (1 - nu) / gamma).astype(grad.dtype)

        return jax.tree.map(scale_leaf, updates, params)

    if not callable(nu):
        return optax.stateless(functools.partial(scale_updates, nu=nu))

    def init_fn(params):
        return jnp.zeros((), jnp.int32)

    def update_fn(updates, count, params):
        return scale_updates(updates, params, nu(count)), count + 1

    return optax.GradientTransformation(init_fn, update_fn)


def make_optimizers(case, nu, optimizer_kwargs):
    """Returns the "fracax" optimizer, its "base" optimizer and a "handwritten" equivalent."""
    base_factory, _ = FRACTIONAL_OPTIMIZERS[case.optimizer]
    if case.optimizer == "frmsprop":
        optimizer_kwargs = {**optimizer_kwargs, "eps_in_sqrt": False}  # Matches PyTorch.

    def make_fracax_optimizer(learning_rate, nu):
        return getattr(fracax, case.optimizer)(learning_rate, nu=nu, **optimizer_kwargs)

    def make_base_optimizer(learning_rate, nu):
        return base_factory(learning_rate, **optimizer_kwargs)

    def make_handwritten_optimizer(learning_rate, nu):
        caputo, base_optimizer = make_handwritten_caputo(nu), make_base_optimizer(learning_rate, nu)
        if case.optimizer == "frprop":  # Scales the update instead of the gradient.
            return optax.chain(base_optimizer, caputo)
        return optax.chain(caputo, base_optimizer)

    factories = {
        "fracax": make_fracax_optimizer,
        "base": make_base_optimizer,
        "handwritten": make_handwritten_optimizer,
    }
    if case.variant == "scheduled":
        nu = optax.linear_schedule(nu, 0.9, 10_000)
    optimizers = {}
    for name, factory in factories.items():
        if case.variant == "injected":
            factory = optax.inject_hyperparams(factory)
        optimizer = factory(LEARNING_RATE, nu)
        if case.variant == "clipped":
            optimizer = optax.chain(optax.clip_by_global_norm(MAX_GRAD_NORM), optimizer)
        optimizers[name] = optimizer
    return optimizers


class StepRunner:
    """Holds a copy of `params` and an optimizer state. Each call runs one step and blocks.

    Attributes:
        compile_seconds: The minimum time of up to three compilations. NaN in eager mode.
        temporary_bytes: The temporary memory of the compiled step. NaN in eager mode.
    """

    def __init__(self, optimizer, params, grads, variant=""):
        self.params = jax.tree.map(lambda leaf: jnp.array(leaf, copy=True), params)
        self.grads = grads
        self.opt_state = optimizer.init(self.params)
        self.step_fn = functools.partial(apply_step, optimizer)
        self.compile_seconds = self.temporary_bytes = math.nan
        if variant != "eager":
            self._compile_step(variant)

    def _compile_step(self, variant):
        donate_argnums = () if variant == "not donated" else (0, 1)
        compiler_options = {"xla_cpu_prefer_vector_width": 512} if variant == "512-bit" else None
        jitted_step = jax.jit(self.step_fn, donate_argnums=donate_argnums)
        durations = []
        while len(durations) < 3 and sum(durations) < 5:
            jax.clear_caches()
            start_time = time.perf_counter()
            lowered_step = jitted_step.lower(self.params, self.opt_state, self.grads)
            self.step_fn = lowered_step.compile(compiler_options)
            durations.append(time.perf_counter() - start_time)
        self.compile_seconds = min(durations)
        self.temporary_bytes = self.step_fn.memory_analysis().temp_size_in_bytes

    def __call__(self):
        outputs = self.step_fn(self.params, self.opt_state, self.grads)
        self.params, self.opt_state = jax.block_until_ready(outputs)


def assert_params_close(initial_leaves, final_leaves, dtype):
    """Asserts that each baseline in the dict `final_leaves` matches the entry "fracax".

    The tolerance is 0.1% of the update's norm, plus the rounding error of parameters of `dtype`.
    Only the first `CHECKED_LEAF_COUNT` leaves are compared.
    """
    machine_epsilon = float(jnp.finfo(dtype).eps)
    for name, baseline_leaves in final_leaves.items():
        if name == "fracax":
            continue
        triples = list(zip(final_leaves["fracax"], baseline_leaves, initial_leaves, strict=True))
        for index, triple in enumerate(triples[:CHECKED_LEAF_COUNT]):
            actual, expected, initial = (np.asarray(leaf, np.float32) for leaf in triple)
            update_norm = np.linalg.norm(actual - initial)
            tolerance = 1e-3 * update_norm + machine_epsilon * np.linalg.norm(initial)
            error = np.linalg.norm(actual - expected)
            assert error <= tolerance, (
                f"Leaf {index} of the baseline {name!r} differs from fracax by {error:.3g}; "
                f"the tolerance is {tolerance:.3g}."
            )


def check_first_step(case, nu, dtype, params, runners, torch_baseline):
    """Runs one step of every implementation, and asserts that the fractional ones agree."""
    for runner in runners.values():
        runner()
    initial_leaves = jax.tree.leaves(params)[:CHECKED_LEAF_COUNT]
    final_leaves = {
        name: jax.tree.leaves(runners[name].params)[:CHECKED_LEAF_COUNT]
        for name in ("fracax", "handwritten")
    }
    final_leaves["torch"] = torch_baseline.run_first_step()[:CHECKED_LEAF_COUNT]
    if case.optimizer == "frprop":
        # The PyTorch baseline scales the gradient, which is cheaper than scaling the update but
        # has no effect on Rprop. Scale its update here, outside the timed code.
        leaf_pairs = zip(jax.device_get(initial_leaves), final_leaves["torch"], strict=True)
        final_leaves["torch"] = [
            initial + (final - initial) * compute_reference_factor(initial, nu)
            for initial, final in leaf_pairs
        ]
    assert_params_close(initial_leaves, final_leaves, dtype)


def measure_case(case, round_count):
    nu = 1.6 if case.variant == "nu=1.6" else 0.7
    dtype = "bfloat16" if case.variant == "bfloat16" else "float32"
    max_grad_norm = MAX_GRAD_NORM if case.variant == "clipped" else None
    optimizer_kwargs = {"momentum": 0.9} if case.optimizer == "fsgdp" else {}
    if case.optimizer in ("fadamp", "fsgdp"):
        # delta=1e6 projects every eligible leaf, and delta=0 projects none.
        optimizer_kwargs["delta"] = 1e6 if case.variant == "projected" else 0.0

    params, grads = param_trees.sample_params_and_grads(case.tree)
    torch_baseline = TorchBaseline(
        case.optimizer, params, grads, dtype, nu, LEARNING_RATE, max_grad_norm, **optimizer_kwargs
    )
    params, grads = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), (params, grads))
    runners = {
        name: StepRunner(optimizer, params, grads, case.variant)
        for name, optimizer in make_optimizers(case, nu, optimizer_kwargs).items()
    }
    check_first_step(case, nu, dtype, params, runners, torch_baseline)
    return {**case._asdict(), **measure_runners(runners, torch_baseline, round_count)}


def measure_runners(runners, torch_baseline, round_count):
    """Times the JAX `runners` and `torch_baseline`, and returns a dict of table columns.

    PyTorch's step time is that of its fastest gradient transform plus its fastest optimizer step.
    """

    def reset_torch_grads(name):
        if name in torch_baseline.transform_fns:
            torch_baseline.reset_grads()

    functions = runners | torch_baseline.make_blocking_fns()
    times_ms = timing.time_interleaved(functions, round_count, reset_torch_grads)

    fastest_torch_names = [
        min(implementations, key=lambda name: np.median(times_ms[name]))
        for implementations in (torch_baseline.transform_fns, torch_baseline.step_fns)
    ]
    torch_ms = sum(times_ms[name] for name in fastest_torch_names)
    fracax_ms = times_ms["fracax"]
    relative_time = timing.compute_median_ratio(fracax_ms, times_ms["base"])
    handwritten_speedup = timing.compute_median_ratio(times_ms["handwritten"], fracax_ms)

    fracax_runner, base_runner = runners["fracax"], runners["base"]
    relative_compile_time = fracax_runner.compile_seconds / base_runner.compile_seconds
    extra_temporary_bytes = fracax_runner.temporary_bytes - base_runner.temporary_bytes
    param_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(fracax_runner.params))
    return {
        "step time (ms)": timing.format_times(fracax_ms),
        "time relative to the base optimizer": relative_time,
        "speed-up over hand-written JAX": handwritten_speedup,
        "speed-up over PyTorch": timing.compute_median_ratio(torch_ms, fracax_ms),
        "compile time relative to the base optimizer": relative_compile_time,
        "extra temporary memory (× parameter size)": extra_temporary_bytes / param_bytes,
        "fastest PyTorch implementation": " + ".join(fastest_torch_names),
    }


def measure_step_times(cases, round_count):
    return pd.DataFrame([measure_case(case, round_count) for case in cases])
