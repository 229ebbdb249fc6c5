"""A table as LaTeX that fits the text of a standard article, and needs only booktabs."""

import re
from collections.abc import Iterator, Sequence

from anf_jax.reporting.layout import Block, blocks, lines_of

ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
ESCAPES |= {"±": r"$\pm$", **{character: "\\" + character for character in "&%$#_{}"}}
# Widths are in digits of \footnotesize. An article has room for 77 at 11 pt, and more otherwise.
WIDTH = 76
LINES_A_FLOAT = 38  # That leaves room on a page for the caption and the notes.
WIDTHS = {"0123456789/": 1.0, " .,:;'il-": 0.67, "()[]fjrst": 0.8, "mw%&+=<>±@#": 1.7, "MW": 2.1}


def latex(
    title: str, label: str, grid: Sequence[Sequence[str]], keys: int, notes: Sequence[str]
) -> str:
    """What is too long for a page goes on in further floats, which keep the first one's number."""
    grid = [[re.sub(r"\(([\d.]+) to ([\d.]+)\)", r"(\1--\2)", c) for c in row] for row in grid]
    floats: list[list[str]] = [[]]
    for block in blocks(grid, keys, WIDTH, _width):
        for tabular in _tabulars(block, keys):
            if floats[-1] and len(floats[-1] + tabular) > LINES_A_FLOAT:
                floats.append([])
            floats[-1] += tabular
    floats[-1] += [r"\raggedright", *map(_prose, notes)]
    lines = [r"% Needs \usepackage{booktabs}."]
    for number, body in enumerate(floats):
        first = [rf"\caption{{{_prose(title)}.}}", rf"\label{{tab:{label}}}"]
        later = [r"\addtocounter{table}{-1}", r"\caption[]{Continued.}"]
        lines += [r"\begin{table}[htbp]", r"\centering\sloppy", *(later if number else first)]
        lines += [r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}", *body, r"\end{table}"]
    return "\n".join(lines) + "\n"


def _tabulars(block: Block, keys: int) -> Iterator[list[str]]:
    def printed(lines: list[list[str]]) -> list[str]:
        return [" & ".join(map(_escaped, line)) + r" \\" for line in lines]

    header, *rows = block
    spaced = any(len(cell) > 1 for row in rows for cell in row)
    pages: list[list[str]] = [[]]
    for lines in (printed(lines_of(row)) for row in rows):
        if pages[-1] and len(pages[-1] + lines) > LINES_A_FLOAT - 8:
            pages.append([])
        pages[-1] += [*lines[:-1], lines[-1] + r" \addlinespace[2pt]" * spaced]
    for body in pages:
        yield [
            rf"\begin{{tabular}}{{@{{}}{'l' * keys}{'r' * (len(header) - keys)}@{{}}}}",
            *(r"\toprule", *printed(lines_of(header, header=True)), r"\midrule"),
            *(*body, r"\bottomrule", r"\end{tabular}\par\medskip"),
        ]


def _width(text: str) -> float:
    """No less than Computer Modern's."""

    def of(character: str) -> float:
        known = (width for group, width in WIDTHS.items() if character in group)
        return next(known, 1.12 if character.islower() or character == "_" else 1.6)

    return sum(map(of, text))


def _escaped(text: str) -> str:
    return "".join(ESCAPES.get(character, character) for character in " ".join(text.split()))


def _prose(text: str) -> str:
    """A long path may break anywhere."""
    words = (r"\allowbreak{}".join(map(_escaped, re.findall(".{1,24}", w))) for w in text.split())
    return " ".join(words)
