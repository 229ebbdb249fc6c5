"""APGD, FAB and Square, each alone beside pyautoattack's, so that none hides behind another."""

import tempfile
from pathlib import Path

import numpy as np
from pyautoattack import AutoAttack

import anf_jax
from anf_jax.models.torch_weights import write_weights
from anf_jax.radii import format_radius
from benchmarks.reference import parser, print_row
from benchmarks.torch_twin import Twin, to_tensors

MODEL = "resnet20_baseline"
SEEDS = (0, 1, 2)
TARGETS, QUERIES = 2, 500  # Both sides get the same short budget.
SMALL, LARGE = {"linf": 1 / 255, "l2": 0.1}, {"linf": 4 / 255, "l2": 0.75}
# Our name, theirs, and radii at which the attack breaks some images and not others.
ATTACKS = (
    ("apgd", "apgd-ce", SMALL),
    (f"apgd-t:targets={TARGETS}", "apgd-t", SMALL),
    (f"fab-t:targets={TARGETS}", "fab-t", SMALL),
    (f"square:steps={QUERIES}", "square", LARGE),
)


def their_verdicts(
    twin: Twin, name: str, norm: str, eps: float, seed: int, *data: np.ndarray
) -> np.ndarray:
    x, y = to_tensors(*data)
    attack = AutoAttack(
        twin,
        attacks=[name],
        norm=norm.capitalize(),
        eps=eps,
        seed=seed,
        version="custom",
        device="cpu",
    )
    attack.apgd.n_restarts = attack.apgd_targeted.n_restarts = attack.fab.n_restarts = 1
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = TARGETS
    attack.square.n_queries = QUERIES
    return (attack.run_standard_evaluation(x, y, batch_size=64)[1] == y).numpy()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--images", type=int, default=48)
    flags = arguments.parse_args()
    model, data = flags.reference.model(MODEL), flags.reference.images(flags.images)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "weights"
        write_weights(file, model)
        twin = Twin(file, "channels_last")
    print_row("Attack", "Norm", "Radius", "Theirs", "Ours", "Verdicts that differ")
    for our_name, their_name, radii in ATTACKS:
        for norm, eps in radii.items():
            seeds = SEEDS[:1] if their_name == "fab-t" else SEEDS  # It draws no random numbers.
            theirs = np.stack(
                [their_verdicts(twin, their_name, norm, eps, s, *data) for s in seeds]
            )
            ours = np.stack(
                [
                    anf_jax.evaluate(
                        model, *data, eps=eps, norm=norm, attacks=our_name, seed=s
                    ).robust
                    for s in seeds
                ]
            )
            counts = (", ".join(map(str, mask.sum(1))) for mask in (theirs, ours, theirs != ours))
            print_row(our_name, norm, format_radius(eps), *counts)


if __name__ == "__main__":
    main()
