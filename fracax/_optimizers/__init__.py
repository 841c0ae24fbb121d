"""Named optimizers: chains of the transformations in `_transforms` and of Optax's."""
