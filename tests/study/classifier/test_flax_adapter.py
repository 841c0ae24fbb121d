import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen as nn
from flax import nnx

from fracax import study
from tests.study.tasks import run_sweep

RNG = np.random.default_rng(0)


SEQUENCES = RNG.normal(size=(32, 6, 3)).astype(np.float32), np.arange(32) % 2


def train_classifier(model, data=SEQUENCES, **options):
    task = study.classifier(model, data, data, data, **{"epochs": 1, "batch_size": 16} | options)
    return run_sweep(task, orders=1, learning_rates=0.1, seeds=1)


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        # Inputs far from zero are classified only if the batch statistics are kept.
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x + 50)
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x))


def assert_reaches_high_accuracy(model):
    task = study.classifier(model, *study.load_digits(), epochs=4)
    runs = run_sweep(task, "fadam", [0.9], [1e-12, 0.03], seeds=1)
    assert runs.test[1] > 0.85
    assert runs.test[0] < 0.3
    state = jax.jit(functools.partial(task.init, optax.sgd(0.1)))(jax.random.key(0))
    assert task.evaluate(state, "test") == task.evaluate(state._replace(step=5), "test")


def test_classifier_trains_linen_model_with_batch_norm_and_dropout():
    assert_reaches_high_accuracy(LinenModel())


def test_classifier_sets_linen_mode_field_and_rejects_unsettable_mode():
    class Field(nn.Module):
        train: bool = True

        @nn.compact
        def __call__(self, x):
            return LinenModel()(x, self.train)

    class Unknown(nn.Module):
        @nn.compact
        def __call__(self, x, fitting=True):
            return LinenModel()(x, fitting)

    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return LinenModel()(x, True)

    assert_reaches_high_accuracy(Field())
    with pytest.raises(ValueError, match="in evaluation mode"):
        study.classifier(Noisy(), *study.load_digits())
    with pytest.raises(ValueError, match="training mode cannot be set"):
        study.classifier(Unknown(), *study.load_digits())
    with pytest.raises(ValueError, match=r"Pass an instance: Field\(\)"):
        study.classifier(Field, *study.load_digits())


def test_classifier_passes_rngs_to_nnx_call():
    class Model(nnx.Module):
        def __init__(self, *, rngs):
            self.dropout, self.linear = nnx.Dropout(0.1), nnx.Linear(64, 10, rngs=rngs)

        def __call__(self, x, rngs):
            return self.linear(self.dropout(x, rngs=rngs))

    assert_reaches_high_accuracy(Model)


def test_classifier_trains_nnx_model_with_batch_norm_and_dropout():
    def model(rngs):
        return nnx.Sequential(
            lambda x: x + 50,
            nnx.BatchNorm(64, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(64, 10, rngs=rngs),
        )

    assert_reaches_high_accuracy(model)
    with pytest.raises(ValueError, match="lambda rngs"):
        study.classifier(model(nnx.Rngs(0)), *study.load_digits())


@pytest.mark.parametrize("stream", ["dropout", "noise"])
def test_classifier_dropout_masks_differ_across_steps_and_scan_iterations(stream):
    recorded = []

    class Cell(nn.Module):
        train: bool

        @nn.compact
        def __call__(self, h, x):
            dropout = nn.Dropout(0.5, deterministic=not self.train, rng_collection=stream)
            mask = dropout(jnp.ones_like(h))
            return jnp.tanh(nn.Dense(8)(jnp.concatenate([h * mask, x], -1))), mask

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            split = {"params": False, stream: True}
            scan = nn.scan(Cell, variable_broadcast="params", in_axes=1, split_rngs=split)
            h, masks = scan(train)(jnp.zeros((len(x), 8)), x)
            if train:
                jax.debug.callback(recorded.extend, masks)
            return nn.Dense(2)(h)

    train_classifier(Model())
    jax.effects_barrier()
    assert len(np.unique(recorded, axis=0)) == len(recorded) == 2 * 6


def test_classifier_ignores_sown_and_perturbed_linen_variables():
    class Model(nn.Module):
        is_instrumented: bool

        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x + 3)
            if self.is_instrumented:
                self.sow("metrics", "mean", x.mean())
                self.sow("batch_stats", "largest", x.max())
                self.sow("metrics", "last", x, init_fn=lambda: 0, reduce_fn=lambda _, new: new)
                x = self.perturb("normalized", x)
            return nn.Dense(2)(x.reshape(len(x), -1))

    pd.testing.assert_frame_equal(
        train_classifier(Model(True), epochs=3), train_classifier(Model(False), epochs=3)
    )


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_classifier_ignores_sown_nnx_variables_and_resamples_dropout():
    recorded = []

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.dropout, self.linear = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(18, 2, rngs=rngs)

        def __call__(self, x, train):
            self.sow(nnx.Intermediate, "mean", x.mean())
            if train:
                jax.debug.callback(recorded.append, self.dropout(jnp.ones(64)))
            return self.linear(x.reshape(len(x), -1))

    train_classifier(Model)
    jax.effects_barrier()
    assert len(np.unique(recorded, axis=0)) == len(recorded) == 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dropout(0.5, deterministic=not train)(x.reshape(len(x), -1))


class ThroughKwargs(nn.Module):
    @nn.compact
    def __call__(self, x, **kwargs):
        return nn.Dense(2)(Block()(x, **kwargs))


class UnknownFlag(nn.Module):
    @nn.compact
    def __call__(self, x, fitting=False):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=not fitting)(x[:, 0]))


@pytest.mark.parametrize(
    "model", [nn.Sequential([Block(), nn.Dense(2)]), ThroughKwargs(), UnknownFlag()]
)
def test_classifier_rejects_linen_model_without_mode_flag(model):
    with pytest.raises(ValueError, match="training mode cannot be set"):
        train_classifier(model)


def test_classifier_accepts_attention_without_dropout_or_mode_flag():
    model = nn.Sequential([nn.MultiHeadAttention(1), lambda x: x[:, 0], nn.Dense(2)])
    assert train_classifier(model).status[0] != "diverged"


def test_classifier_rejects_nnx_model_without_mode_flag():
    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, train=False):
            return self.dropout(x[:, 0], deterministic=not train)

    with pytest.raises(ValueError, match="contains a Layer, whose training mode cannot be set"):
        train_classifier(lambda rngs: nnx.Sequential(Layer(rngs), nnx.Linear(3, 2, rngs=rngs)))
