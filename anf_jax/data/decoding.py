"""Image files and arrays to uint8 arrays of one shape."""

import io
import math
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from anf_jax.data.pixels import as_uint8, white_level, without_alpha
from anf_jax.errors import InputError, require_known

LARGEST_SIDE = 1024  # Of what the network sees.
MOST_PIXELS = 80_000_000  # Of a file.
# Pillow knows more, but reads some of those by running other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
CENTRE_SHARE = 224 / 256
CROP_AREAS, CROP_ASPECTS, CROP_TRIES = (0.08, 1.0), (3 / 4, 4 / 3), 10
TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture(NamedTuple):
    """`content` is a file's path, its bytes, or (H, W, C) uint8. `name` is for messages."""

    name: str
    content: str | bytes | np.ndarray


@dataclass(frozen=True)
class Resize:
    """Scaling before a centre crop: of the shorter side to an int, or to (height, width).

    Where the margins cannot be equal, torchvision and timm round the crop's corner to the nearest
    even number. Transformers rounds it down, as `round_down` does.
    """

    size: int | tuple[int, int]
    interpolation: str = "bilinear"
    round_down: bool = False

    def __post_init__(self) -> None:
        known = [kind.name.lower() for kind in Image.Resampling]
        require_known("interpolation", self.interpolation, known)
        if not isinstance(self.size, int):  # JSON gives a list.
            object.__setattr__(self, "size", tuple(self.size))

    def cropped(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if isinstance(self.size, int):
            across, down = (self.size * length // min(image.size) for length in image.size)
        else:
            down, across = self.size
        corner = math.floor if self.round_down else round
        left, top = corner((across - width) / 2), corner((down - height) / 2)
        image = image.resize((across, down), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + width, top + height))


@dataclass(frozen=True)
class Framing:
    """How a picture of any size becomes `shape`: scaled to cover it and cropped about the centre.

    `resize` replaces that scaling; `imagenet` stands for the usual 256 pixels to a crop of 224.
    `white` is the top of the scale in 16-bit and float files. Without it, each file finds its own.
    """

    shape: tuple[int, ...]
    imagenet: bool = False
    resize: Resize | None = None
    white: int | None = None

    def preprocess(self, images: Iterable[Any]) -> np.ndarray:
        """Image files, Pillow images or uint8 arrays of any size, as one uint8 batch of `shape`."""
        alone = isinstance(images, str | os.PathLike | Image.Image)
        return np.stack([self.centre(_picture(image)) for image in ([images] if alone else images)])

    def scaled_for(self, files: list[str]) -> "Framing":
        pictures = [_picture(file) for file in files]
        return replace(self, white=common_white(pictures[:64], pictures, self.white))

    def centre(self, picture: Picture) -> np.ndarray:
        height, width, _ = self.shape
        resize = self.resize or (Resize(int(height / CENTRE_SHARE)) if self.imagenet else None)
        if getattr(picture.content, "shape", None) == self.shape and not resize:
            return np.asarray(picture.content)
        with _opened(picture) as file:
            if not self.resize:
                file.draft(None, (4 * max(height, width),) * 2)  # A huge JPEG decodes scaled down.
            image = _upright(self._converted(file, picture.name), file)
            if resize:
                image = resize.cropped(image, height, width)
            elif image.size != (width, height):
                image = ImageOps.fit(image, (width, height))
            return np.asarray(image).reshape(self.shape)

    def random(self, picture: Picture, rng: np.random.Generator) -> np.ndarray:
        """ImageNet's training crop, of random area and aspect. The shape must be square."""
        side = self.shape[0]
        with _opened(picture) as image:
            width, box = image.width, random_box(image.width, image.height, rng)
            shrink = side / (box[2:] - box[:2]).min()
            image.draft(None, (math.ceil(shrink * width), math.ceil(shrink * image.height)))
            corners = np.minimum(box * (image.width / width), image.size * 2).tolist()
            whole = self._converted(image, picture.name)
            crop = whole.resize((side, side), Image.Resampling.BILINEAR, corners)
            return np.asarray(_upright(crop, image)).reshape(self.shape)

    def _converted(self, image: Image.Image, name: str) -> Image.Image:
        image.load()
        if image.mode[0] in "IF":  # Pillow would clip these to 0..255 instead of scaling them.
            pixels = np.asarray(image)
            usual = self.white or 0
            white = usual if 0 < pixels.max() <= 1.01 * usual else white_level(name, pixels)
            image = image.convert("L") if white == 255 else Image.fromarray(as_uint8(pixels, white))
        elif image.has_transparency_data:
            image = without_alpha(image)
        mode = "L" if self.shape[2] == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)


def _picture(image: Any) -> Picture:
    if isinstance(image, str | os.PathLike):
        return Picture(str(image), str(image))
    image = image.convert("RGB") if isinstance(image, Image.Image) else image
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise InputError(
            "preprocess takes a list of files, Pillow images or (H, W, C) uint8 arrays."
        )
    return Picture("An image", pixels)


def common_white(
    samples: Iterable[Picture], every: Iterable[Picture], trained: int | None = None
) -> int | None:
    """One scale for `every` 16-bit or float picture, or None if `samples` has no such picture.

    16-bit pictures that fit the scale on which a model was `trained` are dark, and keep that scale.
    """
    if not any(sampled := set(map(_depth, samples))):
        return None
    whites: dict[str, int] = {}
    dim = None
    for picture in every:
        if depth := _depth(picture):
            with _opened(picture) as image:
                pixels = np.asarray(image)
            if depth == "colour":  # Pillow keeps only the high byte of these.
                pixels = pixels[..., :3].astype(np.uint16) << 8
            elif depth == "float" and 1.01 < pixels.max() <= 16 and pixels.min() >= 0:
                dim = picture  # Either dark on a scale to 255, or normalised.
                continue
            whites[depth] = max(whites.get(depth, 0), white_level(picture.name, pixels))
            if whites[depth] == 65535 and "float" not in sampled:
                return 65535
    if "colour" in whites or len(whites) > 1:
        raise InputError(
            f"{picture.name} is among 16-bit colour files that use only their low bits, or among "
            "both float and 16-bit files. Save them all with 8 bits a channel."
        )
    if dim and whites.get("float") != 255:
        with _opened(dim) as image:
            return white_level(dim.name, np.asarray(image))
    return max(*whites.values(), (trained or 0) * ("grey" in whites))


def _depth(picture: Picture) -> str:
    with _opened(picture) as image:
        if image.mode[0] in "IF":
            return "float" if image.mode == "F" else "grey"
        return "colour" if re.search(";16[BLN]", str(getattr(image, "tile", ""))) else ""


def common_shape(samples: Iterable[Picture], side: int | None) -> tuple[int, int, int]:
    """`side` square, or else the commonest size; one channel only if all samples are grey."""
    sizes, grey = [], True
    for picture in samples:
        with _opened(picture) as image:
            sizes.append((side, side) if side else _upright_size(image))
            grey &= Image.getmodebase(image.mode) == "L" and image.mode != "P"
    width, height = max(sizes, key=sizes.count)
    if max(width, height) > LARGEST_SIDE:
        raise InputError(
            f"The images are {width} x {height}, over the limit of {LARGEST_SIDE} pixels a side. "
            "Have them scaled down, as with --config.data.image_size=64."
        )
    return height, width, 1 if grey else 3


def _orientation(file: Image.Image) -> int:
    if file.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        return file.getexif().get(0x0112, 1)
    except (SyntaxError, ValueError, TypeError, struct.error):  # Viewers ignore bad EXIF too.
        return 1


def _upright(image: Image.Image, file: Image.Image) -> Image.Image:
    turn = TURNS.get(_orientation(file))
    return image if turn is None else image.transpose(turn)


def _upright_size(file: Image.Image) -> tuple[int, int]:
    return (file.height, file.width) if _orientation(file) in (5, 6, 7, 8) else file.size


def random_box(width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """Left, top, right and bottom."""
    whole = np.array([width, height])
    for _ in range(CROP_TRIES):
        area = width * height * rng.uniform(*CROP_AREAS)
        aspect = math.exp(rng.uniform(*np.log(CROP_ASPECTS)))
        size = np.rint(np.sqrt([area * aspect, area / aspect])).clip(1).astype(int)
        if (size <= whole).all():
            corner = rng.integers(whole - size + 1)
            return np.concatenate([corner, corner + size])
    size = np.minimum(whole, np.ceil(CROP_ASPECTS[1] * whole.min()))
    return np.concatenate([whole - size, whole + size]) / 2


@cache
def _formats() -> list[str]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    return [kind for kind in FORMATS if kind in Image.OPEN]


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    if isinstance(content, np.ndarray):
        yield Image.fromarray(content[..., 0] if content.shape[2] == 1 else content)
        return
    try:
        file = content if isinstance(content, str) else io.BytesIO(content)
        with Image.open(file, formats=_formats()) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(
            f"{picture.name} is over the limit of {MOST_PIXELS // 10**6} megapixels. Scale it down."
        ) from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(
            f"{picture.name} is not a readable image. Save it again as PNG or JPEG, or remove it."
        ) from error
