import json
import pickle

import jax
import numpy as np
import pytest

from anf_jax.config.files import settings_of
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network
from anf_jax.models.resnet import ResNet
from anf_jax.runs.assembly import build_recipe
from anf_jax.runtime.platform import spread
from anf_jax.training.feed import Batches
from anf_jax.training.optimizers import make_optimizer, make_schedule
from tests.support import coloured_images, first_layer, random_variables, tiny_config

NETWORK = Network(3, ResNet((1,), (1,), 10), first_layer(7, 8, 3))


def train_briefly(
    objective="standard", parallelism="jit", steps=3, masking=(), per_call=1, devices=1, **fields
):
    config = tiny_config("")
    config.train.update(objective=objective, **fields)
    config.masking.update(dict(masking))
    model = Classifier(NETWORK, random_variables(NETWORK, (12, 12, 3)))
    recipe = build_recipe(settings_of(config), model, steps)
    images, labels = coloured_images(24 * steps)
    state = recipe.initial_state(model.variables)
    state = jax.device_put(state, spread(jax.devices()[:devices]))
    step = recipe.compile(parallelism, jax.devices()[:devices])
    rows = np.arange(len(images), dtype=np.int32).reshape(
        -1, per_call, config.train.accumulation, 24 // config.train.accumulation
    )
    for call in rows:
        state = step(state, Batches(images[call], labels[call].astype(np.int32), call))
    return jax.device_get(state)


def largest_difference(a, b):
    return max(jax.tree.leaves(jax.tree.map(lambda x, y: np.abs(x - y).max(), a, b)))


APART = """
import json, pickle, sys
from tests.training.test_step import train_briefly
with open(sys.argv[1], "wb") as file:
    pickle.dump([train_briefly(**settings) for settings in json.loads(sys.argv[2])], file)
"""


@pytest.fixture
def train_apart(python, tmp_path):
    """`train_briefly` with each of the settings, in another process."""

    def train(*settings, devices=1):
        python("-c", APART, tmp_path / "states", json.dumps(settings), devices=devices)
        return pickle.loads((tmp_path / "states").read_bytes())

    return train


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["standard", "lm", "lc-cca-star"])
def test_four_devices_reach_the_weights_of_one(objective, train_apart):
    alone = train_briefly(objective)
    ways = ({"objective": objective, "parallelism": way, "devices": 4} for way in ("jit", "pmap"))
    for state in train_apart(*ways, devices=4):
        assert largest_difference(state.variables, alone.variables) < 2e-5
        assert state.loss.compute() == pytest.approx(alone.loss.compute(), rel=1e-5)
        assert state.accuracy.count == 72


@pytest.mark.slow
def test_no_mask_and_no_counter_attack_give_sat_exactly():
    sat = train_briefly("adversarial")
    emptied = (
        train_briefly("lm", masking={"k": 0}),
        train_briefly("lc-cca", masking={"cca_steps": 0}),
    )
    for state in emptied:
        assert largest_difference(state.variables, sat.variables) == 0
    for objective in ("standard", "lm", "lc-cca"):
        assert largest_difference(train_briefly(objective).variables, sat.variables) > 1e-3


def test_several_steps_in_a_call_change_nothing():
    assert largest_difference(train_briefly(per_call=3), train_briefly()) < 1e-6


def test_accumulation_averages_the_parts_gradients(monkeypatch):
    """Two equal halves have the batch statistics of the whole, so the step must be the same."""
    images, labels = coloured_images(12)
    doubled = np.tile(images, (2, 1, 1, 1)), np.tile(labels, 2)
    monkeypatch.setitem(globals(), "coloured_images", lambda count: doubled)
    monkeypatch.setattr("anf_jax.runs.assembly.Augmentation", lambda *_: lambda image, key: image)
    whole, halves = (train_briefly(steps=1, accumulation=parts) for parts in (1, 2))
    assert largest_difference(whole.variables["params"], halves.variables["params"]) < 1e-5
    assert (
        largest_difference(whole.variables["batch_stats"], halves.variables["batch_stats"]) > 1e-3
    )


@pytest.mark.slow
def test_attacks_leave_batch_statistics_alone():
    """With radii of 0 the examples are the clean images, so only a stray update could differ."""
    still = train_briefly("lc-cca", steps=1, eps="0", masking={"cca_eps": "0"})
    assert largest_difference(still.variables, train_briefly(steps=1).variables) < 1e-6


@pytest.mark.slow
def test_trades_is_standard_training_plus_a_penalty():
    standard = train_briefly(steps=1)
    trades = train_briefly("trades", steps=1, eps="0.2", weight_averaging=0.99)
    assert trades.loss.compute() > standard.loss.compute()
    assert trades.accuracy.total == standard.accuracy.total


def test_weight_averaging_in_bfloat16():
    state = train_briefly(steps=1, weight_averaging=0.05, dtype="bfloat16", optimizer="adamw")
    before = random_variables(NETWORK, (12, 12, 3))
    expected = jax.tree.map(lambda old, new: 0.05 * old + 0.95 * new, before, state.variables)
    assert largest_difference(state.weights, expected) < 1e-6
    assert largest_difference(state.weights, state.variables) > 1e-3


@pytest.mark.parametrize(
    ("name", "warmup", "expected"),
    [
        ("cosine", 0, {0: 1, 60: 0.5, 120: 0, 180: 0.5}),
        ("linear", 20, {0: 0.05, 19: 1, 70: 0.5}),
        ("step", 0, {74: 1, 75: 0.1, 89: 0.1, 90: 0.01}),
        ("constant", 0, {0: 1, 119: 1}),
    ],
)
def test_schedules(name, warmup, expected):
    schedule = make_schedule(name, 1.0, 120, warmup, (0.625, 0.75))
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, abs=1e-6)


def test_muon_orthogonalises_the_backbone_and_leaves_the_first_layer_to_sgd():
    kernel = np.random.default_rng(0).normal(size=(3, 3, 4, 6)).astype(np.float32)
    gradients = {"first": {"kernel": kernel}, "body": {"kernel": kernel * np.logspace(0, 1, 6)}}
    optimizer = make_optimizer("muon", lambda step: 0.1, 0.9, weight_decay=0, muon_share=0.5)
    updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)
    np.testing.assert_allclose(updates["first"]["kernel"], -0.1 * kernel, rtol=1e-6)
    singular = np.linalg.svd(updates["body"]["kernel"].reshape(36, 6), compute_uv=False)
    np.testing.assert_allclose(singular, 0.05, rtol=0.35)


def test_sgd_is_pytorchs():
    optimizer = make_optimizer("sgd", lambda step: 0.1, momentum=0.9, weight_decay=0.5)
    weight = np.float32(2)
    state = optimizer.init(weight)
    for _ in range(2):
        update, state = optimizer.update(np.float32(1), state, weight)
        weight += update
    assert weight == pytest.approx(1.8 - 0.1 * (0.9 * 2 + 1.9))
