"""A run's folder: what it holds, who may write to it, and whether a config belongs in it."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from anf_jax.config.parsing import Fields, fields_of, flatten, nested, parse
from anf_jax.config.settings import Settings
from anf_jax.data.decoding import Framing, Resize
from anf_jax.errors import InputError
from anf_jax.evaluation.records import from_json
from anf_jax.keys import content_key
from anf_jax.runs.storage import reading, write_json
from anf_jax.training.checkpoints import Checkpoints

# These change how a run is carried out or shown, not its weights. Data and imported weights are
# compared by content instead of by path, so that they can move.
FREE_FIELDS = (
    *("note", "eval.", "analysis.", "model.weights"),
    *("data.source", "data.tfds_dir", "data.classes", "data.streaming"),
    *("train.parallelism", "train.checkpoint_minutes"),
)
LEASE_SECONDS = 30
IN_PYTHON = "arrays"  # The data's name, where it was handed over in a call.


@dataclass(frozen=True)
class Origin:
    """What a run was made from, beyond its config. The digests are empty where there was none.

    `undivided_labels` are those of a source from which the run's test images were held out, and
    `test_source` marks its test split. `parts` has the file that defined each of the user's own.
    `model` names a model that is not ours. `extended_from` has the run's earlier lengths in epochs.
    """

    image_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    training_images: str = ""
    imported_weights: str = ""
    undivided_labels: str = ""
    added_code: str = ""
    model: str = ""
    extended_from: tuple[int, ...] = ()
    test_source: str = ""
    resize: Resize | None = None
    white: int | None = None
    parts: dict[str, str] = field(default_factory=dict)

    @property
    def known_classes(self) -> tuple[str, ...]:
        """Those by which a paper's experiment is known. Someone else's model is in none."""
        return () if self.model else self.class_names

    def framing(self, settings: Settings) -> Framing:
        return Framing(self.image_shape, settings.data.imagenet_crops, self.resize, self.white)

    def deciding(self) -> dict[str, object]:
        incidental = "test_source", "resize", "white", "parts"
        return {name: value for name, value in asdict(self).items() if name not in incidental}


def recipe_fields(settings: Settings, *also_free: str) -> Fields:
    """The fields that decide a run's weights."""
    free = FREE_FIELDS + also_free
    return {name: value for name, value in fields_of(settings).items() if not name.startswith(free)}


def recipe_key(settings: Settings, origin: Origin, *also_free: str) -> str:
    return content_key(recipe_fields(settings, *also_free), origin.deciding())


class Workdir:
    """Of several processes that share one, only that which `leads` locks it and writes to it."""

    def __init__(self, path: str | os.PathLike[str], leads: bool = True) -> None:
        self.path, self.leads = local_path(path), leads
        self.config_file = self.path / "config.json"
        self.results_file = self.path / "results.json"
        self.seen_file = self.path / "seen.json"
        self.formulations_file = self.path / "formulations.json"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.events = self.path / "tensorboard"
        self.progress = self.path / "progress.sqlite"
        self.adversarial = self.path / "adversarial"
        self.analysis = self.path / "analysis"
        self.guest: Any = None  # A model that is not ours, for as long as a job has it.

    def holds_run(self) -> bool:
        if self.checkpoints.step("last") is not None or not self.config_file.is_file():
            return self.checkpoints.step("last") is not None
        with suppress(InputError), reading(self.config_file) as stored:
            return bool(stored["origin"].get("model"))
        return False

    def describe(self) -> tuple[Settings, Origin]:
        """The stored settings and origin of a run that has weights."""
        if not (self.config_file.is_file() and self.holds_run()):
            raise InputError(
                f"{self.path} holds no run: it needs config.json and a checkpoint. Check the path, "
                "train there first, or import weights with --config and --config.model.weights."
            )
        with reading(self.config_file) as stored:
            return parse(flatten(stored["config"])), from_json(Origin, stored["origin"])

    def claim(self, settings: Settings, origin: Origin) -> None:
        """Record the run here, unless the folder already holds the weights of a different one."""
        if self.holds_run():
            before, stored = self.describe()
            if origin.model or stored.model:
                # Its weights may change, since every record names those that it is about.
                self.refuse(
                    [f"it is of {stored.model or 'a trained network'}"]
                    * (stored.model != origin.model)
                )
            else:
                longer = settings.train.epochs > before.train.epochs and bool(
                    stored.training_images
                )
                lengths = (*stored.extended_from, *[before.train.epochs] * longer)
                origin = replace(origin, extended_from=lengths)
                was, now = stored.deciding(), origin.deciding()
                names = (n for n in was if was[n] != now[n] and n != "extended_from")
                changes = differences(before, settings, *["train.epochs"] * longer)
                self.refuse([*changes, *(f"other {name.replace('_', ' ')}" for name in names)])
        if self.leads:
            content = {"config": nested(fields_of(settings)), "origin": asdict(origin)}
            write_json(self.config_file, content)

    def refuse(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(changes)}. "
                "Undo the change, or choose another --workdir."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer. The lock clears however the process ends."""
        lock = self._acquired() if self.leads else None
        try:
            yield
        finally:
            if lock:
                lock.release()

    def _acquired(self) -> BaseFileLock:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock: BaseFileLock = FileLock(self.path / ".lock", fallback_to_soft=False)
            try:
                lock.acquire(blocking=False)
            except (OSError, NotImplementedError) as error:
                if getattr(error, "errno", errno.ENOSYS) not in (errno.ENOSYS, errno.ENOLCK):
                    raise
                # A cluster's file system may have no locks. A lease ends when its holder dies.
                lock = SoftFileLease(self.path / ".lease", lease_duration=LEASE_SECONDS)
                lock.acquire(timeout=2 * LEASE_SECONDS)
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Wait for it to end, or choose "
                "another --workdir."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({error.strerror}). Choose another --workdir."
            ) from None
        return lock


def local_path(path: str | os.PathLike[str]) -> Path:
    if re.match(r"[a-z][a-z0-9]+:/", str(path)):
        raise InputError(f"{path} is not on a file system. Mount it, or give a local folder.")
    return Path(path).expanduser()


def differences(stored: Settings, given: Settings, *also_free: str) -> list[str]:
    before, now = recipe_fields(stored, *also_free), recipe_fields(given, *also_free)
    changed = (name for name in before if before[name] != now[name])
    return [f"{name} was {before[name]!r} and is now {now[name]!r}" for name in changed]
