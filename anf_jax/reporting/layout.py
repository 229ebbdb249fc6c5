"""Fitting a table into a width: first by wrapping its cells, then by dividing its columns."""

import re
from collections.abc import Callable, Sequence

Cell = list[str]  # Its lines.
Block = list[list[Cell]]  # The header, then the rows.
Ruler = Callable[[str], float]

GAP = 2
NUMBER_WIDTH, TEXT_SHARE = 14, 0.36
PAPER = "Paper"


def blocks(grid: Sequence[Sequence[str]], keys: int, width: float, ruler: Ruler) -> list[Block]:
    """Each block repeats the first `keys` columns. A paper's column stays beside ours."""

    def column(number: int, text_width: float, stacked: bool) -> list[Cell]:
        title, *cells = (row[number] for row in grid)
        if number < keys:
            body = [wrapped(cell, text_width, ruler) for cell in cells]
        else:
            body = [_stacked(cell, ruler) if stacked else [cell] for cell in cells]
        words = (min(ruler(word), NUMBER_WIDTH) for word in title.split())
        return [wrapped(title, max(8, size(body), *words), ruler), *body]

    def size(cells: Sequence[Cell]) -> float:
        return max((ruler(line) for cell in cells for line in cell), default=0)

    def fits(columns: Sequence[list[Cell]]) -> bool:
        return sum(size(cells) + GAP for cells in columns) - GAP <= width

    numbers, narrow = range(len(grid[0])), TEXT_SHARE * width / keys**0.6
    tries = [(width, False), (1.3 * narrow, False), (narrow, True), (0.8 * narrow, True)]
    choices = [[column(number, *style) for number in numbers] for style in tries]
    columns = next(filter(fits, choices), choices[2])  # Squeezing is in vain if it must be divided.
    units: list[list[list[Cell]]] = []
    for title, cells in zip(grid[0][keys:], columns[keys:], strict=True):
        joined = units and title.startswith(PAPER) and fits([*columns[:keys], *units[-1], cells])
        units.append([*units.pop(), cells] if joined else [cells])
    parts = [columns[:keys]]
    for unit in units:
        if len(parts[-1]) > keys and not fits(parts[-1] + unit):
            parts.append(columns[:keys])
        parts[-1] += unit
    return [[list(row) for row in zip(*part, strict=True)] for part in parts]


def lines_of(row: Sequence[Cell], header: bool = False) -> list[list[str]]:
    """The printed lines of one row. Titles sit on the rule beneath them."""
    height = max(map(len, row))
    blanks = ([""] * (height - len(cell)) for cell in row)
    cells = (gap + cell if header else cell + gap for cell, gap in zip(row, blanks, strict=True))
    return [list(line) for line in zip(*cells, strict=True)]


def wrapped(text: str, width: float, ruler: Ruler = len) -> Cell:
    """Breaks at spaces where it can, then after punctuation, then anywhere."""
    lines = []
    while ruler(text) > width:
        end = max(n for n in range(1, len(text) + 1) if n == 1 or ruler(text[:n]) <= width)
        marks = (text.rfind(mark, 0, end) + 1 for mark in "/_:=,+-")
        cut = space if (space := text.rfind(" ", 0, end + 1)) > 2 else max(marks) or end
        lines.append(text[:cut].rstrip())
        text = text[cut:].lstrip()
    return [*lines, text] if text or not lines else lines


def number_and_rest(cell: str) -> list[str]:
    """`45.0 (25.8 to 65.8) oracle` in its three parts; any other text in one."""
    match = re.fullmatch(r"([\d.]+(?: ± [\d.]+)?)(?: (\(.*\)))?(?: ([a-z ]+))?", cell)
    return list(filter(None, match.groups())) if match else [cell]


def _stacked(cell: str, ruler: Ruler) -> Cell:
    parts = number_and_rest(cell)
    return [line for part in parts for line in wrapped(part, NUMBER_WIDTH + 1, ruler)]
