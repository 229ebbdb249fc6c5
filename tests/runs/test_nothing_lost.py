"""Stale results, scored training images and lost work: each case is right under the defaults."""

import errno
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock

import anf_jax
from anf_jax.main import main
from anf_jax.runs.workdir import Workdir
from anf_jax.training.checkpoints import Checkpoints
from tests.data import layouts
from tests.support import (
    CLASSES,
    ROOT,
    assert_same_weights,
    coloured_images,
    flags_of,
    results,
    tiny_config,
    write_parquet_folder,
)


def evaluate(run, *fields):
    return main(["--mode=eval", f"--workdir={run}", *(f"--config.{field}" for field in fields)])


def test_clean_accuracy_is_the_largest_evaluation_on_the_runs_own_test_set(run, tmp_path):
    whole = results(run)["clean_accuracy"]
    other = write_parquet_folder(tmp_path / "other", names=CLASSES[::-1], tested=30)
    for field in ("eval.samples=1", "eval.split=validation", f"data.source={other}"):
        assert evaluate(run, "eval.attacks=clean", field) == 0
        assert results(run)["clean_accuracy"] == whole
    assert results(run)["clean"][-1]["accuracy"] < whole


def test_validation_stays_the_held_out_images_when_the_training_set_changes(tmp_path, capsys):
    (images, labels), (test, answers) = coloured_images(77), coloured_images(21, seed=1)
    for name, first in (("before", 1), ("after", 0)):
        np.savez(
            tmp_path / name,
            x_train=images[first:],
            y_train=labels[first:],
            x_test=test,
            y_test=answers,
        )
    run = anf_jax.train(tiny_config(tmp_path / "before.npz"), tmp_path / "run")
    for name in ("before", "after"):
        assert evaluate(run, "eval.split=validation", f"data.source={tmp_path / name}.npz") == 0
    assert [record["total"] for record in results(run)["clean"]] == [21, 12]  # The same 12.

    file = anf_jax.export(run)
    flags = [
        f"--model={file}",
        f"--workdir={tmp_path / 'imported'}",
        "--config.eval.split=validation",
    ]
    assert main(["--mode=eval", *flags, f"--config.data.source={tmp_path / 'before.npz'}"]) == 2
    assert "trained elsewhere" in capsys.readouterr().err


def test_an_image_that_was_trained_on_is_not_scored_under_another_name(tmp_path):
    images, labels = coloured_images(95)
    images[48:], labels[48:] = images[:47], labels[:47]
    folder = layouts.class_folders(tmp_path / "twice", {"": (images, labels)}, CLASSES)
    config = tiny_config(folder)
    config.data.validation_samples = 0
    dataset = anf_jax.runs.datasets.open_data(anf_jax.config.files.settings_of(config).data)
    unseen = [
        image not in set(dataset.train.image_digests()) for image in dataset.test.image_digests()
    ]
    assert (
        0
        < results(anf_jax.train(config, tmp_path / "run"))["clean"][0]["total"]
        == sum(unseen)
        < 19
    )


def test_a_workdir_may_have_brackets_in_its_path(data, trained, tmp_path):
    assert_same_weights(anf_jax.train(tiny_config(data), tmp_path / "lr[0.1]" / "a*"), trained)


def test_a_checkpoint_that_is_deleted_while_it_is_read_does_not_end_the_reader(run, monkeypatch):
    checkpoints = Checkpoints(run / "checkpoints")
    steps, step = iter([99]), checkpoints.step
    monkeypatch.setattr(checkpoints, "step", lambda choice: next(steps, None) or step(choice))
    assert len(checkpoints.history()) == 3


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "Free some disk"),
        (MemoryError(), "too little memory"),
    ],
)
def test_a_failing_machine_is_not_called_damage(error, cure, run, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("orbax.checkpoint.StandardCheckpointHandler.restore", fail)
        assert evaluate(run) == 2
    assert cure in (message := capsys.readouterr().err) and "damaged" not in message
    before = results(run)
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(errno.ENOSPC, "Full")))
    assert evaluate(run, "eval.samples=3") == 2
    assert "Free some disk" in capsys.readouterr().err and results(run) == before


HOLDER = "import os, sys, filelock\nlease = filelock.SoftFileLease(sys.argv[1], lease_duration=1)\n"


def test_where_files_cannot_be_locked_a_dead_jobs_lock_clears(tmp_path, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    elsewhere = "import socket; socket.gethostname = lambda: 'another-host'\n"
    program = elsewhere + HOLDER + "lease.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", program, tmp_path / ".lease"], check=True)
    monkeypatch.setattr(FileLock, "acquire", unsupported)
    monkeypatch.setattr("anf_jax.runs.workdir.LEASE_SECONDS", 1)
    assert (tmp_path / ".lease").exists()
    with Workdir(tmp_path).writing():
        assert "another-host" not in (tmp_path / ".lease").read_text()


UNTOUCHED = """
import os, sys, logging, jax, anf_jax
from tests.support import tiny_config
jax.config.update("jax_enable_x64", True)
before = dict(os.environ), logging.getLogger("absl").filters[:]
anf_jax.train(tiny_config(sys.argv[1]), sys.argv[2])
assert before[1] == logging.getLogger("absl").filters and jax.device_count() == 1
assert all(before[0].get(name) == os.environ.get(name) for name in ("XLA_FLAGS", "PJRT_NPROC"))
"""


@pytest.mark.slow
def test_the_library_trains_silently_in_any_process_and_leaves_it_alone(python, data, tmp_path):
    assert python("-c", UNTOUCHED, data, tmp_path, XLA_FLAGS="", JAX_PLATFORMS="cpu").stdout == ""
    assert results(tmp_path)["clean_accuracy"] > 0.5


@pytest.fixture
def released(tmp_path, data):
    """Made by version 0.1.0 from `tiny_config`, in format 1."""
    shutil.unpack_archive(ROOT / "tests" / "runs" / "format_1.tar.gz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.page
def test_a_released_workdir_opens_whole_and_its_results_are_reused(released, data, monkeypatch):
    run, before = released / "finished", results(released / "finished")
    images, labels = coloured_images(21, seed=1)
    assert np.mean(anf_jax.load(run)(images).argmax(1) == labels) == pytest.approx(
        before["clean_accuracy"]
    )
    assert "First-layer filters" in anf_jax.report(run).read_text()
    with monkeypatch.context() as patch:
        patch.setattr("anf_jax.evaluation.engine.engine.Engine.attack", None)
        assert main([f"--workdir={run}", f"--config.data.source={data}"]) == 0
    assert evaluate(run, "eval.split=validation") == 0
    after = results(run)
    for section in ("clean", "attacks", "mpsnr"):
        assert all(
            old.items() <= new.items()
            for old, new in zip(before[section], after[section], strict=False)
        )
    assert len(after["attacks"]) == 2 * len(before["attacks"]) and after["format_version"] == 2


def test_a_released_run_resumes_to_the_weights_of_an_uninterrupted_one(released, data):
    assert Checkpoints(released / "stopped" / "checkpoints").step("last") == 4
    assert main([*flags_of(tiny_config(data)), f"--workdir={released / 'stopped'}"]) == 0
    images, _ = coloured_images(4)
    logits = (
        anf_jax.load(released / name, checkpoint="last")(images) for name in ("stopped", "finished")
    )
    np.testing.assert_allclose(*logits, atol=1e-3)
    assert json.loads((released / "stopped" / "config.json").read_text())["format_version"] == 2
