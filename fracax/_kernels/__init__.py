"""Optimized implementations of simple array functions, each tested against its reference."""
