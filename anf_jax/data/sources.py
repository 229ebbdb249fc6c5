"""From `data.source` to a data set. A source that cannot be opened is never replaced by another."""

import os
import re
from contextlib import suppress
from pathlib import Path

from anf_jax.data.cifar_download import official_archive
from anf_jax.data.cifar_files import RELEASES, find_release, read_release
from anf_jax.data.dataset import Dataset
from anf_jax.data.digits import read_digits
from anf_jax.data.folders import read_folders
from anf_jax.data.npz import read_npz
from anf_jax.data.records import Layout
from anf_jax.data.split_names import UNSPLIT
from anf_jax.data.splits import Wanted, assemble
from anf_jax.data.tables import read_csv
from anf_jax.errors import InputError

NAMED_SOURCES = (*RELEASES, "digits")


def resolve_source(source: str, tfds_dir: str = "") -> str:
    """A name as it is and a path made absolute, so that a workdir works from any folder."""
    if source in NAMED_SOURCES:
        return source
    path = Path(source).expanduser()
    in_tfds = tfds_folder(tfds_dir) / source.replace(":", "/")
    return str((in_tfds if not path.exists() and in_tfds.is_dir() else path).resolve())


def tfds_folder(tfds_dir: str) -> Path:
    return Path(tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def open_dataset(
    source: str, tfds_dir: str = "", wanted: Wanted | None = None, download: bool = True
) -> Dataset:
    """Without `download`, a named set that is not on disk is refused."""
    source = resolve_source(source, tfds_dir)
    return assemble(source, _read(source, tfds_dir, download), wanted or Wanted())


def _read(source: str, tfds_dir: str, download: bool) -> Layout:
    if source == "digits":
        return read_digits()
    path = Path(source)
    if source in RELEASES:
        if not (prepared := _newest_prepared(tfds_folder(tfds_dir) / source)):
            return read_release(official_archive(source, tfds_folder(tfds_dir), download))
        path = prepared
    if not path.exists():
        raise InputError(
            f"data.source={source} does not exist. Pass --config.data.source with a folder or file "
            f"of images, a set prepared in {tfds_folder(tfds_dir)}, or one of: "
            f"{', '.join(NAMED_SOURCES)}."
        )
    if release := find_release(path):
        return read_release(release)
    if path.suffix.lower() == ".npz":
        return read_npz([path])
    if path.suffix.lower() == ".parquet" and path.is_file():
        return _read_parquet([path], path.parent)
    if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
        return read_csv([path], path.parent)
    if path.is_dir():
        if prepared := _newest_prepared(path):
            from anf_jax.data.prepared import read_prepared  # TFDS is slow to import.

            return read_prepared(prepared)
        if layout := read_folders(path):
            return _checked_against_tables(layout, path)
        if files := _tables(path, "parquet"):
            return _read_parquet(files, path)
        if files := sorted(path.glob("[!.]*.npz")):
            return read_npz(files)
        if files := _tables(path, "[ct]sv"):
            return read_csv(files, path)
    raise InputError(
        f"data.source={source} is in no layout that is known. Put the images of each of two or "
        "more classes in a folder of its name, inside any folders named train and test, or list "
        "them in a CSV file with the columns filename and label. Or use .npz, parquet, a CIFAR "
        "release or a prepared TFDS set. Unpack any other archive first."
    )


def _tables(folder: Path, suffix: str, depths: int = 3) -> list[Path]:
    """A hub snapshot keeps its shards up to two folders down, as in `plain_text/train/`."""
    patterns = ("[!.]*/" * depth + f"[!.]*.{suffix}" for depth in range(depths))
    found = (file for pattern in patterns for file in folder.glob(pattern))
    return sorted(file for file in found if "submission" not in file.name.lower())


def _checked_against_tables(folders: Layout, root: Path) -> Layout:
    """Subfolders may be mere batches of images, whose classes or splits a table gives."""
    table = None
    with suppress(InputError):  # Then it is some other table.
        if files := _tables(root, "[ct]sv", 1):
            table = read_csv(files, root, any_heading=False)
        elif files := _tables(root, "parquet", 1):
            table = _read_parquet(files, root)
    if not table or table.kind == "parquet":
        return folders
    if UNSPLIT in folders.splits and len(table.splits) > 1:
        return table
    in_folder = _file_classes(folders)
    pairs = {
        (in_folder[file], name) for file, name in _file_classes(table).items() if file in in_folder
    }
    if len(pairs) > len(dict(pairs)):
        raise InputError(
            f"The folders in {root} and {files[0].name} put the images in different classes. Point "
            "data.source at that file to use its labels, or move it away to use the folders."
        )
    return folders


def _file_classes(layout: Layout) -> dict[str, str]:
    return {
        records.fetch(row).name: records.class_names[label] if records.class_names else str(label)
        for records in layout.splits.values()
        for row, label in enumerate(records.labels)
        if label >= 0
    }


def _read_parquet(files: list[Path], root: Path) -> Layout:
    # Arrow starts threads as it is imported, which must come after `keep_freed_memory`.
    from anf_jax.data.parquet import read_parquet

    return read_parquet(files, root)


def _newest_prepared(folder: Path) -> Path | None:
    """TFDS keeps a set in `name/version` or `name/config/version`."""
    found = [
        file.parent
        for pattern in ("", "[0-9]*/", "*/[0-9]*/")
        for file in folder.glob(f"{pattern}features.json")
        if file.with_name("dataset_info.json").is_file() and "incomplete" not in file.parent.name
    ]
    if len(kinds := sorted({path.parent for path in found})) > 1:
        raise InputError(
            f"{folder} holds several TFDS sets. Point data.source at one, as {kinds[0]}."
        )
    return max(found, key=lambda path: list(map(int, re.findall(r"\d+", path.name))), default=None)
