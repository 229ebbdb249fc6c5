import inspect
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import anf_jax
from anf_jax.config.flags import parse_flags
from anf_jax.main import main
from tests.support import ROOT, coloured_images, results

ORACLE_CLEAN = ("clean_as_published", "clean_without_attack")
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.slow
def test_the_examples_on_your_own_model_run(torch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples(DOCS / "your-model.md"), {"__name__": __name__})
    assert capsys.readouterr().out.count("of 40 robust") == 7


@pytest.mark.slow
@pytest.mark.page
def test_the_tutorial_ends_with_a_page_a_table_and_predictions(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / "tutorial.md").read_text().replace("\\\n", "")
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if block.startswith("# mine.py"):
            Path("mine.py").write_text(block)
        elif language == "python":
            exec(block, {})
        elif block.startswith("anf-jax"):
            assert main(shlex.split(block)[1:]) == 0
    assert all(
        results(Path("runs", name))["clean_accuracy"] > 0.8 for name in ("anf", "tuned", "mine")
    )
    assert Path(re.findall(r"input\{(.*)\}", text)[0]).read_text().count("--") == 3 * 4
    assert Path("predictions.csv").read_text().count(".png,3,") > 8


def test_the_api_page_is_current_and_every_function_has_arguments_and_an_example():
    assert (DOCS / "api.md").read_text() == runpy.run_path(str(DOCS / "make_api.py"))["page"]()
    for item in (getattr(anf_jax, name) for name in anf_jax.__all__):
        if inspect.isfunction(item):
            words = re.findall(r"\w+", item.__doc__.partition("Args:")[2])
            assert "Example:" in item.__doc__ and set(inspect.signature(item).parameters) <= set(
                words
            )


def test_the_examples_in_the_readme_and_on_configs_and_runs_run(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/resnet20_anf")
    images, labels = coloured_images(2)
    exec(
        examples(ROOT / "README.md").replace('"fast"', '"fgsm"'),
        {"model": anf_jax.load(run), "images": images, "labels": labels},
    )
    assert f"of {len(labels)} robust" in capsys.readouterr().out
    Path("mine.py").write_text(examples(DOCS / "configuration.md"))
    assert anf_jax.load_config("mine.py").model.first_layer.pool_stride == 2
    pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")
    anf_jax.export(run, "model.safetensors")
    exec(examples(DOCS / "runs.md"), names := {})
    assert names["module"].fc.out_features == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_name_real_flags_and_configs(page):
    text = re.sub(r"launch/table\.sh ", "anf-jax --mode=table --table=", page.read_text())
    for words in re.findall(
        r"(?:anf-jax|launch/(?!benchmark)\w+\.sh) (--(?!fields|version).*)",
        text.replace("\\\n", ""),
    ):
        flags, _ = parse_flags(shlex.split(words.partition("`")[0], comments=True))
        config = str(ROOT / flags.config) if "/" in flags.config else flags.config
        assert config in ("", "mine.py", "...") or anf_jax.load_config(config)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def figures_in(text):
    return set(re.findall(r"[\d.]+ \([\d.]+ to [\d.]+\)", text))


def test_measured_rows_match_the_results_files_that_they_link():
    manual = "\n".join(page.read_text() for page in PAGES)
    rows = re.findall(r"^\|.*?\]\((?:docs/)?(results/.*?)\)(.*)", manual, re.MULTILINE)
    assert {DOCS / file for file, _ in rows} == set((DOCS / "results").rglob("*.json"))
    for file, cells in rows:
        stored = json.loads((DOCS / file).read_text())
        records = [*stored["clean"], *stored["attacks"], *stored["oracles"]]
        records += [oracle[field] for oracle in stored["oracles"] for field in ORACLE_CLEAN]
        numbers = ((r["accuracy"], *r["interval"]) for r in records)
        texts = {"{:.1f} ({:.1f} to {:.1f})".format(*(100 * x for x in three)) for three in numbers}
        assert figures_in(cells) and figures_in(cells) <= texts, file
