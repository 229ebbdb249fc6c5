"""The records of `results.json`: each is a number with everything that decided it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from enum import Enum
from types import UnionType
from typing import Any, ClassVar, get_args, get_origin

import numpy as np

from anf_jax.defenses.counter_attack import CounterAttack
from anf_jax.evaluation.report import Caveat, Check, StageResult, wilson_interval
from anf_jax.keys import content_key


@dataclass(frozen=True, kw_only=True)
class Score:
    """`verdicts` has one character for each image: 1 where the model is right."""

    verdicts: str = field(repr=False)

    @property
    def right(self) -> np.ndarray:
        return as_mask(self.verdicts)

    @property
    def correct(self) -> int:
        return self.verdicts.count("1")

    @property
    def total(self) -> int:
        return len(self.verdicts)

    @property
    def accuracy(self) -> float:
        return self.correct / self.total

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.correct, self.total)


@dataclass(frozen=True)
class Defense:
    name: str = "none"
    k: int | None = None
    counter_attack: CounterAttack | None = None


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What was scored. `code` is a digest of any parts that a user added to the model.

    `data` is the source's name, `source` a mark of its test split, and `data_fingerprint` a digest
    of the images that were scored.
    """

    checkpoint: str
    step: int
    weights_fingerprint: str
    defense: Defense
    data_fingerprint: str
    seed: int
    data: str = ""
    split: str = "test"
    source: str | None = None
    code: str | None = None

    @property
    def subject_key(self) -> str:
        model = self.checkpoint, self.step, self.weights_fingerprint, self.defense, self.code
        return content_key(model, self.data_fingerprint, self.seed)

    def subject(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Subject)}


@dataclass(frozen=True, kw_only=True)
class Record(Subject):
    section: ClassVar[str]
    caveat: Caveat | None = None
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()
    environment: dict[str, str] | None = None

    @property
    def key(self) -> str:
        """Two records with one key are the same measurement."""
        return self.subject_key


@dataclass(frozen=True, kw_only=True)
class Clean(Record, Score):
    """`labels` has each image's class, which gives every record on these images its classes."""

    section = "clean"
    labels: tuple[int, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Trial(Record):
    """A measurement under one attack. `plan` is a digest of that attack's stages."""

    attack: str
    norm: str
    eps: float
    sigma: float | None = None
    towards: int | None = None
    plan: str | None = None

    @property
    def key(self) -> str:
        threat = self.attack, self.norm, float(self.eps), self.sigma, self.towards, self.plan
        return content_key(self.subject_key, threat)

    def conditions(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Trial)}


@dataclass(frozen=True, kw_only=True)
class Attacked(Trial, Score):
    """`survivors` leaves out the images that a check broke, where there were any."""

    section = "attacks"
    stages: tuple[StageResult, ...] = ()
    broken_by: dict[str, list[int]] = field(default_factory=dict)
    smaller_radii: tuple[float, ...] = ()
    survivors: str | None = None
    mean_accuracy: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class WorstCase(Trial, Score):
    section = "worst_case"
    of: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class OracleScore(Trial, Score):
    section = "oracles"
    settings: dict[str, Any]
    clean_as_published: Score
    clean_without_attack: Score

    def as_clean(self) -> Clean:
        """The clean accuracy as the paper scores it."""
        return Clean(
            **self.subject(), verdicts=self.clean_as_published.verdicts, caveat=self.caveat
        )


@dataclass(frozen=True, kw_only=True)
class Denoising(Trial):
    """A figure is None where the attack made no difference."""

    section = "mpsnr"
    total: int
    mpsnr_input: float | None
    mpsnr_first_block: float | None
    ratio_input: float | None
    ratio_first_block: float | None
    survivors: str | None = None


@dataclass(frozen=True, kw_only=True)
class Smallest(Record):
    """Each image's minimal radius: 0 if it is wrong when clean, and None if it never fell."""

    section = "minimal_radii"
    norm: str
    plan: str
    radii: tuple[float | None, ...] = field(default=(), repr=False)
    median: float | None = None

    @property
    def key(self) -> str:
        return content_key(self.subject_key, self.norm, self.plan)


@dataclass(frozen=True, kw_only=True)
class Corrupted(Record):
    """`by_kind` has the accuracy at each severity, on `total` images. `accuracy` is their mean."""

    section = "corruptions"
    accuracy: float
    total: int
    by_kind: dict[str, list[float]]


KINDS: tuple[type[Record], ...] = (Clean, Attacked, OracleScore, Denoising, Smallest, Corrupted)


def as_text(right: np.ndarray) -> str:
    return (right + ord("0")).astype(np.uint8).tobytes().decode()


def as_mask(verdicts: str) -> np.ndarray:
    return np.frombuffer(verdicts.encode(), np.uint8) == ord("1")


def worst_cases(records: list[Record]) -> Iterator[WorstCase]:
    """For each subject and ball, the images that nothing broke: no attack, check or smaller ball.

    There is none where a single attack's own verdicts already say that.
    """
    groups = defaultdict(list)
    for record in records:
        if isinstance(record, Attacked | Denoising) and record.sigma is record.towards is None:
            groups[record.subject_key, record.norm].append(record)
    for trials in groups.values():
        attacks = [trial for trial in trials if isinstance(trial, Attacked)]
        for eps in dict.fromkeys(attack.eps for attack in attacks):
            here = [attack for attack in attacks if attack.eps == eps]
            left = [attack.verdicts for attack in attacks if attack.eps <= eps]
            left += [trial.survivors for trial in trials if trial.survivors and trial.eps <= eps]
            masks = [as_mask(text) for text in left]
            for found in (r for r in records if isinstance(r, Smallest) and r.norm == here[0].norm):
                if found.subject_key == here[0].subject_key:
                    masks.append(~(np.array(found.radii, float) <= eps))
            verdicts = as_text(np.all(masks, axis=0))
            if len(here) > 1 or verdicts != here[0].verdicts:
                yield WorstCase(
                    **here[0].subject(),
                    attack="worst case",
                    of=tuple(attack.attack for attack in here),
                    norm=here[0].norm,
                    eps=eps,
                    verdicts=verdicts,
                    caveat=here[0].caveat if all(attack.caveat for attack in here) else None,
                )


def to_json(value: Any) -> Any:
    if isinstance(value, StageResult):
        return asdict(value)
    if is_dataclass(value):
        derived = ("correct", "total", "accuracy", "interval") if isinstance(value, Score) else ()
        stored = {name: getattr(value, name) for name in (*derived, *vars(value))}
        unused = ("sigma", "towards", "k", "counter_attack", "code", "survivors", "mean_accuracy")
        return {n: to_json(v) for n, v in stored.items() if v is not None or n not in unused}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def from_json(kind: Any, stored: Any) -> Any:
    if stored is None:
        return None
    if isinstance(kind, UnionType):
        return from_json(get_args(kind)[0], stored)
    if get_origin(kind) is tuple:
        return tuple(from_json(get_args(kind)[0], item) for item in stored)
    if isinstance(kind, type) and is_dataclass(kind):
        known = (field for field in fields(kind) if field.name in stored)
        return kind(**{field.name: from_json(field.type, stored[field.name]) for field in known})
    return kind(stored) if isinstance(kind, type) and issubclass(kind, Enum) else stored
