"""The same splits, written in every layout. `splits` maps a split's name to (images, labels)."""

import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import encode, write_parquet


def class_folders(root, splits, names):
    for split, (images, labels) in splits.items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder := root / split / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.PNG")
    return root


def tiny_imagenet(root, splits, names):
    tree = root / "tiny-imagenet-200"
    class_folders(tree, {"train": splits["train"]}, [f"{name}/images" for name in names])
    images, labels = splits["test"]
    for split in ("val", "test"):
        class_folders(tree, {split: (images, 0 * labels)}, ["images"])
    lines = (f"{number}.PNG\t{names[label]}\t0\t0\t9\t9\r\n" for number, label in enumerate(labels))
    (tree / "val" / "val_annotations.txt").write_bytes("".join(lines).encode("utf-8-sig"))
    return root


def npz(root, splits, names):
    arrays = {
        f"{k}_{split}": a for split, pair in splits.items() for k, a in zip("xy", pair, strict=True)
    }
    np.savez(root / "data.npz", class_names=names, **arrays)
    return root / "data.npz"


def npz_as_pytorch_holds_it(root, splits, names):
    for split, (images, labels) in splits.items():
        planes = images.transpose(0, 3, 1, 2) / 255
        np.savez(root / f"{split}.npz", images=planes, labels=np.array(names)[labels])
    return root


def parquet_with_reversed_test_classes(root, splits, names):
    for split, (images, labels) in splits.items():
        way = 1 if split == "train" else -1
        renumbered = np.arange(len(names))[::way][labels]
        write_parquet(root / f"{split}.parquet", map(encode, images), renumbered, names[::way])
    return root


def _loose_files(root, splits, names):
    """Rows of a file's name and its class, by split. Both splits use the same file names."""
    for split, (images, labels) in splits.items():
        class_folders(root, {"": (images, 0 * labels)}, [split])
        yield split, [(f"{number}.PNG", names[label]) for number, label in enumerate(labels)]


def csv_for_each_split(root, splits, names):
    for split, rows in _loose_files(root, splits, names):
        lines = ["id,breed", *(f"{file[:-4]},{name}" for file, name in rows)]
        (root / f"{split}.csv").write_text("\n".join(lines), "utf-8")
    (root / "sample_submission.csv").write_text("id,breed\n0,cat")
    return root


def csv_with_a_split_column(root, splits, names):
    lines = ["File Path;Class;Split"]
    for split, rows in _loose_files(root, splits, names):
        lines += [f"{split}\\{file};{name};{split}ing" for file, name in rows]
    (root / "labels.csv").write_text("\r\n".join(lines), "utf-8-sig")
    return root / "labels.csv"


def parquet_of_paths(root, splits, names):
    for split, rows in _loose_files(root, splits, names):
        paths = [f"{split}/{file}" for file, _ in rows]
        cells = paths if split == "train" else [{"bytes": None, "path": path} for path in paths]
        table = pa.table({"image": cells, "label": [name for _, name in rows]})
        pq.write_table(table, root / f"{split}.parquet")
    return root


def parquet_with_named_labels(root, splits, names):
    for split, (images, labels) in splits.items():
        named = pa.array([names[label] for label in labels]).dictionary_encode()
        table = pa.table({"image": list(map(encode, images)), "label": named})
        pq.write_table(table, root / f"{split}.parquet")
    return root


def _planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def _cifar_batches(splits):
    parts = zip(*(np.array_split(array, 5) for array in splits["train"]), strict=True)
    return {f"data_batch_{n}": part for n, part in enumerate(parts, 1)} | {
        "test_batch": splits["test"]
    }


def cifar_binary(root, splits, names):
    (folder := root / "cifar-10-batches-bin").mkdir()
    (folder / "batches.meta.txt").write_text("\n".join(names) + "\n\n")
    for name, (images, labels) in _cifar_batches(splits).items():
        np.column_stack([labels, _planes(images)]).astype(np.uint8).tofile(folder / f"{name}.bin")
    return folder


def _python2_pickle(value):
    """The opcodes of Python 2 and its NumPy, which wrote the official release."""
    if isinstance(value, bytes):
        return b"T" + struct.pack("<i", len(value)) + value
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list | tuple):
        return (
            b"(" + b"".join(map(_python2_pickle, value)) + (b"l" if type(value) is list else b"t")
        )
    if isinstance(value, dict):
        return (
            b"("
            + b"".join(_python2_pickle(k) + _python2_pickle(v) for k, v in value.items())
            + b"d"
        )
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    dtype += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    state = _python2_pickle(value.shape) + dtype + b"\x89" + _python2_pickle(value.tobytes())
    return empty + b"(K\x01" + state + b"tb"


def cifar_python(root, splits, names):
    (folder := root / "cifar-10-batches-py").mkdir()
    files = {"batches.meta": {b"label_names": [name.encode() for name in names]}}
    for name, (images, labels) in _cifar_batches(splits).items():
        files[name] = {b"data": _planes(images), b"labels": labels.tolist()}
    for name, content in files.items():
        (folder / name).write_bytes(b"\x80\x02" + _python2_pickle(content) + b".")
    return root


def cifar_python_packed(root, splits, names):
    with tarfile.open(root / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(cifar_python(root, splits, names) / "cifar-10-batches-py", "cifar-10-batches-py")
    return root / "cifar-10-python.tar.gz"


def tfrecord(root, splits, names):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    (folder := root / "pets" / "1.0.0").mkdir(parents=True)
    for split, (images, labels) in splits.items():
        with (folder / f"pets-{split}.tfrecord-00000-of-00001").open("wb") as file:
            for image, label in zip(images, labels, strict=True):
                example = tf_example_pb2.Example()
                example.features.feature["image"].bytes_list.value.append(encode(image))
                example.features.feature["label"].int64_list.value.append(label)
                content = example.SerializeToString()
                file.write(struct.pack("<QI", len(content), 0) + content + bytes(4))
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=names)}
    tfds.features.FeaturesDict(features).save_config(str(folder))
    lengths = [{"name": s, "shardLengths": [len(labels)]} for s, (_, labels) in splits.items()]
    info = {"name": "pets", "version": "1.0.0", "fileFormat": "tfrecord", "splits": lengths}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return root / "pets"


ALL = (
    class_folders,
    tiny_imagenet,
    npz,
    npz_as_pytorch_holds_it,
    parquet_with_reversed_test_classes,
    parquet_with_named_labels,
    parquet_of_paths,
    csv_for_each_split,
    csv_with_a_split_column,
    cifar_binary,
    cifar_python,
    cifar_python_packed,
    tfrecord,
)
