"""pyautoattack and anf_jax on the same PyTorch module, from start to finish with compilation."""

import time

import anf_jax
from benchmarks.reference import ROBUST, parser, print_row


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=ROBUST, default="cnn_a_mix")
    arguments.add_argument("--images", type=int, default=1000)
    arguments.add_argument("--suites", nargs="+", default=["fast", "autoattack", "pyautoattack"])
    flags = arguments.parse_args()
    import jax
    import torch
    from pyautoattack import AutoAttack

    jax.config.update("jax_enable_compilation_cache", False)
    module, record = (
        flags.reference.robust_module(flags.model),
        flags.reference.robust_record(flags.model),
    )
    images, labels = flags.reference.images(flags.images)
    x, y = (
        torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255,
        torch.tensor(labels).long(),
    )
    threat, stored = {"norm": record["norm"].capitalize(), "eps": record["eps"]}, record["count"]
    print_row("Suite", "Seconds", "Robust", f"Verdicts unlike the stored first {stored}")
    for suite in flags.suites:
        jax.clear_caches()
        began = time.perf_counter()
        if suite == "pyautoattack":
            attack = AutoAttack(module, **threat, seed=0, device="cpu")
            robust = (attack.run_standard_evaluation(x, y, batch_size=250)[1] == y).numpy()
        else:
            robust = anf_jax.evaluate(module, x, y, **threat, attacks=suite).robust
        seconds, known = time.perf_counter() - began, flags.reference.verdicts(record)[: len(y)]
        print_row(suite, f"{seconds:.1f}", robust.sum(), (robust[:stored] != known).sum())


if __name__ == "__main__":
    main()
