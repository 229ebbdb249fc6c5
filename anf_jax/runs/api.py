"""Whole jobs: what the command line does, as calls."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from anf_jax.analysis.catalogue import ANALYSES
from anf_jax.config.files import Config, settings_of
from anf_jax.config.parsing import fields_of, parse
from anf_jax.config.settings import Settings
from anf_jax.data.dataset import Dataset
from anf_jax.errors import InputError
from anf_jax.models.hub import HUB_PREFIX
from anf_jax.models.torch_weights import write_weights
from anf_jax.runs import restoring
from anf_jax.runs.analysis import illustrate, run_analyses
from anf_jax.runs.assembly import checked
from anf_jax.runs.comparing import write_leaderboard_entry
from anf_jax.runs.datasets import data_for_weights, open_data, training_data
from anf_jax.runs.evaluation import run_evaluation
from anf_jax.runs.importing import classifier_in, is_weights, open_model, with_weights
from anf_jax.runs.prediction import run_prediction
from anf_jax.runs.report import run_report
from anf_jax.runs.restoring import require_parts, restore
from anf_jax.runs.training import import_weights, run_training
from anf_jax.runs.visitors import admit, named_model
from anf_jax.runs.workdir import Workdir, differences, local_path
from anf_jax.runtime.cluster import Team
from anf_jax.runtime.progress import log

PathLike = str | os.PathLike[str]
NOT_EXPORTED = (
    *("note", "analysis.", "model.weights", "data.source", "data.tfds_dir", "data.classes"),
    *("eval.attacks", "eval.split", "eval.samples", "eval.checkpoint", "eval.batch_size"),
    *("eval.towards", "eval.corruptions", "eval.minimal_radii", "eval.save_"),
)


@jax.enable_x64(False)
def train(config: Config, workdir: PathLike) -> Path:
    """Train a network, attack it, and write its results and its page. Returns the workdir.

    The same call again resumes. With a larger `train.epochs` it trains on.

    Args:
      config: From `load_config` or `default_config`.
      workdir: The run's folder.

    Example:
      anf_jax.train(anf_jax.load_config("quickstart"), "runs/quickstart")
    """
    settings, folder = _opened(config, workdir)
    settings, weights = with_weights(settings, training=True, workdir=folder)
    dataset, weights = training_data(settings.data, weights)
    with folder.writing():
        run_training(settings, dataset, weights, folder)
        run_evaluation(settings, dataset, folder)
        run_analyses(settings, dataset, folder, settings.analysis.after_training)
        log.info(f"The report is {run_report(folder.path, draws=folder.leads)}")
    return folder.path


@jax.enable_x64(False)
def evaluate_run(config: Config, workdir: PathLike, model: Any = None) -> Path:
    """Attack a run as `config.eval` says, and add to its results. Returns the workdir.

    Args:
      config: The run's config, with any other `eval` fields or `data.source`. With
        `model.weights`, a new run is made around those weights.
      workdir: The run's folder.
      model: For a run of a model that is not ours: the model, or its name as in `--model`.

    Example:
      anf_jax.evaluate_run(config, "runs/vit", model="hf://google/vit-base-patch16-224")
    """
    settings, folder = _opened(config, workdir)
    if is_weights(model):
        settings, model = replace(settings, model=replace(settings.model, weights=model)), None
    if _has_guest(folder, model):
        dataset, guest = admit(settings, model, folder)
        with folder.writing():
            folder.claim(settings, guest)
            run_evaluation(settings, dataset, folder)
            illustrate(settings, dataset, folder)
            log.info(f"The report is {run_report(folder.path)}")
        return folder.path

    stored, origin = folder.describe() if folder.holds_run() else (settings, None)
    began_there = settings.model.weights and stored.model.weights == settings.model.weights
    if origin and origin.training_images and began_there:
        # Those weights are only where the training began.
        settings = replace(settings, model=replace(stored.model, weights=""))
    settings, weights = with_weights(settings, training=False, workdir=folder)
    writable = not origin or os.access(folder.path, os.W_OK)
    if (settings.eval.save_images or settings.eval.save_pngs) and not writable:
        raise InputError(f"{folder.path} is read-only. Copy it, or save no images.")
    is_new = weights and not origin
    dataset = data_for_weights(settings.data, weights) if is_new else _data_of(settings, folder)
    with folder.writing() if writable else nullcontext():
        if weights:
            import_weights(settings, dataset, weights, folder)
        run_evaluation(settings, dataset, folder, writable)
        if writable and (folder.path / "report").is_dir():  # It must not go stale.
            run_report(folder.path, draws=folder.leads)
    return folder.path


@jax.enable_x64(False)
def analyze(config: Config, workdir: PathLike, model: Any = None) -> Path:
    """Compute the figures that `config.analysis` asks for, and write the page. Returns the page.

    Args:
      config: The run's config, with any other `analysis` fields.
      workdir: The run's folder.
      model: For a run of a model that is not ours: the model, or its name as in `--model`.

    Example:
      anf_jax.analyze(anf_jax.load_config("quickstart"), "runs/quickstart")
    """
    settings, folder = _opened(config, workdir)
    guest = _has_guest(folder, None if is_weights(model) else model)
    dataset, origin = (
        admit(settings, model, folder) if guest else (_data_of(settings, folder), None)
    )
    with folder.writing():
        if origin:
            folder.claim(settings, origin)
        run_analyses(settings, dataset, folder, settings.analysis.figures or ANALYSES)
        return run_report(folder.path)


def report(folder: PathLike, output: PathLike | None = None) -> Path:
    """Write one page that compares every run in or below a folder. Returns the page.

    Args:
      folder: A workdir, or a folder of them.
      output: Where to write; by default `folder/report`.

    Example:
      anf_jax.report("runs")
    """
    return run_report(local_path(folder), local_path(output) if output else None)


def load(workdir: PathLike, *, checkpoint: str | None = None, defense: str | None = None) -> Any:
    """A trained classifier, from (N, H, W, C) pixels in [0, 1] to logits, with its defence.

    It has `class_names`, and `preprocess` to scale and crop files or arrays as in its training.

    Args:
      workdir: A run's folder, which is only read; `pretrained:NAME`; or one of our exported files.
        `hf://owner/model` gives that PyTorch module, with its normalisation inside.
      checkpoint: `best` or `last`; by default the first that the run evaluates.
      defense: `none`, `lm-cca` or `lc-cca`; by default the first that the run evaluates.

    Example:
      model = anf_jax.load("pretrained:resnet20_anf_best")
      print(model.class_names[model(model.preprocess(["cat.jpg"])).argmax()])
    """
    if (name := str(workdir)).startswith(HUB_PREFIX):
        return open_model(name)
    if is_weights(name) and not Path(name).is_dir():
        bare, settings = classifier_in(name)
    else:
        settings, origin = (folder := Workdir(workdir)).describe()
        if origin.model:
            return named_model(None, folder)[0]
        require_parts(origin, defense=defense or settings.eval.defense[0])
        bare, _ = restore(folder, checkpoint or settings.eval.checkpoint[0])
    return restoring.defend(bare, defense or settings.eval.defense[0], settings.masking)


def defend(model: Any, defense: str, **masking: Any) -> Any:
    """Put a test-time defence around a model. `evaluate` then uses the `adaptive` suite on it.

    Args:
      model: A loaded model without a defence, or a `FeatureModel`.
      defense: `lm-cca`, `lc-cca`, or one that you have registered.
      **masking: Fields of the config's `masking` section, such as `k` or `cca_steps`.

    Example:
      defended = anf_jax.defend(anf_jax.FeatureModel(features, head), "lm-cca", k=50)
    """
    section = parse({f"masking.{name}": value for name, value in masking.items()}).masking
    return restoring.defend(model, defense, section)


@jax.enable_x64(False)
def predict(
    model: Any, input: PathLike, output: PathLike, *, workdir: PathLike | None = None
) -> Path:
    """Write a CSV file with the class and the confidence of each image file. Returns that file.

    Args:
      model: A loaded model, or anything that `load` takes.
      input: An image file, or a folder with images in or below it.
      output: The CSV file.
      workdir: For a model of your own: its run, which has the image size and the class names.

    Example:
      anf_jax.predict("runs/a", "new_photos", "predictions.csv")
    """
    if isinstance(model, str | os.PathLike):
        model = open_model(str(model)) if ".py" in Path(model).suffix else load(model)
    known = getattr(model, "bare", model)
    framing, names = getattr(known, "framing", None), tuple(getattr(known, "class_names", ()))
    if not framing:
        if not workdir:
            raise InputError("This model states no image size. Name its run too, with --workdir.")
        settings, origin = Workdir(workdir).describe()
        framing, names = origin.framing(settings), origin.class_names
        model = restoring.defend(model, settings.eval.defense[0], settings.masking)
    run_prediction(model, framing, names, local_path(input), local_path(output))
    return local_path(output)


def export(
    workdir: PathLike, file: PathLike | None = None, *, checkpoint: str | None = None
) -> Path:
    """Write a run's network as safetensors, which PyTorch and `load` read. Returns the file.

    Args:
      workdir: The run's folder.
      file: By default `model.safetensors` in that folder. A name that ends in `.json` gets the
        run's AutoAttack result instead, in RobustBench's form.
      checkpoint: `best` or `last`; by default the first that the run evaluates.

    Example:
      anf_jax.export("runs/a", "model.safetensors")
    """
    settings, _ = (folder := Workdir(workdir)).describe()
    path = local_path(file or folder.path / "model.safetensors")
    if path.suffix == ".json":
        write_leaderboard_entry(folder, path)
        return path
    fields = {
        n: value for n, value in fields_of(settings).items() if not n.startswith(NOT_EXPORTED)
    }
    write_weights(path, restore(folder, checkpoint or settings.eval.checkpoint[0])[0], fields)
    return path


def _opened(config: Config, workdir: PathLike) -> tuple[Settings, Workdir]:
    settings, folder = settings_of(config), Workdir(workdir, Team.everyone().leads)
    if folder.holds_run():
        _, origin = folder.describe()
        require_parts(origin, backbone=settings.model.backbone)
        for name in (*settings.eval.defense, *settings.eval.attacks):
            require_parts(origin, defense=name, attack=name.partition(":")[0])
    return checked(settings), folder


def _has_guest(folder: Workdir, model: Any) -> bool:
    return model is not None or bool(folder.holds_run() and folder.describe()[1].model)


def _data_of(settings: Settings, folder: Workdir) -> Dataset:
    """To score a run of ours on. The seed and the masking may differ; each record carries them."""
    stored, origin = folder.describe()
    folder.refuse(differences(stored, settings, "seed", "masking."))
    data = settings.data
    if data.classes == stored.data.classes and os.path.isabs(data.classes):
        # A run keeps its names, so the file that gave them need not outlive its first job.
        data = replace(data, classes=data.classes if Path(data.classes).exists() else "")
    return open_data(data, origin.class_names, origin.framing(stored))
