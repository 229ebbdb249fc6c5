"""Runs of models that are not ours. Their workdirs hold results, but no weights and no code."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from anf_jax.analysis.gallery import IMAGES, gallery
from anf_jax.config.parsing import parse
from anf_jax.config.settings import Settings
from anf_jax.data.dataset import Dataset, fingerprint
from anf_jax.errors import InputError
from anf_jax.evaluation.compiled_model import adapted, model_fingerprint
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.minimal import MinimalRadii
from anf_jax.evaluation.records import Defense, Subject, Trial, to_json
from anf_jax.evaluation.report import Report
from anf_jax.models.hub import HUB_PREFIX
from anf_jax.runs.datasets import open_data
from anf_jax.runs.evaluation import attack_record, clean_record, smallest_record
from anf_jax.runs.importing import open_model
from anf_jax.runs.report import run_report
from anf_jax.runs.results import Results, plan_of
from anf_jax.runs.seen import source_mark
from anf_jax.runs.stored_analyses import StoredAnalyses
from anf_jax.runs.workdir import IN_PYTHON, Origin, Workdir


def named_model(model: Any, workdir: Workdir) -> tuple[Any, str]:
    """Only a model on the hub is opened again by its stored name, since that runs no code."""
    stored = workdir.describe()[1].model if workdir.holds_run() else ""
    if model is None and not stored.startswith(HUB_PREFIX):
        raise InputError(
            f"{workdir.path} has the results of {stored}, but a workdir never runs code. Name the "
            "model again: --model=FILE.py:make_model, or model= in Python."
        )
    model = stored if model is None else model
    return (open_model(model), model) if isinstance(model, str) else (model, _name_of(model))


def admit(settings: Settings, model: Any, workdir: Workdir) -> tuple[Dataset, Origin]:
    """Open the data to fit the model, and lend the model to the workdir for this job."""
    model, name = named_model(model, workdir)
    names, framing = tuple(getattr(model, "class_names", ())), getattr(model, "framing", None)
    if framing and settings.data.image_size not in (None, framing.shape[0]):
        raise InputError(f"{name} states its own image size. Leave data.image_size out.")
    glance = open_data(settings.data, names, framing, announce=False).test.first(16)
    workdir.guest = adapted(model, Samples(glance, glance.labels))
    shape = glance.framing.shape
    digest, outputs = model_fingerprint(workdir.guest, shape)
    dataset = open_data(settings.data, names, framing, outputs)
    origin = Origin(shape, dataset.class_names, imported_weights=digest, model=name)
    return dataset, replace(origin, test_source=source_mark(dataset), resize=glance.framing.resize)


def record_reports(
    workdir: Workdir, evaluator: Evaluator, reports: Iterable[Report | MinimalRadii]
) -> None:
    """Leave a run for what `evaluate` found, with its page."""
    samples, engine, (_, origin) = evaluator.samples, evaluator.engine, workdir.describe()
    results = Results(workdir, writable=True)
    subject = Subject(
        checkpoint="best",
        step=0,
        weights_fingerprint=origin.imported_weights,
        defense=Defense(),
        data=IN_PYTHON,
        data_fingerprint=samples.fingerprint,
        seed=int(engine.seed),
    )
    results.add(clean_record(subject, evaluator))
    for report in reports:
        if isinstance(report, MinimalRadii):
            results.add(smallest_record(subject, report.norm, report))
            continue
        if report.attacks == ("clean",):
            continue
        plan = plan_of((stage.name, stage.settings) for stage in report.stages)
        threat: Any = {"norm": report.norm, "eps": report.eps, "sigma": report.sigma}
        trial = Trial(**subject.subject(), attack="+".join(report.attacks), plan=plan, **threat)
        results.add(attack_record(replace(trial, towards=report.towards), report))
        if report.adversarial is not None and samples.layout.pictures and report.towards is None:
            _keep_gallery(workdir, evaluator, subject, report)
    run_report(workdir.path)


def claim_for(workdir: Workdir, model: Any, evaluator: Evaluator) -> None:
    compiled, samples = evaluator.engine.model, evaluator.samples
    names = tuple(getattr(model, "class_names", ())) or tuple(map(str, range(compiled.class_count)))
    origin = Origin(
        samples.shape, names, imported_weights=compiled.fingerprint, model=_name_of(model)
    )
    workdir.claim(
        parse({"data.source": IN_PYTHON, "seed": int(evaluator.engine.seed) % 2**31}), origin
    )


def _keep_gallery(workdir: Workdir, evaluator: Evaluator, subject: Subject, report: Report) -> None:
    assert report.adversarial is not None
    samples, fooled = evaluator.samples, report.clean & ~report.robust
    rows = np.argsort(~fooled, kind="stable")[:IMAGES].tolist()
    attacked = [samples.layout.as_picture(report.adversarial[row]) for row in rows]
    pairs = np.stack([samples.stack(rows), np.stack(attacked)])
    conditions = {
        name: getattr(subject, name) for name in ("checkpoint", "step", "weights_fingerprint")
    }
    conditions |= {
        "settings": {"attack": "+".join(report.attacks), "eps": report.eps, "norm": report.norm},
        "images": fingerprint(jax.tree.leaves(pairs[0])),
        "defense": to_json(subject.defense),
    }
    arrays = gallery(evaluator, pairs, rows) | {"labels": samples.labels[rows]}
    StoredAnalyses(workdir.analysis).add("gallery", conditions, arrays)


def _name_of(model: Any) -> str:
    return getattr(model, "__name__", type(model).__name__)
