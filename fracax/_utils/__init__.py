"""Argument validation, and helpers for dtypes, PyTrees and sharding."""
