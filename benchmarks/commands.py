"""Whole commands, from start to finish, first with an empty compilation cache and then again."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.reference import Reference, print_row


def timed(*flags: str, cache: Path) -> tuple[float, float]:
    """Seconds, and peak memory in GB."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "anf_jax.main", *flags],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"anf-jax {' '.join(flags)} failed.")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def main(reference: str | None) -> None:
    print_row("Command", "Cold, s", "Warm, s", "Warm peak GB")
    print_row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        run, original = folder / "run", folder / "original"
        cases = {"--help": ["--help"], "quickstart": ["--config=quickstart"]}
        if reference:
            config = Reference(reference).config("resnet20_anf")
            evaluate = [
                "--mode=eval",
                "--config=resnet20_anf",
                f"--config.data.source={config.data.source}",
            ]
            evaluate += ["--config.eval.attacks=fgsm", "--config.eval.mpsnr_attack="]
            weights = f"--config.model.weights={config.model.weights}"
            timed(
                *evaluate,
                *(weights, "--config.model.mean=0", "--config.model.std=1"),
                "--config.eval.samples=1",
                f"--workdir={original}",
                cache=folder / "other",
            )
            for count in (256, 2560):
                cases[f"FGSM on {count:,} images"] = [
                    "--mode=eval",
                    f"--config.eval.samples={count}",
                ]
        for number, (name, flags) in enumerate(cases.items()):
            figures = []
            for _ in range(2):
                if "--mode=eval" in flags:
                    shutil.copytree(original, run)
                figures.append(timed(*flags, f"--workdir={run}", cache=folder / f"cache{number}"))
                shutil.rmtree(run, ignore_errors=True)
            print_row(name, f"{figures[0][0]:.1f}", f"{figures[1][0]:.1f}", f"{figures[1][1]:.2f}")
