import jax
import numpy as np
import pytest

from anf_jax import load_config
from anf_jax.models.classifier import Classifier
from anf_jax.models.efficientnet import EfficientNet
from anf_jax.models.network import Network, variable_shapes
from anf_jax.runtime.platform import DEVICE_AXIS
from tests.support import first_layer, network_of, random_variables, tiny_classifier


@pytest.mark.parametrize(
    ("name", "changes", "classes", "parameters"),
    [
        ("resnet20_anf", {}, 10, 484_010),
        ("resnet20_baseline", {}, 10, 272_474),
        ("resnet20_baseline", {"shortcut": "zero-pad"}, 10, 269_722),
        ("resnet20_baseline", {"backbone": "resnet56", "shortcut": "zero-pad"}, 10, 853_018),
        ("resnet18_sat", {}, 10, 11_173_962),
        ("resnet50_tiny_baseline", {}, 10, 23_520_842),
        ("resnet50_imagenet_baseline", {"backbone": "resnet18"}, 1000, 11_689_512),
        ("resnet50_imagenet_baseline", {"backbone": "resnet34"}, 1000, 21_797_672),
        ("resnet50_imagenet_baseline", {}, 1000, 25_557_032),
        ("vgg16_baseline", {}, 10, 14_728_266),
        ("wrn28_10_baseline", {}, 10, 36_489_290),
        ("efficientnet_b0_baseline", {}, 1000, 5_288_548),
        ("efficientnet_b0_baseline", {"backbone": "efficientnet_b1"}, 1000, 7_794_184),
        ("efficientnet_b0_baseline", {"backbone": "efficientnet_b2"}, 1000, 9_109_994),
        (
            "efficientnet_b0_baseline",
            {"backbone": "efficientnet_b3", "first_layer": {"filters": 40}},
            1000,
            12_233_232,
        ),
    ],
)
def test_published_parameter_counts(name, changes, classes, parameters):
    config = load_config(name)
    config.model.update(changes)
    network = network_of(config, (32, 32, 3), classes)
    shapes = variable_shapes(network, (32, 32, 3))["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == parameters


def test_stochastic_depth_follows_each_images_key():
    """The second of two blocks is dropped a tenth of the time, and then only passes its input."""
    network = Network(3, EfficientNet((2,), (1,), 1), first_layer(3, 4, 1))
    variables = random_variables(network, (4, 4, 3))
    images = np.random.default_rng(0).random((1, 500, 4, 4, 3), np.float32)

    def blocks(images):
        keys = jax.random.split(jax.random.key(0), 500)
        _, sown = network.apply(variables, images, True, keys, method="features", mutable=True)
        return sown["taps"]["body"]["blocks"]

    first, second = jax.jit(jax.vmap(blocks, axis_name=DEVICE_AXIS))(images)
    assert np.mean((first == second).all((2, 3, 4))) == pytest.approx(0.1, abs=0.04)


def test_normalisation_is_inside_the_model_and_uint8_is_scaled():
    plain = tiny_classifier()
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    normalising = Classifier(plain.network.clone(mean=mean, std=std), plain.variables)
    images = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    expected = jax.jit(lambda x: plain(x))(((images / 255 - mean) / std).astype(np.float32))
    np.testing.assert_allclose(normalising(images), expected, atol=1e-5)


def test_a_large_batch_is_chunked_without_changing_a_logit():
    model, images = tiny_classifier(), np.random.default_rng(0).random((131, 6, 6, 3), np.float32)
    np.testing.assert_allclose(model(images), model.logits(model.features(images)), atol=1e-5)


def test_bfloat16_stays_close_and_returns_float32():
    exact = tiny_classifier()
    images = np.random.default_rng(0).random((2, 6, 6, 3), np.float32)
    rough = Classifier(exact.network.clone(dtype="bfloat16"), exact.variables)(images)
    assert rough.dtype == np.float32
    assert 0 < np.abs(rough - exact(images)).max() < 0.05 * np.abs(rough).max()
