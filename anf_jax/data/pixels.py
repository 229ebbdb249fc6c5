"""Pixels of any depth or transparency to 8 bits that show the picture."""

import numpy as np
from PIL import Image

from anf_jax.errors import InputError

DEPTHS = (8, 10, 12, 14, 16)  # What cameras and scanners store in 16-bit files.


def white_level(origin: str, pixels: np.ndarray) -> int:
    """The value that stands for white: the lowest usual one that no pixel is above."""
    low, high = float(pixels.min()), float(pixels.max())
    deep = pixels.dtype.name in ("uint16", "int32")
    for white in (1, *(2**bits - 1 for bits in DEPTHS if deep or bits == 8)):
        slack = white / 510 if pixels.dtype.kind == "f" else 0  # Rounds to the same 8 bits.
        normalised = white == 255 and high <= 16 and (pixels % 1).any()
        if -slack <= low and high <= white + slack and not normalised:
            return white
    raise InputError(
        f"The pixels in {origin} run from {low:.4g} to {high:.4g}. Store them as uint8 or in "
        "[0, 1], and put any normalisation in model.mean and model.std."
    )


def scale_note(white: int) -> str:
    depth = f"{white.bit_length()}-bit " if white > 1 else ""
    return f"{depth}pixels read as 0 to {white:,}"


def as_uint8(pixels: np.ndarray, white: int) -> np.ndarray:
    return np.rint(pixels * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


def without_alpha(image: Image.Image) -> Image.Image:
    """Alpha is dropped, as torchvision does, unless the picture would vanish with it.

    It would when most of the ink has the colour that is stored under the transparent parts.
    """
    image = image.convert("RGBA")
    pixels = np.asarray(image)
    colour, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() < min(128, alpha.max()):
        hidden = np.median(colour[alpha == alpha.min()], 0)
        lost = np.abs(colour - hidden).max(-1) < 32
        if np.average(lost, weights=alpha - alpha.min()) > 0.5:
            paper = Image.new("RGBA", image.size, "white" if hidden.mean() < 128 else "black")
            image = Image.alpha_composite(paper, image)
    return image.convert("RGB")
