"""Parameter PyTrees with the shapes of real models.

A tree is a list of single-leaf dicts, whose keys are Flax parameter names. Its shapes are given as
a list of `(key, shape)` pairs.
"""

import numpy as np


def make_dense_shapes(in_features, out_features):
    return [("kernel", (in_features, out_features)), ("bias", (out_features,))]


def make_norm_shapes(features):
    return [("scale", (features,)), ("bias", (features,))]


def make_conv_norm_shapes(kernel_size, in_features, out_features):
    kernel_shape = (kernel_size, kernel_size, in_features, out_features)
    return [("kernel", kernel_shape), *make_norm_shapes(out_features)]


def make_resnet18_shapes():
    in_features = 64
    shapes = make_conv_norm_shapes(7, 3, in_features)
    for out_features in 64, 64, 128, 128, 256, 256, 512, 512:
        shapes += make_conv_norm_shapes(3, in_features, out_features)
        shapes += make_conv_norm_shapes(3, out_features, out_features)
        if out_features != in_features:
            shapes += make_conv_norm_shapes(1, in_features, out_features)
        in_features = out_features
    return shapes + make_dense_shapes(512, 1000)


def make_gpt2_shapes(hidden_size=768):
    embeddings = [("embedding", (50257, hidden_size)), ("embedding", (1024, hidden_size))]
    block = [
        *make_norm_shapes(hidden_size),
        *make_dense_shapes(hidden_size, 3 * hidden_size),
        *make_dense_shapes(hidden_size, hidden_size),
        *make_norm_shapes(hidden_size),
        *make_dense_shapes(hidden_size, 4 * hidden_size),
        *make_dense_shapes(4 * hidden_size, hidden_size),
    ]
    return embeddings + block * 12 + make_norm_shapes(hidden_size)


SHAPES = {
    "mlp-100k": make_dense_shapes(784, 128) + make_dense_shapes(128, 10),
    "dense-4m": make_dense_shapes(1000, 1000) * 4,
    "resnet18": make_resnet18_shapes(),
    "dense-25m": (make_dense_shapes(1024, 2048) + make_dense_shapes(2048, 1024)) * 6,
    "gpt2": make_gpt2_shapes(),
    "3000-leaves": make_dense_shapes(32, 32) * 1500,
}


def sample_tree(tree_name, seed, stddev):
    """Returns a tree of normally distributed float32 NumPy arrays with `SHAPES[tree_name]`."""
    rng = np.random.default_rng(seed)
    return [
        {key: stddev * rng.standard_normal(shape, np.float32)} for key, shape in SHAPES[tree_name]
    ]


def sample_params_and_grads(tree_name):
    return sample_tree(tree_name, seed=0, stddev=0.05), sample_tree(tree_name, seed=1, stddev=1.0)
