"""The analysis job: run the chosen analyses on one checkpoint, and keep their arrays."""

from collections.abc import Iterable
from dataclasses import replace

from anf_jax.analysis.catalogue import ANALYSES, obstacle
from anf_jax.analysis.study import Study
from anf_jax.config.settings import Settings
from anf_jax.data.dataset import Dataset
from anf_jax.defenses.oracles import ORACLES
from anf_jax.evaluation.records import to_json
from anf_jax.runs.restoring import added_code, defend, describe_defense, restore
from anf_jax.runs.results import Results
from anf_jax.runs.seen import scored_images
from anf_jax.runs.stored_analyses import StoredAnalyses
from anf_jax.runs.workdir import Workdir
from anf_jax.runtime.progress import log


def run_analyses(
    settings: Settings, dataset: Dataset, workdir: Workdir, names: Iterable[str]
) -> None:
    """An analysis that is stored for the same weights, images and settings is not made again."""
    if not names:
        return
    checkpoint, masking = settings.eval.checkpoint[0], settings.masking
    (bare, step), (_, weights) = restore(workdir, checkpoint), Results(workdir).weights[checkpoint]
    if not workdir.leads:
        return  # It was needed only to read the checkpoint, which processes do together.
    defense = next((name for name in settings.eval.defense if name not in ORACLES), "none")
    images, _ = scored_images(settings, dataset, workdir)
    study = Study(settings, bare, defend(bare, defense, masking), images)
    stored = StoredAnalyses(workdir.analysis)
    for name in names:
        plan = ANALYSES[name](study)
        if reason := obstacle(name, bare) or plan.obstacle:
            log.info(f"Left out {name}: {reason}")
            continue
        used = defense if plan.through_defense else "none"
        conditions = {
            "checkpoint": checkpoint,
            "step": step,
            "weights_fingerprint": weights,
            "settings": plan.settings,
            "images": plan.images.digest(),
            "defense": to_json(describe_defense(bare, used, masking)),
        }
        if code := added_code(masking, backbone=settings.model.backbone, defense=used):
            conditions["code"] = code
        if not stored.select(name, conditions):
            log.info(f"Analysing: {name}")
            stored.add(name, conditions, plan.compute() | {"labels": plan.images.labels})


def illustrate(settings: Settings, dataset: Dataset, workdir: Workdir) -> None:
    """The gallery for an evaluation's page, at its radius. A brief evaluation stays brief."""
    threat, attacks = settings.eval.eps[0], set(settings.eval.attacks)
    if threat.norm == "linf" and threat.eps and attacks != {"clean"}:
        attack = "fgsm" if attacks - {"clean"} == {"fgsm"} else settings.analysis.attack
        shown = replace(settings.analysis, eps=threat.eps, attack=attack)
        names = {"gallery"} & set(shown.after_training)
        run_analyses(replace(settings, analysis=shown), dataset, workdir, names)
