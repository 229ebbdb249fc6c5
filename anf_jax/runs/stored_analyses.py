"""A run's `analysis` folder: the arrays of every analysis made, and an index of the latest."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from anf_jax.analysis.study import Arrays
from anf_jax.errors import InputError
from anf_jax.keys import content_key
from anf_jax.reporting.run import Analysis
from anf_jax.runs.storage import reading, write_json


class StoredAnalyses:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / "index.json"
        self._latest: dict[str, dict[str, Any]] = {}
        if self._index.exists():
            with reading(self._index) as stored:
                self._latest = stored["latest"]

    def select(self, name: str, conditions: dict[str, Any]) -> bool:
        """Make the arrays of these conditions the latest, if there are any."""
        file, latest = self._file(name, conditions), self._latest.get(name, {})
        if content_key(latest) == content_key(conditions | {"file": latest.get("file")}):
            file = self._folder / Path(latest["file"]).name  # Format 1 named it otherwise.
        if found := file.exists():
            self._latest[name] = conditions | {"file": file.name}
            write_json(self._index, {"latest": self._latest})
        return found

    def add(self, name: str, conditions: dict[str, Any], arrays: Arrays) -> None:
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / "draft.npz"
        np.savez(draft, allow_pickle=False, **arrays)
        draft.replace(self._file(name, conditions))
        self.select(name, conditions)

    def latest(self, weights: Mapping[str, tuple[int, str]]) -> dict[str, Analysis]:
        """Those of the weights that each checkpoint has now."""
        return {
            name: self._read(entry)
            for name, entry in self._latest.items()
            if weights.get(entry["checkpoint"]) == (entry["step"], entry["weights_fingerprint"])
        }

    def _read(self, entry: dict[str, Any]) -> Analysis:
        file = self._folder / Path(entry["file"]).name
        try:
            with np.load(file, allow_pickle=False) as arrays:
                defense = entry["defense"]["name"]
                return Analysis(dict(arrays), entry["settings"], entry["images"], defense)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{file} is missing or damaged. Delete it, and run --mode=analyze again."
            ) from error

    def _file(self, name: str, conditions: dict[str, Any]) -> Path:
        return self._folder / f"{name}_{content_key(conditions)[:12]}.npz"
