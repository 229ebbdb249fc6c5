"""CIFAR's official python and binary releases, packed or unpacked. No code runs from a pickle."""

import io
import pickle
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anf_jax.data.records import Layout, Records
from anf_jax.errors import InputError

PIXEL_BYTES = 32 * 32 * 3
LARGEST_FILE = 2**28  # The largest official one has 155 MB.


@dataclass(frozen=True)
class Release:
    """File names without `.bin`. A binary row starts with `label_bytes`; the last is the class."""

    files: dict[str, tuple[str, ...]]
    binary_names: str
    label_bytes: int
    python_meta: str
    python_prefix: str


RELEASES = {
    "cifar10": Release(
        {"train": tuple(f"data_batch_{n}" for n in range(1, 6)), "test": ("test_batch",)},
        "batches.meta.txt",
        1,
        "batches.meta",
        "",
    ),
    "cifar100": Release(
        {"train": ("train",), "test": ("test",)},
        "fine_label_names.txt",
        2,
        "meta",
        "fine_",
    ),
}
MARKERS = {
    marker: release
    for release in RELEASES.values()
    for marker in (release.python_meta, release.binary_names)
}
WANTED = set(MARKERS) | {
    file + suffix
    for release in RELEASES.values()
    for files in release.files.values()
    for file in files
    for suffix in ("", ".bin")
}


def find_release(path: Path) -> Path | None:
    """An archive or an unpacked folder: `path` itself, or the one that torchvision left in it."""
    if path.is_file():
        return path if path.name.lower().startswith("cifar") and ".tar" in path.suffixes else None
    if any((path / marker).is_file() for marker in MARKERS) and not any(
        (path / split).is_dir() for split in ("train", "test")
    ):
        return path
    found = [
        inner for inner in sorted(path.glob("cifar-10*"), key=Path.is_file) if find_release(inner)
    ]
    if len({inner.name.startswith("cifar-100") for inner in found}) > 1:
        raise InputError(f"{path} holds CIFAR-10 and CIFAR-100. Point data.source at one of them.")
    return found[0] if found else None


def read_release(path: Path) -> Layout:
    try:
        members = _read_members(path)
        release = next(MARKERS[name] for name in MARKERS if name in members)
        read = _python_split if release.python_meta in members else _binary_split
        splits = {}
        for split, files in release.files.items():
            splits[split] = Records.of_array(str(path), *read(release, members, files))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is not a whole CIFAR release ({type(error).__name__}: {error}). "
            "Download it again."
        ) from error
    return Layout("a CIFAR release", splits)


def _read_members(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in WANTED if (path / name).is_file()}
    with tarfile.open(path) as tar:
        files = (
            (name, tar.extractfile(member))
            for member in tar
            if (name := Path(member.name).name) in WANTED and member.size < LARGEST_FILE
        )
        return {name: file.read() for name, file in files if file}


Contents = tuple[np.ndarray, np.ndarray, list[str]]  # Images, labels and class names.


def _binary_split(release: Release, members: dict[str, bytes], files: tuple[str, ...]) -> Contents:
    contents = b"".join(members[f"{file}.bin"] for file in files)
    rows = np.frombuffer(contents, np.uint8).reshape(-1, release.label_bytes + PIXEL_BYTES)
    names = members[release.binary_names].decode().split()
    return _images(rows[:, -PIXEL_BYTES:]), rows[:, release.label_bytes - 1].astype(int), names


def _python_split(release: Release, members: dict[str, bytes], files: tuple[str, ...]) -> Contents:
    batches, prefix = [_unpickle(members[file]) for file in files], release.python_prefix
    rows = np.concatenate([batch["data"].pixels for batch in batches])
    labels = np.concatenate([batch[f"{prefix}labels"] for batch in batches]).reshape(len(rows))
    names = _unpickle(members[release.python_meta])[f"{prefix}label_names"]
    return _images(rows), labels, list(map(_text, names))


def _images(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _Inert:
    """Stands in for each NumPy callable that the official pickles name, and only keeps data."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state

    @property
    def pixels(self) -> np.ndarray:
        _, shape, _, fortran, content = self._state
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return _Inert


def _unpickle(content: bytes) -> dict[str, Any]:
    stored = _DataUnpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value for key, value in stored.items()}
