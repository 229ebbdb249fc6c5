"""The speed matrix: anf_jax beside PyTorch, with the same weights, images, precision and budget.

Each side has a process of its own, with the same allocator settings. PyTorch's styles and batch
sizes are tried in turn; the fastest then alternates with ours. First calls, which compile, are
reported apart from the median of the later ones. Rows are printed as Markdown when they finish.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil

from benchmarks import commands, contender
from benchmarks.cells import DTYPES, FIRST_LAYERS, NETWORKS, SUBSETS, WORKS, Cell, cross
from benchmarks.foreign import FOREIGN
from benchmarks.reference import print_row

STYLES = ("eager", "channels_last", "compiled")
HEADER = (
    *("Network", "First layer", "Pixels", "Type", "Work", "Images", "Ours, s", "PyTorch, s"),
    *("Its best", "Speed-up", "Over eager", "First call, s", "Peak GB", "Correct"),
)


class Side:
    def __init__(self, name: str, as_library: bool) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.name, self.pool = (
            name,
            ProcessPoolExecutor(1, spawn, contender.start, (name, as_library)),
        )
        self._process_id = self.pool.submit(os.getpid)

    def __call__(self, function: Any, *arguments: Any) -> Any:
        return self.pool.submit(function, self.name, *arguments).result()

    def kill_process(self) -> None:
        psutil.Process(self._process_id.result()).kill()


def compare(
    cell: Cell, ours: Side, theirs: Side, file: Path, flags: argparse.Namespace, peers: dict
) -> None:
    case = ours(contender.ask, "make_case", cell, file, flags.reference)
    slow = cell.work in ("autoattack", "fast")
    ours(contender.prepare, case)
    first = ours(contender.run)

    # The fast suite stands beside the same PyTorch AutoAttack as ours does.
    peer = replace(cell, work="autoattack") if slow else cell
    if peer not in peers:
        tried = {}
        for style in flags.styles:
            for batch in case.batches[-1:] if style != "channels_last" or slow else case.batches:
                if not slow or style == flags.autoattack_style:
                    theirs(contender.prepare, case, style, batch)
                    warm_up = theirs(contender.run)
                    tried[style, batch] = warm_up, warm_up if slow else theirs(contender.run_warm)
        peers[peer] = tried
    tried = peers[peer]
    best = min(tried, key=lambda choice: tried[choice][1].seconds)
    our_runs, their_runs = [], [tried[best][1]]
    if not slow and best != list(tried)[-1]:
        theirs(contender.prepare, case, *best)
        theirs(contender.run)
    for turn in range(1 if slow else flags.rounds):
        their_runs += [theirs(contender.run_warm)] if turn else []
        our_runs.append(ours(contender.run_warm))

    mine, other = (
        statistics.median(run.seconds for run in runs) for runs in (our_runs, their_runs)
    )
    eager = tried.get(("eager", case.batches[-1]))
    print_row(
        *(
            cell.backbone,
            cell.first_layer,
            case.images.shape[1],
            cell.dtype,
            cell.work,
            len(case.images),
        ),
        *(f"{mine:.3f}", f"{other:.3f}", "{}, {}".format(*best), f"**{other / mine:.2f}**"),
        f"{eager[1].seconds / mine:.1f}" if eager else "",
        f"{first.seconds:.1f}, {tried[best][0].seconds:.1f}",
        f"{our_runs[-1].peak_gb:.1f}, {their_runs[-1].peak_gb:.1f}",
        "" if first.answer is None else f"{first.answer}, {their_runs[-1].answer}",
    )


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("subsets", nargs="*", choices=[*SUBSETS, "commands", []])
    arguments.add_argument("--backbones", nargs="+", choices=[*NETWORKS, *FOREIGN], default=[])
    arguments.add_argument("--first-layers", nargs="+", choices=FIRST_LAYERS, default=FIRST_LAYERS)
    arguments.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS)[:3])
    arguments.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:1])
    arguments.add_argument("--sides", nargs="+", type=int, default=[None])
    arguments.add_argument("--images", nargs="+", type=int, default=[None])
    arguments.add_argument("--styles", nargs="+", choices=STYLES, default=STYLES)
    arguments.add_argument("--autoattack-style", choices=STYLES, default="channels_last")
    arguments.add_argument("--as-library", action="store_true", help="without configure_process")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--reference", default=os.environ.get("ANF_JAX_REFERENCE"))
    flags = arguments.parse_args()
    own = cross(
        flags.backbones, flags.first_layers, flags.works, flags.dtypes, flags.sides, flags.images
    )
    named = flags.subsets or ([] if own else ["quick"])
    cells = [cell for name in named for cell in SUBSETS.get(name, ())] + own

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The two sides share a GPU.
    os.environ["MALLOC_ARENA_MAX"] = "1"  # A worker's imports start threads before it can set this.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    if cells:
        print_row(*HEADER)
        print_row(*["---"] * len(HEADER))
    for _, of_a_network in groupby(cells, lambda cell: cell.backbone):
        ours, theirs, peers = Side("jax", flags.as_library), Side("torch", False), {}
        with ours.pool, theirs.pool, tempfile.TemporaryDirectory() as folder:
            for cell in of_a_network:
                compare(cell, ours, theirs, Path(folder) / "weights", flags, peers)
    if "commands" in named:
        commands.main(flags.reference)


if __name__ == "__main__":
    main()
