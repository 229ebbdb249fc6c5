"""A result in the JSON form that RobustBench's leaderboard takes."""

from collections.abc import Sequence

from anf_jax.errors import InputError
from anf_jax.evaluation.records import Attacked, Clean, Record
from anf_jax.radii import format_radius


def leaderboard_entry(
    records: Sequence[Record], dataset: str, architecture: str
) -> dict[str, object]:
    """Of the largest full AutoAttack. What only the author knows is left blank."""
    full = [r for r in records if isinstance(r, Attacked) and r.attack == "autoattack"]
    full = [r for r in full if r.split == "test" and r.towards is None and r.defense.name == "none"]
    if not full:
        raise InputError(
            "RobustBench takes the full AutoAttack, on the test set and with no test-time "
            "defence. First evaluate with --config.eval.attacks=autoattack."
        )
    record = max(reversed(full), key=lambda record: record.total)
    clean = next(r for r in records if isinstance(r, Clean) and r.key == record.subject_key)
    robust = f"{100 * record.accuracy:.2f}"
    return dict.fromkeys(("link", "name", "authors", "venue"), "") | {
        "additional_data": None,
        "number_forward_passes": 1,
        "dataset": dataset,
        "architecture": architecture,
        "eps": format_radius(record.eps),
        "clean_acc": f"{100 * clean.accuracy:.2f}",
        "reported": robust,
        "autoattack_acc": robust,
        "footnote": f"{record.total:,} test images, in the {record.norm} norm.",
    }
