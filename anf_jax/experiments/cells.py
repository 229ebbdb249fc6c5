"""One model of a table: which workdir holds it, which of its numbers are missing, making them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from anf_jax.config.settings import Settings
from anf_jax.config.tables import MPSNR, Column
from anf_jax.data.dataset import Dataset
from anf_jax.defenses.oracles import ORACLES
from anf_jax.errors import InputError
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.records import Attacked, Clean, Denoising, OracleScore, Record
from anf_jax.models.torch_weights import fitted
from anf_jax.models.weights import Weights
from anf_jax.runs.api import evaluate_run, train
from anf_jax.runs.assembly import build_network
from anf_jax.runs.datasets import training_images
from anf_jax.runs.evaluation import Scoring
from anf_jax.runs.report import find_workdirs
from anf_jax.runs.restoring import defend, restore
from anf_jax.runs.results import Results
from anf_jax.runs.training import origin_of
from anf_jax.runs.workdir import Workdir, recipe_key


@dataclass(frozen=True)
class Cell:
    """One number of one model. `settings` evaluate just that."""

    measure: str
    settings: Settings

    @classmethod
    def of(cls, row: Settings, column: Column) -> "Cell":
        section, measure = row.eval, column.measure_in(row)
        section = replace(
            section,
            defense=section.defense[:1],
            checkpoint=section.checkpoint[:1],
            mpsnr_attack=(section.mpsnr_attack or "fgsm") if measure in MPSNR else "",
            attacks=("fgsm" if measure in ("clean", *MPSNR) else measure,),
            eps=(section.eps[0] if measure == "gaussian" else column.threat_in(row),),
            sigma=column.threat_in(row).eps if measure == "gaussian" else section.sigma,
        )
        analysis = replace(row.analysis, after_training=())
        return cls(measure, replace(row, eval=section, analysis=analysis, note=""))


class Shelf:
    """The models in a folder, known by the content of their recipes and not by their names."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._digests = folder, dict[tuple[int, bytes], str]()
        self._stored = {}
        for workdir in find_workdirs(folder):
            try:
                self._stored[recipe_key(*workdir.describe())] = workdir
            except InputError:  # It is reported if a row turns out to need it.
                continue

    def workdir(self, settings: Settings, dataset: Dataset, weights: Weights | None) -> Workdir:
        training, _ = training_images(settings.data, dataset)
        if (images := (id(dataset), training.rows.tobytes())) not in self._digests:
            self._digests[images] = training.digest()
        network = build_network(settings.model, dataset.image_shape, len(dataset.class_names))
        imported = fitted(weights, network, dataset.image_shape, True) if weights else None
        key = recipe_key(settings, origin_of(settings, dataset, self._digests[images], imported))
        return self._stored.get(key) or Workdir(self._folder / model_name(settings, key))


def model_name(settings: Settings, key: str) -> str:
    first = settings.model.first_layer
    network = f"{settings.model.backbone}_k{first.kernel}f{first.filters}m{first.pool}"
    return f"{network}_{settings.train.objective}_seed{settings.seed}_{key[:8]}"


@dataclass
class Model:
    workdir: Workdir
    settings: Settings
    dataset: Dataset
    cells: list[Cell] = field(default_factory=list)

    def epochs_left(self) -> int:
        return self.settings.train.epochs - len(self.workdir.checkpoints.history())

    @cached_property
    def _found(self) -> dict[Cell, Record | None]:
        if not self.workdir.results_file.exists() or self.epochs_left():
            return {}
        results, (bare, _) = Results(self.workdir), restore(self.workdir, "last")
        samples: dict[object, Samples] = {}
        found: dict[Cell, Record | None] = {}
        for cell in self.cells:
            section, scoring = cell.settings.eval, Scoring(cell.settings, self.dataset, results)
            scoring.samples = samples.setdefault((section.split, section.samples), scoring.samples)
            defense, oracle = section.defense[0], section.defense[0] in ORACLES
            subject = scoring.subject(bare, section.checkpoint[0], defense)
            model = bare if oracle else defend(bare, defense, cell.settings.masking)
            name = section.mpsnr_attack or section.attacks[0]
            name = "paper-pgd20" if oracle and cell.measure == "clean" else name
            trial = scoring.trial(subject, model, name, section.eps[0])
            if oracle or cell.measure in MPSNR:
                kind = OracleScore if oracle else Denoising
                found[cell] = results.find(kind, replace(trial, plan=None).key)
            elif cell.measure == "clean":
                found[cell] = results.find(Clean, subject.subject_key)
            else:
                found[cell] = results.find(Attacked, trial.key)
        return found

    def record(self, cell: Cell) -> Record | None:
        """The cell's number, if it has been measured on the finished model."""
        record = self._found.get(cell)
        return (
            record.as_clean()
            if isinstance(record, OracleScore) and cell.measure == "clean"
            else record
        )

    def missing(self) -> list[Cell]:
        return [cell for cell in self.cells if not self.record(cell)]

    def make(self) -> None:
        # Clean accuracy comes with any other number, so it goes last and is seldom still missing.
        for cell in sorted(self.cells, key=lambda cell: cell.measure == "clean"):
            if not self.record(cell):
                (train if self.epochs_left() else evaluate_run)(cell.settings, self.workdir.path)
                del self._found
