"""Propagates JAX's thread-local configuration to a worker thread or process."""

import contextlib
from collections.abc import Callable

import jax

# For a config option such as "jax_enable_x64", the context manager is `jax.enable_x64`.
_CONTEXT_MANAGERS = {f"jax_{name}": value for name, value in vars(jax).items() if callable(value)}


class JaxContext:
    """A snapshot of the calling thread's JAX options.

    Args:
        include_devices: Whether to capture the default device and the mesh. Devices cannot be
            pickled, so this must be False for worker processes.
    """

    def __init__(self, include_devices: bool) -> None:
        self._options = {
            name: value for name, value in jax.config.values.items() if name in _CONTEXT_MANAGERS
        }
        default_device = self._options.pop("jax_default_device")
        self._default_device = default_device if include_devices else None
        has_mesh = include_devices and not jax.sharding.get_abstract_mesh().empty
        self._mesh = jax.sharding.get_mesh() if has_mesh else None

    def call_function[Result](self, function: Callable[..., Result], *args: object) -> Result:
        """Calls `function(*args)` with the captured options in effect."""
        current_options = jax.config.values
        with contextlib.ExitStack() as stack:
            for name, value in self._options.items():
                if current_options[name] != value:
                    stack.enter_context(_CONTEXT_MANAGERS[name](value))
            # A default device that the worker thread has set takes precedence.
            if self._default_device and not current_options["jax_default_device"]:
                stack.enter_context(jax.default_device(self._default_device))
            if self._mesh:
                stack.enter_context(jax.set_mesh(self._mesh))
            return function(*args)
