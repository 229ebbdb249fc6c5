"""`results.json`. Records are added, never replaced."""

import platform
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import jax

import anf_jax
from anf_jax.evaluation.records import (
    KINDS,
    Attacked,
    Clean,
    Record,
    Subject,
    Trial,
    from_json,
    to_json,
    worst_cases,
)
from anf_jax.evaluation.suites import ONE_STEP
from anf_jax.keys import content_key
from anf_jax.runs.restoring import current_weights
from anf_jax.runs.storage import reading, write_json
from anf_jax.runs.workdir import Workdir


class Results:
    """Without `writable`, new records are only collected."""

    def __init__(self, workdir: Workdir, writable: bool = False) -> None:
        self.workdir, self._writable = workdir, writable
        self.records: list[Record] = []
        if workdir.results_file.exists():
            with reading(workdir.results_file) as stored:
                self.records = [from_json(k, r) for k in KINDS for r in stored.get(k.section, ())]
                if stored["format_version"] == 1:
                    self.records = list(map(_migrated, self.records))

    def find[R: Record](self, kind: type[R], key: str) -> R | None:
        return next((r for r in self.records if isinstance(r, kind) and r.key == key), None)

    def add[R: Record](self, record: R) -> R:
        """Store the record at once, unless it is there already; return the stored one."""
        if stored := self.find(type(record), record.key):
            return stored
        self.records.append(replace(record, environment=_environment()))
        if self._writable:
            records = [*self.records, *worst_cases(self.records)]
            content: dict[str, Any] = {"clean_accuracy": self._clean_accuracy()}
            for section in (*(kind.section for kind in KINDS), "worst_case"):
                content[section] = to_json([r for r in records if r.section == section])
            write_json(self.workdir.results_file, content)
        return record

    def is_current(self, subject: Subject) -> bool:
        """Whether it is about weights that the workdir still holds."""
        return self.weights.get(subject.checkpoint) == (subject.step, subject.weights_fingerprint)

    @cached_property
    def weights(self) -> dict[str, tuple[int, str]]:
        return current_weights(self.workdir)

    def _clean_accuracy(self) -> float | None:
        """Of the largest evaluation on the run's own test set. The run's own settings go first."""
        settings, origin = self.workdir.describe()

        def on_own_test_set(record: Clean) -> bool:
            known = record.source and origin.test_source
            own = (
                record.source == origin.test_source
                if known
                else record.data == settings.data.source
            )
            return own and record.split == "test" and self.is_current(record)

        def rank(record: Clean) -> tuple[bool, bool, int]:
            defense, checkpoint = settings.eval.defense[0], settings.eval.checkpoint[0]
            return record.defense.name == defense, record.checkpoint == checkpoint, record.total

        own = [r for r in self.records if isinstance(r, Clean) and on_own_test_set(r)]
        return max(own, key=rank).accuracy if own else None


def plan_of(stages: Iterable[Any], code: Any = None) -> str:
    """From each stage's name and settings. FGSM adds nothing to a suite: it is always a check."""
    kept = [stage for n, stage in enumerate(stages) if not n or stage[0] != ONE_STEP.name]
    return content_key(kept, code)


def _migrated(record: Record) -> Record:
    """Format 1 has no plans. An attack's stages say what it was, and the rest have not changed."""
    if isinstance(record, Attacked) and record.stages:
        return replace(record, plan=plan_of((s.name, s.settings) for s in record.stages))
    return replace(record, plan=None) if isinstance(record, Trial) else record


def _environment() -> dict[str, str]:
    return {
        "anf_jax": anf_jax.__version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("jax", "jaxlib", "flax")},
        "device": f"{jax.device_count()} x {jax.local_devices()[0].device_kind}",
    }
