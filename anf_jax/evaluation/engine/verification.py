"""Trust no attack: project what it returned, and classify that again at full precision."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from anf_jax.attacks.losses import margin
from anf_jax.attacks.threat import ORDERS, Ball, select
from anf_jax.evaluation.compiled_model import CompiledModel
from anf_jax.evaluation.engine.attack_step import make_keys
from anf_jax.evaluation.engine.batch_sizes import BatchSizes

FRESH_DRAW_COUNT = 20
VERIFICATION_STREAM = np.uint32(0)  # The attacks' streams are odd.
STRETCH_FACTORS = (0, 1e-4, 1e-3, 1e-2, 1e-1)
RELATIVE_MARGIN_TOLERANCE = 1e-5  # Of the largest logit: well above float32's rounding.


class MeasuredRadii(NamedTuple):
    """Misclassified `images` with their margins and distances, which are inf where none was."""

    images: np.ndarray
    margins: np.ndarray
    radii: np.ndarray
    forward_counts: np.ndarray


@dataclass(frozen=True)
class Verifier:
    """Classifies images on one device. `labels` has every image's, by index."""

    model: CompiledModel
    labels: np.ndarray
    seed: np.uint32
    batch_sizes: BatchSizes
    device: jax.Device

    def classify_batch(
        self,
        images: Array | np.ndarray,
        indices: np.ndarray,
        count: int,
        draws: np.ndarray | int = 0,
        function: Partial | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and margins of the first `count` images of a padded batch.

        A randomised model gets keys that no attack has seen, numbered by `draws`. A `function`
        stands in for the model at full precision.
        """
        size, indices = len(indices), indices.astype(np.int32)
        with jax.default_device(self.device):
            if self.model.randomized:
                keys = make_keys(
                    self.seed, VERIFICATION_STREAM, indices, np.full(size, draws, "u4")
                )
            else:  # It ignores them, and deriving keys is slow to compile.
                keys = jax.random.wrap_key_data(
                    jnp.zeros((size, 2), np.uint32), impl="threefry2x32"
                )
        logits, margins = jax.device_get(
            compute_verified_logits(
                self.model.get_verifier(size, self.device) if function is None else function,
                jax.device_put(images, self.device),
                keys,
                self.labels[indices],
                np.int32(count if self.model.skips_nan_rows else size),
            )
        )
        return logits[:count], margins[:count]

    def classify_images(
        self, images: np.ndarray, indices: np.ndarray, draw: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and margins of any number of images."""
        batches = [
            self.classify_batch(images[rows], indices[rows], count, draw)
            for rows, count in self.batch_sizes.split_rows(len(images))
        ]
        logits, margins = map(np.concatenate, zip(*batches, strict=True))
        return logits, margins

    def compute_draw_accuracy(self, images: Array, indices: np.ndarray, count: int) -> np.ndarray:
        """Return how often a randomised model is right on each image of a padded batch."""
        if not self.model.randomized:
            return np.ones(count)
        draws = range(1, FRESH_DRAW_COUNT + 1)
        return np.mean([self.classify_batch(images, indices, count, n)[1] > 0 for n in draws], 0)

    def measure_radii(
        self, norm: str, candidates: np.ndarray, clean_images: np.ndarray, indices: np.ndarray
    ) -> MeasuredRadii:
        """Measure a minimum-norm attack's `candidates`, on the host and in float64.

        One that is classified correctly, or that rounding could put right, is moved outward.
        """
        images, margins = candidates.copy(), np.full(len(indices), np.inf, np.float32)
        forward_counts, rows = np.zeros(len(indices), int), np.arange(len(indices))
        for factor in STRETCH_FACTORS:
            if not len(rows):
                break
            moved = candidates[rows] + factor * (candidates[rows] - clean_images[rows])
            moved = np.nan_to_num(moved).clip(0, 1)
            logits, moved_margins = self.classify_images(moved, indices[rows])
            scales = np.abs(np.where(np.isfinite(logits), logits, 0)).max(1)
            is_clear = moved_margins <= -RELATIVE_MARGIN_TOLERANCE * scales
            is_kept = is_clear | (moved_margins <= 0) & (margins[rows] > 0)
            images[rows[is_kept]], margins[rows[is_kept]] = moved[is_kept], moved_margins[is_kept]
            forward_counts[rows] += 1
            rows = rows[~is_clear]
        deltas = (images.astype(np.float64) - clean_images).reshape(len(images), -1)
        radii = np.where(margins <= 0, np.linalg.norm(deltas, ORDERS[norm], axis=1), np.inf)
        return MeasuredRadii(images, margins, radii, forward_counts)


@partial(jax.jit, static_argnums=0)
def project_candidates(norm: str, candidates: Array, clean_images: Array, radius: Array) -> Array:
    """Force an attack's result into the ball and the pixel range, whatever it returned."""
    finite = jnp.where(jnp.isfinite(candidates), candidates, clean_images)
    return Ball(clean_images, radius, norm).project(finite)


@jax.jit
def compute_verified_logits(
    model: Partial, images: Array, keys: Array, labels: Array, row_count: Array
) -> tuple[Array, Array]:
    """Return logits and margins. The model sees NaN in the rows after `row_count`."""
    images = select(jnp.arange(len(images)) < row_count, images, jnp.full_like(images, jnp.nan))
    logits = model(images, keys)
    return logits, margin(logits, labels)
