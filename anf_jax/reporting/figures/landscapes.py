"""Loss surfaces and decision regions."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from anf_jax.reporting.figures.style import CLASS_COLOURS, Shown, name_row, panels

OTHER_CLASS = "#BBBBBB"
LEVELS = np.arange(0.1, 10.2, 0.5)


def loss_surface(shown: Sequence[Shown]) -> Figure:
    figure = Figure((8.5, 3.4 * len(shown)), layout="constrained")
    # Far from the centre the loss explodes, so its logarithm is what can be drawn.
    heights = [
        np.log10(np.nan_to_num(item.data["loss"], nan=1e9).clip(1e-3, 1e9)) for item in shown
    ]
    scale = {"vmin": np.min(heights), "vmax": np.max(heights) + 1e-6, "cmap": "viridis"}
    for row, (item, height) in enumerate(zip(shown, heights, strict=True)):
        steps, loss = item.data["steps"], item.data["loss"]
        solid: Any = figure.add_subplot(len(shown), 2, 2 * row + 1, projection="3d")
        solid.plot_surface(*np.meshgrid(steps, steps), height, **scale)
        solid.set(
            zlim=(scale["vmin"], scale["vmax"]),
            title=textwrap.fill(item.label, 40),
            xticks=[-1, 0, 1],
            yticks=[-1, 0, 1],
        )
        flat = figure.add_subplot(len(shown), 2, 2 * row + 2, aspect="equal")
        drawn = flat.pcolormesh(steps, steps, height, shading="gouraud", rasterized=True, **scale)
        lines = flat.contour(
            steps, steps, height, np.log10(LEVELS), colors="white", linewidths=0.5, linestyles="-"
        )
        flat.clabel(lines, np.log10(LEVELS[::4]), fmt=lambda level: f"{10**level:.1f}", fontsize=7)
        flat.set_title(f"loss at the centre: {loss[len(loss) // 2, len(loss) // 2]:.2f}")
    figure.colorbar(drawn, ax=figure.axes, label="log10 of the loss", shrink=0.6)
    return figure


def decision_regions(shown: Sequence[Shown]) -> Figure:
    figure, grid = panels(len(shown), 2, (4.2, 4))
    labels = shown[0].data["labels"]
    present = np.unique(labels)
    for row, item in zip(grid, shown, strict=True):
        colours = to_rgba_array([OTHER_CLASS] * len(item.run.class_names))[:, :3]
        colours[present] = to_rgba_array(list(CLASS_COLOURS[: len(present)]))[:, :3]
        for axes, view in zip(row, ("clean", "attacked"), strict=True):
            points, predicted, ringed, (xs, ys), doubt = (
                item.data[f"{view}_{name}"]
                for name in ("points", "predicted", "misdrawn", "axes", "uncertainty")
            )
            strength = 0.6 * (1 - doubt[..., None].clip(0, 1))
            background = strength * colours[item.data[f"{view}_regions"]] + 1 - strength
            axes.imshow(
                background, origin="lower", extent=(xs[0], xs[-1], ys[0], ys[-1]), aspect="auto"
            )
            axes.scatter(*points.T, s=22, c=colours[labels], edgecolors="white", linewidths=0.5)
            axes.scatter(
                *points[ringed].T, s=90, facecolors="none", edgecolors=colours[predicted[ringed]]
            )
            title = (
                f"{view}: {np.mean(predicted == labels):.0%} right, {ringed.sum()} rings\n"
                + "neighbours {:.0%}, fitted {:.0%}, held out {:.0%}".format(
                    *item.data[f"{view}_fidelity"]
                )
            )
            axes.set(title=title, xticks=[], yticks=[], frame_on=False)
        name_row(row[0], item.label)
    names = [shown[0].class_name(label) for label in present]
    figure.legend(
        [Patch(color=colours[label]) for label in present],
        names,
        loc="outside lower center",
        ncols=4,
    )
    return figure
