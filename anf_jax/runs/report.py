"""The report job: find runs, and read each into what the page shows."""

import os
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from anf_jax.config.files import fields_in
from anf_jax.config.parsing import Fields, fields_of, parse
from anf_jax.config.settings import Settings
from anf_jax.errors import InputError
from anf_jax.evaluation.records import Attacked, OracleScore, Record, worst_cases
from anf_jax.radii import Threat, format_radius
from anf_jax.reporting.papers import find_claim
from anf_jax.reporting.run import Run
from anf_jax.runs.results import Results
from anf_jax.runs.stored_analyses import StoredAnalyses
from anf_jax.runs.workdir import IN_PYTHON, Origin, Workdir, recipe_fields, recipe_key
from anf_jax.runtime.progress import log


def run_report(root: Path, output: Path | None = None, draws: bool = True) -> Path:
    """Several processes must read checkpoints together, though only one of them `draws`."""
    from anf_jax.reporting.page import write_report  # Matplotlib is slow to import.

    runs, problems = [], []
    for workdir in find_workdirs(root):
        name = workdir.path.relative_to(root).as_posix()
        name = root.resolve().name if name == "." else name
        try:
            runs.append(_read(workdir, name))
        except InputError as error:
            problems.append(f"Left out {name}: {error}")
    if not runs:
        missing = f"There is no run in or below {root}. Check --workdir, or train first."
        raise InputError(problems[0] if problems else missing)
    for problem in problems:
        log.warning(problem)
    folder = output or root / "report"
    try:
        if draws:
            write_report(runs, folder, problems)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Give another --output."
        ) from error
    return folder / "index.html"


def find_workdirs(root: Path) -> Iterator[Workdir]:
    """Links are followed, and each folder is visited once."""
    visited = set()
    for parent, folders, _ in os.walk(root, followlinks=True):
        workdir, repeated = Workdir(parent), os.path.realpath(parent) in visited
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not (repeated or name.startswith(".")))
        # Results alone mark a run too, so that one whose config is damaged is not overlooked.
        begun = workdir.config_file.is_file() and not repeated
        if begun and (workdir.holds_run() or workdir.results_file.is_file()):
            folders[:] = [name for name in folders if name != "checkpoints"]
            yield workdir


def _read(workdir: Workdir, name: str) -> Run:
    """Records of earlier weights stay in the workdir, but off the page."""
    (settings, origin), results = workdir.describe(), Results(workdir)
    records = list(filter(results.is_current, results.records))
    return Run(
        name=name,
        recipe=recipe_key(settings, origin, "seed"),
        seed=settings.seed,
        command=_commands(fields_of(settings), origin, records, name),
        class_names=origin.class_names,
        records=[*records, *worst_cases(records)],
        history=workdir.checkpoints.history(),
        analyses=StoredAnalyses(workdir.analysis).latest(results.weights),
        claim=partial(find_claim, settings, origin.known_classes),
        fields=_deciding(settings, origin),
        model=origin.model,
        framing=repr(origin.framing(settings)),
    )


def _deciding(settings: Settings, origin: Origin) -> Fields:
    """Weights that were only imported owe nothing to the config's training."""
    if origin.model:
        return {}
    fields = recipe_fields(settings, "seed") | {"model.weights": settings.model.weights}
    if origin.training_images:
        return fields | {"data.source": settings.data.source}
    return {name: value for name, value in fields.items() if name.startswith("model.")}


def _commands(fields: Fields, origin: Origin, records: Sequence[Record], name: str) -> str:
    """The line that makes the run, then one for each of its numbers."""
    base = fields_of(parse(fields_in("resnet20_anf"))) | {"note": fields["note"]}
    if fields["data.source"] == IN_PYTHON:
        return "# This run was made by anf_jax.evaluate, in Python."
    evaluate = ["--mode=eval", *([f"--model={origin.model}"] if origin.model else [])]
    workdir, start = f"--workdir=runs/{name}", [] if origin.training_images else evaluate
    lines = [[*start, "--config=resnet20_anf", workdir, *_flags(fields, base)]]
    for record in records:
        if isinstance(record, Attacked | OracleScore):
            lines.append([*evaluate, workdir, *_flags(_fields_behind(record), fields)])
    return "\n".join(dict.fromkeys(shlex.join(["anf-jax", *line]) for line in lines))


def _fields_behind(record: Attacked | OracleScore) -> Fields:
    smaller = record.smaller_radii if isinstance(record, Attacked) else ()
    fields = {
        "seed": record.seed,
        "data.source": record.data,
        "eval.split": record.split,
        "eval.samples": record.total,
        "eval.checkpoint": record.checkpoint,
        "eval.defense": record.defense.name,
        "eval.attacks": record.attack,
        "eval.towards": "" if record.towards is None else str(record.towards),
    }
    if record.sigma is None:
        threats = (str(Threat(record.norm, eps)) for eps in (*smaller, record.eps))
        fields |= {"eval.norm": record.norm, "eval.eps": ",".join(threats)}
    else:
        fields["eval.sigma"] = format_radius(record.sigma)
    if record.defense.k is not None:
        fields["masking.k"] = record.defense.k
    if steps := record.defense.counter_attack:
        fields["masking.cca_steps"] = steps.steps
        fields["masking.cca_eps"] = format_radius(steps.eps)
        fields["masking.cca_step_size"] = format_radius(steps.step_size)
    return fields


def _flags(fields: Fields, given: Fields) -> list[str]:
    return [f"--config.{field}={value}" for field, value in fields.items() if value != given[field]]
