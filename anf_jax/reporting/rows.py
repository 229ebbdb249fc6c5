"""Sorting records: a comparison for each set of images, and in it a row for each recipe."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from anf_jax.evaluation.records import Attacked, Clean, OracleScore, Trial, WorstCase
from anf_jax.radii import Threat, format_radius
from anf_jax.reporting.labels import data_name
from anf_jax.reporting.papers import Claim
from anf_jax.reporting.run import Run
from anf_jax.reporting.wording import Scored

UNNAMED_DATA = ("arrays", "")  # Handed over in Python, so the name says nothing about the images.
THOROUGH = {"autoattack", "autoattack-plus", "autoattack-rand", "fast", "adaptive"}


class Conditions(NamedTuple):
    """How a run was scored, in words. Each is empty where there is nothing to say."""

    checkpoint: str
    attack_seed: str
    defense: str
    k: str
    counter_attack: str
    code: str


@dataclass
class Entry:
    """One run under one set of conditions, on one set of pixels."""

    run: Run
    conditions: Conditions
    records: list[Scored] = field(default_factory=list)

    @property
    def pixels(self) -> str:
        return self.records[0].data_fingerprint

    @property
    def claim(self) -> Claim | None:
        return self.run.claim(self.records[0].defense.name, self.records[0].checkpoint)

    @property
    def clean(self) -> Clean | None:
        return next((record for record in self.records if isinstance(record, Clean)), None)

    @property
    def is_oracle(self) -> bool:
        return any(isinstance(record, OracleScore) for record in self.records)

    @cached_property
    def attacks(self) -> dict[Threat, list[Attacked]]:
        """Those that count in the worst case."""
        found = defaultdict(list)
        for record in self.records:
            if isinstance(record, Attacked) and record.sigma is record.towards is None:
                found[Threat(record.norm, record.eps)].append(record)
        return dict(found)

    def tried(self, threat: Threat) -> list[str]:
        """`evaluate` joins the attacks of one call into one record, with plus signs."""
        return [name for r in self.attacks.get(threat, ()) for name in r.attack.split("+")]

    def worst(self, threat: Threat) -> Attacked | WorstCase | None:
        """None unless an attacker who sees the whole model has tried this radius."""
        if all(attack.caveat for attack in self.attacks.get(threat, ())):
            return None
        combined = (r for r in self.records if isinstance(r, WorstCase))
        return next((r for r in combined if (r.norm, r.eps) == threat), self.attacks[threat][0])


@dataclass
class Row:
    """The seeds of one recipe. Each list of records has one for each seed that was measured."""

    label: str
    seeds: list[Entry]

    @property
    def run(self) -> Run:
        return self.seeds[0].run

    @property
    def clean(self) -> list[Scored]:
        return [entry.clean for entry in self.seeds if entry.clean]

    def worst(self, threat: Threat) -> list[Scored]:
        return [record for entry in self.seeds if (record := entry.worst(threat))]

    def has(self, threat: Threat) -> bool:
        return len(self.worst(threat)) == len(self.seeds)

    def attacks(self, threat: Threat) -> list[Attacked]:
        return [record for entry in self.seeds for record in entry.attacks.get(threat, ())]

    def under(self, attack: str, threat: Threat) -> list[Attacked]:
        by_name = ({r.attack: r for r in entry.attacks.get(threat, ())} for entry in self.seeds)
        return [records[attack] for records in by_name if attack in records]

    def attack_names(self, threat: Threat) -> list[str]:
        return list(dict.fromkeys(record.attack for record in self.attacks(threat)))

    def is_thorough(self, threat: Threat) -> bool:
        return all(THOROUGH.intersection(entry.tried(threat)) for entry in self.seeds)


@dataclass
class Comparison:
    rows: list[Row]

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.seeds]

    @property
    def sample(self) -> Scored:
        """Any record, for what all share: the split and the number of images."""
        return self.entries[0].records[0]

    @property
    def data(self) -> str:
        names = [entry.records[0].data for entry in self.entries]
        return next((data_name(name) for name in names if name not in UNNAMED_DATA), "")

    @property
    def images(self) -> str:
        count, split = self.sample.total, self.sample.split
        return f"{count:,} {split} images of {self.data}" if self.data else f"{count:,} images"

    @cached_property
    def threats(self) -> list[Threat]:
        found = {threat for entry in self.entries for threat in entry.attacks}
        return sorted(found, key=lambda threat: (threat.norm != "linf", threat))

    @cached_property
    def headline(self) -> Threat | None:
        """The radius of most rows; then a suite's; then that of training; then the smallest."""

        def rank(threat: Threat) -> tuple[int, int, bool]:
            rows = [row for row in self.rows if row.has(threat)]
            recipes = (row.run.fields for row in rows)
            trained = {
                f.get("train.eps") for f in recipes if f.get("train.objective") != "standard"
            }
            return len(rows), sum(row.is_thorough(threat) for row in rows), str(threat) in trained

        return max((t for t in self.threats if rank(t)[0]), key=rank, default=None)

    def classes(self, entry: Entry) -> tuple[tuple[int, ...], Sequence[str]]:
        """Each image's label, and the names. Another run on the same pixels may know more."""
        alike = [entry, *(other for other in self.entries if other.pixels == entry.pixels)]
        labels = next((e.clean.labels for e in alike if e.clean and e.clean.labels), ())
        named = (e.run.class_names for e in alike if not "".join(e.run.class_names).isdecimal())
        return labels, next(named, entry.run.class_names)


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    """Of labelled runs. The first is the one that the page opens with."""

    def rank(comparison: Comparison) -> tuple[int, bool, bool, int]:
        threat, sample = comparison.headline, comparison.sample
        rows = [row for row in comparison.rows if threat and row.has(threat)]
        thorough = any(threat and row.is_thorough(threat) for row in rows)
        return len({row.run.family for row in rows}), sample.split == "test", thorough, sample.total

    found = [Comparison(_rows(entries)) for entries in _by_images(runs)]
    return sorted(found, key=rank, reverse=True)


def attacked_alike(rows: Sequence[Row], threat: Threat) -> bool:
    return len({frozenset(entry.tried(threat)) for row in rows for entry in row.seeds}) == 1


def same_images(first: Entry, second: Entry) -> bool:
    """Within a comparison. Other pixels must be explained by another scaling of a named source."""
    named = first.records[0].data not in UNNAMED_DATA and second.records[0].data not in UNNAMED_DATA
    return first.pixels == second.pixels or (named and first.run.framing != second.run.framing)


def _by_images(runs: Sequence[Run]) -> list[list[Entry]]:
    """Other pixels share a table if their source and labels agree, unless one run has both."""
    by_pixels: dict[str, dict[tuple[str, Conditions], Entry]] = defaultdict(dict)
    for run in runs:
        for record in _scored(run):
            conditions = _conditions(record, run)
            entries = by_pixels[record.data_fingerprint]
            entries.setdefault((run.name, conditions), Entry(run, conditions)).records.append(
                record
            )

    def sources(group: list[Entry]) -> set[tuple[object, ...]]:
        return {(c.data, c.split, c.labels) for entry in group if (c := entry.clean) and c.labels}

    groups: list[list[Entry]] = []
    for new in (list(entries.values()) for entries in by_pixels.values()):
        names = {entry.run.name for entry in new}
        for group in groups:
            if sources(group) & sources(new) and not any(e.run.name in names for e in group):
                group += new
                break
        else:
            groups.append(new)
    return groups


def _rows(entries: Sequence[Entry]) -> list[Row]:
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.run.family):
        groups[entry.run.family, entry.conditions, entry.pixels].append(entry)
    rows = []
    for (family, conditions, pixels), seeds in groups.items():
        siblings = [other for number, other, _ in groups if number == family]
        rivals = [other for _, other, _ in groups if other.defense == conditions.defense]
        words = [seeds[0].run.label, conditions.defense]
        for name in ("k", "counter_attack", "code", "checkpoint", "attack_seed"):
            others = [o for o in siblings if o in rivals] if name != "checkpoint" else siblings
            if len({getattr(other, name) for other in others}) > 1:
                words.append(getattr(conditions, name))
        words += [f"pixels {pixels[:6]}"] * (siblings.count(conditions) > 1)
        rows.append(Row(", ".join(filter(None, words)), seeds))
    return rows


def _scored(run: Run) -> Iterator[Scored]:
    """By exact type, since a subclass may mean something that this page cannot say."""
    for record in run.records:
        if type(record) is OracleScore:
            yield record.as_clean()
        if isinstance(record, Scored) and type(record) in (Clean, Attacked, WorstCase, OracleScore):
            yield record


def _conditions(record: Clean | Trial, run: Run) -> Conditions:
    defense, counter_attack = record.defense, ""
    if steps := defense.counter_attack:
        size, eps = format_radius(steps.step_size), format_radius(steps.eps)
        counter_attack = f"{steps.steps} steps of {size} within {eps}"
    return Conditions(
        f"{record.checkpoint} checkpoint",
        f"attack seed {record.seed}" if record.seed != run.seed else "",
        f"with {defense.name}" if defense.name != "none" else "",
        f"k {defense.k}" if defense.k is not None else "",
        counter_attack,
        f"code {record.code[:6]}" if record.code else "",
    )
