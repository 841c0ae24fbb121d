"""The 8 × 8 digits dataset, which needs no download."""

import numpy as np
from sklearn import datasets
from sklearn.model_selection import train_test_split

from fracax.study._datasets.dataset import Dataset

_MAX_PIXEL_VALUE = 16


def load_digits() -> Dataset:
    """Loads scikit-learn's 8 × 8 digits (Alpaydin and Kaynak), in a stratified 60:20:20 split."""
    pixels, labels = datasets.load_digits(return_X_y=True)
    inputs = (pixels / _MAX_PIXEL_VALUE).astype(np.float32)
    train_indices, held_out_indices = train_test_split(
        np.arange(len(labels)), test_size=0.4, stratify=labels, random_state=0
    )
    validation_indices, test_indices = train_test_split(
        held_out_indices, test_size=0.5, stratify=labels[held_out_indices], random_state=0
    )
    split_indices = train_indices, validation_indices, test_indices
    return Dataset(*((inputs[indices], labels[indices]) for indices in split_indices))
