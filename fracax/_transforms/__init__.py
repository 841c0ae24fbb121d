"""Gradient transformations: the fractional derivatives and the projection."""
