"""Jobs that read finished runs and leave them as they are: transfer, and a leaderboard's entry."""

import json
from pathlib import Path

from anf_jax.config.parsing import Fields, changed
from anf_jax.errors import InputError
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.transfer import Transfer, transfer
from anf_jax.reporting.papers import KNOWN_DATA
from anf_jax.reporting.robustbench import leaderboard_entry
from anf_jax.reporting.tables import Table
from anf_jax.runs.assembly import checked
from anf_jax.runs.datasets import open_data
from anf_jax.runs.report import find_workdirs
from anf_jax.runs.restoring import defend, restore
from anf_jax.runs.results import Results
from anf_jax.runs.seen import scored_images
from anf_jax.runs.workdir import Workdir


def run_transfer(root: Path, changes: Fields, output: Path) -> Table:
    """The first run's config, with the changes, chooses the images, the attack and the radius."""
    workdirs = [workdir for workdir in find_workdirs(root) if not workdir.describe()[1].model]
    if len(workdirs) < 2:
        raise InputError(f"Transfer needs two or more trained runs in {root}. Check --workdir.")
    settings = checked(changed(workdirs[0].describe()[0], {"eval.attacks": "apgd"} | changes))
    evaluators = {}
    for workdir in workdirs:
        own, origin = workdir.describe()
        dataset = open_data(settings.data, origin.class_names, origin.framing(own), announce=False)
        images, _ = scored_images(settings, dataset, workdir)
        model = defend(
            restore(workdir, own.eval.checkpoint[0])[0], own.eval.defense[0], own.masking
        )
        name = workdir.path.relative_to(root).as_posix()
        evaluators[name] = Evaluator(model, Samples(images, images.labels), seed=settings.seed)
    if len({evaluator.samples.fingerprint for evaluator in evaluators.values()}) > 1:
        raise InputError(
            f"The runs in {root} differ in their image size, classes or unseen images. Put runs "
            "of one data set in a folder of their own."
        )
    table = transfer_table(transfer(evaluators, settings.eval.attacks[0], settings.eval.eps[0]))
    table.write(output, "transfer")
    return table


def transfer_table(found: Transfer) -> Table:
    rows = [
        [name, *(f"{100 * accuracy:.1f}" for accuracy in row)]
        for name, row in zip(found.names, found.accuracy, strict=True)
    ]
    note = (
        f"Percent of {found.robust.shape[2]:,} images that the column's model gets right, both "
        "clean and as attacked for the row's. Only the diagonal is a white-box attack."
    )
    title = f"Transfer of {found.attack} at {found.threat}"
    return Table(title, ["Made against", *found.names], rows, [note])


def write_leaderboard_entry(workdir: Workdir, file: Path) -> None:
    (settings, origin), results = workdir.describe(), Results(workdir)
    names = origin.class_names
    dataset = KNOWN_DATA.get((len(names), names[0], names[-1]), Path(settings.data.source).name)
    records = list(filter(results.is_current, results.records))
    entry = leaderboard_entry(records, dataset, origin.model or settings.model.backbone)
    file.write_text(json.dumps(entry, indent=2) + "\n", "utf-8")
