"""The official binary archive of CIFAR-10 or CIFAR-100, downloaded once into our cache."""

import hashlib
import urllib.error
import urllib.request
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from anf_jax.errors import InputError
from anf_jax.runtime.host import cache_folder

ARCHIVES = {
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": (
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
}
TIMEOUT_SECONDS = 6
TRIES = 3  # In a row that bring no new byte.


def official_archive(name: str, tfds_folder: Path, download: bool) -> Path:
    """The verified archive, from TFDS's manual downloads, our cache or the network."""
    url, checksum = ARCHIVES[name]
    archive = cache_folder() / "downloads" / url.rpartition("/")[2]
    for copy in (tfds_folder / "downloads" / "manual" / archive.name, archive):
        if copy.exists():
            if _sha256(copy) != checksum:
                raise InputError(
                    f"{copy} is not the official archive: its SHA-256 differs. Delete it."
                )
            return copy
    cure = (
        "To use a local copy, pass --config.data.source=/path/to/it, or put "
        f"{archive.name} in {archive.parent}."
    )
    if not download:
        raise InputError(f"{name} is not downloaded yet. A training run downloads it. {cure}")
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(archive.with_suffix(".lock")):
            if not archive.exists():  # Another job may have fetched it meanwhile.
                _fetch(url, checksum, archive)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"Could not download {name} from {url} ({error}). Run again to continue. {cure}"
        ) from error
    return archive


def _fetch(url: str, checksum: str, archive: Path) -> None:
    partial = archive.with_suffix(".part")
    partial.touch()
    most, failures = partial.stat().st_size, 0
    while True:
        try:
            _continue(url, partial)
            break
        except (OSError, HTTPException):
            size = partial.stat().st_size
            most, failures = max(most, size), 0 if size > most else failures + 1
            if failures == TRIES:
                raise
    if _sha256(partial) != checksum:
        partial.unlink()
        raise OSError("its SHA-256 is not the official one")
    partial.rename(archive)


def _continue(url: str, partial: Path) -> None:
    request = urllib.request.Request(url, headers={"Range": f"bytes={partial.stat().st_size}-"})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # No byte is missing.
        raise
    with (
        response,
        partial.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as file,
        tqdm(desc=partial.stem, total=response.length, unit_scale=True, disable=None) as bar,
    ):
        while chunk := response.read1(2**20):
            bar.update(file.write(chunk))
        if response.length:
            raise OSError("the connection closed early")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
