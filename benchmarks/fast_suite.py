"""What `fast` leaves standing that AutoAttack would break, and the passes that each spends."""

import tempfile
from pathlib import Path

import anf_jax
from anf_jax.evaluation.report import Report
from anf_jax.radii import Threat
from benchmarks.reference import ROBUST, parser, print_row

FAB_AND_SQUARE = 1809 + 900 + 5002  # Passes on an image that survives them.


def passes(report: Report) -> int:
    return sum(stage.forward + stage.backward for stage in report.stages)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("cases", nargs="+", help="model,images; a reference model's name")
    arguments.add_argument("--first", type=int, default=2000, help="fast was designed on 0 to 1999")
    arguments.add_argument("--apgd-only", action="store_true", help="count FAB and Square unrun")
    arguments.add_argument("--keep", type=Path, help="a folder for AutoAttack's progress")
    flags = arguments.parse_args()
    anf_jax.configure_process(progress=False)
    from benchmarks.translate import to_jax

    folder = flags.keep or Path(tempfile.mkdtemp())
    header = "Model", "Ball", "Images", "AutoAttack", "fast", "Only fast", "Only AutoAttack"
    print_row(*header, "Fewer passes")
    for name, count in (case.split(",") for case in flags.cases):
        if name in ROBUST:
            model, record = (
                to_jax(flags.reference.robust_module(name)),
                flags.reference.robust_record(name),
            )
            threat = Threat(record["norm"], record["eps"])
        else:
            model, threat = flags.reference.model(name), Threat("linf", 1 / 255)
        data = flags.reference.images(int(count), flags.first)
        options = {"eps": threat.eps, "norm": threat.norm, "keep_images": False}
        suite = "apgd,apgd-t" if flags.apgd_only else "autoattack"
        full = anf_jax.evaluate(model, *data, attacks=suite, resume=folder / name, **options)
        fast = anf_jax.evaluate(model, *data, attacks="fast", **options)
        budget = passes(full) + flags.apgd_only * FAB_AND_SQUARE * int(full.robust.sum())
        masks = full.robust, fast.robust, fast.robust & ~full.robust, full.robust & ~fast.robust
        counts = (int(mask.sum()) for mask in masks)
        print_row(name, threat, count, *counts, f"{budget / passes(fast):.0f}x")


if __name__ == "__main__":
    main()
