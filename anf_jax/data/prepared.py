"""Image-classification sets that TensorFlow Datasets has prepared, read without TensorFlow."""

import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2
from tqdm import tqdm

from anf_jax.data.decoding import Picture
from anf_jax.data.records import Layout, Records, passed_over
from anf_jax.data.split_names import TEST_SPLITS, TRAIN
from anf_jax.errors import InputError
from anf_jax.runtime.host import cache_folder

# A TFRecord entry: its length and that length's checksum, the content, and the content's checksum.
HEADER, CHECKSUM_BYTES = struct.Struct("<QI"), 4
INDEX_KEPT_FROM = 2**30  # Bytes. Finding the labels reads a whole split.


def read_prepared(folder: Path) -> Layout:
    with _reading(folder):
        builder = tfds.builder_from_directory(folder)
        info = builder.info
    image, label = (
        [name for name, feature in info.features.items() if isinstance(feature, kind)]
        for kind in (tfds.features.Image, tfds.features.ClassLabel)
    )
    if not image or not label:
        raise InputError(
            f"{folder} has the features {', '.join(info.features.keys())}. Choose a data set with "
            "an image and a class label."
        )
    keys = "image" if "image" in image else image[0], "label" if "label" in label else label[0]
    with _reading(folder):
        known = (split for split in (TRAIN, *TEST_SPLITS) if split in info.splits)
        splits = {split: _records(builder, folder, split, *keys) for split in known}
    others = [str(split) for split in info.splits if split not in splits]
    notes = (passed_over(len(others), "split", others),)
    return Layout(f"the TFDS set {info.name}", splits, notes)


def _records(builder: Any, folder: Path, split: str, image: str, label: str) -> Records:
    files = [Path(file) for file in builder.info.splits[split].filepaths]
    if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
        places, read = _tfrecord_places(files), _tfrecord_reader(files)
    else:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        source = builder.as_data_source(split, deserialize_method=raw)
        places, read = ((row,) for row in range(len(source))), source.__getitem__

    def features(place: list[int] | tuple[int, ...]) -> Any:
        return tf_example_pb2.Example.FromString(read(*place)).features.feature

    def scan() -> np.ndarray:
        rows = []
        total = builder.info.splits[split].num_examples
        for place in tqdm(places, f"Indexing {split}", total, leave=False, disable=None, delay=1):
            found = features(place)
            rows.append((found["id"].bytes_list.value[:], found[label].int64_list.value[0], *place))
        if len(rows) != total:
            raise ValueError(f"{split} has {len(rows)} of its {total} examples")
        # TFDS stores examples shuffled; ids, where there are any, restore the official order.
        return np.array([row[1:] for row in sorted(rows, key=lambda row: row[0])])

    index = _remembered(scan, files)

    def fetch(row: int) -> Picture:
        with _reading(folder):
            content = features(index[row, 1:].tolist())[image].bytes_list.value[0]
        return Picture(f"Image {row} of the {split} split in {folder}", content)

    return Records(str(folder), fetch, index[:, 0], tuple(builder.info.features[label].names))


def _tfrecord_places(files: list[Path]) -> Iterator[tuple[int, ...]]:
    for number, path in enumerate(files):
        with path.open("rb") as file:
            while header := file.read(HEADER.size):
                length, _ = HEADER.unpack(header)
                yield number, file.tell(), min(length, path.stat().st_size)
                file.seek(length + CHECKSUM_BYTES, 1)


def _tfrecord_reader(files: list[Path]) -> Callable[..., bytes]:
    def read(number: int, start: int, length: int) -> bytes:
        with files[number].open("rb") as file:
            file.seek(start)
            return file.read(length)

    return read


def _remembered(scan: Callable[[], np.ndarray], files: list[Path]) -> np.ndarray:
    states = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    if sum(size for _, size, _ in states) < INDEX_KEPT_FROM:
        return scan()
    kept = cache_folder() / "indexes" / f"{hashlib.sha256(repr(states).encode()).hexdigest()}.npy"
    try:
        return np.load(kept)
    except (OSError, ValueError, EOFError):
        index = scan()
    kept.parent.mkdir(parents=True, exist_ok=True)
    np.save(kept, index)
    return index


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TFDS, protobuf and array_record share no error type.
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"{folder} is damaged ({cause}). Prepare it again.") from error
