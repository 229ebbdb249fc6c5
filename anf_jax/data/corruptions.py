"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich), in their published layout."""

from pathlib import Path

import numpy as np

from anf_jax.errors import InputError

KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = 5


def read_corruptions(folder: Path) -> dict[tuple[str, int], tuple[np.ndarray, np.ndarray]]:
    """Memory-mapped uint8 images, and their labels, by kind and severity from 1 to 5."""
    files = {name: folder / f"{name}.npy" for name in ("labels", *KINDS)}
    if missing := [file.name for file in files.values() if not file.is_file()]:
        raise InputError(
            f"{folder} lacks {', '.join(missing)}. Give the folder that CIFAR-10-C.tar or "
            "CIFAR-100-C.tar unpacks to: the standard score needs all 15 corruptions."
        )
    labels = _mapped(files["labels"])
    whole = labels.ndim == 1 and labels.dtype.kind in "iu" and len(labels) % SEVERITIES == 0
    if not (whole and labels.size and labels.min() >= 0):
        raise InputError(
            f"{files['labels']} must hold a class number for each image at each of the "
            f"{SEVERITIES} severities. Unpack the archive again."
        )
    found = {}
    for kind in KINDS:
        images = _mapped(files[kind])
        if images.dtype != np.uint8 or images.shape[:1] + images.shape[3:] != (len(labels), 3):
            raise InputError(
                f"{files[kind]} holds {images.dtype} of shape {images.shape}, not "
                f"{len(labels):,} uint8 colour images. Unpack the archive again."
            )
        parts = np.split(images, SEVERITIES), np.split(np.array(labels, np.int32), SEVERITIES)
        for severity, part in enumerate(zip(*parts, strict=True), 1):
            found[kind, severity] = part
    return found


def _mapped(file: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{file} is damaged ({error}). Unpack the archive again.") from error
