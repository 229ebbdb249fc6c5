"""A folder of images with a CSV file of labels."""

import numpy as np
import pytest

from anf_jax import InputError
from anf_jax.data.sources import open_dataset
from tests.support import encode

PLAIN = "filename,label\n0.png,cat\n1.png,zèbre\n2.png,cat\n"


def folder(root, text, encoding="utf-8", places=("",) * 3):
    for number, place in enumerate(places):
        (root / place).mkdir(exist_ok=True)
        (root / place / f"{number}.png").write_bytes(encode(np.full((4, 4), number, np.uint8)))
    (root / "labels.csv").write_bytes(text.encode(encoding))
    return str(root)


def read(source):
    dataset = open_dataset(source)
    images, labels = dataset.undivided.load()[:, 0, 0, 0], dataset.undivided.labels
    return [dataset.class_names[label] for label in labels[np.argsort(images)]]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").replace("\n", "\r"),
        "My photos,\n\n" + PLAIN.replace(",", " , ") + ",\n",
        ',"Class","File Name",notes\n0,"cat",0.png,"a, b"\n1,zèbre,1.png\n2,cat,2.png,',
        PLAIN.replace(".png", ""),
    ],
)
def test_the_forms_that_spreadsheets_write(tmp_path, text):
    assert read(folder(tmp_path, text)) == ["cat", "zèbre", "cat"]


def test_numbers_are_labels_and_unlisted_images_are_counted(tmp_path):
    source = folder(tmp_path, "image,target\n0.png,2.0\n1.png,0.00E+00", places=["images"] * 3)
    assert read(source) == ["2", "0"]
    assert "passed over 1 file;" in open_dataset(source).description()


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("file,label\n0.png,1\n1.png,#N/A", "utf-8", "'#N/A' among numbers"),
        ("file,label\n0.png,1\n1.png,0.5", "utf-8", "'0.5' among numbers"),
        (PLAIN, "utf-16", "Save it as CSV UTF-8"),
        (PLAIN.partition("\n")[2], "utf-8", "Head the column"),
        (PLAIN + "9.png,cat", "utf-8", "Line 5 .* no images of that name"),
        (PLAIN + "1.png,cat", "utf-8", "one class"),
        (PLAIN.replace("zèbre", ""), "utf-8", "Line 3 .* no label"),
        (PLAIN.replace("zèbre", "Cat"), "utf-8", "'Cat' and 'cat'"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, encoding, message):
    with pytest.raises(InputError, match=message):
        open_dataset(folder(tmp_path, text, encoding))


def test_batches_of_images_are_not_taken_for_classes(tmp_path):
    source = folder(tmp_path, PLAIN, places=["part1", "part1", "part2"])
    with pytest.raises(InputError, match="in different classes"):
        open_dataset(source)
    assert read(f"{source}/labels.csv") == ["cat", "zèbre", "cat"]
    (tmp_path / "labels.csv").write_text(PLAIN.replace("label", "caption"), "utf-8")
    assert read(source) == ["part1", "part1", "part2"]
