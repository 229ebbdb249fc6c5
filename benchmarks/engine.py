"""The engine with a GPU's settings, on any device: its overheads, and float16 against float32."""

import cProfile
import os
import pstats
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import anf_jax
from anf_jax.runtime import platform
from benchmarks.reference import ROBUST, Reference, parser, print_row

SHIPPED_MODEL = "pretrained:resnet20_anf_best"


def measure_overheads(reference: Reference, name: str) -> None:
    from benchmarks.translate import to_jax

    model, record = to_jax(reference.robust_module(name)), reference.robust_record(name)
    images, labels = reference.images(10_000)
    row_counts: list[int] = []

    def count_rows(batch: jax.Array) -> jax.Array:
        jax.debug.callback(lambda _: row_counts.append(len(batch)), batch[0, 0, 0, 0])
        return model(batch)

    def evaluate(function: Any, attack: str, count: int) -> anf_jax.Report:
        options = {"eps": record["eps"], "norm": record["norm"], "attacks": attack}
        return anf_jax.evaluate(function, images[:count], labels[:count], **options)

    def count_python_calls(count: int) -> int:
        evaluate(model, "fast", count)
        with cProfile.Profile() as profile:
            evaluate(model, "fast", count)
        return pstats.Stats(profile).total_calls

    for attack, count in (("fast", 1000), ("fast", 10_000), ("apgd-t", 1000)):
        row_counts.clear()
        pass_count = count + sum(s.forward for s in evaluate(count_rows, attack, count).stages)
        jax.effects_barrier()
        print_row(f"Rows for each pass: {attack}, {count}", f"{sum(row_counts) / pass_count:.2f}")
    call_count = (count_python_calls(8192) - count_python_calls(4096)) / 4096
    print_row("Python calls for each image: fast", f"{call_count:.0f}")


def compare_precisions(reference: Reference, names: list[str], attack: str, in_torch: bool) -> None:
    from benchmarks.translate import to_jax

    float32_only = replace(platform.ACCELERATOR, reduced_precisions=())
    print_row("Model", "Robust in float32", "In float16", "Verdicts that differ")
    for name in names:
        if name in ROBUST:
            module, record = reference.robust_module(name), reference.robust_record(name)
            model = module if in_torch else to_jax(module)
        else:
            model, record = anf_jax.load(name), {"eps": 1 / 255, "norm": "linf"}
        options = {"eps": record["eps"], "norm": record["norm"], "attacks": attack}
        verdicts = []
        for settings in (float32_only, platform.ACCELERATOR):
            with patch.object(platform, "ACCELERATOR", settings):
                report = anf_jax.evaluate(model, *reference.images(256), batch_size=32, **options)
            verdicts.append(report.robust)
        print_row(name, *np.sum(verdicts, 1), np.not_equal(*verdicts).sum())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("measurement", choices=["overheads", "float16"])
    arguments.add_argument("--models", nargs="+", default=[*ROBUST, SHIPPED_MODEL])
    arguments.add_argument("--attack", default="fast")
    arguments.add_argument("--pytorch", action="store_true", help="do not translate modules to JAX")
    flags = arguments.parse_args()
    os.environ["ANF_JAX_PLATFORM"] = "accelerator"
    # Otherwise a CPU, which emulates float16, skips much of its rounding.
    os.environ.setdefault("XLA_FLAGS", "--xla_allow_excess_precision=false")
    if flags.measurement == "overheads":
        measure_overheads(flags.reference, "provable_linf")
    else:
        compare_precisions(flags.reference, flags.models, flags.attack, flags.pytorch)


if __name__ == "__main__":
    main()
