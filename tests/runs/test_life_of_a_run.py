"""Runs of other models, longer and fine-tuned runs, predictions, and parts from outside."""

import csv
import json
import pickle
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import anf_jax
from anf_jax.main import main
from anf_jax.registry import ADDED
from anf_jax.training.checkpoints import Checkpoints
from tests.data import layouts
from tests.support import CLASSES, ROOT, coloured_images, encode, flags_of, results, tiny_config

BRIGHTEST_CHANNEL = """
import anf_jax

def make_model():
    return lambda x: 100 * x.mean((1, 2))

def in_parts():
    return anf_jax.FeatureModel(lambda x: x.mean((1, 2)), lambda z: 100 * z)
"""


@pytest.mark.page
def test_a_model_in_a_file_gets_a_run_that_never_runs_code_by_itself(data, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(BRIGHTEST_CHANNEL)
    run = tmp_path / "runs" / "mine"
    fields = [
        f"--config.data.source={data}",
        "--config.eval.attacks=fgsm",
        "--config.eval.eps=20/255",
    ]
    assert main(["--mode=eval", f"--model={file}:make_model", f"--workdir={run}", *fields]) == 0
    means = coloured_images(21, seed=1)[0].mean((1, 2))
    leads = np.diff(np.sort(means)[:, 1:])[:, 0]
    (record,) = results(run)["attacks"]
    assert results(run)["clean_accuracy"] == 1 and 0 < record["correct"] < 21
    assert abs(record["correct"] - (leads > 40).sum()) <= 3  # Some pixels are clipped at 0.
    assert "Read parquet" in capsys.readouterr().out
    assert "mine.py" in (run / "report" / "index.html").read_text()

    assert main(["--mode=eval", f"--workdir={run}"]) == 2
    assert "never runs code" in capsys.readouterr().err
    figures = "--config.analysis.figures=radius,filters"
    assert main(["--mode=analyze", f"--model={file}:make_model", f"--workdir={run}", figures]) == 0
    assert "Left out filters" in capsys.readouterr().out and list(run.glob("analysis/radius_*"))

    run = tmp_path / "runs" / "parts"
    fields += ["--config.eval.defense=none,lc-cca", "--config.masking.cca_steps=1"]
    assert main(["--mode=eval", f"--model={file}:in_parts", f"--workdir={run}", *fields]) == 0
    assert results(run)["attacks"][0]["verdicts"] == record["verdicts"]
    assert len(results(run)["mpsnr"]) == 2


@pytest.mark.page
def test_evaluate_leaves_a_run_and_resumes_it(tmp_path, monkeypatch):
    def model(x):
        return 100 * x.mean((1, 2))

    options = {"eps": 20 / 255, "attacks": "fast", "workdir": tmp_path}
    report = anf_jax.evaluate(model, *coloured_images(21), **options)
    found = anf_jax.minimal_radii(model, *coloured_images(21), workdir=tmp_path)
    stored = results(tmp_path)
    assert (
        stored["attacks"][0]["accuracy"]
        == report.robust_accuracy
        == found.robust_accuracy(20 / 255)
    )
    assert stored["clean_accuracy"] == 1 and stored["minimal_radii"][0]["median"] == found.median
    assert f"{report.robust_accuracy:.1%}" in (tmp_path / "report" / "index.html").read_text()
    monkeypatch.setattr("anf_jax.evaluation.engine.engine.Engine.attack", None)
    anf_jax.evaluate(model, *coloured_images(21), **options)


@pytest.mark.slow
def test_the_usual_requests_from_the_command(run, tmp_path):
    def evaluate(*fields):
        assert main(["--mode=eval", f"--workdir={run}", *(f"--config.{f}" for f in fields)]) == 0
        return results(run)

    stored = evaluate("eval.eps=0.1,l2:0.5", "eval.save_pngs", "eval.samples=8")
    assert [record["norm"] for record in stored["attacks"][1:]] == ["linf", "l2"]
    assert list(run.glob("adversarial/fgsm_linf*/*.png"))
    assert evaluate("eval.towards=vert")["attacks"][-1]["towards"] == 1
    assert main(["--mode=export", f"--workdir={run}", f"--output={tmp_path / 'entry.json'}"]) == 2
    stored = evaluate("eval.attacks=autoattack", "eval.eps=0.5", "eval.samples=2")
    entry = json.loads(anf_jax.export(run, tmp_path / "entry.json").read_text())
    assert (entry["autoattack_acc"], entry["eps"]) == ("0.00", "0.5")

    shutil.copytree(run, tmp_path / "copy")
    assert main(["--mode=transfer", f"--workdir={tmp_path}", "--config.eval.attacks=fgsm"]) == 0
    _, *rows = csv.reader((tmp_path / "report" / "transfer.csv").read_text().splitlines())
    assert {cell for row in rows for cell in row[1:]} == {
        f"{100 * stored['attacks'][0]['accuracy']:.1f}"
    }


@pytest.mark.slow
def test_a_finished_run_trains_on(run):
    assert main([f"--workdir={run}", "--config.train.epochs=4"]) == 0
    assert [epoch["step"] for epoch in Checkpoints(run / "checkpoints").history()] == [4, 8, 12, 16]
    assert main([f"--workdir={run}", "--config.train.epochs=2"]) == 2


@pytest.mark.slow
def test_fine_tuning_renews_only_what_does_not_fit(trained, tmp_path, capsys):
    images, labels = coloured_images(120)
    folder = layouts.class_folders(
        tmp_path / "two", {"": (images[labels < 2], labels[labels < 2])}, "ab"
    )
    config = tiny_config(folder)
    config.model.update(weights=str(trained), width=None, first_layer={"kernel": 5})
    config.train.update(epochs=1, learning_rate=1e-12)
    assert main([*flags_of(config), f"--workdir={tmp_path / 'run'}"]) == 0
    (new,) = re.findall(r"These tensors are new.*: (.*)\.", capsys.readouterr().out)
    assert {name.split(".")[0] for name in new.split(", ")} == {"conv1", "bn1", "fc"}
    before, after = (anf_jax.load(run) for run in (trained, tmp_path / "run"))
    assert after.class_names == ("a", "b")
    bodies = (model.variables["params"]["body"] for model in (before, after))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *bodies)


def test_predictions_name_the_class_of_files_of_any_size(trained, tmp_path):
    images, labels = coloured_images(6, seed=1)
    for number, image in enumerate(images):
        (tmp_path / f"={number}.PNG").write_bytes(encode(image.repeat(3, 0).repeat(3, 1)))
    (tmp_path / "notes.txt").touch()
    output = tmp_path / "out" / "predictions.csv"
    assert (
        main(
            ["--mode=predict", f"--workdir={trained}", f"--input={tmp_path}", f"--output={output}"]
        )
        == 0
    )
    rows = list(csv.DictReader(output.read_text("utf-8").splitlines()))
    model = anf_jax.load(trained)
    shares = jax.nn.softmax(model(model.preprocess(sorted(tmp_path.glob("*.PNG")))))
    assert [row["class"] for row in rows] == [CLASSES[n] for n in shares.argmax(1)]
    np.testing.assert_allclose([float(row["confidence"]) for row in rows], shares.max(1), atol=1e-4)
    assert (shares.argmax(1) == labels).mean() > 0.5


def test_bare_weights_need_their_normalisation_and_a_pickle_runs_no_code(
    trained, data, tmp_path, torch, capsys
):
    tensors = load_file(anf_jax.export(trained, tmp_path / "ours.safetensors"))
    torch.save(
        {"state_dict": {k: torch.tensor(t) for k, t in tensors.items()}}, tmp_path / "plain.pt"
    )
    (tmp_path / "code.pt").write_bytes(pickle.dumps(shutil.rmtree, 2))
    (tmp_path / "timm").mkdir()
    save_file(tensors, tmp_path / "timm" / "model.safetensors")
    (tmp_path / "timm" / "config.json").write_text(
        '{"architecture": "resnetblur50", "pretrained_cfg": {}}'
    )

    def evaluate(file, *flags):
        flags += f"--config.model.weights={tmp_path / file}", f"--workdir={tmp_path / 'run'}"
        return main(["--mode=eval", *flags_of(tiny_config(data)), *flags]), capsys.readouterr().err

    stated = "--config.model.mean=0", "--config.model.std=1"
    assert "how its input was normalised" in evaluate("plain.pt")[1]
    assert "asks to run code" in evaluate("code.pt", *stated)[1]
    assert "none of our backbones equals" in evaluate("timm/model.safetensors", *stated)[1]
    assert evaluate("plain.pt", *stated)[0] == 0
    assert results(tmp_path / "run")["clean_accuracy"] == results(trained)["clean_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def test_a_hub_model_gets_its_own_librarys_predictions(name, reference, torch, tmp_path):
    timm, transformers = map(pytest.importorskip, ("timm", "transformers"))
    folder = reference / "data" / "imagenet_samples"
    flags = [f"--model=hf://{name}", f"--workdir={tmp_path}", f"--config.data.source={folder}"]
    assert (
        main(["--mode=eval", *flags, "--config.eval.attacks=fgsm", "--config.eval.samples=4"]) == 0
    )
    assert results(tmp_path)["attacks"][0]["accuracy"] < results(tmp_path)["clean_accuracy"]

    picture, ours = Image.open(min(folder.iterdir())).convert("RGB"), anf_jax.load(tmp_path)
    if name.startswith("timm"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        expected = model(transform(picture)[None])
    else:
        inputs = transformers.AutoImageProcessor.from_pretrained(name)(picture, return_tensors="pt")
        expected = transformers.AutoModelForImageClassification.from_pretrained(name)(
            **inputs
        ).logits
    np.testing.assert_allclose(ours(ours.preprocess(picture)), expected.detach(), atol=0.05)
    assert ours.class_names[0].startswith("tench")


@pytest.mark.slow
def test_the_manuals_own_parts_run_from_a_config_file(data, tmp_path, capsys, monkeypatch):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL
    )
    (file := tmp_path / "mine.py").write_text("\n".join(blocks))
    flags = [f"--config={file}", f"--workdir={tmp_path / 'run'}"]
    fields = {
        "data.source": data,
        "train.epochs": 2,
        "train.batch_size": 16,
        "train.attack_steps": 1,
    }
    fields |= {"eval.samples": 4, "eval.attacks": "guessing,adaptive-fast", "eval.eps": 0.2}
    flags += [f"--config.{name}={value}" for name, value in fields.items()]
    try:
        assert main([*flags, "--config.analysis.after_training="]) == 0
        guessing, adaptive = results(tmp_path / "run")["attacks"]
        assert adaptive["defense"]["name"] == "squeeze" and adaptive["correct"] < 4
        assert "bpda-ce" in [stage["name"] for stage in adaptive["stages"]]
        assert guessing["stages"][0]["backward"] == 0

        file.write_text(file.read_text().replace("5.0 *", "6.0 *"))
        assert main(flags) == 2
        assert "other added code" in capsys.readouterr().err
    finally:
        ADDED.clear()
    assert main(["--mode=eval", f"--workdir={tmp_path / 'run'}"]) == 2
    assert f"Pass --config={file}" in capsys.readouterr().err


@pytest.mark.slow
def test_a_dark_file_keeps_the_scale_that_the_run_was_trained_on(tmp_path):
    for number, image in enumerate(coloured_images(20)[0]):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0].astype(np.uint16) * 16).save(folder / f"{number}.png")
    config = tiny_config(tmp_path / "scans")
    config.data.validation_samples, config.train.batch_size, config.train.epochs = 0, 8, 1
    run = anf_jax.train(config, tmp_path / "run")
    Image.fromarray(np.full((16, 16), 819, np.uint16)).save(dark := tmp_path / "dark.png")
    for model in map(anf_jax.load, (run, anf_jax.export(run))):
        assert (model.preprocess([dark]) == 51).all()  # A fifth of 12 bits, not four fifths of 10.
        assert model.framing.scaled_for([str(dark)]).white == 4095


@pytest.mark.page
def test_the_page_follows_a_later_evaluation(run):
    assert main(["--mode=eval", f"--workdir={run}", "--config.eval.attacks=pgd:steps=7"]) == 0
    assert "pgd:steps=7" in (run / "report" / "index.html").read_text()
