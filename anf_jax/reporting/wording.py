"""How radii, numbers and caveats are put into words, on the page and in the terminal."""

import statistics
from collections.abc import Iterable, Sequence

from anf_jax.evaluation.records import Attacked, Clean, OracleScore, Record, Trial, WorstCase
from anf_jax.radii import NORM_NAMES, Threat, format_radius

Scored = Clean | Attacked | WorstCase | OracleScore
SEED_NOTE = "With several seeds: their mean ± standard deviation."
INTERVAL_NOTE = "In brackets: 95% intervals."


def norm_name(norm: str) -> str:
    return NORM_NAMES.get(norm, norm.upper())


def ball(threat: Threat) -> str:
    return f"{norm_name(threat.norm)} {format_radius(threat.eps)}"


def radius_of(trial: Trial, class_names: Sequence[str] = ()) -> str:
    """With the class that the attack aims at, if it has one."""
    if trial.sigma is not None:
        return f"sigma {format_radius(trial.sigma)}"
    radius = ball(Threat(trial.norm, trial.eps))
    if trial.towards is None:
        return radius
    named = trial.towards < len(class_names) and not class_names[trial.towards].isdecimal()
    return f"{radius} towards {class_names[trial.towards] if named else f'class {trial.towards}'}"


def caveat_label(record: Record) -> str:
    """The words that must stand beside a blind attacker's or an oracle's number; else empty."""
    return record.caveat.label if record.caveat else ""


def remarks_on(record: Record) -> list[str]:
    checks = (f"Check: {check.message}" for check in record.checks)
    caveat = [f"{record.caveat.capitalize()}."] if record.caveat else []
    return [*caveat, *checks, *record.notes]


def mean_percent(seeds: Sequence[Scored]) -> float:
    return statistics.mean(100 * record.accuracy for record in seeds)


def spread(seeds: Sequence[Scored]) -> str:
    if len(seeds) > 1:
        return f"± {statistics.stdev(100 * record.accuracy for record in seeds):.1f}"
    return "({:.1f} to {:.1f})".format(*(100 * end for end in seeds[0].interval))


def percent_cell(seeds: Sequence[Scored], wanted: int = 1) -> str:
    """One measure of a row that has `wanted` seeds. A mean of only some would mislead."""
    if len(seeds) < wanted:
        return f"run for {len(seeds)} of {wanted} seeds" if seeds else "not run"
    label = max(map(caveat_label, seeds))
    return f"{mean_percent(seeds):.1f} {spread(seeds)} {label}".strip()


def listing(items: Iterable[str]) -> str:
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} and {last}" if others else last


def attributed(remarks: Iterable[tuple[str, str]], everyone: int) -> list[str]:
    """Each remark once, after the names that it is about, unless it is about all."""
    about: dict[str, dict[str, None]] = {}
    for name, remark in remarks:
        about.setdefault(remark, {})[name] = None
    return [
        remark if len(names) == everyone else f"{'; '.join(names)}: {remark}"
        for remark, names in about.items()
    ]
