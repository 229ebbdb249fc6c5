import json
import shlex
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

import anf_jax
from anf_jax.main import main
from anf_jax.reporting.figures.catalogue import KINDS
from anf_jax.reporting.page import write_report
from anf_jax.reporting.papers import Claim
from tests.reporting.made_up import attacked, clean, run_of
from tests.support import tiny_config, write_parquet_folder

NAMES = ("<script>", "a_b&c%", "=1+1")
SMALL = {
    "samples": 8,
    "surface_points": 3,
    "surface_samples": 8,
    "deepview_grid": 8,
    "sigmas": "0.1",
}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def opened(folder):
    """The page with every fold open. It must fit, and neither run nor fetch anything."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH, so the page was not opened")
    address = (folder / "index.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, requests = browser.new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        # On a phone, a table or a plot may scroll within its own box.
        for width, boxes in [(360, "html"), (1300, "html, .wide")]:
            page.set_viewport_size({"width": width, "height": 800})
            cut_off = "boxes => boxes.filter(x => x.scrollWidth > x.clientWidth).length"
            assert page.locator(boxes).evaluate_all(cut_off) == 0
        assert page.locator("script").count() == 0
        yield page
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_nothing_is_cut_off_on_a_crowded_page(tmp_path):
    claim = Claim("Someone", {("pgd", n / 255): 50.0 for n in range(12)})
    records = [attacked(12 - n, eps=n / 255) for n in range(1, 12)]
    names = (f"hf://owner/{'a_long_name_' * 6}{name}" for name in NAMES)
    runs = [run_of(name, clean(), *records, claim=lambda *_: claim) for name in names]
    write_report(runs, tmp_path, [f"Left out {'folder' * 40}."])
    with opened(tmp_path) as page:
        assert page.locator("h1").inner_text() == "Robustness of 3 models on pets"


@pytest.mark.slow
def test_analyses_are_kept_and_their_page_is_safe_and_self_contained(tmp_path, monkeypatch):
    config = tiny_config(write_parquet_folder(tmp_path / "data", names=NAMES, tested=33))
    # UMAP is slow uncompiled, and has a test of its own.
    monkeypatch.setattr(
        "anf_jax.analysis.decision_regions._embed", lambda distances: distances[:, :2]
    )
    config.analysis.update(SMALL, attack="fgsm", eps="0.1")
    run = anf_jax.train(config, tmp_path / "runs" / NAMES[0])
    assert "Training</summary>" in (run / "report" / "index.html").read_text()
    anf_jax.analyze(config, run)
    drawn = {path.name for path in (run / "report" / "figures").iterdir()}
    assert drawn == {f"{kind.draw.__name__}.{form}" for kind in KINDS for form in ("png", "pdf")}

    monkeypatch.setattr("anf_jax.analysis.study.Study.evaluator", None)
    anf_jax.analyze(config, run)
    for name in NAMES[1:]:
        shutil.copytree(run, run.parent / name, ignore=shutil.ignore_patterns("analysis", "report"))
    assert main(["--mode=report", f"--workdir={run.parent}"]) == 0
    assert "\r\n'=1+1,best,clean," in (run.parent / "report" / "records.csv").read_bytes().decode()

    with opened(run.parent / "report") as page:
        assert page.evaluate("[...document.images].filter(x => x.naturalWidth).length") >= len(
            KINDS
        )
        assert {f"ResNet-8 ({name})" for name in NAMES} <= set(page.locator("td").all_inner_texts())
        commands = page.locator("pre").first.inner_text().splitlines()

    (tmp_path / "again").mkdir()
    monkeypatch.chdir(tmp_path / "again")
    for command in commands:
        assert main([*shlex.split(command)[1:], "--config.analysis.after_training="]) == 0
    records = (
        json.loads((folder / "results.json").read_text())["attacks"]
        for folder in (run, tmp_path / "again" / "runs" / NAMES[0])
    )
    assert len({(record["weights_fingerprint"], record["verdicts"]) for (record,) in records}) == 1


def reported(folder):
    """The names of the runs that have results on the page, and the page."""
    page = anf_jax.report(folder)
    lines = (page.parent / "records.csv").read_text().splitlines()[1:]
    return {line.partition(",")[0] for line in lines}, page.read_text()


def test_links_are_followed_and_a_damaged_run_is_named(trained, tmp_path):
    (tmp_path / "linked").symlink_to(trained)
    (tmp_path / "loop").symlink_to(tmp_path)
    (shutil.copytree(trained, tmp_path / "torn") / "results.json").write_text("{")
    foreign = shutil.copytree(trained, tmp_path / "foreign", ignore=lambda *_: ["checkpoints"])
    (foreign / "config.json").write_text("{")
    names, page = reported(tmp_path)
    assert names == {"linked"}
    assert "Left out torn: " in page and "Left out foreign: " in page


@pytest.mark.slow
def test_results_of_replaced_weights_leave_the_page_and_only_our_files_go(run, data, tmp_path):
    mine = run / "report" / "tables" / "accuracy_notes.md"
    mine.write_text("mine")
    assert (mine.parent / "accuracy_1.tex").exists()
    config = tiny_config(data)
    config.seed = 1
    other = anf_jax.train(config, tmp_path / "other")
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(other / "checkpoints", run / "checkpoints")
    names, page = reported(run)
    assert not names and "Nothing has been evaluated yet." in page
    assert list(mine.parent.iterdir()) == [mine]
    assert json.loads((run / "results.json").read_text())["attacks"]


def test_a_folder_without_runs_is_refused(tmp_path, capsys):
    assert main(["--mode=report", f"--workdir={tmp_path}"]) == 2
    assert "no run in or below" in capsys.readouterr().err
