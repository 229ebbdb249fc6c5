"""The JSON files of a workdir: written whole or not at all, and marked with their format."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anf_jax.errors import InputError, cause_of

FORMAT_VERSION = 2


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the file's content. If the caller finds a part of it missing, that is damage too."""
    try:
        stored = json.loads(path.read_bytes())
        if (version := int(stored["format_version"])) > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}. Upgrade anf_jax to read it.")
        yield stored
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged ({cause_of(error)}). Restore it from a copy, or move it away."
        ) from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one step, so that a kill leaves the old version or the new."""
    text = json.dumps(content | {"format_version": FORMAT_VERSION}, indent=1, allow_nan=False)
    text = re.sub(r"\n +(?=\d)|(?<=\d)\n +(?=\])", "", text)  # A list of numbers takes one line.
    draft = path.with_suffix(".tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
