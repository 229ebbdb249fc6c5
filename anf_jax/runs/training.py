"""The training job: check everything, claim the workdir, run the loop."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
from clu import parameter_overview
from flax.traverse_util import flatten_dict, unflatten_dict

from anf_jax.config.settings import Settings, Train
from anf_jax.data.dataset import Dataset, Split, fingerprint
from anf_jax.errors import InputError
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.suites import single_stage
from anf_jax.kernels.first_layer import Formulation
from anf_jax.kernels.first_layer_tuning import select_formulation
from anf_jax.kernels.switch import Formulations
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network, Variables, initial_variables, variable_shapes
from anf_jax.models.torch_weights import fitted
from anf_jax.models.weights import Weights
from anf_jax.registry import ADDED
from anf_jax.runs.assembly import build_network, build_recipe
from anf_jax.runs.datasets import training_images
from anf_jax.runs.restoring import added_code, added_files, defend, require_parts
from anf_jax.runs.seen import Seen, source_mark, undivided_labels
from anf_jax.runs.storage import reading, write_json
from anf_jax.runs.workdir import Origin, Workdir
from anf_jax.runtime.cluster import Team
from anf_jax.runtime.platform import platform
from anf_jax.runtime.precision import Precision
from anf_jax.runtime.progress import log
from anf_jax.training.feed import Feed
from anf_jax.training.loop import Loop

HELD_IN_MEMORY = 2 * 2**30  # Bytes of uint8 pixels. A larger training set is streamed.
STATE_COPIES = 4  # Weights, gradients, and the optimiser's averages.
INTENDED_DEFENSE = {"lm": "lm-cca", "lc-cca": "lc-cca", "lc-cca-star": "lc-cca"}


def origin_of(settings: Settings, dataset: Dataset, images: str, imported: Any) -> Origin:
    """`images` is a digest of the training images, and `imported` any weights to start from."""
    return Origin(
        dataset.image_shape,
        dataset.class_names,
        training_images=images,
        imported_weights=fingerprint(jax.tree.leaves(imported)) if imported else "",
        undivided_labels=undivided_labels(dataset) if images else "",
        added_code=added_code(backbone=settings.model.backbone, objective=settings.train.objective),
        test_source=source_mark(dataset),
        resize=dataset.test.framing.resize,
        white=dataset.test.framing.white,
        parts=added_files(settings),
    )


def run_training(
    settings: Settings, dataset: Dataset, weights: Weights | None, workdir: Workdir
) -> None:
    if workdir.holds_run():
        require_parts(workdir.describe()[1], objective=settings.train.objective)
    shape, team, train = dataset.image_shape, Team.everyone(), settings.train
    network = build_network(settings.model, shape, len(dataset.class_names))
    parameters = parameter_overview.count_parameters(variable_shapes(network, shape)["params"])
    platform().require_memory(4 * STATE_COPIES * parameters, "This network", "Lower model.width.")
    training, held_out = training_images(settings.data, dataset)
    devices = _devices(train, len(training), team)
    imported = fitted(weights, network, shape, to_train=True) if weights else {}
    fresh = initial_variables(network, shape, jax.random.key(settings.seed))
    variables = fresh | unflatten_dict(flatten_dict(fresh) | flatten_dict(imported))
    model = Classifier(network, variables)
    recipe = build_recipe(settings, model, len(training) // train.batch_size)
    if not _streams(settings, training):
        training = training.in_memory()
    dataset.test.first(settings.eval.samples).digest()  # Damage is reported before the training.
    seen = Seen.read(workdir) if workdir.holds_run() else None
    workdir.claim(settings, origin_of(settings, dataset, training.digest(), imported))
    if not seen:
        seen = Seen.of(dataset, training, held_out)
        if workdir.leads:
            seen.write(workdir)
    held_out = seen.validation(held_out)
    log.info(
        f"{settings.model.backbone}: {parameters:,} parameters, {len(training):,} training and "
        f"{len(held_out):,} held-out images, {len(devices)} x {jax.default_backend()}."
    )
    Loop(
        recipe=replace(recipe, formulations=_pin_formulations(network, shape, workdir, team)),
        feed=Feed(
            split=training,
            batch_size=train.batch_size,
            parts=train.accumulation,
            seed=settings.seed,
            team=team,
            devices=devices if platform().can_hold_training_set(training.pixel_bytes) else (),
        ),
        epochs=train.epochs,
        devices=devices,
        parallelism=train.parallelism,
        checkpoint_seconds=60 * train.checkpoint_minutes,
        validate=_validation(settings, model, held_out, team),
        checkpoints=workdir.checkpoints,
        events=workdir.events,
    ).run(variables)


def import_weights(
    settings: Settings, dataset: Dataset, weights: Weights, workdir: Workdir
) -> None:
    """Make a workdir around `model.weights`, so that later jobs no longer need the file."""
    network = build_network(settings.model, dataset.image_shape, len(dataset.class_names))
    variables = fitted(weights, network, dataset.image_shape)
    origin = origin_of(settings, dataset, "", variables)
    if not workdir.holds_run():
        workdir.claim(settings, origin)
        with closing(workdir.checkpoints):
            workdir.checkpoints.save(0, variables, history=[])
    elif workdir.describe()[1].training_images or (
        workdir.describe()[1].imported_weights != origin.imported_weights
    ):
        workdir.refuse([f"its weights are not those of {settings.model.weights}"])


def _pin_formulations(
    network: Network, image_shape: tuple[int, ...], workdir: Workdir, team: Team
) -> Formulations | None:
    """Record a GPU's timed choices, so that a resumed run continues with the same arithmetic."""
    if platform().is_cpu or not network.first_layer.kernel:
        return None
    path, layer = workdir.formulations_file, network.make_first_layer()
    if team.leaders(path.is_file()):
        with reading(path) as stored:
            return Formulations._make(Formulation(stored[mode]) for mode in Formulations._fields)
    training, inference = (
        select_formulation(layer, image_shape, train, Precision.TF32) for train in (True, False)
    )
    formulations = team.leaders(Formulations(training, inference))
    if workdir.leads:
        write_json(path, formulations._asdict())
    return formulations


def _streams(settings: Settings, training: Split) -> bool:
    chosen, large = settings.data.streaming, training.pixel_bytes > HELD_IN_MEMORY
    return settings.data.imagenet_crops or (large if chosen is None else chosen)


def _devices(train: Train, images: int, team: Team) -> Sequence[Any]:
    batch, parts = train.batch_size, train.accumulation
    if images < batch:
        raise InputError(
            f"A batch of {batch} exceeds the {images} training images. Lower it, as with "
            f"--config.train.batch_size={1 << max(images.bit_length() - 3, 0)}."
        )
    devices = platform().sharing(max(batch // parts, 1))
    if batch % (unit := parts * len(devices)):
        raise InputError(
            f"{len(devices)} devices, with train.accumulation={parts}, cannot share "
            f"train.batch_size={batch} equally. Use a multiple of {unit}, such as "
            f"{-(-batch // unit) * unit}."
        )
    if team.size > 1 and train.parallelism == "pmap":
        raise InputError("pmap runs in one process. For several, set train.parallelism=jit.")
    return devices


def _validation(
    settings: Settings, model: Classifier, held_out: Split, team: Team
) -> Callable[[Variables], dict[str, float]]:
    """Clean accuracy and, when training on attacks, accuracy under the masking paper's PGD-20.

    Both go through the defence that the objective is meant for. The last picks the best checkpoint.
    """
    if not len(held_out):
        return lambda weights: {}
    train, first = settings.train, settings.eval.defense[0]
    images = held_out if held_out.pixel_bytes > HELD_IN_MEMORY else held_out.in_memory()
    defense = (
        first if ("defense", first) in ADDED else INTENDED_DEFENSE.get(train.objective, "none")
    )
    samples = Samples(images if images.pixels is None else images.pixels, images.labels)
    evaluator: Evaluator | None = None

    def validate(weights: Variables) -> dict[str, float]:
        nonlocal evaluator
        defended = defend(replace(model, variables=weights), defense, settings.masking)
        if evaluator:
            evaluator.load_model(defended)
        else:
            evaluator = Evaluator(defended, samples, seed=settings.seed, team=team)
        metrics = {"validation_accuracy": int(evaluator.clean.sum()) / len(images)}
        if train.objective != "standard":
            stage = single_stage("paper-pgd20")
            jobs = evaluator.make_jobs(stage, evaluator.clean)
            batches = evaluator.engine.attack(stage, train.eps, jobs)
            robust_count = sum(int((results.records["margin"] > 0).sum()) for results in batches)
            name = "validation_robust" if defense == "none" else "validation_robust_blind"
            metrics[name] = robust_count / len(images)
        return metrics

    return validate
