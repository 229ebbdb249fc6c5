import csv
import io
import re
import shutil
import subprocess

import pytest

from anf_jax.config.tables import shipped_tables
from anf_jax.evaluation.records import Defense
from anf_jax.evaluation.report import Caveat, Check, StageResult
from anf_jax.reporting.papers import Claim
from anf_jax.reporting.summary import summary
from anf_jax.reporting.tables import Table
from tests.reporting.made_up import attacked, clean, run_of, tables

LONG_NAME = "hf://timm/" + "WideMamba_large_patch14_clip_336.laion2b_ft_in12k_in1k" * 2


def wide_tables():
    """Every shipped table with its longest cells, and those of a crowded page."""
    for spec in shipped_tables().values():
        settings = [row.settings() for row in spec.rows]
        titles = [column.title(settings) for column in spec.columns]
        header = ["Model", *(text for title in titles for text in (title, f"Paper: {title}"))]
        for cell in ("100.0 (100.0 to 100.0) blind attacker", "55.5 ± 10.0", "not run"):
            rows = [[row.label, *[cell, "100.00"] * len(titles)] for row in spec.rows]
            yield Table(spec.title, header, rows, [f"Changed: data.source={'/long_path' * 20}."])
    records = [
        attacked(9, name, n / 255) for name in ("fgsm", "apgd:steps=500") for n in range(1, 9)
    ]
    runs = (run_of(f"{LONG_NAME} <{n}> & 50%_$", clean(), *records) for n in range(3))
    yield from tables(*runs)[0].values()


def test_names_stay_text_in_every_format():
    table = Table(
        "t", ["Run", "x"], [["<script>", "-1.5"], ["a_b&c%", "a|b\nc"], ["=1+1", "\\input{x}"]]
    )
    assert list(csv.reader(io.StringIO(table.csv())))[1::2] == [
        ["<script>", "-1.5"],
        ["'=1+1", "\\input{x}"],
    ]
    assert "| \\<script\\> | -1.5 |\n| a\\_b\\&c% | a\\|b c |" in table.markdown()
    for line in (
        r"\textless{}script\textgreater{} & -1.5",
        r"a\_b\&c\% &",
        r"=1+1 & \textbackslash{}input\{x\}",
    ):
        assert line in table.latex("t")


def test_terminal_tables_fit_100_columns_and_lose_no_number():
    for table in wide_tables():
        text = table.text()
        assert max(map(len, text.splitlines())) <= 100, text
        assert text.count("100.00") == sum(row.count("100.00") for row in table.rows)


def test_the_summary_fits_100_columns():
    stages = tuple(StageResult(f"{n}, straight-through", {}, *[0] * 8) for n in ("apgd-t", "fab-t"))
    doubts = {"checks": (Check("long", "word " * 60),), "caveat": Caveat.BLIND, "stages": stages}
    attack = attacked(9, "apgd:steps=500:restarts=5:eot=20", 1 / 7, defense=Defense("a"), **doubts)
    text = summary(LONG_NAME, [clean(), attack], Claim("Someone", {("clean", 0.0): 80.0}))
    assert max(map(len, text.splitlines())) <= 100
    assert re.search(r"45\.00%.*blind attacker", text) and "80.00%" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
@pytest.mark.parametrize("size", [10, 11, 12])
def test_latex_compiles_and_fits_an_article(size, tmp_path):
    body = [table.latex(f"t_{n}") + r"\clearpage" for n, table in enumerate(wide_tables())]
    start = rf"\documentclass[{size}pt]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text("\n".join([start, *body, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall(r"(?:Overfull|Float too large).*", done.stdout)
    assert (tmp_path / "paper.aux").read_text().count(r"\newlabel{tab:") == len(body)
