import csv
import json
import re
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

import anf_jax
from anf_jax.config.files import settings_of
from anf_jax.config.tables import Row, shipped_tables
from anf_jax.experiments.job import Budget, TableJob
from anf_jax.main import main
from anf_jax.reporting.papers import find_claim
from anf_jax.runs.assembly import checked
from tests.support import (
    coloured_images,
    encode,
    flags_of,
    miniature_flags,
    results,
    tiny_config,
    write_parquet,
    write_parquet_folder,
)

CIFAR10 = ("airplane", *"12345678", "truck")
IMAGENETS = ("tiny-imagenet-200", "imagenet2012")


def cells(file):
    return list(csv.reader(file.read_text().splitlines()))


def test_there_is_a_well_formed_table_for_each_of_the_papers():
    tables = shipped_tables()
    wanted = [f"anf{n}" for n in range(1, 12)] + [f"masking{n}" for n in range(1, 16)]
    assert sorted(tables) == sorted([*wanted, "equal_time"])
    for table in tables.values():
        for row in table.rows:
            assert len(row.paper) == len(table.columns) * bool(table.source), (
                table.name,
                row.label,
            )
            checked(row.settings())


@pytest.mark.parametrize(
    ("name", "defense", "clean"),
    [
        ("resnet20_anf", "none", 83.09),
        ("resnet20_anf_best", "none", 83.09),
        ("resnet20_baseline", "none", 91.26),
        ("vgg16_anf:anf1", "none", 80.66),
        ("resnet18_sat", "none", 84.68),
        ("resnet18_lm_cca", "lm-cca", 82.15),
        ("resnet18_lm_cca", "oracle-lm", 89.45),
        ("resnet18_lc_cca", "lc-cca", 82.0),
        ("resnet18_lc_cca_star", "lc-cca", 89.85),
        ("resnet18_lc_cca_star_delta", "lc-cca", 88.51),
        ("resnet18_lc_oracle", "oracle-lc", 90.48),
    ],
)
def test_a_papers_figure_stands_only_beside_its_own_experiment(name, defense, clean):
    config = anf_jax.load_config(name)
    assert find_claim(settings_of(config), CIFAR10, defense, "last").figures["clean", 0] == clean
    assert find_claim(settings_of(config), tuple("0123456789"), defense, "last") is None
    config.model.first_layer.kernel = 11
    assert find_claim(settings_of(config), CIFAR10, defense, "last") is None


def make_in_miniature(paper, tmp_path):
    """A paper's tables share models, so they share a test."""
    flags = miniature_flags(write_parquet_folder(tmp_path / "data", side=16))
    flags += [f"--workdir={tmp_path}", "--fast"]
    tables = shipped_tables()
    assert all(re.match("anf|equal|masking", name) for name in tables)
    for name in filter(re.compile(paper).match, tables):
        assert main(["--mode=table", f"--table={name}", *flags]) == 0
        _, *rows = cells(tmp_path / f"{name}.csv")
        assert len(rows) == len(tables[name].rows), name
        assert all(row[1][0].isdigit() and "not run" not in row for row in rows), name
        assert "train.batch\\_size=8" in (tmp_path / f"{name}.md").read_text()


@pytest.mark.slow
def test_every_anf_table_runs_in_miniature(tmp_path):
    make_in_miniature("anf|equal", tmp_path)


def test_tables_share_their_models_and_say_what_was_not_run(data, tmp_path, capsys):
    plans = []
    for name in ("anf5", "anf8", "anf2"):
        flags = [f"--table={name}", f"--workdir={tmp_path}", f"--data=cifar10={data}", "--plan"]
        flags += [f"--data={other}={tmp_path / 'absent'}" for other in IMAGENETS]
        assert main(["--mode=table", *flags, "--config.data.image_size=16"]) == 0
        printed = capsys.readouterr().out
        assert max(map(len, printed.partition("The table is in")[0].splitlines())) <= 100
        plans.append(printed.split("\n\n")[0].split("\nNot run")[0].splitlines()[2:])
    models = [[line.split()[0] for line in plan] for plan in plans]
    assert models[0] == models[1] and len(set(models[0])) == 7
    assert all("200 epochs, 5 numbers" in line for line in plans[0])
    assert all("no data" in line for line in plans[2])
    assert cells(tmp_path / "anf8.csv")[3][:3] == ["F 256, K 15, M 5", "not run", "55.23"]


@pytest.mark.slow
def test_a_sweep_takes_seeds_and_jobs_and_skips_finished_work(data, trained, tmp_path, monkeypatch):
    flags = ["--mode=sweep", *flags_of(tiny_config(data)), f"--workdir={tmp_path}"]
    flags += ["--vary=eval.eps=1/255,0.1", "--config.eval.split=test"]
    assert main([*flags, "--seeds=0,1", "--job=1"]) == main([*flags, "--seeds=0,1", "--plan"]) == 0
    assert cells(tmp_path / "sweep.csv")[1][1] == "run for 1 of 2 seeds"
    assert main([*flags, "--seeds=0,1"]) == 0
    assert " ± " in cells(tmp_path / "sweep.csv")[2][2]
    assert len(list(tmp_path.glob("models/*"))) == 2

    monkeypatch.setattr("anf_jax.experiments.cells.train", None)
    monkeypatch.setattr("anf_jax.experiments.cells.evaluate_run", None)
    assert main(flags) == 0
    (record,) = json.loads((trained / "results.json").read_text())["attacks"]
    header, first, _ = cells(tmp_path / "sweep.csv")
    assert header == ["Model", "clean", "fgsm"]
    assert first[2].startswith(f"{100 * record['accuracy']:.1f} (")


@pytest.mark.parametrize(
    ("rows", "numbers"),
    [(["2", "10"], [2, 10]), (["VGG", "1"], [1, 7, 8]), (["cifar100"], [3, 4, 5, 6])],
)
def test_rows_are_selected_by_number_label_or_data_set(rows, numbers, tmp_path):
    spec, absent = shipped_tables()["anf1"], str(tmp_path / "absent")
    budget = Budget(data={"cifar10": absent, "cifar100": absent}, rows=rows)
    job = TableJob(spec, tmp_path, budget)
    assert [line[1] for line in job.plan().rows] == list(map(str, numbers))
    chosen, table = [spec.rows[number - 1] for number in numbers], job.write()
    assert [(line[0], float(line[2])) for line in table.rows] == [
        (r.label, r.paper[0]) for r in chosen
    ]
    assert f"Rows shown: {str(numbers)[1:-1]} of 10." in table.notes


@pytest.mark.parametrize("wrong", ["0", "11", "mnist"])
def test_a_selection_of_no_row_lists_the_rows(wrong, tmp_path):
    budget = Budget(download=False, rows=["1", wrong])
    with pytest.raises(anf_jax.InputError, match=r"8\. VGG-16, CIFAR-10, ANF \(cifar10\)"):
        TableJob(shipped_tables()["anf1"], tmp_path, budget)


def test_a_plan_downloads_nothing(tmp_path, monkeypatch, capsys):
    asked = []

    def archive(name, folder, download):
        asked.append(download)
        raise anf_jax.InputError(f"{name} is not downloaded yet.")

    monkeypatch.setattr("anf_jax.data.sources.official_archive", archive)
    flags = ["--table=anf10", f"--workdir={tmp_path}", f"--config.data.tfds_dir={tmp_path}"]
    assert main(["--mode=table", *flags, "--plan"]) == 0
    assert asked == [False] and "no data" in capsys.readouterr().out


@pytest.fixture
def sweep(data, tmp_path):
    """Runs a sweep of the tiny config, and gives the workdirs that it has by then."""

    def run(*flags):
        start = ["--mode=sweep", *flags_of(tiny_config(data)), f"--workdir={tmp_path}"]
        assert main([*start, *flags]) == 0
        return list(tmp_path.glob("models/*"))

    return run


def test_a_sweep_finds_a_model_by_content_and_gives_each_row_its_attack(
    sweep, data, trained, tmp_path
):
    model = shutil.copytree(trained, tmp_path / "models" / "any name")
    moved = f"--config.data.source={shutil.copytree(data, tmp_path / 'moved')}"
    varied = "--vary=eval.attacks=fgsm,gaussian", "--vary=attacks=pgd:steps=2"
    assert sweep(moved, *varied, "--config.eval.eps=0.03") == [model]
    held_out = {r["attack"]: r for r in results(model)["attacks"] if r["split"] == "validation"}
    assert list(held_out) == ["fgsm", "gaussian", "pgd:steps=2"]
    assert len({record["accuracy"] for record in held_out.values()}) > 1
    assert [(row[0], row[2].split()[0]) for row in cells(tmp_path / "sweep.csv")[1:]] == [
        (f"attacks {name}", f"{100 * record['accuracy']:.1f}") for name, record in held_out.items()
    ]
    assert "12 validation images" in (tmp_path / "sweep.md").read_text()


def test_a_sweep_trains_again_when_its_labels_or_its_data_change(sweep, data, tmp_path):
    own = shutil.copytree(data, tmp_path / "own")
    flags = "--config.data.source=mine", "--vary=epochs=1"
    assert (
        len(sweep(*flags, f"--data=mine={own}")) == len(sweep(*flags, f"--data=mine={data}")) == 1
    )
    images, labels = coloured_images(76)
    write_parquet(own / "train-00000-of-00001.parquet", map(encode, images), (labels + 1) % 3)
    assert len(sweep(*flags, f"--data=mine={own}")) == 2
    other = write_parquet_folder(tmp_path / "other", seed=1)
    assert len(sweep(*flags, f"--data=mine={other}")) == 3


@pytest.mark.slow
def test_a_sweep_trains_again_when_its_weights_file_is_replaced(sweep, trained, tmp_path):
    tensors = load_file(anf_jax.export(trained, file := tmp_path / "start.safetensors"))
    flags = [f"--config.model.weights={file}", "--config.model.mean=0", "--config.model.std=1"]
    for shift, models in [(0, 1), (0, 1), (1, 2)]:
        save_file(tensors | {"fc.bias": tensors["fc.bias"] + shift}, file)
        assert len(sweep(*flags, "--vary=epochs=1")) == models


@pytest.mark.slow
def test_every_masking_table_runs_in_miniature(tmp_path, monkeypatch):
    """Apart from the other paper's test, so that another worker can take it."""
    as_written = Row.settings

    def with_one_gamma_and_k(row, changes):
        """Most rows differ in nothing else, and each value would be compiled anew."""
        settings = as_written(row, changes)
        train = replace(settings.train, label_smoothing=0.1)
        return replace(settings, train=train, masking=replace(settings.masking, k=3))

    monkeypatch.setattr(Row, "settings", with_one_gamma_and_k)
    make_in_miniature("masking", tmp_path)
