"""A network bound to its weights, in inference mode."""

from functools import partial
from typing import Any

import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from anf_jax.data.decoding import Framing
from anf_jax.errors import InputError
from anf_jax.kernels.switch import accelerate_if_enabled
from anf_jax.models.batching import as_pixels, on_any_batch
from anf_jax.models.network import Network, Variables


@struct.dataclass
class Classifier:
    """(N, H, W, C) pixels in [0, 1], or uint8, to (N, classes) logits.

    It is a pytree whose leaves are the weights, so under `jit` they travel as arguments and
    other weights of the same shape compile nothing. `framing` is how its images were made.
    """

    network: Network = struct.field(pytree_node=False)
    variables: Variables = struct.field(repr=False)
    class_names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    framing: Framing | None = struct.field(pytree_node=False, default=None)

    @on_any_batch
    def __call__(self, images: Array) -> Array:
        return self.logits(self.features(images))

    @property
    def feature_count(self) -> int:
        return self.variables["params"]["head"]["kernel"].shape[0]

    def preprocess(self, images: Any) -> np.ndarray:
        """Files, Pillow images or uint8 arrays, scaled and cropped as this model's test images."""
        assert self.framing is not None, "Only a loaded model knows how its images were made."
        return self.framing.preprocess(images)

    def features(self, images: ArrayLike) -> Array:
        """The penultimate vector z."""
        return self._on_images(images, method="features")

    def logits(self, features: Array, reference: Array | None = None, k: int = 0) -> Any:
        """The head alone; with a reference, k features are masked."""
        return self.network.apply(self.variables, features, reference, k, method="logits")

    def taps(self, images: ArrayLike) -> tuple[Array, ...]:
        """The first layer's output, then each block's. The ANF paper calls the second J'."""
        features, sown = self._on_images(images, method="features", mutable="taps")
        return *sown["taps"]["first_layer"], *sown["taps"].get("body", {}).get("blocks", [features])

    def _on_images(self, images: ArrayLike, **options: Any) -> Any:
        pixels = as_pixels(images)
        if self.framing and pixels.shape[1:] != self.framing.shape:
            raise InputError(
                f"The model takes images of shape {self.framing.shape}, and got "
                f"{pixels.shape[1:]}. model.preprocess(images) scales and crops them."
            )
        return accelerate_if_enabled(partial(self.network.apply, **options))(self.variables, pixels)
