"""Benchmarks and experiments. Run them with `python -m tests.benchmarks`; pytest ignores them."""
