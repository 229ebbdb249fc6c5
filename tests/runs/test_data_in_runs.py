import json
import shutil

import numpy as np
import pytest

import anf_jax
from anf_jax.data.sources import open_dataset
from anf_jax.data.splits import Wanted
from anf_jax.main import main
from anf_jax.training.feed import Feed
from tests.data import layouts
from tests.support import CLASSES, assert_same_weights, coloured_images, encode, tiny_config


def evaluate_on(source, run, *flags):
    assert main(["--mode=eval", f"--workdir={run}", f"--config.data.source={source}", *flags]) == 0
    return json.loads((run / "results.json").read_text())["attacks"][-1]


def test_another_layout_with_its_classes_in_another_order_gives_the_same_accuracy(
    run, data, tmp_path
):
    expected = evaluate_on(data, run)
    folders = layouts.class_folders(tmp_path / "a", {"": coloured_images(21, seed=1)}, CLASSES)
    found = evaluate_on(folders, run)
    assert found["data"] != expected["data"]
    assert (found["correct"], found["total"]) == (expected["correct"], 21)

    english = layouts.class_folders(tmp_path / "b", {"val": coloured_images(21, seed=1)}, "rgb")
    (tmp_path / "classes.txt").write_bytes("r\r\ng\r\n\r\nb".encode("utf-8-sig"))
    found = evaluate_on(english, run, f"--config.data.classes={tmp_path / 'classes.txt'}")
    assert found["correct"] == expected["correct"]
    assert evaluate_on(data, run, "--config.eval.split=validation")["total"] == 12


@pytest.mark.slow
def test_a_run_on_an_undivided_folder_is_never_scored_on_its_training_images(tmp_path, capsys):
    folder = layouts.class_folders(tmp_path / "a", {"": coloured_images(95)}, CLASSES)
    run = anf_jax.train(tiny_config(folder), tmp_path / "run")
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert evaluate_on(moved, run)["total"] == 19

    for number, image in enumerate(coloured_images(4, seed=9)[0]):
        (moved / "vert" / f"0 new {number}.png").write_bytes(encode(image))
    assert evaluate_on(moved, run)["total"] == 19 + 4
    assert "Left out the images" in capsys.readouterr().out
    assert evaluate_on(moved, run, "--config.eval.samples=7")["total"] == 7
    before, after = (evaluate_on(f, run, "--config.eval.split=validation") for f in (folder, moved))
    assert (after["total"], after["correct"]) == (12, before["correct"])


def test_streaming_reaches_the_weights_of_training_from_memory(data, trained, tmp_path):
    config = tiny_config(data)
    config.data.streaming = True
    assert_same_weights(anf_jax.train(config, tmp_path), trained)


@pytest.mark.parametrize("per_call", [1, 3])
def test_a_stream_resumes_at_the_right_image_and_crop(data, per_call, monkeypatch):
    monkeypatch.setattr(Feed, "steps_per_call", per_call)
    split = open_dataset(str(data), wanted=Wanted(side=8, imagenet_crops=True)).train
    feed = Feed(split, batch_size=10, parts=2, seed=0)

    def images(*position):
        return np.concatenate([batches.images for batches in feed.epoch(*position)])

    whole = images(1)
    assert whole.shape == (7, 2, 5, 8, 8, 3)
    np.testing.assert_array_equal(images(1, 2), whole[2:])
    assert not {*map(bytes, images(2).reshape(70, -1))} & {*map(bytes, whole.reshape(70, -1))}


def test_a_step_that_cannot_fit_is_refused(data, tmp_path, monkeypatch):
    monkeypatch.setattr("anf_jax.runtime.platform.memory_bytes", lambda: 200_000)
    with pytest.raises(anf_jax.InputError, match=r"Raise train\.accumulation"):
        anf_jax.train(tiny_config(data), tmp_path)
