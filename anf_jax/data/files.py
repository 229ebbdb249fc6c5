"""Listing a folder tree of any depth, through links but never in a loop."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from anf_jax.errors import InputError

HIDDEN = (".", "__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pg]m|avif|hei[cf])$", re.I)


def is_image(file: str) -> bool:
    return bool(IMAGE_SUFFIX.search(file))


def subfolders(folder: Path) -> list[Path]:
    """Those that hold images, at any depth."""
    inner = [
        Path(entry)
        for entry in _entries(str(folder))
        if _is_folder(entry) and not (entry.is_symlink() and _leads_back(entry))
    ]
    return [path for path in inner if any(map(is_image, files_below(path)))]


def unwrapped(folder: Path) -> Iterator[Path]:
    """`folder`, and then each folder below it for as long as there is only one with images."""
    yield folder
    while True:
        # A lone entry is not searched for images, which would take long in a very deep tree.
        entries = _entries(str(folder))
        lone = len(entries) == 1 and entries[0].is_dir(follow_symlinks=False)
        if len(inner := [Path(entries[0])] if lone else subfolders(folder)) != 1:
            return
        yield (folder := inner[0])


def images_below(folder: Path) -> list[str]:
    return list(filter(is_image, files_below(folder)))


def count_files(folder: Path) -> int:
    return sum(1 for _ in files_below(folder))


def files_below(folder: Path) -> Iterator[str]:
    """A folder's own files by name, then each subfolder's. Stored runs depend on this order."""
    pending = [str(folder)]
    followed: set[Path] = set()
    while pending:
        inner = []
        for entry in _entries(pending.pop()):
            if not _is_folder(entry):
                yield entry.path
                continue
            if entry.is_symlink():
                target, followed = Path(entry).resolve(), followed or {folder.resolve()}
                if _leads_back(entry) or not followed.isdisjoint((target, *target.parents)):
                    continue
                followed.add(target)
            inner.append(entry.path)
        pending += reversed(inner)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link may be a loop.


def _leads_back(link: os.DirEntry[str]) -> bool:
    path = Path(link).absolute()
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in path.parents)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(HIDDEN)]
    except OSError as error:
        raise InputError(
            f"Cannot list the folder {folder[:200]} ({error.strerror}). Make it readable, or "
            "move it out of the data."
        ) from error
    return sorted(visible, key=lambda entry: entry.name)
