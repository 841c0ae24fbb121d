"""Saving and restoring optimizer states, including those that earlier versions stored."""

import json
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import fracax
from fracax import study
from tests.helpers import (
    CHAIN_FACTORIES,
    OPTIMIZER_KWARGS,
    build_optimizer,
    load_from_changelog,
    make_random_params,
    parametrize_all_optimizers,
    train_jitted,
)

# Users' checkpoints hold these layouts. If a test fails, add a migration; do not rewrite them.
STORED_STATES_PATH = Path(__file__).parents[1] / "data" / "states.json"
PICKLE_PATH = Path(__file__).parents[1] / "data" / "objects-0.3.0.pickle"
PARAMS = make_random_params(0, kernel_shape=(2, 2))
SCHEDULE = optax.linear_schedule(0.7, 1.2, 4)
MASK = {"kernel": True, "bias": False}
OPTIMIZER_VARIANTS = {name: build_optimizer(name) for name in OPTIMIZER_KWARGS} | {
    "injected frprop": optax.inject_hyperparams(fracax.frprop)(0.01, nu=0.7),
    "scheduled and masked fadam": build_optimizer("fadam", nu=SCHEDULE, caputo_mask=MASK),
    "scheduled and masked adamp": build_optimizer(
        "adamp", SCHEDULE, weight_decay=SCHEDULE, mask=MASK
    ),
}
STORED_LABELS = {"rprop": "rprop of 0.3.0", "frprop": "frprop of 0.3.0"}


def convert_to_nested_lists(tree):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), serialization.to_state_dict(tree))


def save_and_restore(tree, template, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory, template)


@parametrize_all_optimizers
def test_orbax_resume_matches_uninterrupted_training(name, tmp_path):
    optimizer = build_optimizer(name, **({"nu": SCHEDULE} if name.startswith("f") else {}))
    template = PARAMS, optimizer.init(PARAMS)
    params, state = save_and_restore(
        train_jitted(optimizer, PARAMS, steps=2), template, tmp_path / "saved"
    )
    resumed = train_jitted(optimizer, params, steps=2, state=state, first_step=2)
    chex.assert_trees_all_equal(resumed, train_jitted(optimizer, PARAMS, steps=4))


@pytest.mark.parametrize("label", OPTIMIZER_VARIANTS)
def test_optimizer_state_matches_stored_structure_and_values(label):
    expected = json.loads(STORED_STATES_PATH.read_text())[STORED_LABELS.get(label, label)]
    actual = convert_to_nested_lists(train_jitted(OPTIMIZER_VARIANTS[label], PARAMS, steps=2)[1])
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    np.testing.assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), 1e-4, 1e-7)


def test_fadam_resumes_from_adam_checkpoint(tmp_path):
    adam, fadam = optax.adam(0.01), fracax.fadam(0.01, nu=1)
    params, state = save_and_restore(
        train_jitted(adam, PARAMS, 2), (PARAMS, adam.init(PARAMS)), tmp_path / "a"
    )
    fadam_state = fadam.init(params)[0], state
    resumed, _ = train_jitted(fadam, params, steps=2, state=fadam_state, first_step=2)
    chex.assert_trees_all_equal(resumed, train_jitted(adam, PARAMS, steps=4)[0])


@pytest.mark.parametrize("label", ["rprop", "frprop", "injected frprop of 0.1.0"])
@pytest.mark.parametrize("through_orbax", [False, True])
def test_upgrade_rprop_resumes_state_without_first_rate(label, through_orbax, tmp_path):
    optimizer = OPTIMIZER_VARIANTS[label.removesuffix(" of 0.1.0")]

    def restore_state(template):
        stored = serialization.from_state_dict(
            template, json.loads(STORED_STATES_PATH.read_text())[label]
        )
        state = jax.tree.map(
            lambda template_leaf, values: np.asarray(values, template_leaf.dtype), template, stored
        )
        return save_and_restore(state, template, tmp_path / "saved") if through_orbax else state

    state = load_from_changelog("upgrade_rprop")(optimizer.init(PARAMS), restore_state)
    resumed, _ = train_jitted(
        optimizer, train_jitted(optimizer, PARAMS, steps=2)[0], 2, state, first_step=2
    )
    chex.assert_trees_all_close(resumed, train_jitted(optimizer, PARAMS, steps=4)[0], rtol=1e-5)


@pytest.mark.parametrize("name", CHAIN_FACTORIES)
def test_orbax_restores_16_bit_state_into_float32(name, tmp_path):
    optimizer = build_optimizer(name)
    params, state = train_jitted(optimizer, PARAMS, steps=2)
    stored = jax.tree.map(lambda x: x.astype("float16") if x.ndim else x, state)
    restored = save_and_restore(stored, optimizer.init(PARAMS), tmp_path / "saved")
    resumed, _ = train_jitted(optimizer, params, steps=2, state=restored, first_step=2)
    chex.assert_trees_all_close(resumed, train_jitted(optimizer, PARAMS, steps=4)[0], atol=1e-3)


PUBLIC_CLASS_NAMES = [name for name in fracax.__all__ if isinstance(getattr(fracax, name), type)]


@pytest.mark.parametrize("name", PUBLIC_CLASS_NAMES)
def test_public_class_pickles_under_its_public_module(name):
    assert pickle.dumps(getattr(fracax, name), protocol=0).startswith(f"cfracax\n{name}\n".encode())


@pytest.fixture(scope="module")
def upgraded_objects():
    """The objects that fracax 0.3.0 pickled, with each state after two steps of `train_jitted`."""
    with PICKLE_PATH.open("rb") as file:
        return load_from_changelog("UpgradingUnpickler")(file).load()


def test_pickle_of_0_3_0_requires_the_upgrading_unpickler():
    with pytest.raises(ModuleNotFoundError, match=r"fracax\._"):
        pickle.loads(PICKLE_PATH.read_bytes())


@pytest.mark.parametrize("name", ["from_previous", "filtered", "adamp", "rprop", "pruned"])
def test_upgrading_unpickler_loads_a_state_that_resumes_training(name, upgraded_objects):
    optimizer, state = build_optimizer(name), upgraded_objects["states"][name]
    params, expected_state = train_jitted(optimizer, PARAMS, steps=2)
    assert jax.tree.structure(state) == jax.tree.structure(expected_state)
    actual, _ = train_jitted(optimizer, params, steps=2, state=state, first_step=2)
    expected, _ = train_jitted(optimizer, PARAMS, steps=4)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)


def test_upgrading_unpickler_loads_layouts_and_study_objects(upgraded_objects):
    assert upgraded_objects["layout"] == fracax.Layout(0, (1, 2))
    assert upgraded_objects["contender"] == study.Contender(fracax.fsgd)
    assert isinstance(upgraded_objects["error"], study.OutOfRuns)
    assert isinstance(upgraded_objects["dataset"], study.Dataset)
    np.testing.assert_array_equal(upgraded_objects["dataset"].test[0], [[0, 1], [2, 3]])
