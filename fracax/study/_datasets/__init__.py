"""Loaders for the datasets of the built-in tasks."""
