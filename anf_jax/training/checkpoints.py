"""Orbax checkpoints: the latest, and the best on held-out training images."""

import glob
import json
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, BestN, LatestN

from anf_jax.errors import InputError, cause_of
from anf_jax.models.network import Variables
from anf_jax.runtime.cluster import Team
from anf_jax.runtime.platform import platform, spread
from anf_jax.training.step import TrainState

History = list[dict[str, float]]
CURES = {
    "space left": "Free some disk space; the same command then resumes.",
    "quota": "Free some disk space; the same command then resumes.",
    "ermission": "Give yourself access to it.",
    "RESOURCE_EXHAUSTED": "There is too little memory: stop other jobs on this device.",
    "MemoryError": "There is too little memory: stop other jobs on this machine.",
    "do not match": "It holds another network. If you changed your backbone's code, undo that.",
    "not compatible": "It holds another network. If you changed your backbone's code, undo that.",
}
DAMAGED = "If it is damaged, copy it again, or move that step away to fall back on an earlier one."


class Checkpoints:
    """Each holds the weights to evaluate, the history so far and, if trained, the whole state."""

    def __init__(self, folder: Path) -> None:
        self.folder = self._for_orbax = folder.resolve()
        if glob.has_magic(str(self.folder)):
            # Orbax would take the brackets in such a path for a pattern, and lose its own files.
            self._links = tempfile.TemporaryDirectory()
            self._for_orbax = Path(self._links.name) / "run" / self.folder.name
            self._for_orbax.parent.symlink_to(self.folder.parent)

    def step(self, choice: str) -> int | None:
        """The step of `best` or `last`. Without held-out images the last is also the best."""
        steps = [int(path.name) for path in self.folder.glob("*") if path.name.isdigit()]
        metrics = {step: self._json(step, "metrics/metrics") for step in steps if choice == "best"}
        scored = [(found["score"], step) for step, found in metrics.items() if found]
        return max(scored)[1] if scored else max(steps, default=None)

    def history(self) -> History:
        """The last checkpoint's. A run that is still training may replace it while this reads."""
        while (step := self.step("last")) is not None:
            if stored := self._json(step, "history/metadata"):
                return stored["epochs"]
            if self.step("last") == step:
                raise InputError(f"{self.folder / str(step)} has no history. {DAMAGED}")
        return []

    def _json(self, step: int, name: str) -> Any:
        with self._using(step), suppress(FileNotFoundError):
            return json.loads((self.folder / str(step) / name).read_bytes())

    def arrays(self, step: int, item: str, like: Any = None) -> Any:
        """`weights` or `state` as NumPy arrays, whichever devices they were saved from."""
        whole = spread(jax.devices() if jax.process_count() > 1 else jax.devices()[:1])
        path, handler = (
            epath.Path(self._for_orbax, str(step), item),
            ocp.StandardCheckpointHandler(),
        )
        with self._using(step), closing(handler):
            like = handler.metadata(path).tree if like is None else like
            target = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), like
            )
            return jax.device_get(handler.restore(path, args=ocp.args.StandardRestore(target)))

    def save(
        self,
        step: int,
        weights: Variables,
        history: History,
        state: TrainState | None = None,
        score: float | None = None,
    ) -> None:
        """Beside an accelerator the files are written in the background, until `close`."""
        items = {
            "weights": ocp.args.StandardSave(weights),
            "history": ocp.args.JsonSave({"epochs": list(history)}),
        }
        if state is not None:
            items["state"] = ocp.args.StandardSave(state)
        metrics = None if score is None else {"score": score}
        with self._using(step):
            if step != self._writer.latest_step():
                args = ocp.args.Composite(**items)
                self._writer.save(step, args=args, metrics=metrics, force=True)

    def close(self) -> None:
        if writer := vars(self).pop("_writer", None):
            with self._using(writer.latest_step()):
                writer.close()

    @cached_property
    def _writer(self) -> ocp.CheckpointManager:
        score = itemgetter("score")
        best = BestN(get_metric_fn=score, n=1, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            best_fn=score,
            preservation_policy=AnyPreservationPolicy([LatestN(1), best]),
            enable_async_checkpointing=not platform().is_cpu,
            cleanup_tmp_directories=True,
        )
        return ocp.CheckpointManager(self._for_orbax, options=options)

    @contextmanager
    def _using(self, step: int | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types, Exception included.
            whole = f"{error!r} {error.__cause__!r}"
            cure = next((CURES[words] for words in CURES if words in whole), DAMAGED)
            path = self.folder / str(step)
            raise InputError(
                f"Cannot use the checkpoint {path} ({cause_of(error)}). {cure}"
            ) from error


class _Snapshot(NamedTuple):
    state: TrainState
    history: History
    score: float | None


class CheckpointQueue:
    """Writes checkpoints at most once in `min_seconds`, and when it is closed.

    On a GPU an epoch can be shorter than a write. Until then, the latest state and the best one
    wait on the device, so the checkpoints that remain are those that writing each would leave.
    """

    def __init__(self, checkpoints: Checkpoints, min_seconds: float, team: Team) -> None:
        self._checkpoints, self._min_seconds, self._team = checkpoints, min_seconds, team
        self._pending: list[_Snapshot] = []
        self._flush_time = -math.inf

    def add(self, state: TrainState, history: History, score: float | None = None) -> None:
        is_due = self._team.leaders(time.monotonic() - self._flush_time >= self._min_seconds)
        # The next step overwrites `state`, so one that waits is a copy.
        latest = _Snapshot(state if is_due else _copy_state(state), list(history), score)
        scored = [
            snapshot for snapshot in (latest, *self._pending[::-1]) if snapshot.score is not None
        ]
        best = max(scored, key=attrgetter("score"), default=latest)  # Of equals, the latest.
        self._pending = [latest] if best is latest else [best, latest]
        if is_due:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for state, history, score in pending:
            self._checkpoints.save(int(state.step), state.weights, history, state, score)
        self._flush_time = time.monotonic()

    def __enter__(self) -> "CheckpointQueue":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and self._team.size > 1:  # A write would wait for the other processes.
            self._pending = []
        self.close()

    def close(self) -> None:
        with closing(self._checkpoints):
            self.flush()


@jax.jit
def _copy_state(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
