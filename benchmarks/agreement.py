"""Our verdicts beside Foolbox's and AutoAttack's stored ones, image by image."""

import tempfile
from pathlib import Path

import anf_jax
from anf_jax.radii import format_radius
from benchmarks.reference import parser, print_row

OUR_NAMES = {"pgd-40-step-eps/4": "pgd", "apgd-ce": "apgd"}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", help="one attack, as the reference names it")
    flags = arguments.parse_args()
    reference = flags.reference
    print_row(
        "Model",
        "Attack",
        "Radius",
        "Images",
        "Theirs",
        "Ours",
        "Only theirs",
        "Only ours",
        "Checks",
    )
    with tempfile.TemporaryDirectory() as scratch:
        for record in reference.records:
            if record["attack"] == "clean" or flags.only not in (None, record["attack"]):
                continue
            attacks = [OUR_NAMES.get(name, name) for name in record["attack"].split("+")]
            report = anf_jax.evaluate(
                reference.model(record["model"]),
                *reference.images(record["count"], record["first"]),
                eps=record["eps"],
                norm=record["norm"],
                attacks=attacks,
                keep_images=False,
                resume=Path(scratch) / "progress",  # A longer chain reuses its first stages.
            )
            theirs, ours = reference.verdicts(record), report.robust
            print_row(
                record["model"],
                " + ".join(attacks),
                f"{record['norm']} {format_radius(record['eps'])}",
                record["count"],
                *(int(mask.sum()) for mask in (theirs, ours, theirs & ~ours, ours & ~theirs)),
                ", ".join(check.name for check in report.checks),
            )


if __name__ == "__main__":
    main()
