"""Arrays and parquet files that lie beside others, and the corruption benchmarks."""

import zipfile

import numpy as np
import pytest

from anf_jax import InputError
from anf_jax.data.corruptions import KINDS, read_corruptions
from anf_jax.data.sources import open_dataset
from tests.support import coloured_images, encode, write_parquet

X, Y = coloured_images(6)


def npz(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return open_dataset(str(folder / "a.npz"))


def test_an_array_with_a_longer_name_replaces_nothing(tmp_path):
    dataset = npz(tmp_path, x_test=X, y_test=Y, x_test_adv=X // 2, y_test_adv=0 * Y)
    np.testing.assert_array_equal(dataset.test.load(), X)
    np.testing.assert_array_equal(dataset.test.labels, Y)
    assert "passed over 2 arrays (x_test_adv, y_test_adv)" in dataset.description()
    with pytest.raises(InputError, match="both x_test_clean and x_test_adv"):
        npz(tmp_path, x_test_clean=X, x_test_adv=X, y_test=Y)


def test_parquet_shards_are_joined_but_variants_are_not(tmp_path):
    shards = ["train_a", "train_b", "test/part-0", "test/other-1"]
    for name in [*shards, "test/part-0_corrupted"]:
        write_parquet(tmp_path / "a" / f"{name}.parquet", map(encode, X), Y)
    dataset = open_dataset(str(tmp_path / "a"))
    assert (len(dataset.train), len(dataset.test)) == (12, 12)
    for name in ("test", "test_corrupted"):
        write_parquet(tmp_path / "b" / f"{name}.parquet", map(encode, X), Y)
    dataset = open_dataset(str(tmp_path / "b"))
    assert len(dataset.test) == 6 and "test_corrupted.parquet" in dataset.description()
    (tmp_path / "b/test.parquet").rename(tmp_path / "b/test_clean.parquet")
    with pytest.raises(InputError, match="both test_clean and test_corrupted"):
        open_dataset(str(tmp_path / "b"))


@pytest.mark.parametrize(("white", "grey"), [(65535, 1), (4095, 12), (255, 200)])
def test_16_bit_splits_share_one_scale(tmp_path, white, grey):
    bright, dark = (np.full((6, 8, 8), value, np.uint16) for value in (white, 200))
    dataset = npz(tmp_path, x_train=bright, y_train=Y, x_test=dark, y_test=Y)
    assert (dataset.train.load().max(), dataset.test.load().max()) == (255, grey)


def test_rounding_errors_in_floats_are_forgiven(tmp_path):
    images = np.resize(np.float32([-1e-7, 0.2, 1.0000002]), (6, 8, 8))
    assert npz(tmp_path, x_test=images, y_test=Y).test[0][0, :3, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("channels", [[0, 1], [0, 1, 2, 0]])
def test_no_channel_is_dropped(tmp_path, channels):
    for images in (X[..., channels], X[..., channels].transpose(0, 3, 1, 2)):
        with pytest.raises(InputError, match=f"{len(channels)} channels"):
            npz(tmp_path, x=images, y=Y)


def test_a_header_that_claims_terabytes(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 32, 32, 3)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="is damaged"):
        open_dataset(str(tmp_path / "a.npz"))


def test_corruptions_by_kind_and_severity(tmp_path):
    images, labels = coloured_images(10)
    for number, kind in enumerate([*KINDS, "spatter"]):
        np.save(tmp_path / kind, images + number)
    np.save(tmp_path / "labels", labels.astype(np.uint8))
    found = read_corruptions(tmp_path)
    assert len(found) == 75 and isinstance(found["fog", 1][0], np.memmap)
    np.testing.assert_array_equal(found["shot_noise", 3][0], images[4:6] + 1)
    np.testing.assert_array_equal(found["shot_noise", 3][1], labels[4:6])
    np.save(tmp_path / "snow", images[:5])
    with pytest.raises(InputError, match="not 10 uint8"):
        read_corruptions(tmp_path)
    (tmp_path / "fog.npy").unlink()
    with pytest.raises(InputError, match=r"lacks fog\.npy"):
        read_corruptions(tmp_path)
