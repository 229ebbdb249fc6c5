"""NumPy archives, with arrays named as Keras (`x_train`) or MedMNIST (`train_images`) does."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from anf_jax.data.pixels import as_uint8, scale_note, white_level
from anf_jax.data.records import Layout, Records, first_few, numbered_classes, passed_over
from anf_jax.data.split_names import only_one, plainest, words
from anf_jax.errors import InputError

IMAGE_WORDS, LABEL_WORDS = {"x", "image", "images", "data"}, {"y", "label", "labels", "targets"}
NAME_KEYS = ("class_names", "classes", "label_names")
LARGEST_ARCHIVE = 8 * 2**30  # Unpacked, since an archive's arrays are read whole.


def read_npz(files: list[Path]) -> Layout:
    """A split is named in its arrays' keys, or else, among several files, in the file's name."""
    arrays, origins, class_names = {}, {}, {}
    for file in files:
        stored = _arrays(file)
        listed = next(
            (stored.pop(key).astype(str).ravel() for key in NAME_KEYS if key in stored), ()
        )
        class_names[file] = tuple(map(str, listed))
        for key, array in stored.items():
            name = f"{file.stem}/{key}" if len(files) > 1 else key
            arrays[name], origins[name] = array, file
    source = files[0].parent if len(files) > 1 else files[0]
    pairs = _pairs(source, arrays)
    whites = _whites({name: arrays[name] for name, _ in pairs.values()}, source)
    splits = {}
    for split, (name, labels) in pairs.items():
        images = as_uint8(arrays[name], whites[name]) if name in whites else arrays[name]
        splits[split] = _records(origins[name], images, arrays[labels], class_names[origins[name]])
    others = [name for name in arrays if not any(name in pair for pair in pairs.values())]
    notes = passed_over(len(others), "array", others), *map(scale_note, set(whites.values()))
    return Layout(f"the arrays {first_few([name for name, _ in pairs.values()])}", splits, notes)


def _pairs(source: Path, arrays: dict[str, np.ndarray]) -> dict[str, tuple[str, str]]:
    """The names of each split's images and labels."""
    said = {name: set(words(name.rpartition("/")[2])) for name in arrays}
    labels = plainest(name for name in arrays if said[name] & LABEL_WORDS)
    named = [name for name in arrays if said[name] & IMAGE_WORDS and not said[name] & LABEL_WORDS]
    images = plainest([name for name in named if arrays[name].ndim > 2] or named)
    pairs = {
        split: (only_one(source, names), only_one(source, labels[split]))
        for split, names in images.items()
        if split in labels
    }
    if not pairs:
        raise InputError(
            f"{source} has the arrays {', '.join(arrays)}. Name them x_train, y_train, x_test "
            "and y_test, or images and labels."
        )
    return pairs


def _whites(images: dict[str, np.ndarray], source: Path) -> dict[str, int]:
    """Integers of one type share a scale, so that a dark split is not brightened."""
    own = {
        name: white_level(f"{name} of {source}", array)
        for name, array in images.items()
        if array.size and array.dtype.kind in "buif" and array.dtype != np.uint8
    }
    return {
        name: white
        if images[name].dtype.kind == "f"
        else max(own[other] for other in own if images[other].dtype == images[name].dtype)
        for name, white in own.items()
    }


def _arrays(file: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= LARGEST_ARCHIVE:
            with np.load(file, allow_pickle=False) as stored:
                return {key: np.asarray(array) for key, array in stored.items()}
    except (MemoryError, OverflowError) as error:
        raise InputError(
            f"{file} unpacks to {size:,} bytes, and asks for more memory than there is ({error}). "
            "If those sizes disagree it is damaged: save it again. Otherwise use class folders."
        ) from error
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file} is damaged or holds Python objects ({error}). Save plain arrays with np.savez."
        ) from error
    raise InputError(
        f"{file} unpacks to {size / 2**30:.0f} GiB, over the limit of {LARGEST_ARCHIVE >> 30}. "
        "Store the images in class folders, which are streamed."
    )


def _records(file: Path, images: np.ndarray, labels: np.ndarray, names: tuple[str, ...]) -> Records:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] <= 4 and images.shape[3] > 4:
        images = images.transpose(0, 2, 3, 1)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if by_name := labels.dtype.kind in "US" and labels.ndim == 1:
        labels, names = numbered_classes(labels.astype(str).tolist())
    whole = labels.dtype.kind in "buif" and (labels % 1 == 0).all()
    shaped = images.ndim == 4 and images.shape[3] <= 4 and labels.shape == images.shape[:1]
    if not (shaped and images.size and images.dtype == np.uint8 and whole):
        raise InputError(
            f"{file} has images of shape {images.shape} and labels of shape {labels.shape}. "
            "They must be (N, H, W, C) pixels, and one whole number or name for each."
        )
    channels = images.shape[3]
    # Alpha is mostly clear or opaque. A fourth channel that is not, such as infrared, is data.
    if channels == 2 or (channels == 4 and np.isin(images[:64, ..., 3], (0, 255)).mean() < 0.5):
        raise InputError(
            f"{file} has images of {channels} channels, and only grey, RGB and RGBA are read. "
            "Store one channel or three, filling a missing one with zeros."
        )
    records = Records.of_array(str(file), images, labels.astype(int), names)
    return replace(records, sorted_here=by_name)
