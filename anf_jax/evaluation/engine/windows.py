"""The images that are on a device: all of them if they fit, and otherwise a window at a time."""

import threading
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from anf_jax.evaluation.inputs import Samples
from anf_jax.runtime.platform import round_up_to_power_of_two

MIN_WINDOW_SIZE = 64


class Window(NamedTuple):
    """`images` on a device, and the row there of each image that was asked for."""

    images: Array
    rows: np.ndarray


class WindowLoader:
    """Uploads at most `capacity` images at once. A set that fits is uploaded only once."""

    def __init__(self, samples: Samples, capacity: int) -> None:
        self.samples, self.capacity = samples, capacity
        self._resident_images: dict[jax.Device, Array] = {}
        self._lock = threading.Lock()

    def load_window(self, indices: np.ndarray, device: jax.Device) -> Window:
        if len(self.samples) > self.capacity:
            return Window(self._upload_images(indices, device), np.arange(len(indices)))
        with self._lock:
            if device not in self._resident_images:
                all_indices = np.arange(len(self.samples))
                self._resident_images[device] = self._upload_images(all_indices, device)
        return Window(self._resident_images[device], indices)

    def _upload_images(self, indices: np.ndarray, device: jax.Device) -> Array:
        size = round_up_to_power_of_two(max(len(indices), MIN_WINDOW_SIZE))  # Few shapes compile.
        images = np.zeros((min(size, self.capacity), *self.samples.shape), np.float32)
        self.samples.read_into(images[: len(indices)], indices)
        return jax.device_put(images, device)
