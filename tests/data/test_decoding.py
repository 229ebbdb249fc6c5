"""Unusual image files, and the preprocessing that a model's source states."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from anf_jax import InputError
from anf_jax.data.decoding import Framing, Picture, Resize
from anf_jax.data.sources import open_dataset
from anf_jax.data.splits import Wanted
from tests.support import encode


def opened(root, files, suffix="png", **wanted):
    for number, content in enumerate(files):
        (folder := root / "test" / f"{number:03}").mkdir(parents=True)
        (folder / f"0.{suffix}").write_bytes(content)
    return open_dataset(str(root), wanted=Wanted(**wanted))


def decoded(dataset):
    return dataset.test.load()[np.argsort(dataset.test.labels)]


@pytest.mark.parametrize(
    ("values", "dtype", "expected", "note"),
    [
        ((0.2, 1.0000002), np.float32, [51, 255], "0 to 1"),
        ((0.0, 5.5, 200), np.float32, [0, 5, 200], "0 to 255"),
        ((200, 4095), np.uint16, [12, 255], "12-bit"),
        ((100, 200), np.uint16, [100, 200], "8-bit"),
        ((257,) * 199 + (65535,), np.uint16, [1] * 199 + [255], "16-bit"),
    ],
)
def test_deep_files_share_one_scale(tmp_path, values, dtype, expected, note):
    files = [encode(np.full((4, 4), value, dtype), "TIFF") for value in values]
    dataset = opened(tmp_path, files, "tif")
    assert decoded(dataset)[:, 0, 0, 0].tolist() == expected and note in dataset.description()


@pytest.mark.parametrize("value", [-1, 2.5, np.nan, 3000])
def test_floats_on_no_known_scale_are_refused(tmp_path, value):
    with pytest.raises(InputError, match="run from"):
        opened(tmp_path, [encode(np.full((4, 4), value, np.float32), "TIFF")], "tif")


def colour_png(value):
    """One pixel with 16 bits a channel, which Pillow cannot write."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, *[value] * 3))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, pixels, b"IEND")
    )


def test_12_bit_colour_is_refused_and_16_bit_colour_is_read(tmp_path):
    assert decoded(opened(tmp_path / "a", [colour_png(200 * 257)])).max() == 200
    with pytest.raises(InputError, match="only their low bits"):
        opened(tmp_path / "b", [colour_png(4095)])


@pytest.mark.parametrize(("ink", "expected"), [(0, [255, 0]), (255, [0, 255])])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_background_shows(tmp_path, mode, ink, expected):
    drawing = Image.fromarray(np.uint8([[[ink] * 3 + [0], [ink] * 3 + [255]]])).convert(mode)
    assert decoded(opened(tmp_path, [encode(drawing)]))[0, 0, :, 0].tolist() == expected


def test_a_cut_out_photograph_keeps_its_stored_colours(tmp_path):
    pixels = np.uint8([[[0, 0, 0, 0], [200, 90, 9, 255]]])
    np.testing.assert_array_equal(decoded(opened(tmp_path, [encode(pixels)]))[0], pixels[..., :3])


def test_heic(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16), (200, 100, 50))).save(tmp_path / "a")
    dataset = opened(tmp_path, [(tmp_path / "a").read_bytes()], "HEIC")
    np.testing.assert_allclose(decoded(dataset)[0, 0, 0], (200, 100, 50), atol=4)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"junkjunkjunk", b"II*\0", b"II*\0\x08\0\0\0\xff\xff"])
def test_malformed_exif_is_ignored(tmp_path, exif):
    dataset = opened(tmp_path, [encode(np.full((4, 4), 9, np.uint8), exif=exif)])
    crop = dataset.test.framing.random(dataset.test.picture(0), np.random.default_rng(0))
    assert decoded(dataset).max() == crop.max() == 9


def photographs():
    rng = np.random.default_rng(0)
    for shape in [(47, 61), (90, 53), (20, 27), (600, 811)]:
        yield encode(rng.integers(0, 256, (*shape, 3), np.uint8), "JPEG")


def test_pixels_equal_timms(tmp_path):
    timm = pytest.importorskip("timm")
    resize = Resize(int(32 / 0.95), "bicubic")
    ours = decoded(opened(tmp_path, photographs(), "jpg", side=32, resize=resize))
    theirs = timm.data.create_transform(32, interpolation="bicubic", crop_pct=0.95, normalize=False)
    for image, file in zip(ours, sorted(tmp_path.rglob("*.jpg")), strict=True):
        np.testing.assert_array_equal(image, theirs(Image.open(file)).permute(1, 2, 0))


@pytest.mark.parametrize(
    ("size", "stated"), [(35, {"shortest_edge": 35}), ((39, 35), {"height": 39, "width": 35})]
)
def test_pixels_equal_those_of_transformers(tmp_path, size, stated):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.BitImageProcessorPil(
        size=stated, crop_size=32, do_rescale=False, do_normalize=False
    )
    framing = Framing((32, 32, 3), resize=Resize(size, "bicubic", round_down=True))
    for content in photographs():
        (tmp_path / "a.jpg").write_bytes(content)
        expected = theirs(Image.open(tmp_path / "a.jpg"))["pixel_values"][0]
        np.testing.assert_array_equal(
            framing.centre(Picture("", content)), np.transpose(expected, (1, 2, 0))
        )
