"""Folders of image files: a folder a class, Tiny ImageNet's tree, or files numbered by class."""

import os
import re
from pathlib import Path

from anf_jax.data.decoding import Picture
from anf_jax.data.files import (
    count_files,
    files_below,
    images_below,
    is_image,
    subfolders,
    unwrapped,
)
from anf_jax.data.records import Layout, Records, numbered_classes, passed_over
from anf_jax.data.split_names import TRAIN, UNSPLIT, only_one, qualifiers, split_named_in
from anf_jax.errors import InputError

ANNOTATIONS = "val_annotations.txt"
NUMBERED = re.compile(r"(\d{1,5})_n\d{8}\D")  # An ImageNet class's index and its WordNet id.


def image_files(path: Path) -> tuple[list[str], int]:
    """The images in or below a folder, sorted, and the number of other files. Or the one file."""
    if path.is_file():
        return [str(path)], 0
    if not path.exists():
        raise InputError(f"{path} does not exist. Give an image file or a folder of images.")
    files = list(files_below(path))
    images = sorted(filter(is_image, files))
    return images, len(files) - len(images)


def read_folders(source: Path) -> Layout | None:
    """None unless there are images of at least two classes, or of classes in named splits."""
    root = _root(source)
    inner = subfolders(root)
    folders = _splits(root, inner) or {UNSPLIT: root}
    found = {split: _labelled(folder, split) for split, folder in folders.items()}
    splits = {split: records for split, records in found.items() if records}
    if not splits or (UNSPLIT in splits and len(splits[UNSPLIT].class_names) < 2):
        return None
    unread = count_files(source) - sum(len(records.labels) for records in splits.values())
    used = [folders[split] for split in splits]
    skipped = [f"{path.name}/" for path in inner if path not in used and root not in used]
    notes = [passed_over(max(unread, len(skipped)), "file", skipped)]
    if UNSPLIT in splits and inner and all(map(subfolders, inner)):
        notes.append("the top folders are the classes, not the folders inside them")
    numbered = not any(records.sorted_here for records in splits.values())
    return Layout("files numbered by class" if numbered else "class folders", splits, tuple(notes))


def _root(source: Path) -> Path:
    """An archive unpacks into a folder of its own, which is no class, though it may be a split."""
    chain = list(unwrapped(source))
    if sum(map(_is_split, subfolders(chain[-1]))) > 1:
        return chain[-1]
    return next((path.parent for path in chain[1:] if _is_split(path)), chain[-1])


def _is_split(folder: Path) -> bool:
    return bool(split_named_in(folder.name)) and not qualifiers(folder.name)


def _splits(root: Path, inner: list[Path]) -> dict[str, Path]:
    """The folders that are splits. None are if `inner` are classes, though one may be `train`."""
    named = [path for path in inner if split_named_in(path.name)]
    chosen = list(filter(_is_split, named))
    # seg_train and seg_test are splits, but bullet_train and test_tube are classes.
    if not chosen and len(named) > 1 and len({qualifiers(path.name) for path in named}) == 1:
        chosen = named
    others = [path for path in inner if path not in chosen]
    if len(chosen) == 1 and others:
        (path,), name = chosen, chosen[0].name.lower()
        if len(subfolders(path)) < 2 and name not in ("test", "val", "validation"):
            chosen = []
        elif split_named_in(name) == TRAIN and any(len(subfolders(p)) > 1 for p in others):
            raise _unclear(root, path, others[0])
    elif named and not chosen and len(inner) > 1:
        below = {tuple(path.name for path in subfolders(folder)) for folder in inner}
        if len(below) == 1 and len(below.pop()) > 1 and len(named) * 2 >= len(inner):
            raise _unclear(root, *inner[:2])
    names = {
        split: [path.name for path in chosen if split_named_in(path.name) == split]
        for split in map(split_named_in, (path.name for path in chosen))
    }
    return {split: root / only_one(root, rivals) for split, rivals in names.items()}


def _unclear(root: Path, first: Path, second: Path) -> InputError:
    return InputError(
        f"The folders {first.name} and {second.name} in {root} could be splits or classes. If "
        "they are splits, name them train and test, or point data.source at one. If they are "
        "classes, put them all inside a new folder named train."
    )


def _labelled(folder: Path, split: str) -> Records | None:
    inner = subfolders(folder)
    annotated = (folder / ANNOTATIONS).is_file()
    # A lone train/train/ or test/images/ is no class: it holds the classes, or unlabelled images.
    while split and not annotated and len(inner) == 1 and _repeats(inner[0].name, folder.name):
        folder, inner = inner[0], subfolders(inner[0])
    if annotated:
        classes = _annotated(folder)
    else:
        classes = {file: path.name for path in inner for file in images_below(path)}
    by_name = bool(classes)
    if not (classes := classes or _numbered(folder)):
        return None
    files = list(classes)
    labels, names = numbered_classes(list(classes.values()))
    return Records(
        str(folder), lambda row: Picture(files[row], files[row]), labels, names, True, by_name
    )


def _repeats(name: str, parent: str) -> bool:
    same = split_named_in(name) == split_named_in(parent) and qualifiers(name) <= qualifiers(parent)
    return same or name.lower() in ("images", "data", "unknown")


def _annotated(folder: Path) -> dict[str, str]:
    """Tiny ImageNet lists each validation file's name and class, then its box."""
    lines = (folder / ANNOTATIONS).read_text("utf-8-sig", errors="replace").splitlines()
    listed = {words[0]: words[1] for words in map(str.split, lines) if len(words) > 1}
    # A common script moves the files into class folders and leaves the list behind.
    files = {os.path.basename(file): file for file in images_below(folder)}
    if odd := listed.keys() ^ files.keys():
        raise InputError(
            f"{folder / ANNOTATIONS} and the images beside it disagree about {min(odd)}. "
            "Give every image a line, with its file name and its class."
        )
    return {file: listed[name] for name, file in files.items()}


def _numbered(folder: Path) -> dict[str, str]:
    """Files such as `25_n01629819.JPEG`."""
    numbers = {file: NUMBERED.match(os.path.basename(file)) for file in images_below(folder)}
    classes = {file: str(int(number[1])) for file, number in numbers.items() if number}
    return classes if len(classes) == len(numbers) else {}
