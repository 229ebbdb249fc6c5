"""AutoAttack in L1 beside pyautoattack's, image by image, and what the cheaper attacks leave."""

import logging
import time
from pathlib import Path

import numpy as np
import torch
from pyautoattack import AutoAttack

import anf_jax
from benchmarks.reference import parser, print_row
from benchmarks.translate import to_jax


def their_survivors(
    module: torch.nn.Module, images: np.ndarray, labels: np.ndarray, eps: float, stored: Path | None
) -> np.ndarray:
    if stored and stored.exists():
        return np.load(stored)
    clean, truth = torch.tensor(images / np.float32(255)).permute(0, 3, 1, 2), torch.tensor(labels)
    attack = AutoAttack(module, norm="L1", eps=eps, seed=0)
    attacked, _ = attack.run_standard_evaluation(clean.contiguous(), truth.long())
    survivors = (module(attacked).argmax(1) == truth).numpy()
    if stored:
        np.save(stored, survivors)
    return survivors


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("cases", nargs="*", default=["cnn_a_mix,6", "provable_l2,20"])
    arguments.add_argument("--images", type=int, default=128)
    arguments.add_argument("--attacks", nargs="*", default=["autoattack", "fast"])
    arguments.add_argument("--keep", type=Path, help="a folder for pyautoattack's verdicts")
    flags = arguments.parse_args()
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    images, labels = flags.reference.images(flags.images)
    print_row(
        *("Model", "L1 radius", "Attack", "Clean", "pyautoattack", "Ours"),
        *("Only theirs", "Only ours", "Passes", "Seconds"),
    )
    for case in flags.cases:
        name, eps = case.split(",")
        module = flags.reference.robust_module(name)
        stored = flags.keep and flags.keep / f"{name}-{eps}-{flags.images}.npy"
        theirs = their_survivors(module, images, labels, float(eps), stored)
        for attack in flags.attacks:
            began = time.monotonic()
            report = anf_jax.evaluate(
                to_jax(module), images, labels, eps=eps, norm="l1", attacks=attack, batch_size=16
            )
            ours = report.robust
            masks = report.clean, theirs, ours, theirs & ~ours, ours & ~theirs
            passes = sum(stage.forward + stage.backward for stage in report.stages)
            counts = (int(mask.sum()) for mask in masks)
            print_row(name, eps, attack, *counts, passes, round(time.monotonic() - began))


if __name__ == "__main__":
    main()
