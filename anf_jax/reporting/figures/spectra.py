"""Noise spectra, and their radial profiles."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from anf_jax.reporting.figures.style import Shown, by_label, legend, mosaic, name_row, panels, show

KINDS = ("gaussian", "adversarial")
PLACES = {"input": "at the input", "first_layer": "after the first layer"}
DECIBELS = 20


def spectra(shown: Sequence[Shown]) -> Figure:
    figure, grid = panels(len(shown), 4, (2.3, 1.9), width_ratios=[1, 4, 1, 4])
    for row, item in zip(grid, shown, strict=True):
        for axes, (kind, place) in zip(row, ((k, p) for k in KINDS for p in PLACES), strict=True):
            power = item.data[f"{kind}_{place}"].clip(1e-30)
            level = 10 * np.log10(power / power.mean((1, 2), keepdims=True))
            title = f"{kind}\n{PLACES[place]}" * (item is shown[0])
            tiles = mosaic(level, 1 if place == "input" else 4)
            image = show(axes, tiles, title, cmap="viridis", vmin=-DECIBELS, vmax=DECIBELS)
        name_row(row[0], item.label)
    figure.colorbar(image, ax=grid, label="dB from the mean", shrink=0.9)
    return figure


def radial_profiles(shown: Sequence[Shown]) -> Figure:
    figure, grid = panels(2, 2, (4, 2.4), sharex=True, sharey=True)
    for row, kind in zip(grid, KINDS, strict=True):
        for axes, (place, words) in zip(row, PLACES.items(), strict=True):
            lines, shares = [], []
            for item in shown:
                profile = 10 * np.log10(item.data[f"{kind}_{place}_profile"].clip(1e-30))
                known = np.isfinite(profile)
                lines += axes.plot(
                    np.linspace(0, 0.5, len(profile))[known], profile[known], **item.line
                )
                shares.append(f"{item.data[f'{kind}_{place}_high_share']:.1%}")
            axes.legend(lines, shares, title="power above 0.25", loc="upper right", ncols=2)
            axes.set(
                title=f"{kind} noise {words}",
                xlabel="cycles an input pixel",
                ylabel="dB from the mean",
            )
            axes.label_outer()
    legend(figure, by_label(shown, lines))
    return figure
