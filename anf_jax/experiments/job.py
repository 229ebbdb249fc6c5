"""The table job: plan the models that a table needs, make those that are missing, and write it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anf_jax.config.parsing import fields_of
from anf_jax.config.settings import Settings
from anf_jax.config.tables import MPSNR, Column, TableSpec
from anf_jax.data.dataset import Dataset
from anf_jax.errors import InputError
from anf_jax.experiments.cells import Cell, Model, Shelf, model_name
from anf_jax.keys import content_key
from anf_jax.models.weights import Weights
from anf_jax.reporting.layout import PAPER
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import INTERVAL_NOTE, SEED_NOTE, attributed, percent_cell, remarks_on
from anf_jax.runs.assembly import checked
from anf_jax.runs.datasets import training_data
from anf_jax.runs.importing import with_weights
from anf_jax.runs.workdir import recipe_fields

Opened = tuple[Dataset, Weights | None]
PLACES = dict(zip(MPSNR, ("mPSNR at the input,", "mPSNR after the first block,"), strict=True))


@dataclass(frozen=True)
class Budget:
    """How a table is run. `changes` apply wherever a row does not set the field itself.

    `data` gives paths for the names of data sets. `rows` selects rows, each by its number from 1,
    by a part of its label, or by its data set's name.
    """

    seeds: Sequence[int] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, str] = field(default_factory=dict)
    fast: bool = False
    download: bool = True
    rows: Sequence[str] = ()


class TableJob:
    """Models lie in `root/models`, so that tables share them."""

    def __init__(self, spec: TableSpec, root: Path, budget: Budget) -> None:
        if budget.seeds and any("seed" in row.changes for row in spec.rows):
            raise InputError("Both --vary and --seeds choose the seed. Give only one of them.")
        self._numbers, self._all_rows = _selected(spec, budget), len(spec.rows)
        spec = replace(spec, rows=[spec.rows[number - 1] for number in self._numbers])
        self.spec, self.root, self.budget = spec, root, budget
        self._columns = [
            replace(column, measure="fast")
            if budget.fast and column.measure == "autoattack"
            else column
            for column in spec.columns
        ]
        self._rows = [row.settings(budget.changes) for row in spec.rows]
        self._shelf = Shelf(root / "models")
        self._models: dict[str, Model | None] = {}  # None where the data is missing.
        self._rows_of: dict[str, list[int]] = defaultdict(list)
        self._datasets: dict[str, Opened | None] = {}
        self._problems: list[str] = []
        # By row, then by column: the model and the cell of each seed.
        self._grid = list(map(self._enter, self._numbers, self._rows))

    def plan(self) -> Table:
        lines = []
        for number, (name, model) in enumerate(self._models.items()):
            cells = model.missing() if model else []
            work = f"{model.epochs_left()} epochs, {len(cells)} numbers" if model else "no data"
            rows = ", ".join(map(str, dict.fromkeys(self._rows_of[name])))
            lines.append([name, rows, str(number), "done" if model and not cells else work])
        title = f"Plan for {self.spec.name}: {len(lines)} jobs"
        return Table(
            title, ["Model", "Rows", "Job", "Left"], lines, [*dict.fromkeys(self._problems)]
        )

    def run(self, job: int | None = None) -> None:
        models = list(self._models.values())
        if job is not None and not 0 <= job < len(models):
            raise InputError(f"There is no job {job}. Give --job from 0 to {len(models) - 1}.")
        chosen = list(filter(None, models if job is None else [models[job]]))
        if not chosen:
            raise InputError(f"{self._problems[0]} For a table, give it as --data=NAME=PATH.")
        for model in chosen:
            model.make()

    def write(self) -> Table:
        spec, seeds = self.spec, len(self.budget.seeds) or 1
        header, lines = ["Model"], [[row.label] for row in spec.rows]
        remarks: list[tuple[str, str]] = []
        images: set[tuple[int, str]] = set()
        for number, column in enumerate(self._columns):
            header.append(self._title(column))
            for line, by_column in zip(lines, self._grid, strict=True):
                found: list[Any] = [model.record(cell) for model, cell in by_column[number]]
                records = list(filter(None, found))
                line.append(_cell_text(column, records, seeds))
                images |= {(record.total, record.split) for record in records}
                remarks += [(line[0], text) for r in records for text in remarks_on(r)]
            figures = [row.claimed(number) for row in spec.rows]
            if any(figure is not None for figure in figures):
                header.append(f"{PAPER}: {self._title(spec.columns[number])}")
                for line, figure in zip(lines, figures, strict=True):
                    line.append("" if figure is None else f"{figure:.2f}")
        notes = [*self._notes(images), *attributed(remarks, len(lines))]
        table = Table(spec.title, header, lines, list(dict.fromkeys(notes)))
        table.write(self.root, spec.name)
        return table

    def _title(self, column: Column) -> str:
        title = column.title(self._rows)
        return (
            title.replace(column.measure, PLACES[column.measure])
            if column.measure in MPSNR
            else title
        )

    def _notes(self, images: set[tuple[int, str]]) -> Iterator[str]:
        budget, seeds = self.budget, self.budget.seeds or sorted({row.seed for row in self._rows})
        counts = " or ".join(f"{count:,} {split}" for count, split in sorted(images))
        spread = SEED_NOTE if len(budget.seeds) > 1 else INTERVAL_NOTE
        yield f"Accuracy in percent, on {counts} images. {spread}" if images else "Not run yet."
        if any(column.measure in MPSNR for column in self._columns):
            yield "mPSNR is the ratio of signal to attack noise, with one number for each seed."
        if len(self._numbers) < self._all_rows:
            yield f"Rows shown: {', '.join(map(str, self._numbers))} of {self._all_rows}."
        yield f"Seeds: {', '.join(map(str, seeds))}."
        changes = [
            f"{name}={value}"
            for name, value in budget.changes.items()
            if any(name not in row.changes for row in self.spec.rows)
        ]
        if changes:
            yield f"Changed from the full recipe: {', '.join(changes)}."
        if self.spec.source:
            yield f"Paper: {self.spec.source}."
        yield from self._problems

    def _enter(self, number: int, row: Settings) -> list[list[tuple[Model, Cell]]]:
        by_column: list[list[tuple[Model, Cell]]] = [[] for _ in self._columns]
        data = replace(row.data, source=self.budget.data.get(row.data.source, row.data.source))
        for seed in self.budget.seeds or [row.seed]:
            settings = checked(replace(row, seed=seed, data=data))
            settings, weights = with_weights(settings, training=True)
            if not (opened := self._data(settings, weights)):
                key = content_key(recipe_fields(settings), data.source)
                self._models[name := model_name(settings, key)] = None
                self._rows_of[name].append(number)
                continue
            workdir, dataset = self._shelf.workdir(settings, *opened), opened[0]
            model = self._models.get(workdir.path.name) or Model(workdir, settings, dataset)
            self._models[workdir.path.name] = model
            self._rows_of[workdir.path.name].append(number)
            for pairs, column in zip(by_column, self._columns, strict=True):
                model.cells.append(Cell.of(settings, column))
                pairs.append((model, model.cells[-1]))
        return by_column

    def _data(self, settings: Settings, weights: Weights | None) -> Opened | None:
        deciding = ("source", "tfds_dir", "classes", "image_size", "imagenet_crops")
        fields = fields_of(settings)
        key = content_key([fields[f"data.{name}"] for name in deciding], settings.model.weights)
        if key not in self._datasets:
            options = {"announce": False, "download": self.budget.download}
            try:
                self._datasets[key] = training_data(settings.data, weights, **options)
            except InputError as error:
                self._datasets[key] = None
                self._problems.append(f"Not run: {error}")
        return self._datasets[key]


def _selected(spec: TableSpec, budget: Budget) -> list[int]:
    """The numbers of the rows to run, from 1."""
    sources = (row.settings(budget.changes).data.source for row in spec.rows)
    rows = [
        (n, row.label, data)
        for n, (row, data) in enumerate(zip(spec.rows, sources, strict=True), 1)
    ]
    chosen: set[int] = set()
    for item in budget.rows:
        found = {
            number
            for number, label, data in rows
            if (int(item) == number if item.isdecimal() else item in label or item == data)
        }
        if not found:
            choices = "".join(f"\n  {number}. {label} ({data})" for number, label, data in rows)
            raise InputError(
                f"No row of {spec.name} matches {item!r}. Give --rows a number, a part of a label "
                f"or a data set's name:{choices}"
            )
        chosen |= found
    return sorted(chosen) or [number for number, _, _ in rows]


def _cell_text(column: Column, records: Sequence[Any], seeds: int) -> str:
    if column.measure in MPSNR and len(records) == seeds:
        numbers = (getattr(record, column.measure) or float("inf") for record in records)
        return ", ".join(f"{number:.1f}" for number in numbers)
    return percent_cell(records, seeds)
