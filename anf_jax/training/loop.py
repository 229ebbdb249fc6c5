"""Epochs, progress, validation and checkpoints around the training step."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

from anf_jax.errors import InputError
from anf_jax.models.network import Variables
from anf_jax.runtime.allocator import MemoryWatch
from anf_jax.runtime.platform import platform, spread
from anf_jax.runtime.progress import log, progress
from anf_jax.training.checkpoints import CheckpointQueue, Checkpoints, History
from anf_jax.training.feed import Batches, Feed
from anf_jax.training.signals import held_signals
from anf_jax.training.step import Recipe, Step, TrainState

CALLS_PER_GLANCE = 20  # Reading the loss waits for the device, so it is not done every step.


@dataclass(frozen=True)
class Loop:
    """`validate` scores weights on held-out images; the last figure it gives picks the best."""

    recipe: Recipe
    feed: Feed
    epochs: int
    devices: Sequence[Any]
    parallelism: str
    checkpoint_seconds: float
    validate: Callable[[Variables], dict[str, float]]
    checkpoints: Checkpoints
    events: Path

    def run(self, variables: Variables) -> None:
        """Train from `variables`, or from the latest checkpoint if there is one."""
        state, history = self._starting_point(variables)
        per_epoch, leads = self.feed.steps_per_epoch, self.feed.team.leads
        start, total = int(state.step), self.epochs * per_epoch
        if start >= total:
            return
        from tensorboardX import SummaryWriter  # Slow to import: it loads PyTorch, if installed.

        state, step = self._placed(state), self.recipe.compile(self.parallelism, self.devices)
        bar = progress(None, "Training", total, unit="step", initial=start)
        # TensorBoard drops what a killed run logged beyond its last checkpoint.
        writer = SummaryWriter(str(self.events), purge_step=start + 1, write_to_disk=leads)
        min_seconds = min(platform().min_checkpoint_seconds, self.checkpoint_seconds)
        queue = CheckpointQueue(self.checkpoints, min_seconds, self.feed.team)
        with held_signals() as signals, bar, closing(writer), queue:
            for epoch in range(start // per_epoch, self.epochs):
                began = time.monotonic()
                with closing(self.feed.epoch(epoch, int(state.step) % per_epoch)) as batches:
                    state = self._advance(step, state, batches, history, queue, signals, bar)
                if int(state.step) < (epoch + 1) * per_epoch:
                    return
                state = self._finish_epoch(state, history, queue, began)
                self._log(history[-1], writer)

    def _advance(
        self,
        step: Step,
        state: TrainState,
        calls: Iterator[Batches],
        history: History,
        queue: CheckpointQueue,
        signals: list[int],
        bar: tqdm,
    ) -> TrainState:
        """To the end of the epoch, unless any process gets a signal first."""
        saved_at, memory = time.monotonic(), MemoryWatch()
        for count, batches in enumerate(calls, 1):
            overdue = time.monotonic() - saved_at > self.checkpoint_seconds
            # Asking the other processes makes every device wait, so they are seldom asked.
            asks = self.feed.team.size == 1 or count % CALLS_PER_GLANCE == 1
            votes = np.array(self.feed.team.gather((bool(signals), overdue)) if asks else [(0, 0)])
            if votes.any():
                self._save_within_epoch(state, history, queue)
                saved_at = time.monotonic()
            if votes[:, 0].any():
                signals.append(signal.SIGTERM)  # For those that were only told by the others.
                break
            state = step(state, batches)
            if platform().is_cpu:
                jax.block_until_ready(state)  # A queued step already holds its scratch.
                memory.after_step()
            bar.update(len(batches.rows))
            if count % CALLS_PER_GLANCE == 0:
                bar.set_postfix(loss=f"{self._finite_loss(state, queue):.3f}", refresh=False)
        return state

    def _placed(self, state: TrainState) -> TrainState:
        return jax.make_array_from_process_local_data(spread(self.devices), jax.device_get(state))

    def _starting_point(self, variables: Variables) -> tuple[TrainState, History]:
        state = self.recipe.initial_state(variables)
        latest = self.checkpoints.step("last")
        if latest is None:
            return state, []
        log.info(f"Resuming from step {latest}.")
        return self.checkpoints.arrays(latest, "state", state), self.checkpoints.history()

    def _save_within_epoch(
        self, state: TrainState, history: History, queue: CheckpointQueue
    ) -> None:
        if int(state.loss.count):
            self._finite_loss(state, queue, weights_too=True)
            queue.add(state, history)
        queue.flush()

    def _finish_epoch(
        self, state: TrainState, history: History, queue: CheckpointQueue, start_time: float
    ) -> TrainState:
        loss = self._finite_loss(state, queue, weights_too=True)  # This waits for the last step.
        seconds = time.monotonic() - start_time
        validation = self.validate(jax.tree.map(lambda x: x.addressable_data(0), state.weights))
        history.append(
            {
                "epoch": len(history) + 1,
                "step": int(state.step),
                "seconds": round(seconds, 2),
                "loss": loss,
                "train_accuracy": float(state.accuracy.compute()),
                **validation,
            }
        )
        state = state.new_epoch()
        queue.add(state, history, score=next(reversed(validation.values()), None))
        return state

    def _finite_loss(
        self, state: TrainState, queue: CheckpointQueue, weights_too: bool = False
    ) -> float:
        loss = float(state.loss.compute())
        if np.isfinite(loss) and (not weights_too or _are_finite(state.variables)):
            return loss
        queue.close()
        latest = self.checkpoints.step("last")
        kept = (
            "Nothing was saved" if latest is None else f"The checkpoint of step {latest} is intact"
        )
        raise InputError(
            f"The loss or the weights became non-finite by step {int(state.step)}. {kept}. "
            "Lower train.learning_rate or set train.warmup_epochs, in a new workdir."
        )

    def _log(self, row: dict[str, float], writer: Any) -> None:
        figures = {name: value for name, value in row.items() if name not in ("epoch", "step")}
        for name, value in figures.items():
            writer.add_scalar(name, value, int(row["step"]))
        writer.flush()
        text = "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
        with tqdm.external_write_mode():
            log.info(f"Epoch {row['epoch']}/{self.epochs}  {text}")


@jax.jit
def _are_finite(variables: Variables) -> jax.Array:
    return jnp.isfinite(ravel_pytree(variables)[0]).all()
