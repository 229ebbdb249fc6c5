"""Which of the papers' numbers may stand beside a run: those of the same experiment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from anf_jax.config.settings import Settings
from anf_jax.config.tables import shipped_tables
from anf_jax.evaluation.records import Record, Trial

PAPERS_K = 50
# A data set is known by its number of classes and their first and last names.
KNOWN_DATA: dict[Any, str] = {
    (10, "airplane", "truck"): "cifar10",
    (100, "apple", "worm"): "cifar100",
    (200, "n01443537", "n12267677"): "tiny-imagenet-200",
    (1000, "n01440764", "n15075141"): "imagenet2012",
}


@dataclass(frozen=True)
class Claim:
    """A paper's numbers for one model, by measure and L-inf radius or sigma; 0 if clean."""

    source: str
    figures: Mapping[tuple[str, float], float]

    def beside(self, record: Record, measure: str = "") -> float | None:
        if record.split != "test":
            return None
        if not isinstance(record, Trial):
            return self.figures.get(("clean", 0.0))
        if record.norm != "linf" or record.towards is not None:
            return None
        return self.figures.get((measure or record.attack, record.sigma or record.eps))


def find_claim(
    settings: Settings, class_names: Sequence[str], defense: str, checkpoint: str
) -> Claim | None:
    data = KNOWN_DATA.get((len(class_names), *class_names[:1], *class_names[-1:]))
    return _claims().get(_experiment(settings, data, defense, checkpoint)) if data else None


@cache
def _claims() -> dict[tuple[Any, ...], Claim]:
    """Where a paper gives a number twice, its earlier table counts."""
    found: dict[tuple[Any, ...], tuple[str, dict[tuple[str, float], float]]] = {}
    for table in shipped_tables().values():
        for row in (row for row in table.rows if row.paper):
            settings = row.settings()
            subject = settings.data.source, settings.eval.defense[0], settings.eval.checkpoint[0]
            _, figures = found.setdefault(_experiment(settings, *subject), (table.source, {}))
            for number, column in enumerate(table.columns):
                if (figure := row.claimed(number)) is not None:
                    radius = 0.0 if column.measure == "clean" else column.threat_in(settings).eps
                    figures.setdefault((column.measure, radius), figure)
    return {experiment: Claim(*claim) for experiment, claim in found.items()}


def _experiment(settings: Settings, data: str, defense: str, checkpoint: str) -> tuple[Any, ...]:
    """The network, the method and the data. The length and the optimiser may be the user's own."""
    model, train = settings.model, settings.train
    network = model.backbone, model.width, model.blocks, model.strides, model.first_layer
    if train.objective == "standard":
        return data, network, defense
    method = train.objective, train.eps, train.delta, train.attack_steps, train.label_smoothing
    k = PAPERS_K if settings.masking.k is None else settings.masking.k
    return data, network, defense, method, k, checkpoint
