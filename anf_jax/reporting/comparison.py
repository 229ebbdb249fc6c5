"""Tables of accuracy: the worst case at each radius, and each attack by itself."""

from collections.abc import Iterable, Sequence

from anf_jax.evaluation.records import Attacked, Clean, OracleScore
from anf_jax.radii import Threat
from anf_jax.reporting.layout import PAPER
from anf_jax.reporting.rows import Comparison, Row
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import (
    INTERVAL_NOTE,
    SEED_NOTE,
    Scored,
    ball,
    percent_cell,
    radius_of,
)

OWN_PREPROCESSING = (
    "The source and the labels are the same in every row, but the pixels are not: each model has "
    "its own preprocessing."
)


def accuracy_table(comparison: Comparison) -> Table:
    """Blind attackers and oracles have no number here."""

    def robust(row: Row, threat: Threat) -> str:
        blind = row.attacks(threat) and not row.worst(threat)
        return "blind attacker only" if blind else percent_cell(row.worst(threat), len(row.seeds))

    rows = [row for row in comparison.rows if not row.seeds[0].is_oracle]
    several = any(len(row.seeds) > 1 for row in rows)
    lines = [
        [row.label, str(len(row.seeds)) * several, percent_cell(row.clean, len(row.seeds))]
        + [_claimed(row, row.clean)]
        + [robust(row, threat) for threat in comparison.threats]
        for row in rows
    ]
    header = ["Model", "Seeds", "Clean", f"{PAPER}: clean"]
    header += [f"Robust at {ball(threat)}" for threat in comparison.threats]
    meaning = (
        "An image is robust if it is right when clean and survives every attack that was run at "
        "that radius or a smaller one."
    )
    notes = _notes(comparison, rows, [meaning], [row for row in rows if _claimed(row, row.clean)])
    return Table(f"Accuracy on {comparison.images}", header, lines, notes).trimmed()


def attacks_table(comparison: Comparison) -> Table:
    """A line for each row and attack, and a column for each radius."""
    lines: dict[tuple[int, str], dict[str, dict[str, Scored]]] = {}
    order: dict[str, tuple[object, ...]] = {}
    for number, row in enumerate(comparison.rows):
        for entry in row.seeds:
            for record in entry.records:
                if isinstance(record, Attacked | OracleScore):
                    attack, column = record.attack, radius_of(record, comparison.classes(entry)[1])
                    kind = record.towards is not None, record.sigma or 0, record.norm != "linf"
                    order[column] = *kind, record.norm, record.eps
                elif isinstance(record, Clean) and entry.is_oracle:
                    attack, column, order["Clean"] = "none", "Clean", ()
                else:
                    continue
                cells = lines.setdefault((number, attack), {})
                cells.setdefault(column, {})[entry.run.name] = record
    columns, body, quoted = sorted(order, key=order.__getitem__), [], []
    for (number, attack), cells in lines.items():
        row = comparison.rows[number]
        line = [row.label * (len(comparison.rows) > 1), attack]
        for seeds in (list(cells.get(column, {}).values()) for column in columns):
            line += [percent_cell(seeds, len(row.seeds)) if seeds else "", _claimed(row, seeds)]
            quoted += [row] * bool(line[-1])
        body.append(line)
    header = ["Model", "Attack", *(t for column in columns for t in (column, f"{PAPER}: {column}"))]
    caveats = (r.caveat for entry in comparison.entries for r in entry.records if r.caveat)
    notes = _notes(comparison, comparison.rows, (f"{c.capitalize()}." for c in caveats), quoted)
    return Table(
        f"Accuracy under each attack, on {comparison.images}", header, body, notes, 2
    ).trimmed()


def every_record(comparisons: Sequence[Comparison]) -> Table:
    """One line a result, as bare numbers, for further work."""
    fields = ("data_fingerprint", "norm", "eps", "sigma", "correct", "total", "accuracy")

    def text(record: Scored, name: str) -> str:
        return "" if (value := getattr(record, name, None)) is None else str(value)

    lines = []
    for entry in (entry for comparison in comparisons for entry in comparison.entries):
        words = (w.removesuffix(" checkpoint").removeprefix("with ") for w in entry.conditions)
        conditions = ", ".join(filter(None, words))
        lines += [
            [entry.run.name, conditions, text(record, "attack") or "clean"]
            + [text(record, name) for name in fields]
            + [*map(str, record.interval), record.caveat or "", text(record, "towards")]
            for record in entry.records
        ]
    header = ["run", "conditions", "attack", *fields, "low", "high", "caveat", "towards"]
    return Table("Every result", header, lines)


def _claimed(row: Row, seeds: Sequence[Scored]) -> str:
    number = claim.beside(seeds[0]) if seeds and (claim := row.seeds[0].claim) else None
    return "" if number is None else f"{number:.2f}"


def _notes(
    comparison: Comparison, rows: Sequence[Row], more: Iterable[str], quoted: Sequence[Row]
) -> list[str]:
    spreads = (SEED_NOTE if len(row.seeds) > 1 else INTERVAL_NOTE for row in rows)
    notes = ["Percent of images classified correctly.", *spreads, *more]
    notes += [OWN_PREPROCESSING] * (len({entry.pixels for entry in comparison.entries}) > 1)
    claims = filter(None, (row.seeds[0].claim for row in quoted))
    notes += [f"{PAPER}: {claim.source}, on the whole test set." for claim in claims]
    return list(dict.fromkeys(notes))
