"""Hyperparameter search and comparison statistics. Nothing here trains a model."""
