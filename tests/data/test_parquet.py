import jax
import numpy as np
import pytest
from PIL import Image

from anf_jax import InputError
from anf_jax.data.augmentation import Augmentation
from anf_jax.data.dataset import hold_out
from anf_jax.data.sources import open_dataset
from tests.support import CLASSES, coloured_images, encode, write_parquet, write_parquet_folder


def test_images_labels_and_names_come_back(data):
    dataset = open_dataset(str(data))
    images, labels = coloured_images(76)
    assert (dataset.class_names, dataset.image_shape) == (CLASSES, (12, 12, 3))
    np.testing.assert_array_equal(dataset.train.load(), images)
    np.testing.assert_array_equal(dataset.train.labels, labels)
    assert len(dataset.test.first(5)) == 5


def test_no_file_is_in_two_splits(tmp_path):
    write_parquet_folder(tmp_path / "train_test")
    dataset = open_dataset(str(tmp_path))
    assert (len(dataset.train), len(dataset.test)) == (76, 21)


def test_held_out_images_are_never_trained_on(data):
    training, held_out = hold_out(open_dataset(str(data)).train, 12)
    assert len(held_out) == 12
    assert sorted([*training.rows, *held_out.rows]) == list(range(76))


def test_ordinary_files_just_work(tmp_path):
    grey = Image.new("L", (8, 8), 100)
    halves = Image.fromarray(np.repeat([[0] * 4 + [200] * 4], 8, 0).astype(np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 3
    encoded = [
        *(encode(grey.convert(mode)) for mode in ("RGB", "L", "RGBA", "P", "LA")),
        encode(grey.convert("CMYK"), "JPEG"),
        encode(np.full((8, 8), 100 * 257, np.uint16)),
        encode(grey.resize((20, 9))),
        encode(halves, exif=turned),
    ]
    write_parquet(tmp_path / "data" / "validation.parquet", encoded, [0] * len(encoded))
    (tmp_path / "README.md").write_text("stray")
    (tmp_path / "data" / "._validation.parquet").write_text("hidden")
    images = open_dataset(str(tmp_path)).test.load()
    np.testing.assert_allclose(images[:-1], np.full((8, 8, 8, 3), 100), atol=2)
    assert images[-1, 0, :, 0].tolist() == [200] * 4 + [0] * 4


GOOD = encode(np.zeros((4, 4, 3), np.uint8))
TEST = "test-00000-of-00001.parquet"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: (d / TEST).write_bytes((d / TEST).read_bytes()[:-20]), "is damaged"),
        (lambda d: (d / TEST).rename(d / "test-00000-of-00002.parquet"), "one of 2 shards"),
        (lambda d: write_parquet(d / TEST, [GOOD, b"junk"], [0, 1]), "Row 1 of .* not a readable"),
        (lambda d: write_parquet(d / TEST, [GOOD], [3]), "from 0 to 2"),
        (lambda d: write_parquet(d / TEST, [GOOD], [0], ["mauve"]), "the class 'mauve'"),
        (lambda d: write_parquet(d / TEST, [GOOD], [0.5]), "whole numbers or class names"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    damage(write_parquet_folder(tmp_path))
    with pytest.raises(InputError, match=message):
        open_dataset(str(tmp_path)).test.load()


def test_huge_images_are_refused(tmp_path):
    write_parquet(tmp_path / TEST, [encode(Image.new("L", (1025, 4)))], [0])
    with pytest.raises(InputError, match="limit of 1024"):
        open_dataset(str(tmp_path))


def test_augmentation_makes_every_shift_and_flip_and_nothing_else():
    image = np.arange(1, 10, dtype=np.uint8).reshape(3, 3, 1)
    keys = jax.random.split(jax.random.key(0), 300)
    made = jax.jit(jax.vmap(Augmentation(flip=True, crop_padding=1), (None, 0)))(image, keys)
    padded = np.pad(image[..., 0], 1)
    crops = [padded[i : i + 3, j : j + 3] for i in range(3) for j in range(3)]
    expected = {crop[:, ::way].tobytes() for crop in crops for way in (1, -1)}
    assert {crop.tobytes() for crop in np.asarray(made)} == expected


def test_training_noise_has_the_asked_deviation_and_does_not_wrap_around():
    image = np.broadcast_to(np.uint8([0, 128, 255]), (100, 100, 3))
    noisy = Augmentation(flip=False, crop_padding=0, noise=12 / 255)(image, jax.random.key(0))
    black, grey, white = np.moveaxis(np.asarray(noisy), -1, 0)
    assert noisy.dtype == np.uint8
    assert (grey.mean(), grey.std()) == pytest.approx((128, 12), abs=0.3)
    assert black.max() < 64 and white.min() > 191
