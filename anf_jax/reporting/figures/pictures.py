"""Figures made of images: filters, feature maps and the counter-attack."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from anf_jax.reporting.figures.style import Shown, mosaic, name_row, panels, show

SHOWN_FILTERS, COUNTERED_EXAMPLES = 64, 4
VIEWS = ("clean", "attacked", "counter-attacked")


def filters(shown: Sequence[Shown]) -> Figure:
    figure, grid = panels(len(shown), 1, (7, 1.9))
    for (axes,), item in zip(grid, shown, strict=True):
        kernels = item.data["kernel"].transpose(3, 0, 1, 2)
        strongest = kernels[np.argsort(-np.square(kernels).sum((1, 2, 3)))[:SHOWN_FILTERS]]
        scaled = 0.5 + strongest / (2 * np.abs(strongest).max((1, 2, 3), keepdims=True) + 1e-30)
        show(axes, np.nan_to_num(mosaic(scaled, 16), nan=1).clip(0, 1))
        name_row(axes, item.label)
    return figure


def feature_maps(shown: Sequence[Shown]) -> Figure:
    count = len(shown[0].data["labels"])
    figure, grid = panels(count * len(shown), 4, (2, 2), width_ratios=[1, 2, 2, 2])
    examples = ((item, image) for image in range(count) for item in shown)
    for row, (item, image) in zip(grid, examples, strict=True):
        clean, attacked = item.data["maps"][:, image].transpose(0, 3, 1, 2)
        low, span = clean.min(), max(np.ptp(clean), 1e-30)
        show(row[0], item.data["images"][1, image], "attacked image")
        name_row(row[0], item.label)
        views = {
            "clean": clean - low,
            "attacked": attacked - low,
            "difference": abs(attacked - clean),
        }
        for axes, (title, maps) in zip(row[1:], views.items(), strict=True):
            drawn = show(axes, mosaic(maps / span, 4), title, cmap="viridis")
    figure.colorbar(drawn, ax=grid, label="share of the clean maps' range", shrink=0.5)
    return figure


def counter_attack(shown: Sequence[Shown]) -> Figure:
    labels = shown[0].data["labels"]
    right = shown[0].data["predicted"] == labels
    examples = np.argsort(~(right[0] & ~right[1] & right[2]), kind="stable")[:COUNTERED_EXAMPLES]
    rows = [(item, image) for image in examples for item in shown]
    figure, grid = panels(len(rows), 6, (1.5, 1.3), width_ratios=[1, 2] * 3)
    for row, (item, image) in zip(grid, rows, strict=True):
        features = item.data["features"][:, image]
        compared = np.concatenate([other.data["features"][:, image].ravel() for other in shown])
        for view, (picture, bars) in enumerate(row.reshape(3, 2)):
            show(
                picture,
                item.data["images"][view, image],
                item.class_name(item.data["predicted"][view, image]),
            )
            bars.stairs(features[view], fill=True, color=item.line["color"])
            title = f"{VIEWS[view]}, cosine {item.data['cosine'][view, image]:.2f}"
            bars.set(title=title, xticks=[], ylim=(min(compared.min(), 0), compared.max() + 1e-6))
        name_row(row[0], item.label)
    summaries = (
        "{}: mean cosine {:.3f} attacked and {:.3f} counter-attacked".format(
            textwrap.fill(item.label, 70), *item.data["cosine"][1:].mean(1)
        )
        for item in shown
    )
    figure.suptitle("\n".join([f"Over all {len(labels)} images", *summaries]), fontsize=9)
    return figure
