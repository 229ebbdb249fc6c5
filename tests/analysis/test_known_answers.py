import jax
import numpy as np
import optax
import pytest

from anf_jax.analysis.counter_attack import counter_attack_effect
from anf_jax.analysis.decision_regions import decision_regions, fisher_distances, fit_inverse
from anf_jax.analysis.layers import denoising_by_layer
from anf_jax.analysis.loss_surface import loss_surface, random_direction
from anf_jax.analysis.spectra import high_frequency_share, power_spectrum, radial_profile
from anf_jax.defenses.counter_attack import CounterAttack
from tests.support import tiny_classifier

IMAGES = np.random.default_rng(0).uniform(0.1, 0.9, (4, 6, 6, 3)).astype(np.float32)


def test_a_box_filters_spectrum_is_the_dirichlet_kernel_squared():
    box = np.zeros((1, 20, 20, 1))
    box[:, :5, :5] = 1
    frequency = np.fft.fftshift(np.fft.fftfreq(20))
    line = np.square(5 * np.sinc(5 * frequency) / np.sinc(frequency))
    power = power_spectrum(box)
    np.testing.assert_allclose(power[0], np.outer(line, line) / 400, atol=1e-9)
    assert radial_profile(power)[0] == pytest.approx(25)
    assert high_frequency_share(power) < 0.15


def test_white_noise_is_flat_and_a_stride_lowers_the_highest_frequency():
    power = power_spectrum(np.random.default_rng(0).normal(0, 2, (400, 32, 32, 3)))
    assert power.mean() == pytest.approx(4, rel=0.01)
    np.testing.assert_allclose(radial_profile(power), 1, atol=0.1)
    assert high_frequency_share(power) == pytest.approx(1 - np.pi / 16, abs=0.01)
    assert np.isnan(radial_profile(power, spacing=2)[-3:]).all()


def test_a_surface_has_the_ordinary_loss_at_its_centre_and_the_filters_norms():
    model, labels = tiny_classifier(), np.arange(4)
    loss = loss_surface(model, IMAGES, labels, points=3, seed=0)["loss"]
    ordinary = optax.softmax_cross_entropy_with_integer_labels(model(IMAGES), labels).mean()
    assert loss[1, 1] == pytest.approx(float(ordinary), rel=1e-5)
    assert len(np.unique(loss)) == 9

    params = model.variables["params"]
    direction = random_direction(params, np.random.RandomState(0))
    for weights, moved in zip(*map(jax.tree.leaves, (params, direction)), strict=True):
        norms = [np.sqrt(np.square(x).sum(tuple(range(x.ndim - 1)))) for x in (weights, moved)]
        np.testing.assert_allclose(norms[1], norms[0] * (weights.ndim > 1), rtol=1e-5)


def test_the_fisher_distance_across_one_abrupt_boundary():
    def model(x):
        return 1e4 * (x.reshape(-1, 1) - 0.4) * np.array([-1, 1])

    distances = fisher_distances(model, np.array([0, 0.1, 1], np.float32).reshape(3, 1, 1, 1))
    crossings = [[0, 0, 1], [0, 0, 1], [1, 1, 0]]
    # The path from 0.1 stops on the boundary itself, at 0.4, so only that from 0 is abrupt.
    assert distances[0] == pytest.approx(np.sqrt(np.log(2)) * np.array(crossings[0]))
    np.testing.assert_array_equal(distances > 0, crossings)


def test_the_inverse_is_where_two_thousand_steps_of_descent_end():
    rng = np.random.default_rng(0)
    points, flat = rng.uniform(0, 10, (12, 2)), rng.random((12, 5))
    points[1] = points[0] + 0.005
    nearness = 1 / (
        1 + 500 / np.ptp(points, axis=0).mean() * np.square(points[:, None] - points).sum(2)
    )
    weights, anchors = nearness / nearness.sum(1, keepdims=True), flat.copy()
    for _ in range(2000):
        anchors -= 0.1 * weights.T @ (weights @ anchors - flat)
    found = fit_inverse(points, flat)(points)
    np.testing.assert_allclose(found, weights @ anchors, atol=1e-5)
    assert np.abs(found - flat).max() > 0.05


@pytest.mark.slow
def test_decision_regions_of_separable_clusters():
    labels = np.arange(60) % 3
    images = np.eye(3)[labels] + np.random.default_rng(0).normal(0, 0.05, (60, 3))
    found = decision_regions(lambda x: 20 * x[:, 0, 0], images.reshape(60, 1, 1, 3), grid=40)
    np.testing.assert_array_equal(found["predicted"], labels)
    assert found["fidelity"].tolist() == [1, 1, 1] and not found["misdrawn"].any()
    assert set(found["regions"].flat) == {0, 1, 2}
    assert found["uncertainty"].min() < 0.01 and found["uncertainty"].max() > 0.5


def test_denoising_starts_at_the_input_and_the_counter_attack_lowers_the_features():
    model = tiny_classifier()
    found = denoising_by_layer(model, IMAGES, IMAGES + np.float32(0.01))
    assert found["mpsnr"].shape == (3,)
    assert found["mpsnr"][0] == pytest.approx(1 / (0.01 / IMAGES.max((1, 2)).mean(1)).mean(), 1e-4)
    effect = counter_attack_effect(model, CounterAttack(), IMAGES, IMAGES)
    np.testing.assert_allclose(effect["cosine"][:2], 1, rtol=1e-5)
    assert (effect["features"][2].sum(1) < effect["features"][1].sum(1)).all()
