"""The main plot, drawn from the results: accuracy against radius, or the models side by side."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from anf_jax.radii import Threat
from anf_jax.reporting.figures.style import legend, line_style, panels
from anf_jax.reporting.rows import Comparison, Row
from anf_jax.reporting.wording import Scored, ball, mean_percent, norm_name

DASHES = ("-", "--", "-.", ":")


def curve_norms(comparison: Comparison) -> list[str]:
    """Those in which some row has several radii."""
    norms = dict.fromkeys(threat.norm for threat in comparison.threats)
    return [n for n in norms if any(len(_radii(comparison, r, n)) > 1 for r in comparison.rows)]


def against_radius(comparison: Comparison) -> Figure:
    norms = curve_norms(comparison)
    figure, (grid,) = panels(
        1, len(norms), (6.2 if len(norms) == 1 else 8 / len(norms), 3), sharey=True
    )
    lines: dict[str, Any] = {}
    for axes, norm in zip(grid, norms, strict=True):
        scale, unit = (255, ", in 255ths") if norm == "linf" else (1, "")
        rows = [row for row in comparison.rows if _radii(comparison, row, norm)]
        for number, row in enumerate(rows):
            threats, start = _radii(comparison, row, norm), [row.clean] * bool(row.clean)
            radii = [0.0] * len(start) + [scale * threat.eps for threat in threats]
            points = [*start, *map(row.worst, threats)]
            siblings = sum(other.run.family == row.run.family for other in rows[:number])
            style = line_style(row.run.family) | {"ls": DASHES[siblings % len(DASHES)]}
            (lines[row.label],) = axes.plot(
                radii, list(map(mean_percent, points)), clip_on=False, zorder=3, **style
            )
            band = np.array(list(map(_ends, points))).T
            axes.fill_between(radii, *band, color=style["color"], alpha=0.13, linewidth=0)
        ticks = [0, *(scale * t.eps for t in comparison.threats if t.norm == norm)]
        if np.diff(ticks).min() > ticks[-1] / 20:
            axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.set(xlabel=f"{norm_name(norm)} radius{unit}", xlim=(0, None), axisbelow=True)
        axes.grid(axis="y", color="#E6E6E6")
    grid[0].set(ylabel="accuracy, %", ylim=(0, min(100, 1.05 * grid[0].get_ylim()[1])))
    legend(figure, lines)
    return figure


def side_by_side(comparison: Comparison, threat: Threat) -> Figure:
    rows = [row for row in comparison.rows if row.has(threat) and row.clean]
    labels = [textwrap.fill(row.label, 36) for row in rows]
    height = 0.25 + 0.16 * max(label.count("\n") + 1 for label in labels)
    figure, ((axes,),) = panels(1, 1, (6, 0.3 + height * len(rows)))
    bars = {}
    for name, shift, colour, points in [
        ("clean", -0.19, "#BBBBBB", [row.clean for row in rows]),
        (f"robust at {ball(threat)}", 0.19, "#0072B2", [row.worst(threat) for row in rows]),
    ]:
        means = np.array(list(map(mean_percent, points)))
        errors = np.abs(np.array(list(map(_ends, points))).T - means)
        places = np.arange(len(rows)) + shift
        bars[name] = axes.barh(places, means, 0.36, xerr=errors, color=colour, ecolor="#333333")
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="accuracy, %", xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
    legend(figure, bars)
    return figure


def _radii(comparison: Comparison, row: Row, norm: str) -> list[Threat]:
    return [threat for threat in comparison.threats if threat.norm == norm and row.has(threat)]


def _ends(seeds: Sequence[Scored]) -> tuple[float, float]:
    shares = [record.accuracy for record in seeds] if len(seeds) > 1 else seeds[0].interval
    return 100 * min(shares), 100 * max(shares)
