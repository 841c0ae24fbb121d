"""Step time and compile time of the stored Caputo terminals and the Grünwald-Letnikov filter."""

import functools

import jax
import jax.numpy as jnp
import pandas as pd

from tests.benchmarks import derivative_cases, hlo_analysis, param_trees, timing
from tests.benchmarks.speed import optimizer_steps
from tests.benchmarks.speed.torch_derivatives import TorchDerivativeBaseline


def check_implementations_agree(derivative, base_name, tree_name="mlp-100k", step_count=12):
    """Asserts that fracax, hand-written JAX and every PyTorch kernel reach the same parameters.

    `step_count` exceeds the filter's history, so that the ring buffers wrap around.
    """
    params, grads = param_trees.sample_params_and_grads(tree_name)
    make_baseline = functools.partial(TorchDerivativeBaseline, derivative, base_name, params, grads)
    final_leaves = {
        kernel_name: make_baseline().run_steps(kernel_name, step_count)
        for kernel_name in make_baseline().transform_fns
    }
    params, grads = jax.tree.map(jnp.asarray, (params, grads))
    optimizers = derivative_cases.make_optimizers(derivative, base_name)
    for name in "fracax", "handwritten":
        runner = optimizer_steps.StepRunner(optimizers[name], params, grads, "eager")
        for _ in range(step_count):
            runner()
        final_leaves[name] = jax.tree.leaves(runner.params)
    optimizer_steps.assert_params_close(jax.tree.leaves(params), final_leaves, "float32")


def measure_case(derivative, base_name, tree_name, round_count):
    params, grads = param_trees.sample_params_and_grads(tree_name)
    torch_baseline = TorchDerivativeBaseline(derivative, base_name, params, grads)
    params, grads = jax.tree.map(jnp.asarray, (params, grads))
    runners = {
        name: optimizer_steps.StepRunner(optimizer, params, grads)
        for name, optimizer in derivative_cases.make_optimizers(derivative, base_name).items()
    }
    # Discard a warm-up round, because the first step may take a different branch.
    timing.time_interleaved(runners | torch_baseline.make_blocking_fns(), round_count=1)
    timing_columns = optimizer_steps.measure_runners(runners, torch_baseline, round_count)
    fracax_cost = hlo_analysis.compute_step_cost(runners["fracax"].step_fn, params)
    base_cost = hlo_analysis.compute_step_cost(runners["base"].step_fn, params)
    return {
        "tree": tree_name,
        "optimizer": base_name,
        "derivative": str(derivative),
        **timing_columns,
        "extra memory passes": fracax_cost.memory_passes - base_cost.memory_passes,
    }


def measure_step_times(tree_names, base_names, round_count):
    derivatives = [*derivative_cases.STORED_TERMINALS, derivative_cases.FILTER]
    cases = [(derivative, base_name) for base_name in base_names for derivative in derivatives]
    for derivative, base_name in cases:
        check_implementations_agree(derivative, base_name)
    return pd.DataFrame(
        measure_case(derivative, base_name, tree_name, round_count)
        for tree_name in tree_names
        for derivative, base_name in cases
    )


def measure_compile_times(tree_name="resnet18", histories=(2, 10, 100, 1000), round_count=3):
    """Times the compilation of the filter with SGD, by history. `histories` must include 10."""
    shapes = param_trees.SHAPES[tree_name]
    params = [{key: jax.ShapeDtypeStruct(shape, "float32")} for key, shape in shapes]
    compile_fns = {}
    for history in histories:
        derivative = derivative_cases.Derivative(history=history)
        optimizer = derivative_cases.make_optimizers(derivative, "sgd")["fracax"]
        compile_fns[history] = functools.partial(hlo_analysis.compile_step, optimizer, params)
    times_ms = timing.time_interleaved(compile_fns, round_count, lambda _: jax.clear_caches())
    return pd.DataFrame(
        {
            "tree": tree_name,
            "history": history,
            "compile time (ms)": timing.format_times(compile_ms),
            "time relative to history=10": timing.compute_median_ratio(compile_ms, times_ms[10]),
        }
        for history, compile_ms in times_ms.items()
    )
