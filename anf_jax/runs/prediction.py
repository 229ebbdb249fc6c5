"""The prediction job: a class and a confidence for each of some image files."""

from itertools import batched
from pathlib import Path
from typing import Any

import jax
import numpy as np

from anf_jax.data.decoding import Framing
from anf_jax.data.folders import image_files
from anf_jax.errors import InputError
from anf_jax.evaluation.compiled_model import adapted
from anf_jax.evaluation.inputs import Samples
from anf_jax.models.batching import as_pixels
from anf_jax.reporting.tables import Table
from anf_jax.runtime.progress import log, progress

FILES_AT_ONCE = 64


def run_prediction(
    model: Any, framing: Framing, names: tuple[str, ...], source: Path, output: Path
) -> None:
    files, passed_over = image_files(source) if source.exists() else ([], 0)
    if not files:
        raise InputError(f"There is no image file at {source}. Give another --input.")
    log.info(f"Read {len(files):,} image files, and passed over {passed_over:,} other files.")
    framing, rows = framing.scaled_for(files), []
    model = adapted(model, Samples(framing.preprocess(files[:1]), [0]))
    key = [jax.random.key(0)] * getattr(model, "randomized", False)
    for batch in progress(
        batched(files, FILES_AT_ONCE), "predict", -(-len(files) // FILES_AT_ONCE)
    ):
        logits = model(as_pixels(framing.preprocess(list(batch))), *key)
        for file, shares in zip(batch, np.asarray(jax.nn.softmax(logits)), strict=True):
            best = int(shares.argmax())
            rows.append([file, names[best] if names else str(best), f"{shares[best]:.4f}"])
    output.parent.mkdir(parents=True, exist_ok=True)
    text = Table("", ["file", "class", "confidence"], rows).csv()
    output.write_text(text, "utf-8", "surrogateescape", newline="")
