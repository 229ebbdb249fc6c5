import pickle
import tarfile
import unicodedata

import numpy as np
import pytest
from PIL import Image

from anf_jax import InputError
from anf_jax.data import decoding, prepared
from anf_jax.data.decoding import Framing, Picture
from anf_jax.data.sources import open_dataset
from anf_jax.data.splits import Wanted
from tests.data import layouts
from tests.support import coloured_images, encode

NAMES = ("zèbre", "cat", "Dog")
SPLITS = {"train": coloured_images(15, 0, side=32), "test": coloured_images(9, 1, side=32)}


def contents(split, names):
    return sorted(zip(map(bytes, split.load()), (names[n] for n in split.labels), strict=True))


@pytest.mark.parametrize("layout", layouts.ALL)
def test_every_layout_gives_the_same_images_under_the_same_names(layout, tmp_path):
    source = str(layout(tmp_path, SPLITS, NAMES))
    for wanted in (None, Wanted(class_names=("unused", *NAMES[::-1]))):
        dataset = open_dataset(source, wanted=wanted)
        for split, (images, labels) in zip(
            (dataset.train, dataset.test), SPLITS.values(), strict=True
        ):
            expected = sorted(zip(map(bytes, images), np.array(NAMES)[labels], strict=True))
            assert contents(split, dataset.class_names) == expected


def test_a_prepared_set_is_found_by_name_and_indexed_once(tmp_path, monkeypatch):
    layouts.tfrecord(tmp_path, SPLITS, NAMES)
    monkeypatch.setattr(prepared, "INDEX_KEPT_FROM", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first = open_dataset("pets", str(tmp_path))
    monkeypatch.setattr(prepared, "tqdm", None)
    np.testing.assert_array_equal(
        open_dataset("pets:1.0.0", str(tmp_path)).test.load(), first.test.load()
    )


def test_stray_files_a_missing_class_and_decomposed_accents_shift_no_label(tmp_path):
    layouts.class_folders(tmp_path, {"Train": SPLITS["train"]}, NAMES)
    images, _ = SPLITS["test"]
    layouts.class_folders(
        tmp_path, {"valid": (images, [0] * 9)}, [unicodedata.normalize("NFD", NAMES[0])]
    )
    for stray in (
        "Train/cat/._1.png",
        "Train/cat/notes.txt",
        "Train/.git/x.png",
        "Train/empty/Thumbs.db",
        "test/1.png",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("junk")
    dataset = open_dataset(str(tmp_path))
    assert dataset.class_names == ("Dog", "cat", "zèbre")
    assert (len(dataset.train.load()), dataset.test.labels.tolist()) == (15, [2] * 9)


def test_without_splits_a_fifth_of_each_class_is_held_out_and_any_prefix_is_fair(tmp_path):
    layouts.class_folders(tmp_path, {"": coloured_images(60)}, NAMES)
    dataset = open_dataset(str(tmp_path))
    assert np.bincount(dataset.test.labels).tolist() == [4, 4, 4]
    assert sorted([*dataset.train.rows, *dataset.test.rows]) == list(range(60))
    assert np.bincount(dataset.undivided.first(9).labels).tolist() == [3, 3, 3]
    assert np.bincount(dataset.train.first(18).labels).min() >= 4


def test_an_array_sorted_by_class_is_sampled_fairly(tmp_path):
    images, labels = coloured_images(30)
    np.savez(tmp_path / "a.npz", test_images=images, test_labels=np.sort(labels)[:, None])
    assert np.bincount(open_dataset(str(tmp_path)).test.first(6).labels).tolist() == [2, 2, 2]


def test_numbered_classes_keep_their_numbers_under_a_larger_head(tmp_path):
    layouts.class_folders(tmp_path, {"val": SPLITS["test"]}, ("10", "2", "700"))
    assert open_dataset(str(tmp_path)).class_names == ("2", "10", "700")
    wanted = Wanted(outputs=1000, numerals="value")
    assert set(open_dataset(str(tmp_path), wanted=wanted).test.labels) == {2, 10, 700}


def test_imagenet_crops():
    """Each pixel holds its own coordinates, so a crop tells where it came from."""
    y, x = np.mgrid[:128, :256].astype(np.uint8)
    picture, framing = Picture("", encode(np.stack([x, y, x], -1))), Framing((112, 112, 3), True)
    assert framing.centre(picture)[[0, -1], [0, -1], :2].tolist() == [[72, 8], [183, 119]]
    crops = [framing.random(picture, np.random.default_rng(seed)) for seed in range(100)]
    width, height = np.array([np.ptp(crop[..., :2], (0, 1)) + 1.0 for crop in crops]).T
    assert 0.075 < (width * height).min() / 2**15 < 0.12 and (width * height).max() > 0.5 * 2**15
    assert 0.72 < (width / height).min() < 0.8 and 1.25 < (width / height).max() < 1.37


def test_a_rotated_16_bit_file_is_upright_and_scaled():
    turned = Image.Exif()
    turned[0x0112] = 6
    halves = np.repeat([[0] * 8 + [200 * 257] * 8], 8, 0).astype(np.uint16)
    picture = Picture("", encode(halves, exif=turned))
    assert decoding.common_shape([picture], None) == (16, 8, 1)
    assert Framing((16, 8, 1)).centre(picture)[:, 0, 0].tolist() == [0] * 8 + [200] * 8
    crops = [Framing((8, 8, 1)).random(picture, np.random.default_rng(n)) for n in range(9)]
    assert all((crop == crop[:, :1]).all() for crop in crops) and any(map(np.ptp, crops))


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_no_code_runs_from_a_data_file(tmp_path):
    layouts.cifar_python(tmp_path, SPLITS, NAMES)
    payload = Payload(tmp_path / "ran")
    (tmp_path / "cifar-10-batches-py" / "test_batch").write_bytes(pickle.dumps(payload))
    np.savez(tmp_path / "a.npz", x=np.array([payload]), y=[0])
    for source, message in [(tmp_path, "asks to run"), (tmp_path / "a.npz", "Python objects")]:
        with pytest.raises(InputError, match=message):
            open_dataset(str(source))
    assert not payload.file.exists()


def cut(file):
    file.write_bytes(file.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        (layouts.class_folders, lambda d: cut(d / "test/cat/4.PNG"), "4.PNG is not a readable"),
        (layouts.class_folders, lambda d: (d / "test/cat").rename(d / "test/Cat"), "class 'Cat'"),
        (layouts.tiny_imagenet, lambda d: next(d.glob("*/val/*/3.PNG")).unlink(), "about 3.PNG"),
        (layouts.cifar_binary, lambda d: cut(d / "test_batch.bin"), "not a whole CIFAR"),
        (
            layouts.cifar_python_packed,
            lambda f: f.write_bytes(f.read_bytes()[:9999]),
            "not a whole CIFAR",
        ),
        (layouts.tfrecord, lambda d: cut(next(d.glob("*/*test.tf*"))), "is damaged"),
        (layouts.npz, cut, "is damaged"),
        (layouts.npz, lambda f: np.savez(f, a=[1]), "has the arrays a"),
        (layouts.npz, lambda f: np.savez(f, x=-np.ones((2, 9, 9)), y=[0, 1]), "run from -1"),
        (layouts.npz, lambda f: np.savez(f, x=np.ones((2, 9, 9)), y=[0, 10**9]), "over the limit"),
    ],
)
def test_damage_is_named(layout, damage, message, tmp_path):
    damage(source := layout(tmp_path, SPLITS, NAMES))
    with pytest.raises(InputError, match=message):
        open_dataset(str(source)).test.load()


def test_a_file_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_PIXELS", 99)
    with pytest.raises(InputError, match=r"big\.png is over the limit"):
        Framing((4, 4, 3)).centre(Picture("big.png", encode(Image.new("L", (10, 10)))[:50]))


def test_the_real_tiny_imagenet_tree(reference, tmp_path):
    with tarfile.open(reference / "data" / "tiny-imagenet-slice.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    dataset = open_dataset(str(tmp_path))
    assert dataset.train.load().shape == (600, 64, 64, 3)
    listed = next(tmp_path.rglob("val_annotations.txt")).read_text()
    assert np.bincount(dataset.test.labels).tolist() == list(map(listed.count, dataset.class_names))
