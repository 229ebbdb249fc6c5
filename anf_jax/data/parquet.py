"""Hugging Face parquet folders: a column of images or of their paths, and a column of labels."""

import json
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anf_jax.data.decoding import Picture
from anf_jax.data.records import Layout, Records, passed_over
from anf_jax.data.split_names import UNSPLIT, only_one, plainest, qualifiers, split_named_in
from anf_jax.data.tables import FILE_COLUMNS, LABEL_COLUMNS, Row, column, read_rows, text_labels
from anf_jax.errors import InputError


def read_parquet(files: list[Path], root: Path) -> Layout:
    names = [str(file.relative_to(root).with_suffix("")) for file in files]
    paths, found = dict(zip(names, files, strict=True)), plainest(names)
    if len(found) > 1:
        found.pop(UNSPLIT, None)  # Such as a table of metadata.
    for split in found.keys() - {UNSPLIT}:
        only_one(root, list({_series(name): name for name in found[split]}.values()))
    shards = {split: [paths[name] for name in chosen] for split, chosen in found.items()}
    for split in shards:
        _require_complete(shards[split])
    used = [path for chosen in shards.values() for path in chosen]
    if _lists_paths(used[0]):
        rows = {split: [row for path in shards[split] for row in _rows(path)] for split in shards}
        return read_rows(rows, root)
    others = [file.name for file in files if file not in used]
    splits = {split: _Shards(chosen).records() for split, chosen in shards.items()}
    return Layout("parquet", splits, (passed_over(len(others), "parquet file", others),))


def _series(name: str) -> frozenset[str]:
    """What shards of one split share: all but a number or a letter, up to the split's name."""
    path = Path(name)
    head = next(part for part in (path, *path.parents) if split_named_in(part.name))
    return frozenset(word for word in qualifiers(str(head)) if len(word) > 1)


def _lists_paths(path: Path) -> bool:
    with _reading(path) as file:
        images = _columns(file.schema_arrow, path)[0]
        first = next(file.iter_batches(1, columns=[images]), None)
    cell = first[0][0].as_py() if first else None
    return isinstance(
        cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell, str
    )


def _rows(path: Path) -> Iterator[Row]:
    with _reading(path) as file:
        schema = file.schema_arrow
        images, labels = _columns(schema, path)
        table = file.read([images, labels, *{"split"}.intersection(schema.names)]).to_pylist()
    names = dict(enumerate(_class_names(schema, labels)))
    for number, row in enumerate(table):
        image = row[images].get("path") if isinstance(row[images], dict) else row[images]
        label = _text(names.get(row[labels], row[labels]))
        yield Row(f"Row {number} of {path}", path, _text(image), label, _text(row.get("split")))


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


@contextmanager
def _reading(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged or not parquet ({error}). Copy it again.") from error


class _Shards:
    """One split's files. Labels are read at once, and images a row group at a time.

    Parquet cannot give a single row cheaply, so a group's images are copied to a temporary file
    the first time that one of them is needed.
    """

    def __init__(self, paths: list[Path]) -> None:
        self.groups: list[tuple[Path, int]] = []
        sizes = [0]
        labels: list[str] = []
        for path in paths:
            with _reading(path) as file:
                self.image_column, label_column = _columns(file.schema_arrow, path)
                self.class_names = _class_names(file.schema_arrow, label_column)
                labels += map(_text, file.read([label_column])[label_column].to_pylist())
                for group in range(file.num_row_groups):
                    self.groups.append((path, group))
                    sizes.append(file.metadata.row_group(group).num_rows)
        self.starts = np.cumsum(sizes)
        self.labels, names = text_labels(str(paths[0]), labels)
        self.class_names = names or self.class_names
        if not len(self.labels):
            raise InputError(f"{paths[0]} holds no images. Export the data again.")
        self._offsets: dict[int, np.ndarray] = {}
        self._copies, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._copies.close)

    def records(self) -> Records:
        return Records(str(self.groups[0][0]), self._fetch, self.labels, self.class_names)

    def _fetch(self, row: int) -> Picture:
        group = int(np.searchsorted(self.starts, row, side="right")) - 1
        path, index = self.groups[group]
        with self._lock:
            if group not in self._offsets:
                self._offsets[group] = self._copy(path, index)
            start, end = self._offsets[group][row - self.starts[group] :][:2]
            self._copies.seek(start)
            content = self._copies.read(end - start)
        return Picture(f"Row {row - self.starts[group - index]} of {path}", content)

    def _copy(self, path: Path, group: int) -> np.ndarray:
        sizes = [self._copies.seek(0, os.SEEK_END)]
        for content in self._contents(path, group):
            sizes.append(self._copies.write(content or b""))
        return np.cumsum(sizes)

    def _contents(self, path: Path, group: int) -> Iterator[bytes | None]:
        with _reading(path) as file:
            for batch in file.iter_batches(256, [group], [self.image_column], use_threads=False):
                cells = batch[self.image_column]
                yield from (cells.field("bytes") if cells.type.num_fields else cells).to_pylist()


def _require_complete(paths: list[Path]) -> None:
    numbering = re.search(r"-\d+-of-(\d+)", paths[0].name)
    if numbering and int(numbering[1]) != len(paths):
        raise InputError(
            f"{paths[0]} is one of {int(numbering[1])} shards, but {len(paths)} were found. "
            "Point data.source at one complete copy, or drop '-of-N' from the names to use a part."
        )


def _columns(schema: pa.Schema, path: Path) -> tuple[str, str]:
    images = [
        field.name
        for field in schema
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    ]
    images += [field.name for field in schema if field.type in (pa.binary(), pa.large_binary())]
    texts = [
        field.name for field in schema if "string" in str(field.type) and not field.type.num_fields
    ]
    if (listed := column(texts, FILE_COLUMNS)) is not None:
        images.append(texts[listed])
    whole = [field.name for field in schema if pa.types.is_integer(field.type)]
    labels = [
        names[found]
        for names in (whole, texts)
        if (found := column(names, LABEL_COLUMNS)) is not None
    ]
    if not images or not labels:
        raise InputError(
            f"{path} has the columns {', '.join(schema.names)}. It needs a column named image, of "
            "encoded images or their paths, and one named label, of whole numbers or class names."
        )
    return images[0], labels[0]


def _class_names(schema: pa.Schema, column: str) -> tuple[str, ...]:
    card = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return tuple(card.get("info", {}).get("features", {}).get(column, {}).get("names", ()))
