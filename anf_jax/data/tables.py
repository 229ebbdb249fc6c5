"""Image files labelled by a table: a CSV file, or a parquet file of paths."""

import csv
import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anf_jax.data.decoding import Picture
from anf_jax.data.files import count_files, images_below
from anf_jax.data.records import Layout, Records, first_few, numbered_classes, passed_over
from anf_jax.data.split_names import UNSPLIT, only_one, plainest, split_named_in, words
from anf_jax.errors import InputError

# Headings without case or punctuation, best first.
FILE_COLUMNS = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "file", "imagefile", "imagename"),
    *("image", "img", "imageid", "id", "name"),
)
LABEL_COLUMNS = ("label", "finelabel", "labels", "class", "classname", "category", "target")
NUMBER_OR_GAP = re.compile(r"-?\d+([.,]\d+)?(e[+-]\d+)?|#?n/?a|nan|null|-?inf|", re.I | re.A)


class Row(NamedTuple):
    """`place` names the row in messages. `split` is what its split column says, if any."""

    place: str
    table: Path
    file: str
    label: str
    split: str = ""


def column(headings: Sequence[str], known: Sequence[str]) -> int | None:
    plain = ["".join(words(heading)) for heading in headings]
    return next((plain.index(name) for name in known if name in plain), None)


def read_csv(files: list[Path], root: Path, any_heading: bool = True) -> Layout:
    """With `any_heading`, the second of only two columns holds the labels, whatever its name."""
    tables = {
        str(file.relative_to(root)): rows
        for file in files
        if (rows := _csv_rows(file, any_heading))
    }
    if not tables:
        raise InputError(
            f"{files[0]} has no rows under headings that are known. Head the column of image "
            "files 'filename', and the column of classes 'label'."
        )
    found = plainest(tables)
    if len(found) > 1:
        found.pop(UNSPLIT, None)
    chosen = {split: only_one(root, names) for split, names in found.items()}
    return read_rows({split: tables[name] for split, name in chosen.items()}, root)


def _csv_rows(file: Path, any_heading: bool) -> list[Row]:
    """The rows below the first line that has the headings, under any usual separator."""
    try:
        text = file.read_text("utf-8-sig")
        for separator in ",;\t|":
            lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            for headings in lines:
                name, label = column(headings, FILE_COLUMNS), column(headings, LABEL_COLUMNS)
                filled = {n for n, heading in enumerate(headings) if heading.strip()}
                if any_heading and label is None and name in filled and len(filled) == 2:
                    (label,) = filled - {name}
                if name is not None and label is not None:
                    picked = name, label, column(headings, ("split", "subset", "set"))
                    return [
                        Row(f"Line {lines.line_num} of {file}", file, *_cells(line, picked))
                        for line in lines
                        if "".join(line).strip() and line != headings
                    ]
                if lines.line_num > 20:
                    break
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {file} ({error}). Save it as CSV UTF-8.") from error
    return []


def _cells(line: list[str], picked: Iterable[int | None]) -> list[str]:
    return [line[n].strip() if n is not None and n < len(line) else "" for n in picked]


def read_rows(tables: dict[str, list[Row]], root: Path) -> Layout:
    """`tables` has the rows by the split that their table's name gives."""
    by_name = defaultdict(list)
    for file in images_below(root):
        name = unicodedata.normalize("NFC", os.path.basename(file))
        for key in {name, name.rpartition(".")[0]}:
            by_name[key].append(file)
    found: dict[str, dict[str, Row]] = defaultdict(dict)
    for named, rows in tables.items():
        for row in rows:
            split = split_named_in(row.split) if row.split else named
            if row.split and not split:
                raise InputError(f"{row.place} has the split {row.split!r}. Use train or test.")
            file = _locate(row, split, by_name, root)
            if (first := found[split].setdefault(file, row)).label != row.label:
                raise InputError(
                    f"{row.place} labels {row.file} {row.label!r}, but an earlier row labels it "
                    f"{first.label!r}. Give each image one class."
                )
    used = sorted({row.table for rows in tables.values() for row in rows})
    unread = count_files(root) - len(set(used).union(*found.values()))
    return Layout(
        f"images labelled by {first_few([table.name for table in used])}",
        {split: _records(rows) for split, rows in found.items()},
        (passed_over(max(unread, 0), "file"),),
    )


def _locate(row: Row, split: str, by_name: dict[str, list[str]], root: Path) -> str:
    """By its path from the table, or else by its name, with or without the suffix."""
    written = row.file.replace("\\", "/")
    if os.path.isfile(beside := os.path.normpath(row.table.parent / written)):
        return beside
    folder, _, name = unicodedata.normalize("NFC", written).rpartition("/")
    files = by_name.get(name, [])
    if len(files) > 1 and folder:
        files = [file for file in files if os.path.dirname(file).endswith(f"/{folder}")] or files
    if len(files) > 1:
        named = [f for f in files if split_named_in(os.path.relpath(f, root)) == split]
        files = named or files
    if len(files) != 1:
        raise InputError(
            f"{row.place} names {row.file!r}, and {root} has {len(files) or 'no'} images of that "
            "name. Give the image's path from the table's folder, or remove the row."
        )
    return files[0]


def _records(rows: dict[str, Row]) -> Records:
    files = sorted(rows)  # So that sorting the table changes nothing.
    ordered = [rows[file] for file in files]
    blank = [row for row in ordered if not row.label]
    if 0 < len(blank) < len(rows):
        raise InputError(f"{blank[0].place} has no label. Give it one, or remove the row.")
    origin = str(ordered[0].table)
    labels, names = text_labels(origin, [row.label for row in ordered])
    return Records(origin, lambda row: Picture(files[row], files[row]), labels, names, True)


def text_labels(origin: str, texts: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Whole numbers are labels as they stand, other texts are class names, and "" is unknown."""
    if all(map(NUMBER_OR_GAP.fullmatch, set(texts))):
        return np.array([_whole(origin, text or "-1") for text in texts], int), ()
    known = np.array([bool(text) for text in texts])
    labels = np.full(len(texts), -1)
    labels[known], names = numbered_classes([text for text in texts if text])
    spelt: dict[str, str] = {}
    for name in names:
        if spelt.setdefault(name.casefold(), name) != name and len(name) > 1:
            raise InputError(
                f"{origin} has the classes {spelt[name.casefold()]!r} and {name!r}. Spell one "
                "class one way, and let two classes differ by more than case."
            )
    return labels, names


def _whole(origin: str, text: str) -> int:
    number = float(text.replace(",", ".")) if text[-1].isdigit() else math.nan
    if not (number.is_integer() and abs(number) < 2**53):
        raise InputError(
            f"{origin} has the label {text!r} among numbers. Give each image a whole number or a "
            "class name, or remove its row."
        )
    return int(number)
