"""The images and labels handed to the evaluator, checked. They are never modified."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from anf_jax.errors import InputError

ROUNDING = 1e-5  # Resizing in floats leaves pixels such as 1.0000002.
VALUES_PER_READ = 2**18


@dataclass(frozen=True)
class Layout:
    """The shape in which a user's samples came. The engine sees each as an (H, W, C) picture."""

    given: tuple[int, ...]
    channels_first: bool

    @property
    def pictures(self) -> bool:
        return len(self.given) == 3

    def as_picture(self, sample: np.ndarray) -> np.ndarray:
        return self.as_pictures(sample[None])[0]

    def as_pictures(self, batch: np.ndarray) -> np.ndarray:
        if self.pictures:
            return batch.transpose(0, 2, 3, 1) if self.channels_first else batch
        return batch.reshape(len(batch), -1, max(self.given[-1:], default=1), 1)

    def restore(self, batch: Any) -> Any:
        if self.pictures:
            return batch.transpose(0, 3, 1, 2).copy() if self.channels_first else batch
        return batch.reshape(len(batch), *self.given)


class Samples:
    """Gives one float32 (H, W, C) image for an index.

    `images` is anything indexable. Without `labels`, it gives (image, label) pairs.
    """

    def __init__(self, images: Any, labels: Any = None, for_torch: bool = False) -> None:
        if hasattr(images, "dataset") and hasattr(images, "batch_sampler"):
            raise InputError("images is a DataLoader. Pass its dataset: loader.dataset.")
        if not (hasattr(images, "__len__") and hasattr(images, "__getitem__")):
            raise InputError(f"images is a {type(images).__name__}. Pass an array or a Dataset.")
        if hasattr(images, "device"):
            images = _array(images)  # Indexing a device array image by image is slow.
        if len(images) == 0:
            raise InputError("There are no images. Pass at least one.")
        first = images[0]
        self._paired = isinstance(first, tuple | list) and len(first) == 2 and np.ndim(first[0]) > 0
        if labels is None and not self._paired:
            raise InputError("labels is missing. Pass them, or a Dataset of (image, label) pairs.")
        self._images, given = images, _array(first[0] if self._paired else first).shape
        self.layout = Layout(given, len(given) == 3 and _channels_first(given, for_torch))
        self.shape = self.layout.as_picture(np.empty(given)).shape
        if labels is None:
            labels = [_array(images[index][1]) for index in range(len(images))]
        self.labels = _classes(_array(labels), len(images))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def size(self) -> int:
        """The number of values in one sample."""
        return int(np.prod(self.shape))

    def __getitem__(self, index: int) -> np.ndarray:
        image = to_pixels(self._images[index][0] if self._paired else self._images[index])
        if image.shape != self.layout.given:
            raise InputError(
                f"Image {index} has shape {image.shape}, unlike the first. Resize them all alike."
            )
        return self.layout.as_picture(image)

    def stack(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        images = np.empty((len(indices), *self.shape), np.float32)
        self.read_into(images, np.asarray(indices))
        return images

    def read_into(self, output: np.ndarray, indices: np.ndarray) -> None:
        """Write the images of `indices` to `output`. An array is read in cache-sized batches."""
        if not isinstance(self._images, np.ndarray) or self._images.dtype == object:
            for row, index in enumerate(indices.tolist()):
                output[row] = self[index]
            return
        batch_size = max(VALUES_PER_READ // self.size, 1)
        for start in range(0, len(indices), batch_size):
            rows = slice(start, start + batch_size)
            output[rows] = self.layout.as_pictures(to_pixels(self._images[indices[rows]]))

    @cached_property
    def fingerprint(self) -> str:
        """Names this set of images in every results file, so its bytes must never change."""
        digest = hashlib.sha256(self.labels.tobytes())
        for index in range(len(self)):
            digest.update(self[index].tobytes())
        return digest.hexdigest()[:16]

    def require_labels_below(self, classes: int) -> None:
        outside = self.labels[(self.labels < 0) | (self.labels >= classes)]
        if len(outside):
            raise InputError(
                f"There is a label {outside[0]}, but the model has {classes} classes. "
                f"Labels must run from 0 to {classes - 1}."
            )


def _channels_first(shape: tuple[int, ...], for_torch: bool) -> bool:
    """The framework's own order, unless only the other one looks like an image."""
    first, last = shape[0] in (1, 3) and shape[2] > 4, shape[2] in (1, 3) and shape[0] > 4
    return not last if for_torch else first


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # A PyTorch tensor, on any device.
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def _classes(labels: np.ndarray, count: int) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,) or labels.dtype.kind not in "biuf" or (labels % 1 != 0).any():
        raise InputError(
            f"labels is {labels.dtype} of shape {labels.shape}. Pass one whole number, or one "
            f"one-hot row, for each of the {count} images."
        )
    return labels.astype(np.int32)


def to_pixels(images: Any) -> np.ndarray:
    """uint8 or floats as float32 in [0, 1]."""
    images = _array(images)
    if images.dtype == np.uint8:
        return images.astype(np.float32) / 255
    if images.dtype.kind in "iubOUS":
        raise InputError(f"images is {images.dtype}. Pass uint8, or floats in [0, 1].")
    pixels = images.astype(np.float32)
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        raise InputError("images holds NaN or infinity. Remove or repair those images.")
    if low < -ROUNDING or high > 1 + ROUNDING:
        cure = (
            "Divide by 255, or pass uint8."
            if low >= 0 and high > 16
            else "If they are normalised, pass the raw pixels and normalise inside the model."
        )
        raise InputError(f"images runs from {low:.4g} to {high:.4g}, outside [0, 1]. {cure}")
    return pixels.clip(0, 1)
