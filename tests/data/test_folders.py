"""Which folders are splits, which are classes, and which output each class is."""

import os

import pytest

from anf_jax import InputError
from anf_jax.data.folders import image_files
from anf_jax.data.sources import open_dataset
from anf_jax.data.splits import Wanted
from tests.support import coloured_images, encode

IMAGE = encode(coloured_images(1)[0][0])


def fill(root, folders, count=5):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / folder / f"{number}.png").write_bytes(IMAGE)
    return str(root)


def sizes(dataset):
    return len(dataset.train), len(dataset.test)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("training", "test"),
        ("train", "testing"),
        ("train", "dev"),
        ("train/train", "test/test"),
        ("train/images", "val/images"),
        ("TrainSet", "test_set"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/training/train", "archive/training/val"),
    ],
)
def test_splits_under_their_usual_names(tmp_path, train, test):
    fill(tmp_path, [f"{train}/car", f"{train}/train"])
    dataset = open_dataset(fill(tmp_path, [f"{test}/car", f"{test}/train"], 3))
    assert (dataset.class_names, sizes(dataset)) == (("car", "train"), (10, 6))


@pytest.mark.parametrize(
    "classes", [("car", "train"), ("bullet_train", "test_tube"), ("invalid", "valid")]
)
@pytest.mark.parametrize("wrapper", ["", "train/", "train/train/"])
def test_classes_named_like_splits(tmp_path, classes, wrapper):
    dataset = open_dataset(fill(tmp_path, [wrapper + name for name in classes]))
    assert (dataset.class_names, sizes(dataset)) == (classes, (8, 2))


@pytest.mark.parametrize(
    ("tops", "message"),
    [
        (("train", "unseen"), "could be splits or classes"),
        (("my_train", "final_test"), "could be splits or classes"),
        (("train", "test1", "test2"), "both test1 and test2"),
    ],
)
def test_unclear_splits_are_refused(tmp_path, tops, message):
    with pytest.raises(InputError, match=message):
        open_dataset(fill(tmp_path, [f"{top}/{name}" for top in tops for name in "ab"]))


def test_the_description_says_what_was_read_and_what_was_not(tmp_path):
    fill(tmp_path, [f"{top}/{name}" for top in ("train", "test", "val", "old") for name in "ab"])
    (tmp_path / "train/a/scan.dcm").touch()
    assert open_dataset(str(tmp_path)).description() == (
        "Read class folders: 10 training and 10 test images of 12 x 12 x 3, in 2 classes (a, b).\n"
        "Notes: passed over 11 files (old/); val (10 images) is not used."
    )
    assert "a fixed fifth" in open_dataset(str(tmp_path / "val")).description()


def test_links_are_followed_once_and_never_in_a_loop(tmp_path):
    fill(tmp_path, ["data/a/own", "data/b", "elsewhere"])
    links = {"more": "elsewhere", "same": "elsewhere", "up": "data", "alias": "data/a/own"}
    for name, target in (links | {"self": "data/a/self"}).items():
        (tmp_path / "data/a" / name).symlink_to(tmp_path / target)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    (tmp_path / "data/loop").symlink_to(tmp_path)
    labels = open_dataset(str(tmp_path / "data")).undivided.labels
    assert sorted(labels) == [0] * 10 + [1] * 5


def test_a_very_deep_folder(tmp_path):
    chain = [tmp_path]
    for _ in range(1200):
        chain.append(chain[-1] / "d")
        chain[-1].mkdir()
    try:
        fill(chain[-1], "ab")
        assert sizes(open_dataset(str(tmp_path))) == (8, 2)
    finally:
        os.rename(chain[600], tmp_path / "rest")  # Pytest's own clean-up recurses.


def test_image_files(tmp_path):
    fill(tmp_path, ["", "a"], 1)
    (tmp_path / "notes.txt").touch()
    first = str(tmp_path / "0.png")
    assert image_files(tmp_path) == ([first, str(tmp_path / "a/0.png")], 1)
    assert image_files(tmp_path / "0.png") == ([first], 0)
    with pytest.raises(InputError, match="does not exist"):
        image_files(tmp_path / "missing")


def label_of(folder, source, **wanted):
    test = open_dataset(source, wanted=Wanted(**wanted)).test
    rows = range(len(test))
    return next(test.labels[n] for n in rows if f"{os.sep}{folder}" in test.picture(n).name)


@pytest.mark.parametrize("names", [(), tuple("abcdefghijkl")])
@pytest.mark.parametrize("present", [range(12), (2, 3)])
def test_foreign_weights_must_say_how_numerals_sort(tmp_path, names, present):
    source = fill(tmp_path / "val", map(str, present), 1).removesuffix("val")
    model = {"outputs": 12, "class_names": names}
    with pytest.raises(InputError, match="classes=by-text"):
        label_of("val/2/", source, **model)
    assert label_of("val/2/", source, **model, numerals="value") == 2
    assert label_of("val/2/", source, **model, numerals="text") == 4


def test_numerals_that_cannot_be_misread_need_no_choice(tmp_path):
    padded = fill(tmp_path / "a", [f"val/{number:02}" for number in range(12)], 1)
    assert label_of("val/02/", padded, outputs=12) == 2
    (tmp_path / "b/empty").mkdir(parents=True)
    for number in [*range(10), 25] * 5:
        (tmp_path / f"b/{number}_n01629819.png").write_bytes(IMAGE)
    dataset = open_dataset(str(tmp_path / "b"), wanted=Wanted(outputs=1000, numerals="text"))
    assert sorted(dataset.undivided.labels) == [*range(10), 25]


def test_wordnet_folders_meet_descriptive_names_in_sorted_order(tmp_path):
    source = fill(tmp_path, ["val/n01440764", "val/n01443537", "val/n01484850"], 1)
    names = ("tench, Tinca tinca", "crane", "crane")
    assert label_of("n01443537", source, class_names=names, outputs=3) == 1
    assert open_dataset(source, wanted=Wanted(class_names=names)).class_names == names
    for wanted in (Wanted(class_names=(*names, "ray")), Wanted(outputs=1000), Wanted(outputs=2)):
        with pytest.raises(InputError, match=r"data\.classes"):
            open_dataset(source, wanted=wanted)
