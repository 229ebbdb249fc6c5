"""What a table is: rows that are configs, and columns that are measures of them."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from anf_jax.config.files import SHIPPED, fields_in
from anf_jax.config.parsing import Fields, from_text, parse, whole_name
from anf_jax.config.settings import Settings
from anf_jax.errors import InputError
from anf_jax.radii import Threat, format_radius, listed, parse_radius

MPSNR = ("mpsnr_input", "mpsnr_first_block")


@dataclass(frozen=True)
class Column:
    """`clean`, one of `MPSNR` or an attack, in a ball. What it leaves out is the row's own."""

    measure: str
    threat: Threat | None = None

    def measure_in(self, row: Settings) -> str:
        default = "autoattack" if row.eval.defense[0] == "none" else "adaptive"
        return self.measure or (row.eval.attacks or (default,))[0]

    def threat_in(self, row: Settings) -> Threat:
        """For `gaussian`, its radius is the deviation."""
        noise = self.measure_in(row) == "gaussian"
        return self.threat or (Threat("linf", row.eval.sigma) if noise else row.eval.eps[0])

    def title(self, rows: Sequence[Settings]) -> str:
        """With the attack and the radius, if all rows share them."""
        (norm, eps), *others = {self.threat_in(row) for row in rows}
        measures = {self.measure_in(row) for row in rows}
        name = measures.pop() if len(measures) == 1 else "attacked"
        radius = format_radius(eps) if norm == "linf" else f"{norm} {format_radius(eps)}"
        return name if others or name == "clean" else f"{name} {radius}"


@dataclass(frozen=True)
class Row:
    """`paper` has a figure or NaN for each column."""

    label: str
    base: Fields
    changes: Fields
    paper: Sequence[float] = ()

    def settings(self, wherever_unset: Mapping[str, Any] | None = None) -> Settings:
        return parse(self.base | dict(wherever_unset or {}) | self.changes)

    def claimed(self, column: int) -> float | None:
        return self.paper[column] if self.paper and not math.isnan(self.paper[column]) else None


@dataclass(frozen=True)
class TableSpec:
    name: str
    title: str
    source: str
    columns: Sequence[Column]
    rows: Sequence[Row]


@cache
def shipped_tables() -> dict[str, TableSpec]:
    tables, base_of = {}, cache(fields_in)

    def row(label: str, recipe: str, *paper: float) -> Row:
        config, *pairs = recipe.split()
        changes = {whole_name(name): text for name, text in (pair.split("=") for pair in pairs)}
        return Row(label, base_of(config), _values(changes), paper)

    for file in sorted((SHIPPED / "tables").glob("*.toml")):
        stored = tomllib.loads(file.read_text("utf-8"))
        for number, table in stored["table"].items():
            columns = [
                Column(measure, Threat("linf", parse_radius(radius)) if radius else None)
                for measure, _, radius in (text.partition("@") for text in table["columns"])
            ]
            name, rows = file.stem + number, [row(*cells) for cells in table["rows"]]
            tables[name] = TableSpec(name, table["title"], stored.get("source", ""), columns, rows)
    return tables


def sweep_table(config: str, changes: Fields, varied: Sequence[str]) -> TableSpec:
    """Every combination of `field=a,b`. Values that are lists themselves are parted by `|`."""
    axes: dict[str, list[str]] = {}
    for short, _, values in (text.partition("=") for text in varied):
        given = values.split("|") if "|" in values else listed(values)
        name = whole_name(short)
        axes[name] = list(dict.fromkeys(axes.get(name, []) + given))
    if not axes or not all(axes.values()):
        raise InputError("Say what to sweep, as in --vary=train.learning_rate=0.1,0.01.")
    # A sweep chooses between recipes, which the test set must never do.
    base, rows = fields_in(config) | {"eval.split": "validation"}, []
    for combination in product(*axes.values()):
        texts = dict(zip(axes, combination, strict=True))
        label = ", ".join(f"{name.rpartition('.')[2]} {text}" for name, text in texts.items())
        rows.append(Row(label, base, _values(texts)))
    sections = [row.settings(changes).eval for row in rows]
    attacks, threats = _shared([s.attacks for s in sections]), _shared([s.eps for s in sections])
    columns = [
        Column(attack or "", threat)
        for attack in attacks
        for threat in ([None] if attack == "gaussian" else threats)
    ]
    return TableSpec("sweep", f"A sweep of {config}", "", [Column("clean"), *columns], rows)


def _shared(lists: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """A column for each item, if all rows have the same. Otherwise one, for each row's own."""
    if len(set(lists)) > 1 and max(map(len, lists)) > 1:
        raise InputError("Where a sweep varies the attack or the radius, give each row just one.")
    return lists[0] if len(set(lists)) == 1 and lists[0] else [None]


def _values(texts: Mapping[str, str]) -> Fields:
    return {name: from_text(name, text) for name, text in texts.items()}
