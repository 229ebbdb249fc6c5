"""Every shipped model gives the verdicts that its results file publishes."""

import json

import numpy as np
import pytest

import anf_jax
from anf_jax.evaluation.records import as_mask
from anf_jax.models.weights import pretrained_names
from benchmarks.reference import Reference
from tests.support import ROOT

IMAGES = 48


def test_the_three_promised_models_ship_within_their_size():
    assert {"resnet20_anf_best", "cifar10_sat", "cifar10_lm_cca"} <= set(pretrained_names())
    files = (ROOT / "anf_jax" / "models" / "pretrained").iterdir()
    assert sum(file.stat().st_size for file in files) < 15e6


@pytest.mark.slow
@pytest.mark.parametrize("name", pretrained_names())
def test_a_shipped_model_gives_its_published_verdicts(name, reference):
    published = json.loads((ROOT / "docs" / "results" / "models" / f"{name}.json").read_text())
    record, model = published["attacks"][0], anf_jax.load(f"pretrained:{name}")
    clean = next(r for r in published["clean"] if r["defense"] == record["defense"])
    threat = {"eps": record["eps"], "attacks": record["attack"]}
    report = anf_jax.evaluate(model, *Reference(reference).images(IMAGES), **threat)
    # The counter-attack's signed steps turn another processor's rounding into other verdicts.
    allowed = 3 if hasattr(model, "bare") else 1
    for ours, theirs in ((report.clean, clean), (report.robust, record)):
        assert (ours != as_mask(theirs["verdicts"])[:IMAGES]).sum() <= allowed
    assert model.class_names[3] == "cat" and np.any(report.robust)
