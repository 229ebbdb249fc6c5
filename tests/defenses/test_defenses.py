import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anf_jax
from anf_jax.attacks.threat import Ball
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.defenses.oracles import CompressionOracle, MaskingOracle
from anf_jax.defenses.test_time import LatentCompression, LatentMasking
from anf_jax.layers.masked_head import latent_mask
from anf_jax.training import objectives
from anf_jax.training.objectives import OBJECTIVES, Batch, ObjectiveSettings
from tests.support import LinearProblem, tiny_classifier

BARE = tiny_classifier()
CCA = CounterAttack(steps=6, eps=0.03, step_size=0.01)
IMAGES = np.random.default_rng(0).random((8, 6, 6, 3), np.float32)
ATTACKED = np.clip(IMAGES + np.random.default_rng(1).choice([-0.03, 0.03], IMAGES.shape), 0, 1)
DEFENSES = [LatentCompression(BARE, CCA), LatentMasking(BARE, CCA, 4)]


def test_exactly_k_entries_are_zeroed_ties_included():
    features = jnp.array([[1.0, 5, 2, -4, 0], [1, 1, 1, 1, 1], [0, 3, 1, 1, 1]])
    mask = latent_mask(features, jnp.zeros_like(features), 2)
    assert mask.tolist() == [[1, 0, 1, 0, 1], [0, 0, 1, 1, 1], [1, 0, 0, 1, 1]]
    assert latent_mask(features, features, 0).all()
    gradient = jax.grad(lambda z: (z * latent_mask(z, 0 * z, 2)).sum())(features)
    np.testing.assert_array_equal(gradient, mask)


def test_the_counter_attack_lowers_the_l1_norm_inside_its_ball():
    compressed = jax.jit(lambda x: CCA(BARE.features, x))(IMAGES)
    assert (BARE.features(compressed).sum(1) < BARE.features(IMAGES).sum(1)).all()
    assert np.abs(compressed - IMAGES).max() == pytest.approx(0.03, abs=1e-6)
    assert compressed.min() >= 0 and compressed.max() <= 1


@pytest.mark.parametrize(
    ("objective", "delta", "reach"),
    [
        ("adversarial", 0, 0.03),
        ("lc-cca", 0, 0.06),
        ("lc-cca-star", 0, 0.03),
        ("lc-cca-star", 0.01, 0.04),
    ],
)
def test_each_objective_trains_inside_its_own_ball(objective, delta, reach, monkeypatch):
    monkeypatch.setattr(objectives, "_fit", lambda settings, model, images, labels: images)
    settings = ObjectiveSettings(eps=0.03, step_size=0.02, counter_attack=CCA, delta=delta)
    batch = Batch(IMAGES, np.arange(8) % 4, *jax.random.split(jax.random.key(0), (2, 8)))
    examples = jax.jit(lambda batch: OBJECTIVES[objective](settings, BARE, batch))(batch)
    assert np.abs(examples - IMAGES).max() == pytest.approx(reach, abs=1e-6)


def test_defences_follow_their_definitions():
    compressed = CCA(BARE.features, IMAGES)
    np.testing.assert_allclose(DEFENSES[0](IMAGES), BARE(compressed), atol=1e-5)
    features = np.array(BARE.features(IMAGES))
    moved_most = np.argsort(-np.abs(features - BARE.features(compressed)), axis=1)[:, :4]
    np.put_along_axis(features, moved_most, 0, axis=1)
    np.testing.assert_allclose(DEFENSES[1](IMAGES), BARE.logits(features), atol=1e-5)


def test_no_mask_or_no_steps_is_the_bare_network():
    for defense in (LatentMasking(BARE, CCA, 0), LatentCompression(BARE, CounterAttack(steps=0))):
        np.testing.assert_array_equal(defense(IMAGES), BARE(IMAGES))


@pytest.mark.parametrize("defense", DEFENSES)
def test_a_deployable_defence_sees_nothing_but_the_observed_image(defense):
    assert list(inspect.signature(defense).parameters) == ["images"]
    assert jax.tree.structure(jax.tree.leaves(defense)) == jax.tree.structure(jax.tree.leaves(BARE))
    among_others = defense(np.concatenate([IMAGES[:1], 1 - IMAGES[1:]]))
    np.testing.assert_allclose(among_others[0], defense(IMAGES)[0], atol=1e-6)


@pytest.mark.parametrize("defense", DEFENSES)
def test_views_keep_the_logits_and_change_the_gradient(defense):
    def logit_and_gradient(view):
        return jax.jit(jax.value_and_grad(lambda x: view(x)[:, 0].sum()))(IMAGES)

    value, gradient = logit_and_gradient(defense)
    for view in defense.gradient_views().values():
        same, other = logit_and_gradient(view)
        assert abs(same - value) < 1e-4
        assert np.isfinite(other).all() and np.abs(other - gradient).max() > 1e-4


def test_bpda_is_the_gradient_at_the_counter_attacked_image():
    expected = jax.grad(lambda x: BARE(x)[:, 0].sum())(CCA(BARE.features, IMAGES))
    found = jax.grad(lambda x: DEFENSES[0](x)[:, 0].sum())(IMAGES)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_oracles():
    clean, attacked = BARE.features(IMAGES), BARE.features(ATTACKED)
    mask = latent_mask(attacked, clean, 4)
    expected = [BARE.logits(z) for z in (attacked * mask, clean * mask, clean)]
    np.testing.assert_allclose(
        MaskingOracle(BARE, 4).consult(IMAGES, ATTACKED), expected, atol=1e-5
    )
    guided = BARE(CCA(BARE.features, ATTACKED, Ball(IMAGES, 0.03)))
    found = CompressionOracle(BARE, CCA).consult(IMAGES, ATTACKED).attacked
    np.testing.assert_allclose(found, guided, atol=1e-5)
    assert not callable(MaskingOracle(BARE, 4))


def test_adaptive_breaks_a_defence_that_transfer_calls_robust():
    """The network leans on a fragile pixel that the defence resets, which only hides the rest."""
    problem = LinearProblem()
    eps, images, labels = problem.radius("linf"), problem.images.copy(), problem.labels
    images[:, 0, 0, 0] = 0.5

    def network(x):
        trap = 1e4 * jnp.square(x[:, 0, 0, :1] - 0.5)
        return problem.model(x) * (1 - trap)

    def defended(x):
        return network(x.at[:, 0, 0, 0].set(0.5))

    labels = np.asarray(defended(jnp.asarray(images))).argmax(1)
    transfer, adaptive = (
        anf_jax.evaluate(defended, images, labels, eps=4 * eps, surrogate=network, attacks=name)
        for name in ("transfer", "adaptive")
    )
    assert transfer.robust_accuracy > 0.9 and "upper bound" in transfer.caveat
    assert adaptive.robust_accuracy < 0.2 and adaptive.caveat is None


@pytest.mark.slow
def test_adaptive_is_the_default_and_is_judged_through_the_defence():
    defense = DEFENSES[1]
    labels = np.asarray(defense(IMAGES)).argmax(1)
    report = anf_jax.evaluate(defense, IMAGES, labels, eps=0.02)
    assert [stage.settings["view"] for stage in report.stages] == [
        *("bare", "bare", "through", "through", "path", "soft-mask", "through")
    ]
    assert not report.robust.all()
    np.testing.assert_array_equal(defense(report.adversarial).argmax(1) == labels, report.robust)
