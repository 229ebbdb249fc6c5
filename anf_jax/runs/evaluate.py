"""The public calls that attack a model on arrays or a Dataset."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jax

from anf_jax.defenses.test_time import Defended
from anf_jax.errors import InputError
from anf_jax.evaluation import saving
from anf_jax.evaluation.corruptions import Corruptions, score_corruptions
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.minimal import MinimalRadii, find_minimal
from anf_jax.evaluation.progress_store import ProgressStore
from anf_jax.evaluation.report import Report
from anf_jax.evaluation.suites import attack_names
from anf_jax.evaluation.transfer import Transfer, transfer
from anf_jax.models.adapters import is_torch
from anf_jax.radii import UNCONFINED, parse_radius, parse_threats

PathLike = str | os.PathLike[str]


def evaluate(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    attacks: Sequence[str] | str | None = None,
    seed: int = 0,
    sigma: float | str | None = None,
    towards: int | None = None,
    randomized: bool = False,
    surrogate: Any = None,
    keep_images: bool = True,
    batch_size: int | None = None,
    resume: PathLike | None = None,
    workdir: PathLike | None = None,
) -> Report:
    """Attack a model. An image is robust if it is right when clean and survives every attack.

    Args:
      model: A PyTorch module of (N, C, H, W) pixels, or a JAX function of (N, H, W, C) pixels. It
        takes values in [0, 1], gives logits, and is in inference mode.
      images: uint8, or floats in [0, 1]: an array, a tensor, or anything that can be indexed.
        Vectors, signals and volumes work too.
      labels: A class or a one-hot row for each image. Leave it out if `images` gives pairs.
      eps: The radius in pixel units, such as `8 / 255` or `"8/255"`.
      norm: `linf`, `l2` or `l1`.
      attacks: Attacks and suites, run in turn on the survivors. The default is `autoattack`; for a
        defended model `adaptive`, and for a random one `autoattack-rand`. `clean` runs none.
      seed: With an image's index, it decides all randomness.
      sigma: The deviation of `gaussian`. Leave `eps` out to add that noise unconfined.
      towards: A class. An image then counts as broken only if it is driven to that class.
      randomized: The JAX model is called as `model(images, key)`.
      surrogate: A second model, whose gradient is used in place of the first's.
      keep_images: Return `report.adversarial`. Without it, memory does not grow with the data.
      batch_size: Images attacked at once on each device or core; by default chosen for you.
      resume: A file in which to keep progress, so that the same call continues after a kill.
      workdir: A folder in which to leave a run: `results.json`, its page, and the progress.

    Example:
      report = anf_jax.evaluate(module, images, labels, eps=8 / 255, attacks="fast")
      print(report.clean_accuracy, report.robust_accuracy)
    """
    names = _names(attacks)
    sigma = None if sigma is None else parse_radius(sigma, "sigma")
    if eps is None and names != ("clean",) and not (names == ("gaussian",) and sigma is not None):
        raise InputError("eps is missing. Give the radius in pixel units, such as eps=8 / 255.")
    threat, *more = [UNCONFINED] if eps is None else parse_threats(eps, norm)
    if more:
        raise InputError("evaluate takes one radius. For several, call anf_jax.robustness_curve.")

    def work(evaluator: Evaluator) -> list[Report]:
        chosen = names or _default(model, evaluator)
        return [evaluator.run(chosen, threat, sigma=sigma, keep_images=keep_images)]

    options = {"randomized": randomized, "surrogate": surrogate, "batch_size": batch_size}
    return _run(
        work, model, images, labels, resume, workdir, seed=seed, towards=towards, **options
    )[0]


def robustness_curve(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    radii: Iterable[float | str] | str,
    norm: str = "linf",
    attacks: Sequence[str] | str | None = None,
    keep_images: bool = False,
    **options: Any,
) -> list[Report]:
    """A report for each radius, in ascending order. An image broken at one stays broken.

    Args:
      model, images, labels, norm, attacks, keep_images: As in `evaluate`.
      radii: A list, or text such as `"1/255,2/255"`. A radius may name its own norm, as `"l2:0.5"`.
      **options: `seed`, `towards`, `randomized`, `surrogate`, `batch_size`, `resume` or `workdir`.

    Example:
      linf, l2 = anf_jax.robustness_curve(model, images, labels, radii=["8/255", "l2:0.5"])
    """
    names, threats = _names(attacks), parse_threats(radii, norm, "radii")

    def work(evaluator: Evaluator) -> list[Report]:
        chosen = names or _default(model, evaluator)
        return list(evaluator.curve(chosen, threats, keep_images=keep_images))

    return _run(work, model, images, labels, **options)


def minimal_radii(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    keep_images: bool = True,
    **options: Any,
) -> MinimalRadii:
    """Find the smallest radius at which each image falls. That gives accuracy at every radius.

    Args:
      model, images, labels, norm, keep_images: As in `evaluate`.
      **options: `seed`, `surrogate`, `batch_size`, `resume` or `workdir`.

    Example:
      found = anf_jax.minimal_radii(model, images, labels, norm="linf")
      print(found.median, found.robust_accuracy(8 / 255))
    """

    def work(evaluator: Evaluator) -> list[MinimalRadii]:
        return [find_minimal(evaluator, norm, keep_images=keep_images)]

    return _run(work, model, images, labels, **options)[0]


@jax.enable_x64(False)
def transfer_matrix(
    models: Mapping[str, Any],
    images: Any,
    labels: Any = None,
    *,
    eps: float | str,
    norm: str = "linf",
    attack: str = "apgd",
    seed: int = 0,
) -> Transfer:
    """Attack each model, and score every model on those images.

    Args:
      models: By name. JAX and PyTorch models may be mixed.
      images, labels, eps, norm, seed: As in `evaluate`. All models get the same images.
      attack: A single attack.

    Example:
      found = anf_jax.transfer_matrix({"a": first, "b": second}, images, labels, eps=8 / 255)
      print(found.accuracy[0, 1])  # Of b, on the images that were made against a.
    """
    samples = Samples(images, labels, all(map(is_torch, models.values())))
    evaluators = {name: Evaluator(model, samples, seed=seed) for name, model in models.items()}
    return transfer(evaluators, attack, parse_threats(eps, norm)[0])


@jax.enable_x64(False)
def corruption_accuracy(model: Any, folder: PathLike, *, samples: int | None = None) -> Corruptions:
    """Score a model on CIFAR-10-C or CIFAR-100-C: 15 kinds of corruption at 5 severities.

    Args:
      model: As in `evaluate`.
      folder: The unpacked archive, with `labels.npy` and a file for each kind.
      samples: Use only this many images of each kind and severity.

    Example:
      print(anf_jax.corruption_accuracy(model, "CIFAR-10-C").accuracy)
    """
    return score_corruptions(model, Path(folder).expanduser(), samples)


@jax.enable_x64(False)
def save_pngs(model: Any, images: Any, report: Report, folder: PathLike) -> saving.SavedImages:
    """Write a report's adversarial images as PNG files that fool the model after rounding.

    Each is inside the ball. The result lists the images written, and those that could not be.

    Args:
      model, images: Those that the report is about.
      report: From `evaluate`.
      folder: Where to write.

    Example:
      print(anf_jax.save_pngs(model, images, report, "adversarial"))
    """
    samples = Samples(images, report.labels, is_torch(model))
    evaluator = Evaluator(model, samples, seed=report.seed, towards=report.towards)
    return saving.save_pngs(evaluator, report, Path(folder).expanduser())


@jax.enable_x64(False)
def _run(
    work: Callable[[Evaluator], list[Any]],
    model: Any,
    images: Any,
    labels: Any,
    resume: PathLike | None = None,
    workdir: PathLike | None = None,
    **options: Any,
) -> list[Any]:
    evaluator = Evaluator(model, Samples(images, labels, is_torch(model)), **options)
    if workdir is None:
        with closing(ProgressStore(Path(resume) if resume else None)) as evaluator.store:
            return work(evaluator)
    from anf_jax.runs.visitors import claim_for, record_reports  # Orbax is slow to import.
    from anf_jax.runs.workdir import Workdir

    with (folder := Workdir(workdir)).writing():
        claim_for(folder, model, evaluator)
        with closing(ProgressStore(Path(resume or folder.progress))) as evaluator.store:
            found = work(evaluator)
        record_reports(folder, evaluator, found)
    return found


def _names(attacks: Sequence[str] | str | None) -> tuple[str, ...]:
    if attacks is not None and not attack_names(attacks):
        raise InputError("attacks is empty. Name at least one, such as attacks=['autoattack'].")
    return attack_names(attacks or ())


def _default(model: Any, evaluator: Evaluator) -> tuple[str]:
    plain = "autoattack-rand" if evaluator.engine.model.randomized else "autoattack"
    return ("adaptive" if isinstance(model, Defended) else plain,)
