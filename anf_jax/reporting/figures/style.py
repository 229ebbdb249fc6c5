"""What all figures share. The palettes, Okabe and Ito's and Tol's, suit colour-blind readers."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from anf_jax.reporting.run import Analysis, Run

RUN_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
RUN_MARKERS = "osD^v"
LETTERS_AN_INCH = 12
CLASS_COLOURS = (
    "#332288",
    "#88CCEE",
    "#44AA99",
    "#117733",
    "#999933",
    "#DDCC77",
    "#CC6677",
    "#882255",
    "#AA4499",
    "#000000",
)
RC: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A run or a class may have a dollar sign in its name.
    "pdf.fonttype": 42,
}


class Shown(NamedTuple):
    run: Run
    data: Analysis

    @property
    def label(self) -> str:
        defense = self.data.defense
        return self.run.label + (f", with {defense}" if defense != "none" else "")

    @property
    def line(self) -> dict[str, Any]:
        return line_style(self.run.family)

    def class_name(self, label: int) -> str:
        name = self.run.class_names[label]
        name = f"class {name}" if name.isdecimal() else name
        return name if len(name) <= 16 else f"{name[:15]}…"


def line_style(family: int) -> dict[str, Any]:
    colour, marker = (options[family % len(options)] for options in (RUN_COLOURS, RUN_MARKERS))
    return {"color": colour, "marker": marker, "markersize": 3.5}


def panels(
    rows: int, columns: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    """`size` is a panel's width and height in inches."""
    figure = Figure((columns * size[0] + 0.8, rows * size[1] + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def show(axes: Any, image: np.ndarray, title: str = "", **options: Any) -> Any:
    """An image without ticks. One channel is grey unless a colour map is given."""
    axes.set(xticks=[], yticks=[], title=title, frame_on=False)
    image = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
    return axes.imshow(
        image, **{"cmap": "gray", "vmin": 0, "vmax": 1, "interpolation": "nearest"} | options
    )


def name_row(axes: Any, text: str) -> None:
    axes.set_ylabel("\n".join(textwrap.fill(line, 20) for line in text.split("\n")), fontsize=8)


def by_label(shown: Sequence[Shown], lines: Sequence[Any]) -> dict[str, Any]:
    """Seeds have one label and one colour, so they share a place in the legend."""
    return {item.label: line for item, line in zip(shown, lines, strict=True)}


def legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    """Below the panels. Labels wrap to the figure's width, and the figure grows to hold them."""
    room = figure.get_figwidth() * LETTERS_AN_INCH
    labels = [textwrap.fill(label, int(room) - 8) for label in lines]
    columns = min(max(int(room // (max(map(len, labels)) + 8)), 1), 4)
    drawn = figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + drawn.get_window_extent().height / figure.dpi)


def mosaic(tiles: np.ndarray, columns: int) -> np.ndarray:
    """(N, H, W, ...) tiles side by side, with NaN between them."""
    margins = [(0, -len(tiles) % columns), (0, 1), (0, 1)] + [(0, 0)] * (tiles.ndim - 3)
    tiles = np.pad(tiles.astype(float), margins, constant_values=np.nan)
    return np.vstack(
        [np.hstack(list(row)) for row in tiles.reshape(-1, columns, *tiles.shape[1:])]
    )[:-1, :-1]
