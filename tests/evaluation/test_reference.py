"""Against PyTorch, Foolbox and AutoAttack on CIFAR-10. benchmarks/agreement.py does the rest."""

import json

import numpy as np
import pytest

import anf_jax
from anf_jax.evaluation.records import as_mask
from anf_jax.main import main
from benchmarks.reference import MODELS, Reference
from tests.support import flags_of


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_imported_weights_match_pytorch(name, reference, tmp_path):
    known = Reference(reference)
    config = known.config(name)
    config.eval.update(attacks="fgsm", samples=512)
    assert main(["--mode=eval", *flags_of(config), f"--workdir={tmp_path}"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())

    fgsm = known.record(name, "fgsm")
    assert (as_mask(results["attacks"][0]["verdicts"]) != known.verdicts(fgsm)).sum() <= 1
    for field in {"mpsnr_input", "mpsnr_first_block"} & fgsm.keys():
        assert results["mpsnr"][0][field] == pytest.approx(fgsm[field], rel=0.01)

    model, clean = anf_jax.load(tmp_path), known.record(name, "clean")
    images, labels = known.images(clean["count"])
    np.testing.assert_allclose(model(images[:4]), clean["logits"], atol=1e-3)
    assert abs(anf_jax.evaluate(model, images, labels, eps=0).clean.sum() - clean["correct"]) <= 2


@pytest.mark.slow
def test_apgd_leaves_no_more_than_the_original(reference):
    known = Reference(reference)
    record = known.record("resnet20_baseline", "apgd-ce")
    model = known.model("resnet20_baseline")
    report = anf_jax.evaluate(model, *known.images(record["count"]), eps=1 / 255, attacks="apgd")
    assert report.robust.sum() <= record["correct"] + 2
    assert not report.checks
