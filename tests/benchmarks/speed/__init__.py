"""Wall-clock benchmarks against Optax, hand-written JAX and PyTorch baselines."""
