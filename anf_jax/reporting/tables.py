"""A table of text, and its forms. In each, a cell stays the text that it is."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anf_jax.reporting.latex import latex
from anf_jax.reporting.layout import GAP, blocks, lines_of, wrapped

TERMINAL_WIDTH = 100


@dataclass(frozen=True)
class Table:
    """The first `keys` columns say what a row is about, and the rest hold its numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    keys: int = 1

    def trimmed(self) -> "Table":
        """Without the columns that are empty in every row."""
        kept = [
            n for n in range(len(self.header)) if any(row[n] for row in self.rows or [self.header])
        ]
        header, *rows = ([row[n] for n in kept] for row in (self.header, *self.rows))
        return replace(self, header=header, rows=rows, keys=sum(n < self.keys for n in kept))

    def grid(self) -> list[list[str]]:
        """The header and the rows as people read them: a name is not repeated down its column."""
        rows = [list(self.header)]
        for above, row in zip([(), *self.rows], self.rows, strict=False):
            repeats = sum(row[:n] == above[:n] for n in range(1, self.keys))
            rows.append([""] * repeats + list(row[repeats:]))
        return rows

    def text(self) -> str:
        parts = []
        for header, *rows in blocks(self.grid(), self.keys, TERMINAL_WIDTH, len):
            lines = lines_of(header, header=True) + [line for r in rows for line in lines_of(r)]
            parts.append("\n".join(_aligned(lines, self.keys)))
        title, *notes = ("\n".join(wrapped(t, TERMINAL_WIDTH)) for t in (self.title, *self.notes))
        return "\n".join([title, "\n\n".join(parts), *notes])

    def markdown(self) -> str:
        lines = [" | ".join(map(_markdown, row)) for row in (self.header, *self.rows)]
        lines.insert(1, " | ".join("---" for _ in self.header))
        table = "\n".join(f"| {line} |" for line in lines)
        return (
            "\n\n".join([f"**{_markdown(self.title)}**", table, *map(_markdown, self.notes)]) + "\n"
        )

    def csv(self) -> str:
        file = io.StringIO()
        csv.writer(file).writerows(map(_no_formula, row) for row in (self.header, *self.rows))
        return file.getvalue()

    def latex(self, label: str) -> str:
        return latex(self.title, label, self.grid(), self.keys, self.notes)

    def write(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, text in {
            "md": self.markdown(),
            "csv": self.csv(),
            "tex": self.latex(name),
        }.items():
            (folder / f"{name}.{suffix}").write_text(text, "utf-8", "replace", newline="")


def _aligned(lines: Sequence[Sequence[str]], keys: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.ljust] * keys + [str.rjust] * (len(widths) - keys)
    rows = (zip(pads, line, widths, strict=True) for line in lines)
    return [(" " * GAP).join(pad(cell, n) for pad, cell, n in row).rstrip() for row in rows]


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def _no_formula(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?", cell)
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) and not is_number else cell
