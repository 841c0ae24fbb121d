"""Kernel counts and memory traffic of programs compiled for an H100. No GPU is needed."""
