import os
import shutil
import signal

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import anf_jax
from anf_jax.defenses.test_time import LatentMasking
from anf_jax.main import main
from anf_jax.models.torch_weights import to_state_dict
from anf_jax.runs.workdir import Workdir
from anf_jax.runtime.allocator import MemoryWatch
from anf_jax.training.checkpoints import Checkpoints
from anf_jax.training.step import Recipe
from tests.support import (
    CLASSES,
    assert_same_weights,
    coloured_images,
    flags_of,
    results,
    tiny_config,
    write_parquet_folder,
)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_leaves_results_that_load_reproduces(trained):
    stored = results(trained)
    (record,) = stored["attacks"]
    images, labels = coloured_images(21, seed=1)
    report = anf_jax.evaluate(anf_jax.load(trained), images, labels, eps=1 / 255, attacks=["fgsm"])
    assert stored["clean_accuracy"] == report.clean_accuracy > 0.5
    assert (record["attack"], record["norm"], record["eps"]) == ("fgsm", "linf", 1 / 255)
    assert (record["correct"], record["total"]) == (report.robust.sum(), 21)
    assert b"validation_accuracy" in next(trained.rglob("events.*")).read_bytes()


def test_best_is_chosen_on_held_out_images_and_never_on_the_test_set(tmp_path):
    """The held-out images have wrong labels, so training helps only the test set."""
    (images, labels), (test, answers) = coloured_images(76), coloured_images(21, seed=1)
    labels = (labels + (np.random.RandomState(0).permutation(76) < 12)) % 3
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=test, y_test=answers)
    config = tiny_config(tmp_path / "d.npz")
    config.train.epochs, config.eval.checkpoint = 6, "best,last"
    best, last = results(anf_jax.train(config, tmp_path / "run"))["clean"]
    history = Checkpoints(tmp_path / "run" / "checkpoints").history()
    chosen = max(history, key=lambda epoch: (epoch["validation_accuracy"], epoch["step"]))
    assert best["step"] == chosen["step"] < last["step"] and best["correct"] < last["correct"]


def test_a_later_evaluation_adds_records_and_loses_none(run, capsys):
    (before,) = results(run)["attacks"]
    flags = ["--mode=eval", f"--workdir={run}", "--config.eval.attacks=fgsm,pgd:steps=3,gaussian"]
    flags += ["--config.eval.eps", "1/255,0.03", "--config.eval.save_images"]
    assert main([*flags, "--config.eval.mpsnr_attack=fgsm"]) == 0
    stored = results(run)
    assert stored["attacks"][0] == before
    assert [(r["attack"], r["eps"], r.get("sigma")) for r in stored["attacks"][1:]] == [
        ("fgsm", 0.03, None),
        ("pgd:steps=3", 1 / 255, None),
        ("pgd:steps=3", 0.03, None),
        ("gaussian", 1.0, 16 / 255),
    ]
    assert stored["worst_case"][-1]["correct"] <= min(r["correct"] for r in stored["attacks"][1:4])
    assert len(list((run / "adversarial").glob("*.npz"))) == 5
    peaks = coloured_images(21, seed=1)[0].max((1, 2)).mean(1)
    assert stored["mpsnr"][0]["mpsnr_input"] == pytest.approx(1 / (1 / peaks).mean(), rel=0.01)
    assert "95% interval" in capsys.readouterr().out


def test_a_read_only_run_is_evaluated_and_left_as_it_was(run, monkeypatch, capsys):
    before = contents(run)
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not mode & os.W_OK)
    assert main(["--mode=eval", f"--workdir={run}", "--config.eval.eps=2/255"]) == 0
    assert "not saved" in capsys.readouterr().out
    assert contents(run) == before


def test_the_same_command_again_changes_nothing_even_if_the_data_moved(run, data, tmp_path):
    before = contents(run / "checkpoints"), results(run)
    anf_jax.train(tiny_config(shutil.copytree(data, tmp_path / "elsewhere")), run)
    assert (contents(run / "checkpoints"), results(run)) == before


KILLED = """
import os, signal, sys
from orbax.checkpoint.path import atomicity
from anf_jax.main import main
from anf_jax.training import loop

def die_on_call(owner, name, fatal):
    original, calls = getattr(owner, name), []
    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)
    setattr(owner, name, counted)

if sys.argv[1] == "saving":
    die_on_call(atomicity.AtomicRenameTemporaryPath, "finalize", 7)
else:
    die_on_call(loop.MemoryWatch, "after_step", 3)
main(sys.argv[2:])
"""


@pytest.mark.slow
def test_sigkill_while_saving_and_within_an_epoch_resumes_bit_identically(
    python, trained, data, tmp_path
):
    flags = [*flags_of(tiny_config(data)), f"--workdir={tmp_path}"]
    assert python("-c", KILLED, "saving", *flags, check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("checkpoints/*tmp*"))) == 1
    assert Checkpoints(tmp_path / "checkpoints").step("last") == 4

    eager = "--config.train.checkpoint_minutes=0"
    assert (
        python("-c", KILLED, "stepping", *flags, eager, check=False).returncode == -signal.SIGKILL
    )
    assert Checkpoints(tmp_path / "checkpoints").step("last") == 6

    assert main(flags) == 0
    assert_same_weights(tmp_path, trained, "last")
    assert_same_weights(tmp_path, trained, "best")


def test_sigterm_saves_the_step_that_it_interrupts(trained, data, tmp_path, monkeypatch):
    flags = [*flags_of(tiny_config(data)), f"--workdir={tmp_path}"]
    with monkeypatch.context() as patch:
        patch.setattr(MemoryWatch, "after_step", lambda _: signal.raise_signal(signal.SIGTERM))
        assert main(flags) == 143
    assert Checkpoints(tmp_path / "checkpoints").step("last") == 1
    assert main(flags) == 0
    assert_same_weights(tmp_path, trained)


@pytest.mark.slow
def test_a_run_continues_on_four_devices_and_restores_on_one(python, trained, data, tmp_path):
    flags = [*flags_of(tiny_config(data)), f"--workdir={tmp_path}"]
    python("-c", KILLED, "saving", *flags, check=False)
    command = "-m", "anf_jax.main", *flags, "--config.train.parallelism=pmap"
    assert "Resuming from step 4" in python(*command, devices=4).stdout
    images, _ = coloured_images(4)
    logits = (anf_jax.load(folder, checkpoint="last")(images) for folder in (tmp_path, trained))
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch, capsys):
    compile_step = Recipe.compile

    def poisoned(*arguments):
        step = compile_step(*arguments)

        def diverging(state, *rest):
            if state.step == 5:
                state = state.replace(variables=jax.tree.map(lambda w: w * np.inf, state.variables))
            return step(state, *rest)

        return diverging

    monkeypatch.setattr(Recipe, "compile", poisoned)
    assert main([*flags_of(tiny_config(data)), f"--workdir={tmp_path}"]) == 2
    assert "step 4 is intact" in capsys.readouterr().err
    weights = anf_jax.load(tmp_path, checkpoint="last").variables
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights))


def test_imported_weights_leave_a_workdir_that_outlives_the_file(trained, data, tmp_path, capsys):
    file, workdir = tmp_path / "model.safetensors", tmp_path / "imported"
    model = anf_jax.load(trained)
    tensors = to_state_dict(model.network, model.variables)
    save_file(tensors, file)
    flags = ["--mode=eval", *flags_of(tiny_config(data)), f"--config.model.weights={file}"]
    flags += ["--config.model.mean=0", "--config.model.std=1"]
    assert main([*flags, f"--workdir={workdir}"]) == 0
    assert results(workdir)["attacks"][0]["verdicts"] == results(trained)["attacks"][0]["verdicts"]

    save_file({name: 2 * tensor for name, tensor in tensors.items()}, file)
    assert main([*flags, f"--workdir={workdir}"]) == 2
    assert "its weights are not those of" in capsys.readouterr().err
    assert main(["--mode=eval", f"--workdir={workdir}"]) == 0


@pytest.mark.slow
def test_figures_of_deleted_weights_do_not_pass_for_new_ones(run, data):
    shutil.rmtree(run / "checkpoints")
    config = tiny_config(data)
    config.data.flip, config.eval.checkpoint = False, "best,last"
    records = results(anf_jax.train(config, run))["attacks"]
    assert len(records) == 3
    assert records[0]["weights_fingerprint"] != records[1]["weights_fingerprint"]


def damage_checkpoints(run, _):
    for file in (run / "checkpoints").glob("*/weights/**/d/*"):
        file.write_bytes(b"")


@pytest.mark.parametrize(
    ("prepare", "flags", "message"),
    [
        (None, ["--config.train.learning_rate=0.2"], "train.learning_rate was 0.1 and is now 0.2"),
        (None, ["--mode=eval", "--config.model.first_layer.pool=5"], "pool was 3 and is now 5"),
        (
            lambda run, other: write_parquet_folder(other, seed=1),
            ["--config.data.source={}"],
            "other training images",
        ),
        (
            lambda run, other: write_parquet_folder(other, names=("red", *CLASSES[1:])),
            ["--mode=eval", "--config.data.source={}"],
            "the class 'red', which is not among",
        ),
        (lambda run, _: (run / "config.json").write_text("{"), [], "config.json is damaged"),
        (lambda run, _: (run / "results.json").write_text('{"format_version": 9}'), [], "Upgrade"),
        (lambda run, _: (run / "progress.sqlite").write_text("junk" * 99), [], "delete it"),
        (damage_checkpoints, ["--mode=eval"], "If it is damaged"),
    ],
)
def test_a_conflict_is_refused_and_loses_nothing(run, tmp_path, capsys, prepare, flags, message):
    if prepare:
        prepare(run, tmp_path / "other")
    before = contents(run)
    assert main([f"--workdir={run}", *(flag.format(tmp_path / "other") for flag in flags)]) == 2
    assert message in capsys.readouterr().err
    assert contents(run) == before


def test_a_second_writer_is_refused(run, python):
    with Workdir(run).writing():
        done = python("-m", "anf_jax.main", f"--workdir={run}", check=False)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Another process is writing")


@pytest.mark.slow
def test_a_defended_run_reports_blind_and_oracle_figures_apart(data, tmp_path, capsys):
    config = tiny_config(data, anf_jax.load_config("resnet18_lm_cca"))
    config.train.epochs = 1
    config.eval.update(attacks="fgsm,paper-pgd20", checkpoint="last")
    anf_jax.configure_process()
    stored = results(anf_jax.train(config, tmp_path))
    assert [(r["attack"], bool(r["caveat"])) for r in stored["attacks"]] == [
        ("fgsm", False),
        ("paper-pgd20", True),
    ]
    (oracle,) = stored["oracles"]
    assert oracle["defense"] == {"name": "oracle-lm", "k": 2}
    images, labels = coloured_images(21, seed=1)
    bare = anf_jax.load(tmp_path, defense="none")
    assert oracle["clean_without_attack"]["correct"] == (bare(images).argmax(1) == labels).sum()
    printed = capsys.readouterr().out
    assert all(label in printed for label in ("blind attacker", "oracle", "validation_robust"))
    assert isinstance(anf_jax.load(tmp_path), LatentMasking)
    with pytest.raises(anf_jax.InputError, match="not a classifier"):
        anf_jax.load(tmp_path, defense="oracle-lm")
