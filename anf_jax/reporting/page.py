"""The report: one self-contained HTML page, beside its plots and tables as files."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from anf_jax.reporting.answer import answer
from anf_jax.reporting.breakdown import classes_table, stages_table
from anf_jax.reporting.comparison import accuracy_table, attacks_table, every_record
from anf_jax.reporting.differences import paired_table
from anf_jax.reporting.figures.catalogue import KINDS, MAIN_PLOT, Drawn, draw_all, main_plot
from anf_jax.reporting.labels import description, labelled, recipes_table, subtitle
from anf_jax.reporting.layout import PAPER, number_and_rest
from anf_jax.reporting.rows import Comparison, comparisons
from anf_jax.reporting.run import Run
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import remarks_on

TABLES = ("accuracy", "attacks", "paired", "stages", "classes", "recipes")
PLOTS = (MAIN_PLOT, *(kind.draw.__name__ for kind in KINDS))
OUR_FILES = {
    "tables": rf"({'|'.join(TABLES)})(_\d+)?\.(md|csv|tex)",
    "figures": rf"({'|'.join(PLOTS)})(_\d+)?\.(png|pdf)",
}
COLUMNS_ACROSS = 8  # A table with more columns goes on below.


class Section(NamedTuple):
    """What is shown of one set of images. `tables` leaves out those that would be empty."""

    images: str
    plot: Drawn | None
    tables: dict[str, Table]


def write_report(runs: Sequence[Run], folder: Path, problems: Sequence[str]) -> None:
    runs = labelled(runs)
    compared, recipes = comparisons(runs), recipes_table(runs)
    sections = [_section(comparison, n) for n, comparison in enumerate(compared, 1)]
    plots = list(draw_all(runs))

    for name, pattern in OUR_FILES.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in (folder / name).iterdir():
            if re.fullmatch(pattern, file.name):
                file.unlink()
    for number, section in enumerate(sections, 1):
        for name, table in section.tables.items():
            table.write(folder / "tables", f"{name}_{number}")
    if recipes.rows:
        recipes.write(folder / "tables", "recipes")
    for plot in (*plots, *(section.plot for section in sections if section.plot)):
        (folder / "figures" / f"{plot.name}.png").write_bytes(plot.png)
        (folder / "figures" / f"{plot.name}.pdf").write_bytes(plot.pdf)
    records = every_record(compared).csv()
    (folder / "records.csv").write_text(records, "utf-8", "replace", newline="")

    # With one radius in the results, the analysis of several takes the main plot's place.
    curve = next((plot for plot in plots if plot.name == "radius"), None)
    if curve and sections and not sections[0].plot:
        sections[0] = sections[0]._replace(plot=curve)
        plots.remove(curve)
    page = _template().render(
        answer=answer(runs, compared[0] if compared else None),
        subtitle=subtitle(runs),
        runs=runs,
        sections=sections,
        recipes=recipes,
        galleries=[plot for plot in plots if plot.name.startswith("gallery")],
        plots=[plot for plot in plots if not plot.name.startswith("gallery")],
        problems=problems,
    )
    (folder / "index.html").write_text(page, "utf-8", "replace")


def tables_of(comparison: Comparison) -> dict[str, Table]:
    tables = {
        "accuracy": accuracy_table(comparison),
        "attacks": attacks_table(comparison),
        "paired": paired_table(comparison),
    }
    if threat := comparison.headline:
        tables["stages"] = stages_table(comparison, threat)
        tables["classes"] = classes_table(comparison, threat)
    return {name: table for name, table in tables.items() if table.rows}


def _section(comparison: Comparison, number: int) -> Section:
    return Section(comparison.images, main_plot(comparison, number), tables_of(comparison))


def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    templates.filters["around_radii"] = re.compile(r"(L(?:-inf|\d) [\d./]*\d)").split
    templates.filters["pieces"] = re.compile(r"(?<=[_/:])").split  # Where a long name may break.
    templates.tests["papers"] = lambda title: title.startswith(PAPER)
    templates.globals.update(description=description, findings=_findings, versions=_versions)
    templates.globals.update(column_groups=_column_groups, number_and_rest=number_and_rest)
    return templates.get_template("page.html")


def _column_groups(table: Table) -> list[list[int]]:
    """Each repeats the keys, and none starts with a paper's column."""
    groups: list[list[int]] = [[]]
    for number, title in list(enumerate(table.header))[table.keys :]:
        if table.keys + len(groups[-1]) >= COLUMNS_ACROSS and not title.startswith(PAPER):
            groups.append([])
        groups[-1].append(number)
    return [[*range(table.keys), *group] for group in groups]


def _findings(run: Run) -> list[str]:
    return list(dict.fromkeys(remark for record in run.records for remark in remarks_on(record)))


def _versions(run: Run) -> list[str]:
    environments = (record.environment for record in run.records if record.environment)
    return sorted({", ".join(map(" ".join, environment.items())) for environment in environments})
