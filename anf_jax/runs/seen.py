"""Which images a run may be scored on. It knows those it has seen by their pixels, in any copy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from anf_jax.config.settings import Settings
from anf_jax.data.dataset import WHOLLY_DIGESTED, Dataset, Split, fingerprint
from anf_jax.errors import InputError
from anf_jax.runs.datasets import training_images
from anf_jax.runs.storage import reading, write_json
from anf_jax.runs.workdir import Workdir
from anf_jax.runtime.progress import log

IMPORTED = "These weights began as someone else's, which may have seen the validation images."


@dataclass(frozen=True)
class Seen:
    """A digest of each image that was trained on, and of each that only chose the checkpoint."""

    trained: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()

    @classmethod
    def of(cls, dataset: Dataset, training: Split, held_out: Split) -> "Seen":
        affordable = dataset.undivided or training.pixel_bytes <= WHOLLY_DIGESTED
        trained = frozenset(training.image_digests() if affordable else ())
        return cls(trained, frozenset(held_out.image_digests()) - trained)

    @classmethod
    def read(cls, workdir: Workdir) -> "Seen | None":
        """None for format 1, which kept too little."""
        if not workdir.seen_file.exists():
            return None
        with reading(workdir.seen_file) as stored:
            whole = stored["format_version"] > 1
            return cls(*(frozenset(stored[n]) for n in ("images", "held_out"))) if whole else None

    def write(self, workdir: Workdir) -> None:
        content = {"images": sorted(self.trained), "held_out": sorted(self.held_out)}
        write_json(workdir.seen_file, content)

    def validation(self, images: Split) -> Split:
        return _those(images, self.held_out.__contains__)


def undivided_labels(dataset: Dataset) -> str:
    return fingerprint([dataset.undivided.labels]) if dataset.undivided else ""


def source_mark(dataset: Dataset) -> str:
    """Tells one test split from another without reading all of it."""
    return fingerprint([dataset.test.labels, dataset.test.first(16).load()])


def scored_images(
    settings: Settings, dataset: Dataset, workdir: Workdir
) -> tuple[Split, tuple[str, ...]]:
    """The images to score, and any note that their results must carry."""
    _, origin = workdir.describe()
    source, count = settings.data.source, settings.eval.samples
    if settings.eval.split == "validation":
        notes = (IMPORTED,) * bool(origin.imported_weights)
        return _held_out(settings, dataset, workdir).first(count), notes
    if not dataset.undivided:
        images, seen = dataset.test.first(count), Seen.read(workdir)
        # A named test split stays whole, so that its number compares with other people's.
        repeats = sum(map(seen.trained.__contains__, images.image_digests())) if seen else 0
        if repeats <= len(images) / 100:
            return images, (f"The run trained on {repeats} of these images.",) * bool(repeats)

    divided_alike = undivided_labels(dataset) == origin.undivided_labels
    images = dataset.undivided if dataset.undivided and not divided_alike else dataset.test
    seen = _seen(dataset, workdir)
    used = seen.trained | seen.held_out
    chosen = (
        _those(images, lambda digest: digest not in used, count) if used else images.first(count)
    )
    if not len(chosen):
        raise InputError(f"The run was trained on every image in {source}. Give it other images.")
    if not np.array_equal(chosen.rows, images.first(count).rows):
        log.info(f"Left out the images in {source} that the run was trained on.")
    return chosen, ()


def _held_out(settings: Settings, dataset: Dataset, workdir: Workdir) -> Split:
    seen, (stored, origin) = _seen(dataset, workdir), workdir.describe()
    if not origin.training_images:
        raise InputError(
            "These weights were trained elsewhere, so no training image is known to be held out. "
            "Set eval.split=test."
        )
    images = seen.validation(training_images(stored.data, dataset)[1])
    if len(images) < len(seen.held_out):  # The data has changed, so look through all of it.
        images = seen.validation(dataset.undivided or dataset.train or images)
    if not len(images):
        raise InputError(
            f"{settings.data.source} has no image that this run is known to have held out. Give it "
            "the data that it was trained on, or set eval.split=test."
        )
    return images


def _seen(dataset: Dataset, workdir: Workdir) -> Seen:
    """A format 1 run's is found again if this is its data. Otherwise it may have a short list."""
    settings, origin = workdir.describe()
    if (seen := Seen.read(workdir)) or not origin.training_images:
        return seen or Seen()
    if dataset.train and len(dataset.train) > (settings.data.validation_samples or 0):
        training, held_out = training_images(settings.data, dataset)
        if training.digest() == origin.training_images:
            return Seen.of(dataset, training, held_out)
    if not workdir.seen_file.exists():
        return Seen()
    with reading(workdir.seen_file) as stored:
        return Seen(frozenset(stored["images"]))


def _those(images: Split, wanted: Callable[[str], bool], count: int | None = None) -> Split:
    places: Iterable[int] = (n for n, digest in enumerate(images.image_digests()) if wanted(digest))
    return images.select(np.fromiter(islice(places, count), int))
