"""The evaluation job: each checkpoint, defence, attack and radius that the settings ask for."""

import re
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from anf_jax.config.settings import Settings
from anf_jax.data.dataset import Dataset
from anf_jax.defenses.oracles import ORACLES
from anf_jax.defenses.test_time import Defended
from anf_jax.errors import require_known
from anf_jax.evaluation.compiled_model import views_of
from anf_jax.evaluation.corruptions import corruptions_key, score_corruptions
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.minimal import SEARCH, MinimalRadii, find_minimal
from anf_jax.evaluation.mpsnr import measure_denoising
from anf_jax.evaluation.oracle_scores import oracle_verdicts
from anf_jax.evaluation.progress_store import ProgressStore
from anf_jax.evaluation.records import (
    Attacked,
    Clean,
    Corrupted,
    Defense,
    Denoising,
    OracleScore,
    Record,
    Score,
    Smallest,
    Subject,
    Trial,
    as_text,
    worst_cases,
)
from anf_jax.evaluation.report import Caveat, Report
from anf_jax.evaluation.saving import save_pngs
from anf_jax.evaluation.suites import single_stage, stages_for
from anf_jax.keys import content_key
from anf_jax.radii import UNCONFINED, Threat
from anf_jax.reporting.papers import find_claim
from anf_jax.reporting.summary import summary
from anf_jax.runs.restoring import added_code, defend, describe_defense, restore
from anf_jax.runs.results import Results, plan_of
from anf_jax.runs.seen import scored_images, source_mark
from anf_jax.runs.workdir import Workdir
from anf_jax.runtime.cluster import Team
from anf_jax.runtime.progress import log


class Scoring:
    """A run on one set of images. It names the records that its settings ask for."""

    def __init__(self, settings: Settings, dataset: Dataset, results: Results) -> None:
        self.settings, self.results, self.workdir = settings, results, results.workdir
        images, self.notes = scored_images(settings, dataset, self.workdir)
        self.samples, self._source = Samples(images, images.labels), source_mark(dataset)
        self.towards = _class_number(settings.eval.towards, dataset.class_names)

    def subject(self, bare: Any, checkpoint: str, defense: str) -> Subject:
        settings, (step, weights) = self.settings, self.results.weights[checkpoint]
        code = added_code(settings.masking, backbone=settings.model.backbone, defense=defense)
        return Subject(
            checkpoint=checkpoint,
            step=step,
            weights_fingerprint=weights,
            defense=describe_defense(bare, defense, settings.masking),
            code=code or None,
            data=settings.data.source,
            split=settings.eval.split,
            source=self._source,
            data_fingerprint=self.samples.fingerprint,
            seed=settings.seed,
        )

    def trial(self, subject: Subject, model: Any, name: str, threat: Threat) -> Trial:
        sigma = self.settings.eval.sigma if name.partition(":")[0] == "gaussian" else None
        norm, eps = threat if sigma is None else UNCONFINED
        stages = ((s.name, s.settings()) for s in stages_for(views_of(model), name, norm, sigma))
        plan = plan_of(stages, added_code(attack=name.partition(":")[0]) or None)
        return Trial(
            **subject.subject(),
            attack=name,
            norm=norm,
            eps=eps,
            sigma=sigma,
            plan=plan,
            towards=self.towards,
        )


def attacks_on(settings: Settings, defense: str, model: Any) -> list[str]:
    names = list(dict.fromkeys(settings.eval.attacks))
    if defense in ORACLES:
        return [name for name in names if name.startswith("paper-pgd")] or ["paper-pgd20"]
    default = ["adaptive", "paper-pgd20"] if isinstance(model, Defended) else ["autoattack"]
    default = ["autoattack-rand"] if getattr(model, "randomized", False) else default
    default = [] if settings.eval.minimal_radii or settings.eval.corruptions else default
    return [name for name in names or default if name != "clean"]


def run_evaluation(
    settings: Settings, dataset: Dataset, workdir: Workdir, writable: bool = True
) -> None:
    """Score the workdir's weights, log the table, and add what is new to `results.json`."""
    team, (_, origin) = Team.everyone(), workdir.describe()
    writes = writable and team.leads
    scoring = Scoring(settings, dataset, Results(workdir, writes))
    options: Any = {"seed": settings.seed, "batch_size": settings.eval.batch_size, "team": team}
    options["towards"] = scoring.towards
    with closing(ProgressStore(workdir.progress if writes else None)) as store:
        for checkpoint in settings.eval.checkpoint:
            bare, step = restore(workdir, checkpoint)
            for defense in settings.eval.defense:
                model = bare if defense in ORACLES else defend(bare, defense, settings.masking)
                evaluator = Evaluator(model, scoring.samples, store, **options)
                subject = scoring.subject(bare, checkpoint, defense)
                records = _Job(scoring, subject, evaluator, bare, model).run()
                claim = find_claim(settings, origin.known_classes, defense, checkpoint)
                title = origin.model or f"{workdir.path}: {checkpoint} checkpoint (step {step})"
                title += f", defence: {defense}" if defense != "none" else ""
                log.info(summary(title, [*records, *worst_cases(records)], claim))
    if writable:
        log.info(f"Results are in {workdir.results_file}")
    else:
        log.warning(f"{workdir.path} is read-only, so these results were not saved.")


@dataclass(frozen=True)
class _Job:
    """One checkpoint under one defence. Records already in the results are not made again."""

    scoring: Scoring
    subject: Subject
    evaluator: Evaluator
    bare: Any
    model: Any

    def run(self) -> list[Record]:
        settings, defense = self.scoring.settings, self.subject.defense.name
        attacks, threats = attacks_on(settings, defense, self.model), settings.eval.eps
        subject = replace(self.subject, defense=Defense()) if defense in ORACLES else self.subject
        clean = clean_record(subject, self.evaluator, self.scoring.notes)
        records: list[Record] = [self.scoring.results.add(clean)]
        if defense in ORACLES:
            return [self._oracle(name, threat) for name in attacks for threat in threats]
        aimed = self.scoring.towards is not None
        if settings.eval.mpsnr_attack and attacks and hasattr(self.bare, "taps") and not aimed:
            records += [self._denoising(settings.eval.mpsnr_attack, threat) for threat in threats]
        if settings.eval.minimal_radii:
            records += map(self._smallest, dict(threats))
        if settings.eval.corruptions:
            records.append(self._corrupted(Path(settings.eval.corruptions).expanduser()))
        return records + [record for name in attacks for record in self._attack(name)]

    def _smallest(self, norm: str) -> Smallest:
        results = self.scoring.results
        return results.find(Smallest, smallest_record(self.subject, norm).key) or results.add(
            smallest_record(
                self.subject, norm, find_minimal(self.evaluator, norm, keep_images=False)
            )
        )

    def _corrupted(self, folder: Path) -> Corrupted:
        results, count = self.scoring.results, self.scoring.settings.eval.samples
        key = corruptions_key(folder, count)
        subject = replace(self.subject, data=str(folder), data_fingerprint=key, source=None)
        if stored := results.find(Corrupted, subject.subject_key):
            return stored
        found = score_corruptions(self.model, folder, count, seed=subject.seed)
        note = f"Mean accuracy over the corruptions in {folder.name}: {found.accuracy:.2%}."
        scores: Any = vars(found) | {"accuracy": found.accuracy, "notes": (note,)}
        return results.add(Corrupted(**subject.subject(), **scores))

    def _trial(self, name: str, threat: Threat) -> Trial:
        return self.scoring.trial(self.subject, self.model, name, threat)

    def _attack(self, name: str) -> list[Attacked]:
        results, section = self.scoring.results, self.scoring.settings.eval
        trials = list(dict.fromkeys(self._trial(name, threat) for threat in section.eps))
        stored = [record for trial in trials if (record := results.find(Attacked, trial.key))]
        keeps = section.save_images or section.save_pngs
        if len(stored) == len(trials) and not keeps:
            return stored

        # A protocol that judges only the last iterate is repeated exactly at every radius.
        exact = all(stage.attack.last_iterate for stage in stages_for(views_of(self.model), name))
        threats, records = [Threat(trial.norm, trial.eps) for trial in trials], []
        options: Any = {"sigma": section.sigma, "keep_images": keeps}
        reports = self.evaluator.curve([name], threats, not exact, **options)
        for trial, report in zip(trials, reports, strict=True):
            smaller = tuple(eps for norm, eps in threats if norm == trial.norm and eps < trial.eps)
            record = attack_record(trial, report)
            records.append(results.add(replace(record, smaller_radii=() if exact else smaller)))
            # An attack can take hours, so its number does not wait for the table.
            log.info(f"{name}: {record.correct} of {record.total} left")
            if section.save_images and results.workdir.leads:
                results.workdir.adversarial.mkdir(exist_ok=True)
                report.save(results.workdir.adversarial / f"{_file_name(trial)}.npz")
            if section.save_pngs and results.workdir.leads:
                folder = results.workdir.adversarial / _file_name(trial)
                log.info(f"{save_pngs(self.evaluator, report, folder)} They are in {folder}")
        return records

    def _denoising(self, name: str, threat: Threat) -> Denoising:
        trial = replace(self._trial(name, threat), plan=None)
        if stored := self.scoring.results.find(Denoising, trial.key):
            return stored
        stage = single_stage(name, threat.norm)
        figures, survivors = measure_denoising(self.bare, self.evaluator, stage, threat)
        names = ("mpsnr_input", "mpsnr_first_block", "ratio_input", "ratio_first_block")
        found: Any = trial.conditions() | dict(zip(names, figures, strict=True))
        record = Denoising(**found, total=len(survivors), survivors=as_text(survivors))
        return self.scoring.results.add(record)

    def _oracle(self, name: str, threat: Threat) -> OracleScore:
        trial = replace(self._trial(name, threat), plan=None, caveat=Caveat.ORACLE)
        if stored := self.scoring.results.find(OracleScore, trial.key):
            return stored
        stage = single_stage(name, threat.norm)
        oracle = ORACLES[trial.defense.name](self.bare, self.scoring.settings.masking)
        found = oracle_verdicts(oracle, self.evaluator, stage, threat)
        attacked = as_text(found.pop("attacked"))
        cleans: Any = {name: Score(verdicts=as_text(right)) for name, right in found.items()}
        record = OracleScore(
            **trial.conditions(), verdicts=attacked, settings=stage.settings(), **cleans
        )
        return self.scoring.results.add(record)


def _class_number(name: str, class_names: tuple[str, ...]) -> int | None:
    if name.isdecimal() and name not in class_names:
        return int(name)
    if name:
        require_known("class", name, class_names)
    return class_names.index(name) if name else None


def smallest_record(subject: Subject, norm: str, found: MinimalRadii | None = None) -> Smallest:
    record = Smallest(**subject.subject(), norm=norm, plan=content_key(SEARCH))
    if not found:
        return record
    median, *radii = (None if x == np.inf else x for x in (found.median, *found.radii.tolist()))
    return replace(record, radii=tuple(radii), median=median, notes=(" ".join(str(found).split()),))


def clean_record(subject: Subject, evaluator: Evaluator, notes: tuple[str, ...] = ()) -> Clean:
    labels, verdicts = tuple(evaluator.samples.labels.tolist()), as_text(evaluator.clean)
    checks = tuple(evaluator.model_checks)
    return Clean(**subject.subject(), verdicts=verdicts, labels=labels, notes=notes, checks=checks)


def attack_record(trial: Trial, report: Report) -> Attacked:
    stages = dict.fromkeys(report.broken_by[report.clean & ~report.robust])
    remarks: Any = {"caveat": report.caveat, "checks": report.checks, "notes": report.notes}
    return Attacked(
        **trial.conditions() | remarks,
        verdicts=as_text(report.robust),
        stages=report.stages,
        broken_by={name: np.flatnonzero(report.broken_by == name).tolist() for name in stages},
        survivors=as_text(report.worst_case)
        if (report.worst_case != report.robust).any()
        else None,
        mean_accuracy=report.mean_accuracy,
    )


def _file_name(trial: Trial) -> str:
    """Readable, and ending in a digest so that no other evaluation's images are overwritten."""
    words = f"{trial.attack}_{trial.norm}_{trial.sigma or trial.eps:.4g}_{trial.checkpoint}"
    return re.sub(r"[^\w.-]", "-", f"{words}_{trial.key[:8]}")
