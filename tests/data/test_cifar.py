"""The download, against a loopback server that holds a small archive in the official layout."""

import hashlib
import io
import sys
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from anf_jax import InputError
from anf_jax.data import cifar_download as cifar
from anf_jax.data.sources import open_dataset
from tests.data import layouts

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
OFFICIAL = cifar.ARCHIVES
LAYOUTS = {
    "cifar10": (
        {"batches.meta.txt": 10},
        [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"],
    ),
    "cifar100": (
        {"coarse_label_names.txt": 20, "fine_label_names.txt": 100},
        ["train.bin", "test.bin"],
    ),
}


def archive_bytes(name):
    label_files, data_files = LAYOUTS[name]
    files = {f: "".join(f"c{i}\n" for i in range(n)).encode() for f, n in label_files.items()}
    coarse = [7] * (len(label_files) - 1)
    records = [
        bytes([*coarse, i % 10]) + x.transpose(2, 0, 1).tobytes() for i, x in enumerate(IMAGES)
    ]
    per_file = 10 // (len(data_files) - 1)
    for number, file in enumerate(data_files):
        files[file] = b"".join(records[number * per_file : (number + 1) * per_file])
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for file, content in files.items():
            member = tarfile.TarInfo(f"cifar-bin/{file}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    """Each reply sends as many bytes as the server's next allowance, then stalls or hangs up."""

    def do_GET(self):
        server = self.server
        server.starts.append(start := int(self.headers["Range"][6:-1]))
        body = server.content[start * server.ranges :]
        self.send_response(200 if not server.ranges else 206 if body else 416)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if not server.allowances:
            self.wfile.write(body)
        else:
            self.wfile.write(body[: server.allowances.pop(0)])
            time.sleep(server.stall)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.starts, server.allowances, server.ranges, server.stall = [], [], True, 0
        url = f"http://127.0.0.1:{server.server_port}/cifar.tar.gz"

        def offer(name):
            server.content = archive_bytes(name)
            record = url, hashlib.sha256(server.content).hexdigest()
            monkeypatch.setattr(cifar, "ARCHIVES", {name: record})

        server.offer = offer
        offer("cifar10")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_download_leaves_the_tfds_folder_alone(name, tmp_path, server):
    server.offer(name)
    for download in (True, False):
        dataset = open_dataset(name, download=download)
        np.testing.assert_array_equal(dataset.train.load(), IMAGES[:10])
        np.testing.assert_array_equal(dataset.test.load(), IMAGES[10:])
        assert dataset.train.labels.tolist() == list(range(10))
        assert dataset.class_names[-1] == ("c9" if name == "cifar10" else "c99")
    assert server.starts == [0] and not (tmp_path / "tfds").exists()
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(("stall", "ranges"), [(0, True), (1, True), (0, False)])
def test_a_broken_download_continues(server, monkeypatch, stall, ranges):
    monkeypatch.setattr(cifar, "TIMEOUT_SECONDS", 0.5)
    server.allowances, server.stall, server.ranges = [1000, 2000], stall, ranges
    np.testing.assert_array_equal(open_dataset("cifar10").test.load(), IMAGES[10:])
    assert server.starts == [0, 1000, 3000 if ranges else 2000]


def test_a_failed_download_gives_the_cure_and_is_kept_for_the_next_run(server):
    server.allowances = [1000, 0, 0, 0]
    with pytest.raises(InputError, match=r"--config\.data\.source=/path"):
        open_dataset("cifar10")
    assert len(open_dataset("cifar10").test) == 2 and server.starts[-1] == 1000


def test_a_tampered_download_is_refused_and_dropped(tmp_path, server):
    server.content = server.content[::-1]
    with pytest.raises(InputError, match="SHA-256"):
        open_dataset("cifar10")
    assert not [*tmp_path.rglob("*.gz"), *tmp_path.rglob("*.part")]


def test_copies_in_the_tfds_folder_are_used_without_the_network(tmp_path, server):
    with pytest.raises(InputError, match="not downloaded"):
        open_dataset("cifar10", download=False)
    (manual := tmp_path / "tfds" / "downloads" / "manual").mkdir(parents=True)
    (manual / "cifar.tar.gz").write_bytes(server.content)
    assert len(open_dataset("cifar10").test) == 2
    prepared = layouts.tfrecord(tmp_path, {"test": (IMAGES[:3], [0, 1, 0])}, "ab")
    prepared.rename(tmp_path / "tfds" / "cifar10")
    assert len(open_dataset("cifar10").test) == 3
    assert not server.starts and not (tmp_path / "cache").exists()


def test_the_official_archives_are_those_that_tfds_records():
    from tensorflow_datasets.image_classification.cifar import Cifar10, Cifar100

    for builder in (Cifar10, Cifar100):
        ((url, record),) = builder.url_infos.items()
        assert OFFICIAL[builder.name] == (url, record.checksum)
