"""What every source becomes: labelled images of one shape, decoded only when they are asked for."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from anf_jax.data.decoding import Framing, Picture
from anf_jax.data.records import first_few
from anf_jax.errors import InputError
from anf_jax.runtime.host import cpu_cores, in_parallel

WHOLLY_DIGESTED = 8 * 2**30  # Bytes of pixels. A larger split is known by its labels and a sample.
DIGEST_SAMPLE, DIGEST_CHUNK = 256, 256


@dataclass(frozen=True)
class Split:
    """Images by position. `fetch` maps a row of the source to its picture."""

    fetch: Callable[[int], Picture]
    framing: Framing
    rows: np.ndarray
    labels: np.ndarray
    pixels: np.ndarray | None = None  # By position, once they are held in memory.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> np.ndarray:
        if self.pixels is not None:
            return self.pixels[position]
        return self.framing.centre(self.picture(position))

    def picture(self, position: int) -> Picture:
        return self.fetch(int(self.rows[position]))

    def select(self, positions: np.ndarray | slice) -> "Split":
        pixels = None if self.pixels is None else self.pixels[positions]
        return replace(
            self, rows=self.rows[positions], labels=self.labels[positions], pixels=pixels
        )

    def in_memory(self) -> "Split":
        return replace(self, pixels=self.load())

    def first(self, count: int | None) -> "Split":
        return self.select(slice(count))

    @property
    def pixel_bytes(self) -> int:
        return len(self) * int(np.prod(self.framing.shape))

    def load(self) -> np.ndarray:
        """All the images as one uint8 array."""
        images = np.empty((len(self), *self.framing.shape), np.uint8)

        def fill(positions: np.ndarray) -> None:
            for position in positions:
                images[position] = self[position]

        # Tiny images spend their time in Python, where threads only get in each other's way.
        threads = 1 if self.framing.shape[0] < 64 else cpu_cores()
        in_parallel(fill, threads, np.array_split(np.arange(len(self)), len(self) // 64 + 1))
        return images

    def digest(self) -> str:
        """Of the pixels and labels. Reading them also finds any damaged image."""
        read = self
        if self.pixel_bytes > WHOLLY_DIGESTED:
            read = self.select(slice(None, None, len(self) // DIGEST_SAMPLE))
        return fingerprint(chain(read._chunks(), [self.labels]))

    def image_digests(self) -> Iterator[str]:
        return (fingerprint([image]) for image in chain.from_iterable(self._chunks()))

    def _chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), DIGEST_CHUNK):
            yield self.select(slice(start, start + DIGEST_CHUNK)).load()


@dataclass(frozen=True)
class Dataset:
    """A source's splits. One that is used only for evaluation may lack training images.

    If the source has no test split, `train` and `test` are parts of `undivided`.
    """

    train: Split | None
    test: Split
    class_names: tuple[str, ...]
    undivided: Split | None = None
    layout: str = "images"
    notes: tuple[str, ...] = ()

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.test.framing.shape

    def description(self) -> str:
        """What was read, and on a second line what was passed over or is not obvious."""
        training = f"{len(self.train):,} training and " if self.train else ""
        count = (
            f"{len(self.undivided):,}" if self.undivided else f"{training}{len(self.test):,} test"
        )
        read = (
            f"Read {self.layout}: {count} images of {' x '.join(map(str, self.image_shape))}, "
            f"in {len(self.class_names):,} classes ({first_few(self.class_names)})."
        )
        automatic = [
            "no test split, so training holds out a fixed fifth of each class, "
            "and a model is scored on the images that it has not seen"
        ]
        notes = "; ".join([*self.notes, *(automatic if self.undivided else [])])
        return f"{read}\nNotes: {notes}." if notes else read


def hold_out(split: Split, count: int | None) -> tuple[Split, Split]:
    """Training and validation images. By default a tenth, at most 1,000, is held out.

    The choice is random, since sources are often sorted by class, but the same for every run.
    """
    if count is None:
        count = min(1000, len(split) // 10)
    if count >= len(split):
        raise InputError(
            f"data.validation_samples={count} leaves none of the {len(split)} training images "
            "to train on. Lower it."
        )
    # RandomState's stream is frozen across NumPy versions, unlike the default generator's.
    held = np.random.RandomState(0).permutation(len(split)) < count
    return split.select(~held), split.select(held)


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """A short digest of the arrays' contents."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
