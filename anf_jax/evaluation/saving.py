"""Adversarial images as PNG files that still fool the model, and still lie in the ball."""

from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from anf_jax.attacks.threat import ORDERS
from anf_jax.errors import InputError
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.report import Report
from anf_jax.evaluation.suites import single_stage
from anf_jax.radii import Threat

# An image at the boundary is put right by rounding, so each is also attacked on past its success.
DEEPER = ("apgd:steps=20", "apgd-t:steps=20:targets=3", "apgd-t")
SCALES = (1.0, 1.1, 1.5, 0.98, 0.95, 0.9, 0.8)


class SavedImages(NamedTuple):
    """Indices of the broken images: those that were written, and those that 8 bits cannot hold."""

    written: list[int]
    lost: list[int]

    def __str__(self) -> str:
        return (
            f"Wrote {len(self.written)} PNG files, each verified after rounding. "
            f"{len(self.lost)} broken images could not be made to survive rounding."
        )


def save_pngs(evaluator: Evaluator, report: Report, folder: Path) -> SavedImages:
    samples, engine = evaluator.samples, evaluator.engine
    if report.adversarial is None or not samples.layout.pictures or samples.shape[2] not in (1, 3):
        raise InputError("PNG files need grey or RGB images, evaluated with keep_images=True.")
    threat, broken = Threat(report.norm, report.eps), np.flatnonzero(report.clean & ~report.robust)
    folder.mkdir(parents=True, exist_ok=True)
    left = set(broken.tolist())

    def try_out(found: Iterable[tuple[int, np.ndarray]]) -> None:
        rounded = ((n, x) for n, image in found for x in _roundings(samples[n], image, threat))
        for batch in batched((pair for pair in rounded if pair[0] in left), engine.batch_size):
            indices, levels = zip(*batch, strict=True)
            images = np.stack(levels).astype(np.float32) / 255
            _, margins = engine.compute_verified_logits(images, indices)
            for index, image, margin in zip(indices, levels, margins, strict=True):
                if margin <= 0 and index in left:
                    left.remove(index)
                    pixels = image[..., 0] if image.shape[2] == 1 else image
                    Image.fromarray(pixels).save(
                        folder / f"{index}_label{report.labels[index]}.png"
                    )

    try_out([(n, samples.layout.as_picture(report.adversarial[n])) for n in sorted(left)])
    # In L-inf the ball's corners lie on whole grey levels only if its radius does.
    levels = np.floor(threat.eps * 255 + 1e-6) / 255
    inner = Threat("linf", levels) if threat.norm == "linf" else threat
    for stage in (single_stage(name, threat.norm) for name in DEEPER):
        if left and any(s.backward for s in report.stages):
            jobs = evaluator.make_jobs(stage, np.isin(np.arange(len(samples)), list(left)))
            for results in engine.attack(
                stage, inner, jobs, stop_on_success=False, keep_images=True
            ):
                try_out(zip(results.indices.tolist(), results.images, strict=True))
    return SavedImages(sorted(set(broken.tolist()) - left), sorted(left))


def _roundings(clean: np.ndarray, image: np.ndarray, threat: Threat) -> Iterator[np.ndarray]:
    """uint8 images near this one, inside the ball."""
    centre, radius = 255 * clean.astype(np.float64), 255 * threat.eps + 1e-4
    for scale in SCALES:
        levels = np.rint(centre + scale * (255.0 * image - centre))
        if threat.norm == "linf":
            levels = levels.clip(np.ceil(centre - radius), np.floor(centre + radius))
        levels = levels.clip(0, 255)
        if np.linalg.norm((levels - centre).ravel(), ORDERS[threat.norm]) <= radius:
            yield levels.astype(np.uint8)
