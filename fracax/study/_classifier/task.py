"""`classifier`: the task of training a Flax model on cross-entropy."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr
from jax.tree_util import Partial
from numpy.typing import NDArray

from fracax._pruning.params import apply_pruning_mask, find_pruning_states
from fracax._utils.validation import validate_count
from fracax.study._classifier.flax_adapter import FlaxModel, ModelState, make_pure_model
from fracax.study._classifier.splits import convert_splits
from fracax.study._datasets.dataset import Split
from fracax.study._task import Task

type _BatchGroup = tuple[NDArray[Any], NDArray[Any], int]
"""The stacked inputs and labels of several minibatches, and the number that are not padding."""

_EVALUATION_BATCH_SIZE = 1024
_MAX_GROUP_BYTES = 1 << 19


class ClassifierState(NamedTuple):
    """The task's state. Saved fingerprints depend on the order of the fields."""

    params: optax.Params
    model_state: ModelState
    opt_state: optax.OptState
    key: jax.Array
    step: jax.Array
    # As static parts of the state these are rebuilt with it, so no stale jit cache can be used.
    apply_fn: Partial
    count_correct_fn: Partial


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LazyAccuracy:
    """An accuracy that blocks on the device only when it is converted to a float."""

    correct_counts: list[jax.Array]
    example_count: int

    def __float__(self) -> float:
        return sum(map(float, self.correct_counts)) / self.example_count


def classifier(
    model: FlaxModel,
    train: Split,
    validation: Split,
    test: Split,
    *,
    epochs: int = 10,
    batch_size: int = 64,
    schedule: optax.Schedule | None = None,
) -> Task:
    """Returns the task of training `model` on cross-entropy, scored by accuracy.

    BatchNorm and dropout are supported. The training mode is set through an argument of
    `__call__`, or a Linen field, named `train`, `training`, `is_train`, `is_training`,
    `deterministic` or `use_running_average`. For an NNX module, `train()` and `eval()` are also
    called. A model with a layer whose mode none of these sets raises ValueError. Each RNG stream
    that the model requests gets a separate key, and sown variables are discarded.

    Args:
        model: A Linen module, or a function that builds an NNX module from an `nnx.Rngs`.
            It maps a batch of inputs to logits of shape (batch, classes).
        train: The pair (inputs, labels), with integer labels starting from 0. The columns of
            DataFrames are matched by name.
        validation: A pair like `train`, on which the hyperparameters are selected.
        test: A pair like `train`, on which the verdict is computed.
        epochs: The number of passes over `train`, each reshuffled.
        batch_size: The number of examples per step. The last incomplete batch is dropped.
        schedule: Maps the step count to a multiplier of the learning rate. By default a cosine
            decay from 1 to 0, which reduces the variance of the final scores. Pass
            `lambda step: 1` for a constant learning rate. It does not scale the updates by which
            `with_pruning` sets parameters to zero.

    Examples:
        >>> from fracax import study
        >>> task = study.classifier(study.MLP(), *study.load_digits(), epochs=5)
    """
    validate_count("epochs", epochs)
    validate_count("batch_size", batch_size)
    splits = convert_splits(train=train, validation=validation, test=test)
    train_inputs, train_labels = splits["train"]
    sample_inputs = train_inputs[:2]
    forward_jaxpr = _trace_forward_pass(model, sample_inputs)
    max_label = max(labels.max() for _, labels in splits.values())
    _validate_logits_shape(forward_jaxpr.out_avals[0].shape, max_label)

    batch_size = min(batch_size, len(train_inputs))
    steps_per_epoch = len(train_inputs) // batch_size
    # Dispatch overhead dominates a small step, so one task step trains on a group of minibatches.
    # Convolutional models are excluded, because on CPU they are several times slower in a loop.
    if "conv_general_dilated" in str(forward_jaxpr):
        group_size = 1
    else:
        max_group_size = _MAX_GROUP_BYTES // train_inputs[:batch_size].nbytes
        group_size = max(1, min(steps_per_epoch, max_group_size))
    multiplier = schedule or optax.cosine_decay_schedule(1.0, steps_per_epoch * epochs)

    def init_state(optimizer: optax.GradientTransformation, key: jax.Array) -> ClassifierState:
        init_fn, apply_fn = make_pure_model(model, sample_inputs)
        params, model_state = init_fn(key)
        count_correct_fn = jax.jit(functools.partial(_count_correct, apply_fn))
        return ClassifierState(
            params=params,
            model_state=model_state,
            opt_state=optimizer.init(params),
            key=key,
            step=jnp.zeros((), jnp.int32),
            apply_fn=Partial(apply_fn),  # type: ignore[no-untyped-call]
            count_correct_fn=Partial(count_correct_fn),  # type: ignore[no-untyped-call]
        )

    def train_on_batch(
        optimizer: optax.GradientTransformation, state: ClassifierState, batch: Split
    ) -> ClassifierState:
        inputs, labels = batch

        def compute_loss(params: optax.Params) -> tuple[jax.Array, ModelState]:
            step_key = jax.random.fold_in(state.key, state.step)
            logits, model_state = state.apply_fn(params, state.model_state, inputs, step_key, True)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return loss, model_state

        grads, model_state = jax.grad(compute_loss, has_aux=True)(state.params)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        updates = optax.tree.scale(multiplier(state.step), updates)
        params = optax.apply_updates(state.params, updates)
        if find_pruning_states(opt_state):  # The schedule also scaled the pruner's updates.
            params = apply_pruning_mask(params, opt_state)
        return state._replace(
            params=params, model_state=model_state, opt_state=opt_state, step=state.step + 1
        )

    def train_on_group(
        optimizer: optax.GradientTransformation, state: ClassifierState, group: _BatchGroup
    ) -> ClassifierState:
        inputs, labels, batch_count = group

        def train_on_index(index: int, state: ClassifierState) -> ClassifierState:
            return train_on_batch(optimizer, state, (inputs[index], labels[index]))

        if group_size == 1:
            return train_on_index(0, state)
        final_state: ClassifierState = jax.lax.fori_loop(0, batch_count, train_on_index, state)
        return final_state

    def iterate_groups(rng: np.random.Generator) -> Iterator[_BatchGroup]:
        shuffled_indices = rng.permutation(len(train_inputs))[: steps_per_epoch * batch_size]
        batch_indices = shuffled_indices.reshape(steps_per_epoch, batch_size)
        for first_step in range(0, steps_per_epoch, group_size):
            # np.resize pads the last group, so that all groups have the same shape.
            indices = np.resize(batch_indices[first_step:], (group_size, batch_size))
            batch_count = min(group_size, steps_per_epoch - first_step)
            yield train_inputs[indices], train_labels[indices], batch_count

    def evaluate_accuracy(state: ClassifierState, split: str) -> _LazyAccuracy:
        inputs, labels = splits[split]
        correct_counts = []
        for start in range(0, len(inputs), _EVALUATION_BATCH_SIZE):
            batch = slice(start, start + _EVALUATION_BATCH_SIZE)
            correct_counts.append(
                state.count_correct_fn(
                    state.params, state.model_state, inputs[batch], labels[batch]
                )
            )
        return _LazyAccuracy(correct_counts, len(inputs))

    _, validation_labels = splits["validation"]
    return Task(
        init_state,
        train_on_group,
        evaluate_accuracy,
        iterate_groups,
        epochs,
        baseline=_compute_chance_accuracy(validation_labels),
        higher_is_better=True,
        metric="accuracy",
    )


def _trace_forward_pass(model: FlaxModel, inputs: NDArray[Any]) -> Jaxpr:
    init_fn, apply_fn = make_pure_model(model, inputs)

    def compute_logits(key: jax.Array) -> jax.Array:
        logits, _ = apply_fn(*init_fn(key), inputs, key, is_training=False)
        return logits

    return jax.make_jaxpr(compute_logits)(jax.random.key(0))


def _count_correct(
    apply_fn: Callable[..., tuple[jax.Array, ModelState]],
    params: optax.Params,
    model_state: ModelState,
    inputs: jax.Array,
    labels: jax.Array,
) -> jax.Array:
    """Returns the number of correct predictions, or NaN if any logit is NaN."""
    logits, _ = apply_fn(params, model_state, inputs, jax.random.key(0), is_training=False)
    correct_count = (logits.argmax(-1) == labels).sum()
    return jnp.where(jnp.isnan(logits).any(), jnp.nan, correct_count)


def _compute_chance_accuracy(labels: NDArray[np.int32]) -> float:
    """Returns the accuracy that random guessing can reach: its mean plus 3 standard deviations."""
    example_count = len(labels)
    class_frequencies = np.bincount(labels) / example_count
    # Each row is a guessing distribution, from the class frequencies to only the majority class.
    exponents = np.geomspace(1, 1e3, 50)[:, None]
    guess_probabilities = (class_frequencies / class_frequencies.max()) ** exponents
    guess_probabilities /= guess_probabilities.sum(axis=1, keepdims=True)
    means = guess_probabilities @ class_frequencies
    variances = (
        (guess_probabilities * (1 - guess_probabilities)) @ class_frequencies / example_count
    )
    upper_bound = (means + 3 * np.sqrt(variances)).max()
    # Stay below 1, so that a perfect score counts as an improvement on a split of any size.
    max_threshold = 1 - 0.5 / example_count
    return round(float(np.clip(upper_bound, class_frequencies.max(), max_threshold)), 9)


def _validate_logits_shape(shape: tuple[int, ...], max_label: int) -> None:
    if len(shape) != 2 or shape[1] <= max_label:
        raise ValueError(
            f"model returns logits of shape {shape}, but the maximum label is {max_label}. "
            f"Return shape (batch, {max_label + 1}), or number the classes from 0."
        )
