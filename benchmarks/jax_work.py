"""Each workload in anf_jax, through its Python API. A workload returns the call to time."""

import math
import pickle
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import anf_jax
from anf_jax.attacks.losses import cross_entropy
from anf_jax.config.files import settings_of
from anf_jax.data.decoding import Framing
from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.defenses.test_time import LatentCompression
from anf_jax.evaluation.compiled_model import THROUGH, compile_model
from anf_jax.models.batching import on_any_batch
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network, variable_shapes
from anf_jax.models.torch_weights import fitted, write_weights
from anf_jax.models.weights import read_weights
from anf_jax.runs.assembly import build_network, build_recipe
from anf_jax.runtime.platform import platform, spread
from anf_jax.runtime.precision import Precision
from anf_jax.training.feed import Batches
from benchmarks.cells import NETWORKS, WORKS, Case, Cell
from benchmarks.foreign import FOREIGN, jax_model, linen_module
from benchmarks.reference import Reference

Timed = Callable[[], Any]
FIRST_IMAGE = 2000  # Away from the images that the suites were designed on.
CLASSES, BATCH = 10, 128
CPU_OPERATIONS, ACCELERATOR_OPERATIONS = 1.5e11, 5e12  # In a timed call.


def start(as_library: bool) -> None:
    """The command's settings, or none. Nothing compiled is kept, so first calls are cold."""
    if not as_library:
        anf_jax.configure_process(progress=False)
    jax.config.update("jax_enable_compilation_cache", False)


def device_peak() -> int | None:
    """Since the process began: JAX cannot start it afresh."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def make_case(cell: Cell, file: Path, reference: str | None) -> Case:
    """Weights and images are random, except ResNet-20's if there is a reference folder."""
    rng, trains = np.random.default_rng(0), cell.work.endswith("training")
    side = cell.side or (FOREIGN.get(cell.backbone) or NETWORKS[cell.backbone])[-1]
    shape, real = (side, side, 3), reference and (cell.backbone, side) == ("resnet20", 32)
    one = jax.ShapeDtypeStruct((1, *shape), np.float32)
    if cell.backbone in FOREIGN:
        module = linen_module(cell.backbone)
        shapes = jax.eval_shape(module.init, jax.random.key(0), one)
    else:
        module, shapes = _network(cell, side), variable_shapes(_network(cell, side), shape)
    variables = jax.tree.map_with_path(partial(_draw, rng), shapes)
    if real:
        variables = Reference(reference).model(f"resnet20_{cell.first_layer}").variables
    if cell.backbone in FOREIGN:
        file.write_bytes(pickle.dumps(variables))
    else:
        names = tuple(map(str, range(CLASSES)))
        write_weights(file, Classifier(module, variables, names, Framing(shape)))

    work = WORKS[cell.work] * jax.jit(module.apply).lower(shapes, one).cost_analysis()["flops"]
    budget = CPU_OPERATIONS if platform().is_cpu else ACCELERATOR_OPERATIONS
    least = BATCH if trains and cell.backbone == "resnet20" else 32 if side == 32 else 8
    count = cell.images or min(max(1 << round(math.log2(budget / work + 1)), least), 4096)
    if cell.work in ("autoattack", "fast") and not cell.images:
        count = 24 if platform().is_cpu else 256
    images, labels = (
        rng.integers(0, 256, (count, *shape), np.uint8),
        rng.integers(0, CLASSES, count),
    )
    if real:
        images, labels = Reference(reference).images(count, FIRST_IMAGE)
    sizes = [BATCH] if trains else [4, 16] if side > 64 else [16, 64]
    if jax.default_backend() != "cpu" and not trains:
        sizes = [16 * size for size in sizes]
    batches = sorted({min(size, count) for size in sizes})
    return Case(cell, file, images, labels.astype(np.int32), batches)


def _draw(rng: np.random.Generator, path: Any, leaf: Any) -> np.ndarray:
    if leaf.ndim == 1:
        return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)
    return rng.standard_normal(leaf.shape, np.float32) * math.sqrt(leaf.shape[-1] / leaf.size)


@cache
def _network(cell: Cell, side: int) -> Network:
    prefix = cell.backbone if cell.first_layer == "sat" else NETWORKS[cell.backbone][0]
    config = anf_jax.load_config(f"{prefix}_{cell.first_layer}")
    config.model.backbone = cell.backbone
    return build_network(settings_of(config).model, (side, side, 3), CLASSES)


def prepare(case: Case) -> Timed:
    if case.cell.backbone in FOREIGN:
        variables = jax.device_put(pickle.loads(case.weights.read_bytes()))
        model = jax_model(case.cell.backbone, variables)
        labels = np.asarray(jax.jit(lambda x: model(x).argmax(1))(case.images / np.float32(255)))
        return _attack("pgd-foolbox", model, case.images, labels, 0)
    network = _network(case.cell, case.images.shape[1])
    variables = fitted(read_weights(str(case.weights)), network, case.images.shape[1:])
    work, is_search = case.cell.work, case.cell.dtype == "float16"  # The engine's own precision.
    network = network.clone(dtype="float32" if is_search else case.cell.dtype)
    model = Classifier(network, jax.device_put(variables))
    options = {"eps": case.eps} if work in ("autoattack", "fast") else {}
    function = search_gradient if is_search and work == "gradient" else globals()[work]
    return function(model, case.images, case.labels, case.batches[-1], **options)


def forward(model: Any, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    return lambda: int((np.asarray(model(images)).argmax(1) == labels).sum())


def defended(model: Classifier, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    return forward(LatentCompression(model, CounterAttack()), images, labels, batch)


def gradient(model: Classifier, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    """In the chunks, and on the cores, that attacks use. Both sides take the loss of class 0."""

    @on_any_batch
    def of_images(model: Classifier, x: jax.Array) -> jax.Array:
        return jax.grad(
            lambda x: cross_entropy(model.logits(model.features(x)), np.zeros(len(x), int)).sum()
        )(x)

    def run() -> None:
        of_images(model, images).block_until_ready()

    return run


def search_gradient(model: Classifier, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    """The gradient that an attack takes on a GPU, of images that are already on the device."""
    compiled = compile_model(model, (batch, *images.shape[1:]))
    function = compiled.get_search_function(THROUGH, Precision.FLOAT16, batch, compiled.devices[0])
    batches = jax.device_put(list(images.reshape(-1, batch, *images.shape[1:]) / np.float32(255)))
    keys = jax.random.split(jax.random.key(0), batch)

    @jax.jit
    def compute_gradient(function: Any, x: jax.Array) -> jax.Array:
        return jax.grad(lambda x: cross_entropy(function(x, keys), np.zeros(batch, int)).sum())(x)

    def run() -> None:
        jax.block_until_ready([compute_gradient(function, x) for x in batches])

    return run


def _attack(
    name: str,
    model: Classifier,
    images: np.ndarray,
    labels: np.ndarray,
    batch: int,
    eps: float = 1 / 255,
) -> Timed:
    if name == "autoattack" and not platform().is_cpu:
        # Compile before the clock starts, at a radius at which every image is soon broken.
        for attack in ("fgsm", name):
            anf_jax.evaluate(model, images, labels, eps=0.5, attacks=attack)
    return lambda: int(anf_jax.evaluate(model, images, labels, eps=eps, attacks=name).robust.sum())


autoattack, fast = partial(_attack, "autoattack"), partial(_attack, "fast")


def pgd40(model: Classifier, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    """With the predictions as labels, no image is skipped: both sides take the same steps."""
    return _attack("pgd-foolbox", model, images, np.asarray(model(images)).argmax(1), batch)


def _training(
    objective: str, model: Classifier, images: np.ndarray, labels: np.ndarray, batch: int
) -> Timed:
    config, devices = anf_jax.default_config(), platform().sharing(batch)
    config.train.update(
        objective=objective, learning_rate=0.001, step_size="2/255", dtype=model.network.dtype
    )
    recipe = build_recipe(settings_of(config), model, 1000)
    state = jax.device_put(recipe.initial_state(model.variables), spread(devices))
    step = recipe.compile("jit", devices)
    steps = len(images) // batch
    per_call = math.gcd(steps, platform().steps_per_call)

    all_rows = np.arange(steps * batch, dtype=np.int32).reshape(-1, per_call, 1, batch)
    calls = [Batches(images[rows], labels[rows], rows) for rows in all_rows]
    if not platform().is_cpu:  # As in training, and as on PyTorch's side.
        calls = jax.device_put(calls, spread(devices, axis=2))

    def run() -> None:
        nonlocal state
        for batches in calls:
            state = jax.block_until_ready(step(state, batches))

    return run


training, pgd_training = partial(_training, "standard"), partial(_training, "adversarial")
