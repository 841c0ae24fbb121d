"""Dense classification tasks: 8 × 8 digits, and the two tasks of the method's paper."""

from pathlib import Path

from fracax.study._classifier.models import MLP, ActivityCNN
from fracax.study._classifier.task import classifier
from fracax.study._datasets.digits import load_digits
from fracax.study._datasets.har import load_har
from fracax.study._datasets.mnist import load_mnist
from fracax.study._presets.preset import Preset
from fracax.study._task import Task

DIGITS_MODEL = MLP(hidden=32)
DIGITS_BATCH_SIZE = 64


def _build_digits_task(data_path: Path | None, epochs: int) -> Task:
    return classifier(DIGITS_MODEL, *load_digits(), epochs=epochs, batch_size=DIGITS_BATCH_SIZE)


def _build_mnist_task(data_path: Path | None, epochs: int) -> Task:
    return classifier(MLP(), *load_mnist(data_path), epochs=epochs, batch_size=128)


def _build_har_task(data_path: Path | None, epochs: int) -> Task:
    return classifier(ActivityCNN(), *load_har(data_path), epochs=epochs, batch_size=64)


DIGITS = Preset(_build_digits_task, epochs=20)
MNIST = Preset(_build_mnist_task, epochs=3, reads_files=True)
HAR = Preset(_build_har_task, epochs=6, reads_files=True)
