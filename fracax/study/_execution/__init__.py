"""Trains the trials of a study, in this process or on the workers of an executor."""
