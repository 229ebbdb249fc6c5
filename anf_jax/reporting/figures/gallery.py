"""Images that were fooled, with the model's answer and confidence before and after."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from anf_jax.radii import format_radius
from anf_jax.reporting.figures.style import RUN_COLOURS, Shown, show
from anf_jax.reporting.wording import norm_name

ACROSS, WIDTH, ROW_HEIGHT, TITLE_HEIGHT = 3, 8.6, 1.3, 0.3
BLIND_ATTACKS = ("paper-pgd", "transfer")


def gallery(shown: Sequence[Shown]) -> Figure:
    examples = [_fooled(item)[: ACROSS * (2 if len(shown) == 1 else 1)] for item in shown]
    rows = [-(-len(fooled) // ACROSS) for fooled in examples]
    titles = [_title(item, bool(count)) for item, count in zip(shown, rows, strict=True)]
    heights = [
        ROW_HEIGHT * count + TITLE_HEIGHT * len(title.splitlines())
        for count, title in zip(rows, titles, strict=True)
    ]
    figure = Figure((WIDTH, sum(heights)), layout="constrained")
    parts: Any = figure.subfigures(len(shown), 1, squeeze=False, height_ratios=heights)
    for (part,), item, fooled, count, title in zip(
        parts, shown, examples, rows, titles, strict=True
    ):
        part.suptitle(title, x=0.005, ha="left", fontsize=9, fontweight="bold")
        if count:
            widths = ([1, 1, 1, 0.25] * ACROSS)[:-1]
            grid = part.subplots(count, len(widths), squeeze=False, width_ratios=widths)
            for axes in grid.flat:
                axes.set_axis_off()
            for place, image in enumerate(fooled):
                row, column = divmod(place, ACROSS)
                _example(grid[row, 4 * column : 4 * column + 3], item, image)
    return figure


def _fooled(item: Shown) -> list[int]:
    before, after = item.data["predicted"] == item.data["labels"]
    return np.flatnonzero(before & ~after).tolist()


def _title(item: Shown, any_fooled: bool) -> str:
    settings = item.data.settings
    radius = f"{norm_name(settings.get('norm', ''))} {format_radius(settings['eps'])}".strip()
    blind = item.data.defense != "none" and settings["attack"].startswith(BLIND_ATTACKS)
    title = f"{item.label}, under {settings['attack']} at {radius}" + " (blind attacker)" * blind
    none = f": none of the first {len(item.data['labels'])} images was fooled"
    return textwrap.fill(title + none * (not any_fooled), 95)


def _example(triple: Sequence[Any], item: Shown, image: int) -> None:
    pair = item.data["images"][:, image]
    change = pair[1] - pair[0]
    show(triple[1], 0.5 + change / max(2 * np.abs(change).max(), 1e-30))
    triple[1].set_title("change", color="#777777", fontsize=8)
    for view, (axes, colour) in enumerate([(triple[0], "black"), (triple[2], RUN_COLOURS[1])]):
        words = item.class_name(item.data["predicted"][view, image])
        if "confidence" in item.data.arrays:  # Format 1 has none.
            words += f"\n{item.data['confidence'][view, image]:.0%}"
        show(axes, pair[view])
        axes.set_title(words, color=colour, fontsize=8)
