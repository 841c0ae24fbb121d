"""Builds a classification task from a Flax model and three data splits."""
