"""Type aliases for PyTree arguments, which a type checker cannot describe."""

from typing import Any

type Mask = Any
"""A PyTree of booleans that is a prefix of the parameters, or a function that returns one."""

type Layouts = Any
"""None, a `Layout`, or a possibly partial PyTree of them."""

type KeyPath = tuple[Any, ...]
"""The keys from the root of a PyTree to a leaf, as `jax.tree.map_with_path` passes them."""
