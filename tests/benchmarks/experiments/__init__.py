"""Experiments that measure accuracy, false positive rates and the effect of the projection."""
