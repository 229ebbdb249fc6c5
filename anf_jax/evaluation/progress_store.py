"""Finished results, kept so that a killed evaluation resumes and a shared stage runs once."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from anf_jax.errors import InputError
from anf_jax.evaluation.engine.results import RESULT_DTYPE, SampleResults

COMMIT_SECONDS = 1.0
MAX_BYTES_PER_ROW = 2**26  # SQLite refuses a row of 1 GB.
LEGACY_BATCH_SIZE = 64


class ProgressStore:
    """An SQLite file of batches of results, each filed under a content key.

    Without a path it is temporary, and keeps no images.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._committed = path, time.monotonic()
        with self._using():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path or "")
            self._database.executescript(
                "CREATE TABLE IF NOT EXISTS batches (key TEXT, records BLOB, images BLOB);"
                "CREATE INDEX IF NOT EXISTS batches_by_key ON batches (key);"
            )

    def read(self, key: str, image_shape: tuple[int, ...]) -> Iterator[SampleResults]:
        """Yield the newest batch first. An image may be in several."""
        query = "SELECT records, images FROM batches WHERE key = ? ORDER BY rowid DESC"
        with self._using():
            for records, images in self._database.execute(query, (key,)):
                pixels = np.frombuffer(images, "<f4").reshape(-1, *image_shape)
                yield SampleResults(np.frombuffer(records, RESULT_DTYPE), pixels)
            yield from self._read_legacy_rows(key, image_shape)

    def write(self, key: str, results: SampleResults) -> None:
        if not self.path:
            results = SampleResults(results.records.copy(), results.images[:0])
            results.records["has_image"] = False
        parts = np.arange(len(results)) % (results.images.nbytes // MAX_BYTES_PER_ROW + 1)
        with self._using():
            for batch in (results.select(parts == part) for part in range(parts.max() + 1)):
                row = key, batch.records.tobytes(), batch.images.astype("<f4", copy=False).tobytes()
                self._database.execute("INSERT INTO batches VALUES (?, ?, ?)", row)
        if time.monotonic() - self._committed > COMMIT_SECONDS:
            self.commit()

    def _read_legacy_rows(self, key: str, image_shape: tuple[int, ...]) -> Iterator[SampleResults]:
        """Format 2 has a table with one row of JSON for each image."""
        tables = self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'outcomes'")
        if not tables.fetchall():
            return
        cursor = self._database.execute("SELECT outcome, image FROM outcomes WHERE key = ?", (key,))
        while rows := cursor.fetchmany(LEGACY_BATCH_SIZE):
            records = np.zeros(len(rows), RESULT_DTYPE)
            records["target_margins"] = np.inf
            for record, (text, image) in zip(records, rows, strict=True):
                stored = json.loads(text)
                for field in stored.keys() & set(RESULT_DTYPE.names or ()):
                    record[field] = stored[field]
                record["draw_accuracy"], record["has_image"] = stored["share_of_draws"], bool(image)
                for rank, target_margin in sorted(stored["gaps"], reverse=True):
                    record["target_margins"][rank] = target_margin
            pixels = np.frombuffer(b"".join(image or b"" for _, image in rows), "<f4")
            yield SampleResults(records, pixels.reshape(-1, *image_shape))

    def commit(self) -> None:
        with self._using():
            self._database.commit()
        self._committed = time.monotonic()

    def close(self) -> None:
        self.commit()
        self._database.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, ValueError) as error:
            hints = {
                "locked": "Another program has it open: close that, and run again.",
                "full": "Free some disk space, and run again.",
                "open": "Choose a file that can be written.",
            }
            corrupt_hint = "If it is damaged, delete it: only unfinished attacks start again."
            hint = next((hints[word] for word in hints if word in str(error)), corrupt_hint)
            raise InputError(f"Cannot keep progress in {self.path} ({error}). {hint}") from error
