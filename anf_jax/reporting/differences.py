"""Whether one recipe's lead over another could be chance."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from anf_jax.reporting.rows import Comparison, Row, attacked_alike, same_images
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import Scored, ball, caveat_label, mean_percent

ALL_PAIRS_UP_TO = 6  # With more rows, each is tested against the first.
NOTES = (
    "A small p means that chance is unlikely to explain the difference. The tests are two-sided, "
    "and not corrected for their number.",
    "Over images: McNemar's exact test, or with seeds a paired t-test of each image's mean.",
)
OVER_SEEDS = "Over seeds: Welch's t-test of the seeds' accuracies."
ONE_SEED = "With one seed, nothing is known about the luck of training."


class Difference(NamedTuple):
    """`points` is the first's lead. `over_seeds` needs several of each, that are not all alike."""

    points: float
    over_images: float
    over_seeds: float | None


def mcnemar(first: np.ndarray, second: np.ndarray) -> tuple[int, int, float]:
    """The images that only each gets right, and the exact two-sided p-value of that imbalance."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return wins, losses, min(2 * float(stats.binom.cdf(min(wins, losses), wins + losses, 0.5)), 1)


def difference(first: Sequence[Scored], second: Sequence[Scored]) -> Difference:
    """Each has a record for each seed."""
    points = mean_percent(first) - mean_percent(second)
    a, b = (np.array([record.right for record in seeds]) for seeds in (first, second))
    if len(a) == len(b) == 1:
        return Difference(points, mcnemar(a[0], b[0])[2], None)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Equal samples.
        images = float(stats.ttest_rel(a.mean(0), b.mean(0)).pvalue)
        seeds = float(stats.ttest_ind(a.mean(1), b.mean(1), equal_var=False).pvalue)
    varies = min(len(a), len(b)) > 1 and np.ptp(a.sum(1)) + np.ptp(b.sum(1)) > 0
    return Difference(points, 1.0 if math.isnan(images) else images, seeds if varies else None)


def p_text(p_value: float | None) -> str:
    return "" if p_value is None else f"{p_value:.2g}" if p_value >= 1e-4 else "under 0.0001"


def paired_table(comparison: Comparison) -> Table:
    rows = [row for row in comparison.rows if not row.seeds[0].is_oracle]
    pairs = combinations(rows, 2) if len(rows) <= ALL_PAIRS_UP_TO else ((rows[0], r) for r in rows)
    lines = []
    for first, second in pairs:
        if first.run.family == second.run.family or not same_images(
            first.seeds[0], second.seeds[0]
        ):
            continue
        for measure, a, b in _shared(comparison, first, second):
            if (len(a), len(b)) == (len(first.seeds), len(second.seeds)):
                points, *chances = difference(a, b)
                only = (
                    map(str, mcnemar(a[0].right, b[0].right)[:2]) if len(a + b) == 2 else ("", "")
                )
                names = first.label, second.label, measure
                lines.append([*names, f"{points:+.1f}", *only, *map(p_text, chances)])
    header = ["A", "B", "Accuracy", "A's lead, points", "Only A right", "Only B right"]
    header += ["p over images", "p over seeds"]
    notes = [*NOTES, *[OVER_SEEDS] * any(line[-1] for line in lines)]
    notes += [ONE_SEED] * any(len(row.seeds) == 1 for row in rows)
    return Table(f"Differences on {comparison.images}", header, lines, notes, 3).trimmed()


def _shared(
    comparison: Comparison, first: Row, second: Row
) -> Iterator[tuple[str, list[Scored], list[Scored]]]:
    """Worst cases compare only if they are of the same attacks. Otherwise each attack does."""
    yield "clean", first.clean, second.clean
    for threat in comparison.threats:
        pair = first, second
        if attacked_alike(pair, threat) and first.has(threat) and second.has(threat):
            yield f"robust at {ball(threat)}", first.worst(threat), second.worst(threat)
            continue
        for name in first.attack_names(threat):
            a, b = (row.under(name, threat) for row in pair)
            caveat = max(map(caveat_label, a + b))
            yield f"{name} at {ball(threat)}, {caveat}".removesuffix(", "), [*a], [*b]
