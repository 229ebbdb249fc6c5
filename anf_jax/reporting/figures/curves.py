"""Figures made of lines: training, accuracy against noise and radius, and denoising by layer."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from anf_jax.evaluation.report import wilson_interval
from anf_jax.reporting.figures.style import Shown, by_label, legend, panels

ROBUST = ("validation_robust", "validation_robust_blind")


def training(shown: Sequence[Shown]) -> Figure:
    figure, ((loss, accuracy),) = panels(1, 2, (4, 2.8))
    lines = []
    for item in shown:
        history = item.run.history
        epochs = [row["epoch"] for row in history]
        lines += loss.plot(epochs, [row["loss"] for row in history], **item.line)
        for name in ("validation_accuracy", *ROBUST):
            if name in history[0]:
                dashes = "--" if name in ROBUST else "-"
                accuracy.plot(epochs, [100 * row[name] for row in history], dashes, **item.line)
    for axes, label in [(loss, "training loss"), (accuracy, "held-out accuracy, %")]:
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, by_label(shown, lines))
    return figure


def noise(shown: Sequence[Shown]) -> Figure:
    return _accuracy(shown, "sigmas", "deviation of the noise, in 255ths")


def radius(shown: Sequence[Shown]) -> Figure:
    return _accuracy(shown, "radii", "L-inf radius, in 255ths")


def _accuracy(shown: Sequence[Shown], setting: str, label: str) -> Figure:
    figure, ((axes,),) = panels(1, 1, (5, 3))
    levels = 255 * np.array([0, *shown[0].data.settings[setting]])
    lines = []
    for item in shown:
        verdicts = item.data["verdicts"]
        intervals = 100 * np.array([wilson_interval(row.sum(), len(row)) for row in verdicts])
        lines += axes.plot(levels, 100 * verdicts.mean(1), **item.line)
        axes.fill_between(levels, *intervals.T, color=item.line["color"], alpha=0.15, linewidth=0)
    axes.set_xscale("symlog", linthresh=min(levels[levels > 0], default=1), base=2)
    axes.set_xticks(levels, [f"{level:.3g}" for level in levels])
    axes.set(xlabel=label, ylabel="accuracy, %", ylim=(0, 100), xlim=(0, None))
    legend(figure, by_label(shown, lines))
    return figure


def layers(shown: Sequence[Shown]) -> Figure:
    figure, (pair,) = panels(1, 2, (4, 2.8))
    for axes, name, label in zip(
        pair,
        ("mpsnr", "ratio"),
        ("signal to attack noise (mPSNR)", "scale-free ratio"),
        strict=True,
    ):
        lines = [axes.plot(item.data[name], **item.line)[0] for item in shown]
        axes.set(ylabel=label, yscale="log", xlabel="input, first layer, then each block")
        axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
        axes.xaxis.set_major_formatter(lambda x, _: {0: "in", 1: "first"}.get(x, f"{x - 1:g}"))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    legend(figure, by_label(shown, lines))
    return figure
