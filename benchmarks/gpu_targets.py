"""Our speed targets on a GPU, each beside the fastest of PyTorch's styles.

Every contender has a process of its own. They all compile at the same time, and are then timed one
after the other. One that fails, or is not ready within `--compile-seconds`, is reported as such.
"""

import argparse
import os
import statistics
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks import contender
from benchmarks.cells import Case, Cell
from benchmarks.reference import print_row
from benchmarks.speed import Side

TRAINING_BATCH_SIZE, GRADIENT_BATCH_SIZE = 128, 1024
ROUND_COUNT = 5
# XLA leaves convolutions out of CUDA graphs by default, since not all of them can be captured.
CAPTURE_CONVOLUTIONS = "--xla_gpu_enable_command_buffer=+CONVOLUTION"


@dataclass
class Contender:
    """`arguments` are those of its side's `prepare`. A slow one has no warm-up, and runs once."""

    label: str
    side_name: str
    arguments: tuple[Any, ...]
    is_slow: bool = False
    xla_flags: str = ""
    side: Side = field(init=False)
    ready: Future[None] = field(init=False)
    timing: contender.Timing | None = None

    def prepare_work(self) -> None:
        if self.xla_flags:
            self.side.pool.submit(os.putenv, "XLA_FLAGS", self.xla_flags).result()
        self.side(contender.prepare, *self.arguments)
        if not self.is_slow:
            self.side(contender.run)

    def measure_seconds(self) -> None:
        try:
            self.ready.result(timeout=0)
            timings = [self.side(contender.run) for _ in range(1 if self.is_slow else ROUND_COUNT)]
        except Exception as error:  # A peer's failure must not cost the other rows.
            print(f"{self.label} failed: {error!r:.600}", flush=True)
            return
        seconds = statistics.median(timing.seconds for timing in timings)
        self.timing = timing = timings[-1]._replace(seconds=seconds)
        answer = "" if timing.answer is None else f", {timing.answer} robust"
        print(f"{self.label}: {seconds:.4f} s, {timing.peak_gb:.1f} GB{answer}", flush=True)


@dataclass
class Row:
    """`scale` multiplies the peers' time, where they were given fewer images."""

    work: str
    target: float
    ours: Contender
    peers: list[Contender]
    scale: float = 1

    @property
    def is_measured(self) -> bool:
        return self.ours.timing is not None and any(peer.timing for peer in self.peers)

    def print_result(self) -> None:
        timed_peers = [(peer.timing.seconds, peer.label) for peer in self.peers if peer.timing]
        if not (self.ours.timing and timed_peers):
            print_row(self.work, "not measured")
            return
        ours, (theirs, label) = self.ours.timing.seconds, min(timed_peers)
        seconds = f"{ours:.3f}", f"{self.scale * theirs:.3f}"
        print_row(self.work, *seconds, label, f"{self.scale * theirs / ours:.2f}", self.target)


def is_selected(work: str, flags: argparse.Namespace) -> bool:
    return any(word in work for word in flags.rows)


def make_pass_rows(maker: Side, directory: Path, flags: argparse.Namespace) -> list[Row]:
    """The rows on random weights and images."""
    rows = []
    for backbone, first_layer, work, dtype, batch_count, target in (
        ("resnet20", "anf", "gradient", "float16", 16, 4),
        ("resnet20", "anf", "training", "float32", 128, 2),
        ("resnet18", "sat", "pgd_training", "bfloat16", 32, 1.5),
    ):
        batch_size = flags.batch_size or (
            GRADIENT_BATCH_SIZE if work == "gradient" else TRAINING_BATCH_SIZE
        )
        image_count = flags.batch_size or batch_count * batch_size
        cell = Cell(backbone, first_layer, work, dtype, images=image_count)
        name = f"{backbone} {first_layer} {work}"
        if not is_selected(name, flags):
            continue
        case = maker(contender.ask, "make_case", cell, directory / work, None)
        case = replace(case, batches=[batch_size])
        peers = [
            Contender(f"{name}, {style}", "torch", (case, style, batch_size))
            for style in flags.styles
        ]
        ours = Contender(f"{name}, anf_jax", "jax", (case,))
        rows.append(Row(f"{name}, {dtype}, {image_count} images", target, ours, peers))
        if work != "gradient":  # A batch of 128 is bound by kernel launches.
            captured = Contender(
                f"{ours.label}, captured", "jax", (case,), xla_flags=CAPTURE_CONVOLUTIONS
            )
            rows.append(
                Row(f"{name}, with XLA_FLAGS={CAPTURE_CONVOLUTIONS}", target, captured, peers)
            )
    return rows


def make_attack_rows(flags: argparse.Namespace) -> list[Row]:
    """The rows on a robust ResNet-18, at 8/255."""
    from anf_jax.data.sources import open_dataset

    test = open_dataset(flags.data).test.first(flags.images)
    cell, count = Cell("resnet18", "sat", "fast", "float16"), flags.autoattack_images
    whole = Case(cell, flags.robust_weights, test.load(), test.labels, [count], eps=8 / 255)

    def make_case(work: str) -> Case:
        images, labels = whole.images[:count], whole.labels[:count]
        return replace(whole, cell=replace(cell, work=work), images=images, labels=labels)

    case, module_case = make_case("autoattack"), make_case("module_autoattack")
    peers = [
        Contender(f"pyautoattack, {style}", "torch", (case, style, count), is_slow=True)
        for style in flags.autoattack_styles
    ]
    fast = Contender("fast", "jax", (whole,))
    in_jax = Contender("autoattack, JAX model", "jax", (case,), is_slow=True)
    arguments = module_case, "channels_last", count
    in_torch = Contender("autoattack, PyTorch module", "torch", arguments, is_slow=True)
    return [
        Row(f"fast, {len(test)} images", 100, fast, peers, scale=len(test) / count),
        Row(f"{in_jax.label}, {count} images", 3, in_jax, peers),
        Row(f"{in_torch.label}, {count} images", 2, in_torch, peers),
    ]


def measure_rows(rows: list[Row], compile_seconds: float) -> None:
    contenders = list({id(c): c for row in rows for c in (row.ours, *row.peers)}.values())
    pool = ThreadPoolExecutor(len(contenders))
    for entry in contenders:
        entry.side = Side(entry.side_name, as_library=False)
        entry.ready = pool.submit(entry.prepare_work)
    wait([entry.ready for entry in contenders], compile_seconds)
    for entry in contenders:
        if not entry.ready.done():
            entry.side.kill_process()
    for entry in contenders:
        entry.measure_seconds()
        entry.side.pool.shutdown(wait=False)
    print_row("Work", "Ours, s", "PyTorch, s", "Its best", "Speed-up", "Target")
    for row in rows:
        row.print_result()


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--robust-weights", type=Path, help="an export of resnet18_sat")
    arguments.add_argument("--data", default="cifar10", help="its data.source")
    arguments.add_argument("--images", type=int, default=10_000)
    arguments.add_argument("--autoattack-images", type=int, default=1000)
    arguments.add_argument("--styles", nargs="+", default=["graphed", "compiled"])
    arguments.add_argument("--autoattack-styles", nargs="+", default=["channels_last", "compiled"])
    arguments.add_argument("--compile-seconds", type=float, default=150)
    arguments.add_argument("--batch-size", type=int, help="one small batch, for a trial")
    arguments.add_argument("--rows", nargs="+", default=[""], help="words that select rows")
    flags = arguments.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share a GPU.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    with tempfile.TemporaryDirectory() as directory:
        maker = Side("jax", as_library=False)
        with maker.pool:
            rows = make_pass_rows(maker, Path(directory), flags)
        rows += make_attack_rows(flags) if flags.robust_weights else []
        rows = [row for row in rows if is_selected(row.work, flags)]
        measure_rows(rows, flags.compile_seconds)
    sys.exit(not all(row.is_measured for row in rows))


if __name__ == "__main__":
    main()
