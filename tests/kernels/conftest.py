import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@pytest.fixture(
    params=[None, AxisType.Auto, AxisType.Explicit], ids=["unsharded", "auto", "explicit"]
)
def put_on_devices(request):
    """A function that puts an array on one device, or shards its `axis` over four."""
    if request.param is None:
        yield lambda array, axis=0: jnp.asarray(array)
        return
    mesh = Mesh(np.array(jax.devices("cpu")), ("x",), axis_types=(request.param,))

    def shard_axis(array, axis=0):
        return jax.device_put(array, NamedSharding(mesh, P(*[None] * axis, "x")))

    with jax.set_mesh(mesh):
        yield shard_axis
