"""The smallest radii, on models whose distances to the boundary are known."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anf_jax.attacks.threat import ORDERS
from anf_jax.errors import InputError
from anf_jax.evaluation.engine.verification import Verifier
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.minimal import MinimalRadii, find_minimal
from anf_jax.evaluation.progress_store import ProgressStore
from anf_jax.radii import NORMS
from tests.attacks.linear import LinearProblem

PROBLEM = LinearProblem()


def evaluator(model=PROBLEM.model, labels=PROBLEM.labels, **options):
    return Evaluator(model, Samples(PROBLEM.images, labels), **options)


def assert_just_above(radii, distances, share=2e-3):
    np.testing.assert_array_less(distances - 1e-5, radii)
    np.testing.assert_array_less(radii, distances * (1 + share) + 1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_radii_are_the_distances_to_the_nearest_plane(norm):
    found = find_minimal(evaluator(), norm)
    assert_just_above(found.radii, PROBLEM.distances(norm))
    delta = (found.adversarial - PROBLEM.images).reshape(len(found.radii), -1)
    np.testing.assert_allclose(np.linalg.norm(delta, ORDERS[norm], 1), found.radii, rtol=1e-5)
    assert found.adversarial.min() >= 0 and found.adversarial.max() <= 1
    assert (np.asarray(PROBLEM.model(found.adversarial)).argmax(1) != PROBLEM.labels).all()
    eps = PROBLEM.radius(norm)
    assert found.robust_accuracy(eps) == (PROBLEM.distances(norm) > eps).mean()
    assert json.loads(json.dumps(found.settings, allow_nan=False)) == found.settings


def test_neither_the_batch_nor_the_neighbours_matter():
    labels = np.where(np.arange(37) % 2, PROBLEM.labels, (PROBLEM.labels + 1) % 5)
    whole = find_minimal(evaluator(), "l2")
    half = find_minimal(evaluator(labels=labels, batch_size=3), "l2")
    np.testing.assert_allclose(half.radii[1::2], whole.radii[1::2], rtol=1e-4)
    assert not half.radii[::2].any()
    np.testing.assert_array_equal(half.adversarial[::2], PROBLEM.images[::2])


def test_an_image_that_cannot_fall_has_no_radius():
    def model(x):
        return jnp.stack([1 + x.mean((1, 2, 3)), jnp.zeros(len(x))], 1)

    found = find_minimal(evaluator(model, np.zeros(37, int)), "linf")
    assert np.isinf(found.radii).all() and found.robust_accuracy("254/255") == 1
    np.testing.assert_array_equal(found.adversarial, PROBLEM.images)
    assert "37 never broken" in str(found)


def test_a_flat_region_around_the_image_is_left():
    def model(x):
        outside = jax.nn.relu(jnp.abs(x - 0.5) - 0.3).sum((1, 2, 3))
        return jnp.stack([jnp.full(len(x), 1e-3), outside], 1)

    distances = 0.3 - np.abs(PROBLEM.images - 0.5).max((1, 2, 3))
    radii = find_minimal(evaluator(model, np.zeros(37, int)), "linf").radii
    assert_just_above(radii, distances, share=0.2)


def test_only_verification_decides(monkeypatch):
    """The attack sees a model that falls sooner than the verified one."""
    two, classify = LinearProblem(classes=2), Verifier.classify_images
    strict = Evaluator(two.model, Samples(two.images, two.labels))

    def classify_strictly(verifier, images, indices):
        logits, margins = classify(verifier, images, indices)
        return logits, margins + 0.05 * strict.engine.clean.margins[indices]

    monkeypatch.setattr(Verifier, "classify_images", classify_strictly)
    assert_just_above(find_minimal(strict, "l2").radii, 1.05 * two.distances("l2"), share=0.05)


def test_a_progress_store_resumes_and_knows_what_it_lacks(tmp_path):
    def search(norm="l2", attack=True, **options):
        fresh = evaluator(store=ProgressStore(tmp_path / "progress"))
        fresh.engine.attack = fresh.engine.attack if attack else None
        found = find_minimal(fresh, norm, **options)
        fresh.store.close()
        return found

    bare = search(keep_images=False)
    assert bare.adversarial is None
    with pytest.raises(TypeError):
        search(attack=False)
    first, again = search(), search(attack=False)
    np.testing.assert_array_equal(again.adversarial, first.adversarial)
    np.testing.assert_array_equal(again.radii, bare.radii)
    assert (again.forward, again.backward) == (bare.forward, bare.backward)
    assert_just_above(search("linf").radii, PROBLEM.distances("linf"))


def test_a_pytorch_module_gets_its_own_layout_back(torch):
    problem = LinearProblem(shape=(3, 6, 5), count=9)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(90, 5)).eval()
    module[1].weight.data = torch.tensor(problem.weights.T)
    module[1].bias.data = torch.tensor(-0.5 * problem.weights.sum(0))
    found = find_minimal(Evaluator(module, Samples(problem.images, problem.labels, True)), "l2")
    assert_just_above(found.radii, problem.distances("l2"))
    assert (module(torch.tensor(found.adversarial)).argmax(1).numpy() != problem.labels).all()


def test_rounding_does_not_hide_the_boundary():
    found = find_minimal(evaluator(lambda x: PROBLEM.model(jnp.round(x * 255) / 255)), "linf")
    np.testing.assert_allclose(found.radii, PROBLEM.distances("linf"), atol=1 / 255)


def test_a_random_model_is_refused():
    def noisy(x, key):
        return PROBLEM.model(x + 0.1 * jax.random.normal(key, x.shape))

    with pytest.raises(InputError, match="autoattack-rand"):
        find_minimal(evaluator(noisy, randomized=True), "linf")


def test_the_summary():
    found = MinimalRadii("linf", np.array([0, 2, 4, 8, np.inf]) / 255, None, 1200, 1000, {})
    assert found.median == 4 / 255
    assert [found.robust_accuracy(eps) for eps in (0, "2/255", "8/255")] == [0.8, 0.6, 0.2]
    assert str(found) == (
        "Smallest L-inf radii of 5 images: median 4/255 (6/255 among those right).\n"
        "1 wrong when clean, 1 never broken; 1,200 forward and 1,000 backward passes."
    )
    with pytest.raises(InputError, match="8/255"):
        found.robust_accuracy(8)
