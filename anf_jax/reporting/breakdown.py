"""Where the accuracy went, at the headline's radius: by stage of the attack, and by class."""

import numpy as np

from anf_jax.radii import Threat
from anf_jax.reporting.rows import Comparison
from anf_jax.reporting.tables import Table
from anf_jax.reporting.wording import ball, caveat_label

WEAKEST_OF_ONE, WEAKEST_OF_EACH = 5, 3


def stages_table(comparison: Comparison, threat: Threat) -> Table:
    lines = []
    for row in comparison.rows:
        for attack in row.attack_names(threat):
            seeds = row.under(attack, threat)
            names = [stage.name for record in seeds for stage in record.stages]
            names += [name for record in seeds for name in record.broken_by]
            stages = {n: [len(r.broken_by.get(n, ())) for r in seeds] for n in names}
            left = np.array([r.correct + sum(map(len, r.broken_by.values())) for r in seeds])
            about = [row.label * (len(comparison.rows) > 1), f"{attack}, {caveat_label(seeds[0])}"]
            for stage, broken in stages.items():
                counts = left, broken, (left := left - broken)
                cells = (", ".join(map(str, by_seed)) for by_seed in counts)
                lines.append([about[0], about[1].removesuffix(", "), stage, *cells])
    header = ["Model", "Attack", "Stage", "Right before", "Broken", "Right after"]
    notes = [
        "Numbers of images. Each attack starts from those that are right when clean, and each of "
        "its stages takes the survivors. An image that fell at a smaller radius counts for the "
        "stage that broke it there.",
        *["Each seed has its own number."] * any(len(row.seeds) > 1 for row in comparison.rows),
    ]
    title = f"Which stage broke how many images, at {ball(threat)}"
    return Table(title, header, lines, notes, keys=3).trimmed()


def classes_table(comparison: Comparison, threat: Threat) -> Table:
    """Empty for format 1, whose records have no labels."""
    rows, lines = [row for row in comparison.rows if row.has(threat) and row.clean], []
    for row in rows:
        labels, names = comparison.classes(row.seeds[0])
        if not labels:
            continue
        present, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
        clean, robust = (
            100 * np.bincount(places, np.mean([record.right for record in seeds], 0)) / counts
            for seeds in (row.clean, row.worst(threat))
        )
        most = WEAKEST_OF_ONE if len(rows) == 1 else WEAKEST_OF_EACH
        for n in np.lexsort((-counts, robust))[:most]:
            name = names[present[n]] if present[n] < len(names) else str(present[n])
            numbers = str(counts[n]), f"{clean[n]:.1f}", f"{robust[n]:.1f}"
            lines.append([row.label * (len(comparison.rows) > 1), name, *numbers])
    header = ["Model", "Class", "Images", "Clean", "Robust"]
    notes = ["Percent of the class's images, lowest robust accuracy first."]
    notes += ["Seeds are averaged."] * any(len(row.seeds) > 1 for row in rows)
    return Table(f"The weakest classes, at {ball(threat)}", header, lines, notes, keys=2).trimmed()
