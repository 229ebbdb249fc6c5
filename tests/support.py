"""Small data and models with known answers, shared by the tests."""

import io
import json
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jax.tree_util import Partial
from PIL import Image

import anf_jax
from anf_jax.config import default_config
from anf_jax.config.files import settings_of
from anf_jax.config.parsing import flatten
from anf_jax.config.settings import FirstLayer
from anf_jax.data.decoding import Framing
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network, variable_shapes
from anf_jax.models.resnet import ResNet
from anf_jax.runs.assembly import build_network

ROOT = Path(__file__).parent.parent
CLASSES = ("rouge", "vert", "bleu é")


def coloured_images(count, seed=0, side=12):
    """Noise in which the class's own channel is brighter."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 200, (count, side, side, 3))
    return (images + 40 * np.eye(3, dtype=int)[labels][:, None, None]).astype(np.uint8), labels


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, kind, **options
    )
    return file.getvalue()


def write_parquet(path, encoded, labels, names=CLASSES):
    table = pa.table({"img": [{"bytes": data, "path": None} for data in encoded], "label": labels})
    card = {"info": {"features": {"label": {"names": names}}}}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps(card)})
    pq.write_table(table, path, row_group_size=10)


def write_parquet_folder(folder, seed=0, names=CLASSES, tested=21, side=12):
    for offset, (split, count) in enumerate([("train", 76), ("test", tested)]):
        images, labels = coloured_images(count, 2 * seed + offset, side)
        write_parquet(
            folder / f"{split}-00000-of-00001.parquet", map(encode, images), labels, names
        )
    return folder


def tiny_config(data, config=None):
    config = config or default_config()
    config.data.update(source=str(data), validation_samples=12, crop_padding=1)
    config.model.update(backbone="resnet8", width=4)
    config.model.first_layer.update(kernel=7, filters=8, pool=3)
    config.train.update(epochs=3, batch_size=16, attack_steps=2)
    config.masking.cca_steps = 2
    config.eval.update(attacks="fgsm", mpsnr_attack="")
    config.analysis.after_training = ""
    return config


def miniature_flags(data):
    """One block, two steps and four test images. The first layer and the recipe are unchanged."""
    fields = {
        "data.source": data,
        "data.image_size": 16,
        "data.train_samples": 16,
        "data.validation_samples": 0,
        "model.blocks": 1,
        "model.width": 4,
        "train.epochs": 1,
        "train.warmup_epochs": 0,
        "train.batch_size": 8,
        "masking.cca_steps": 1,
        "eval.samples": 4,
        "eval.batch_size": 2,
        "analysis.after_training": "",
    }
    return [f"--config.{field}={value}" for field, value in fields.items()]


def assert_same_weights(first, second, checkpoint="last"):
    weights = (anf_jax.load(run, checkpoint=checkpoint).variables for run in (first, second))
    jax.tree.map(np.testing.assert_array_equal, *weights)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_same_values_and_gradients(fast, plain, *arguments):
    def compute_all(function):
        values, pull_back = jax.vjp(function, *arguments)
        return values, pull_back(normal(*values.shape))

    with jax.default_matmul_precision("highest"):
        actual, expected = jax.jit(lambda: (compute_all(fast), compute_all(plain)))()
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


def flags_of(config):
    defaults, fields = flatten(default_config().to_dict()), flatten(config.to_dict())
    changed = [
        f"--config.{name}={value}" for name, value in fields.items() if value != defaults[name]
    ]
    return ["--config=resnet20_anf", *changed]


def random_variables(network, image_shape, seed=0):
    """Weights with negative BatchNorm scales and running statistics that matter."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        if path[-1].key == "var":
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 1 if path[-1].key == "scale" else 30
        return (rng.normal(size=leaf.shape) * np.sqrt(2 / fan_in)).astype(np.float32)

    return jax.device_put(jax.tree.map_with_path(draw, variable_shapes(network, image_shape)))


def first_layer(kernel, filters, pool):
    return FirstLayer(kernel, filters, pool, 1, 1, False, 1, 1)


def network_of(config, image_shape, classes):
    return build_network(settings_of(config).model, image_shape, classes)


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


def tiny_classifier(seed=0):
    network = Network(4, ResNet((1,), (1,), 16), first_layer(3, 8, 1))
    return Classifier(
        network, random_variables(network, (6, 6, 3), seed), tuple("abcd"), Framing((6, 6, 3))
    )


def _affine(weights, bias, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights + bias


class LinearProblem:
    """A linear model on images away from 0 and 1, whose distances to the boundary are known."""

    def __init__(self, classes=5, shape=(6, 5, 2), count=37, seed=0, scale=1.0):
        rng = np.random.default_rng(seed)
        self.weights = (scale * rng.normal(size=(np.prod(shape), classes))).astype(np.float32)
        self.model = Partial(_affine, self.weights, np.zeros((1, classes), np.float32))
        self.images = rng.uniform(0.3, 0.7, (count, *shape)).astype(np.float32)
        self.logits = np.asarray(self.model(self.images))
        self.labels = self.logits.argmax(1)

    def distances(self, norm):
        normals = self.weights.T[self.labels][:, None] - self.weights.T[None]
        dual = np.linalg.norm(normals, 1 if norm == "linf" else 2, axis=-1)
        leads = self.logits.max(1, keepdims=True) - self.logits
        return np.where(dual > 0, leads / np.maximum(dual, 1e-30), np.inf).min(1)

    def radius(self, norm):
        """A radius in the widest gap between middling distances, so no verdict is a close call."""
        ordered = np.sort(self.distances(norm))
        middle = ordered[len(ordered) // 3 : 2 * len(ordered) // 3 + 1]
        gap = np.diff(middle).argmax()
        return float(middle[gap : gap + 2].mean())
