import atexit
import os
import tempfile

import jax
import matplotlib
import pytest

from fracax._transforms import projection

# By default, each pytest worker process would preallocate most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
# On a GPU the default is TensorFloat-32, which is too imprecise for the tests' tolerances.
jax.config.update("jax_default_matmul_precision", "highest")
matplotlib.use("agg")
# Many tests compile the same programs.
_compilation_cache = tempfile.TemporaryDirectory()
atexit.register(_compilation_cache.cleanup)
jax.config.update("jax_compilation_cache_dir", _compilation_cache.name)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def enable_x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def enable_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def mock_single_device(monkeypatch):
    """Selects the projection's single-device kernels, although this process has four devices."""
    projection.compute_views.clear_cache()
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    yield
    projection.compute_views.clear_cache()
