"""The smallest radii beside attacks at fixed radii, and beside adv-lib's at equal passes.

A network's published radius has pyautoattack's stored verdicts; at twice and four times that we
run our own APGD and APGD-T. Medians are over the images that are right when clean.
"""

import math
import sys
from types import ModuleType

import numpy as np
import torch

from anf_jax.attacks.threat import ORDERS
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.minimal import find_minimal
from anf_jax.radii import Threat, format_radius
from benchmarks.reference import ROBUST, Reference, parser, print_row
from benchmarks.translate import to_jax

AUTOATTACK_PASSES = 9767  # For each survivor.


def peer_radii(
    module: torch.nn.Module, images: np.ndarray, labels: np.ndarray, norm: str, steps: int
) -> list[np.ndarray]:
    """FMN's, with the better of two step sizes, and PDPGD's. A step is two passes."""
    sys.modules.setdefault("visdom", ModuleType("visdom"))  # adv-lib imports it for plots only.
    from adv_lib.attacks import fmn, pdpgd

    clean = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    problem = module, clean, torch.tensor(labels).long(), ORDERS[norm]

    def radii(attacked: torch.Tensor) -> np.ndarray:
        # Their word is taken: these lie so near the boundary that rounding could undo them.
        distances = (attacked - clean).flatten(1).norm(ORDERS[norm], dim=1).numpy()
        return np.where(distances > 0, distances, np.inf)

    sizes = ({"\N{GREEK SMALL LETTER ALPHA}_init": size} for size in (1, 10))
    by_fmn = min((radii(fmn(*problem, steps=steps, **size)) for size in sizes), key=np.median)
    return [by_fmn, radii(pdpgd(*problem, num_steps=steps))]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("cases", nargs="*", default=ROBUST, help="model, or model,norm")
    arguments.add_argument("--images", type=int, default=256)
    flags = arguments.parse_args()
    images, labels = flags.reference.images(flags.images)
    samples, medians = Samples(images, labels), []
    print_row("Model", "Radius", "Against", "Theirs", "Ours", "Only theirs", "Only ours", "Passes")
    for case in flags.cases:
        name, _, norm = case.partition(",")
        module, record = flags.reference.robust_module(name), flags.reference.robust_record(name)
        norm, evaluator = norm or record["norm"], Evaluator(to_jax(module), samples, batch_size=16)
        found, right = find_minimal(evaluator, norm, keep_images=False), evaluator.clean
        passes = found.forward + found.backward
        for times in (1, 2, 4) if norm == record["norm"] else ():
            eps = times * record["eps"]
            against, theirs = "pyautoattack", Reference.verdicts(record)[: flags.images]
            share = f"{passes / (AUTOATTACK_PASSES * theirs.sum()):.1%} of theirs"
            if times > 1:
                against, share = "apgd,apgd-t", ""
                theirs = evaluator.run(against.split(","), Threat(norm, eps)).robust
            ours = found.radii > eps
            counts = (int(mask.sum()) for mask in (theirs, ours, theirs & ~ours, ours & ~theirs))
            print_row(name, f"{norm} {format_radius(eps)}", against, *counts, share)
        steps, chosen = math.ceil(passes / right.sum() / 2), np.flatnonzero(right)
        peers = peer_radii(module, samples.stack(chosen), labels[right], norm, steps)
        figures = (f"{np.median(radii):.5g}" for radii in (found.radii[right], *peers))
        wins = (f"{np.mean(found.radii[right] <= radii):.0%}" for radii in peers)
        medians.append((name, norm, len(chosen), 2 * steps, *figures, *wins))
    print()
    print_row(
        *("Model", "Norm", "Images", "Passes each", "Our median", "FMN", "PDPGD"),
        *("No larger than FMN", "No larger than PDPGD"),
    )
    for row in medians:
        print_row(*row)


if __name__ == "__main__":
    main()
