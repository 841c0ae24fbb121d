"""Trace-time queries about sharding, and resharding."""

import math

import jax
import jax.numpy as jnp
from jax import lax


def shard_like(x: jax.Array, reference: jax.Array) -> jax.Array:
    """Reshards `x` like the trailing axes of `reference`, on a mesh with explicit axes.

    An optimizer state may be sharded differently from its parameters, as with NNX's
    `optimizer_sharding`. Arithmetic accepts mixed shardings, but select, stack and slice do not.
    """
    current_sharding = jax.typeof(x).sharding
    reference_sharding = jax.typeof(reference).sharding
    leading_axis_count = jnp.ndim(reference) - jnp.ndim(x)
    target_spec = tuple(reference_sharding.spec)[leading_axis_count:]
    if target_spec == tuple(current_sharding.spec) or reference_sharding.mesh.empty:
        return x
    target_sharding = reference_sharding.update(spec=jax.P(*target_spec))  # type: ignore[no-untyped-call]
    resharded: jax.Array = jax.sharding.reshard(x, target_sharding)
    return resharded


def replicate(x: jax.Array) -> jax.Array:
    """Replicates `x`, on a mesh with explicit axes."""
    current_sharding = jax.typeof(x).sharding
    if not any(current_sharding.spec):
        return x
    replicated: jax.Array = jax.sharding.reshard(x, current_sharding.update(spec=jax.P()))  # type: ignore[no-untyped-call]
    return replicated


def get_shard_count_multiple(x: jax.Array) -> int:
    """Returns a multiple of the shard count of `x`, which auto sharding sets only after tracing."""
    # The mesh may have more devices than this host, as in `jax.export`.
    mesh = jax.typeof(x).sharding.mesh
    return math.lcm(jax.device_count(), math.prod(mesh.axis_sizes))


def get_manual_axes() -> list[str]:
    """Returns the mesh axes over which `shard_map` or `pmap` partitions the current computation."""
    mesh = jax.sharding.get_abstract_mesh()
    return [name for name in mesh.manual_axes if mesh.shape[name] > 1]


def is_device_varying(x: jax.Array) -> bool:
    """Whether the type of `x` marks it as varying across devices inside `shard_map`."""
    return bool(jax.typeof(x).manual_axis_type.varying & set(get_manual_axes()))


def is_possibly_device_varying(x: jax.Array) -> bool:
    """Like `is_device_varying`, but also true under `check_vma=False` and in `pmap`."""
    manual_axes = get_manual_axes()
    if not manual_axes:
        return False
    # An axis index always varies, so its type shows whether JAX is tracking variation.
    return is_device_varying(x) or not is_device_varying(lax.axis_index(manual_axes[0]))
