"""What the page opens with: its title, the result in a sentence or two, and reasons for doubt."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anf_jax.radii import Threat
from anf_jax.reporting.differences import difference, p_text
from anf_jax.reporting.labels import network_name
from anf_jax.reporting.rows import THOROUGH, Comparison, Row, attacked_alike, same_images
from anf_jax.reporting.run import Run
from anf_jax.reporting.wording import Scored, attributed, ball, listing, mean_percent, spread

FEW_IMAGES, SIGNIFICANT = 500, 0.05


class Name(str):
    tag = "i"


class Number(str):
    tag = "b"


class Answer(NamedTuple):
    """`sentences` is in pieces, so that the page can set each `Name` and `Number` apart."""

    title: str
    sentences: list[str]
    doubts: list[str]


def answer(runs: Sequence[Run], comparison: Comparison | None) -> Answer:
    count, networks = len({run.family for run in runs}), {network_name(run) for run in runs}
    subject = networks.pop() if len(networks) == 1 else ""
    if count > 1:
        subject = (
            f"{count} {subject} recipes" if subject and not runs[0].model else f"{count} models"
        )
    title = f"Robustness of {subject}"
    if not comparison:
        return Answer(title, ["Nothing has been evaluated yet."], [])
    title += f" on {comparison.data}" if comparison.data else ""
    threat = comparison.headline
    # A run speaks through its first row, so that no checkpoint is picked on these images.
    firsts: dict[int, Row] = {}
    for row in comparison.rows:
        if row.has(threat) if threat else row.clean and not row.seeds[0].is_oracle:
            firsts.setdefault(row.run.family, row)
    rows = list(firsts.values())
    words = _ranking(comparison, rows, threat) if threat else _unattacked(comparison, rows)
    doubts = list(_doubts(comparison, rows, threat))
    if threat and (absent := [run.label for run in runs if run.family not in firsts]):
        reason = f"Not ranked, with no robust accuracy at {ball(threat)} on these images"
        doubts.append(f"{reason}: {'; '.join(dict.fromkeys(absent))}.")
    return Answer(title, words, doubts)


def _ranking(comparison: Comparison, rows: Sequence[Row], threat: Threat) -> list[str]:
    best, *others = sorted(rows, key=lambda row: -mean_percent(row.worst(threat)))
    robust, attacks = best.worst(threat), best.seeds[0].tried(threat)
    tied = others and math.isclose(mean_percent(robust), mean_percent(others[0].worst(threat)))
    words = [f"On {comparison.images}, ", Name(best.label), " has "]
    if tied:
        words[-1:] = [
            " ties with ",
            Name(others[0].label),
            f" as the most robust of {len(rows)} models. It has ",
        ]
    elif others:
        place = "more robust of the two" if len(rows) == 2 else f"most robust of {len(rows)} models"
        words[-1] = f" is the {place}, with "
    words += [_percent(best.clean), " clean accuracy and "] if best.clean else []
    kind = "attack suite" if attacks[0] in THOROUGH else "attack"
    under = f"worst case of {listing(attacks)}" if len(set(attacks)) > 1 else f"{attacks[0]} {kind}"
    margin = (
        f"{spread(robust)} over {len(robust)} seeds"
        if len(robust) > 1
        else f"95% interval {spread(robust).strip('()')}"
    )
    words += [
        _percent(robust),
        f" robust accuracy ({margin}) at {ball(threat)}, under the {under}.",
    ]
    if others and not tied:
        words += [" Next is ", Name(others[0].label), ", with ", _percent(others[0].worst(threat))]
        words.append(f"{_verdict(best, others[0], threat)}.")
    return words


def _verdict(best: Row, second: Row, threat: Threat) -> str:
    if not (attacked_alike([best, second], threat) and same_images(best.seeds[0], second.seeds[0])):
        return ""
    _, over_images, over_seeds = difference(best.worst(threat), second.worst(threat))
    p_value = max(over_images, over_seeds or 0)
    p_words = f"p = {p_text(p_value)}".replace("= under", "under")
    if p_value >= SIGNIFICANT:
        return f"; the gap could be chance ({p_words})"
    luck = "the choice of images" + " or of seeds" * (over_seeds is not None)
    return f"; {luck} is unlikely to explain the gap ({p_words})"


def _unattacked(comparison: Comparison, rows: Sequence[Row]) -> list[str]:
    labelled = any(record.caveat for entry in comparison.entries for record in entry.records)
    missing = "There is no robust accuracy to quote yet"
    missing += ": a blind attacker's or an oracle's number is not one." if labelled else "."
    if not rows:
        return [missing]
    best = max(rows, key=lambda row: mean_percent(row.clean))
    rank = f", the highest of {len(rows)} models" * (len(rows) > 1)
    lead = f"On {comparison.images}, ", Name(best.label), " has "
    return [*lead, _percent(best.clean), f" clean accuracy{rank}. {missing}"]


def _doubts(comparison: Comparison, rows: Sequence[Row], threat: Threat | None) -> Iterator[str]:
    remarks = ((row.label, remark) for row in rows for remark in _doubts_of(row, threat))
    yield from attributed(remarks, len(rows))
    if threat and not attacked_alike(rows, threat):
        yield "The runs did not all face the same attacks, so compare them attack by attack."
    if comparison.sample.split == "validation":
        yield "These are held-out training images, which also choose the best checkpoint."
    if (count := comparison.sample.total) < FEW_IMAGES:
        yield f"Only {count} images were scored."


def _doubts_of(row: Row, threat: Threat | None) -> Iterator[str]:
    for entry in row.seeds:
        done, planned = len(entry.run.history), entry.run.fields.get("train.epochs", 0)
        if done < planned:
            yield f"Training has reached only epoch {done} of {planned}."
    records = [*row.clean, *(row.attacks(threat) if threat else ())]
    # Seeds and attacks repeat a check with other counts, and once is enough here.
    raised = {check.name: (r.seed, check.message) for r in records for check in r.checks}
    for seed, message in raised.values():
        yield f"{message} (Seen with seed {seed}.)" if len(row.seeds) > 1 else message
    yield from (note for record in row.clean for note in record.notes)
    if threat and not row.is_thorough(threat):
        yield "No suite such as autoattack was run, so the true robust accuracy may be lower."


def _percent(seeds: Sequence[Scored]) -> str:
    return Number(f"{mean_percent(seeds):.1f}%")
