"""An accelerator's settings, checked without one."""

import json
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import anf_jax
from anf_jax.config.files import settings_of
from anf_jax.evaluation.engine import engine, worker
from anf_jax.evaluation.engine.attack_step import advance_runs
from anf_jax.evaluation.engine.results import AttackJobs
from anf_jax.evaluation.engine.search_precision import SearchPrecision
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.minimal import SEARCH
from anf_jax.evaluation.model_function import call_function
from anf_jax.evaluation.suites import ATTACKS, SUITES
from anf_jax.kernels import switch
from anf_jax.models.classifier import Classifier
from anf_jax.radii import NORMS, Threat
from anf_jax.runs.assembly import build_recipe
from anf_jax.runtime.platform import ACCELERATOR, spread
from anf_jax.runtime.precision import Precision
from anf_jax.training.checkpoints import Checkpoints
from anf_jax.training.feed import Batches
from anf_jax.training.objectives import OBJECTIVES
from tests.support import (
    LinearProblem,
    coloured_images,
    results,
    tiny_classifier,
    tiny_config,
)

FLOAT16 = SearchPrecision(Precision.FLOAT16, 0.05)
pytestmark = pytest.mark.usefixtures("trained", "accelerator_settings")  # In this order.


def step_of(objective):
    config, model = tiny_config(""), tiny_classifier()
    config.train.objective = objective
    recipe = build_recipe(settings_of(config), Classifier(model.network, model.variables), 3)
    state = jax.device_put(recipe.initial_state(model.variables), spread(jax.devices()[:1]))
    (images, labels), rows = (
        coloured_images(8, side=6),
        np.arange(8, dtype=np.int32).reshape(2, 1, 4),
    )
    return recipe, state, Batches(images[rows], labels[rows].astype(np.int32), rows)


@pytest.mark.slow
def test_they_give_the_same_weights_and_verdicts(trained, data, tmp_path):
    run, (images, _) = anf_jax.train(tiny_config(data), tmp_path), coloured_images(4)
    for choice in ("best", "last"):
        steps = (Checkpoints(path / "checkpoints").step(choice) for path in (run, trained))
        assert len(set(steps)) == 1
    logits = (anf_jax.load(folder, checkpoint="last")(images) for folder in (run, trained))
    np.testing.assert_allclose(*logits, atol=1e-3)
    assert results(run)["attacks"][0]["verdicts"] == results(trained)["attacks"][0]["verdicts"]


@pytest.mark.slow
@pytest.mark.gpu
def test_a_resumed_run_keeps_its_formulations_and_uploads_its_images_once(
    data, tmp_path, monkeypatch
):
    config = tiny_config(data)
    config.train.update(epochs=1, schedule="constant")
    config.eval.attacks = "clean"
    anf_jax.train(config, tmp_path)
    stored = json.loads((tmp_path / "formulations.json").read_text())
    other = "rows" if stored["training"] == "patches" else "patches"
    (tmp_path / "formulations.json").write_text(json.dumps(stored | {"training": other}))

    used, uploaded_counts = set(), []
    get_formulation, read_into = switch._get_formulation, Samples.read_into

    def record_formulation(layer, images, train):
        used.add((train, formulation := get_formulation(layer, images, train)))
        return formulation

    def record_upload(samples, output, indices):
        uploaded_counts.append(len(indices))
        read_into(samples, output, indices)

    monkeypatch.setattr(switch, "_get_formulation", record_formulation)
    monkeypatch.setattr(Samples, "read_into", record_upload)
    config.train.epochs = 4
    anf_jax.train(config, tmp_path)
    assert {formulation for train, formulation in used if train} == {other}
    assert uploaded_counts.count(config.data.validation_samples) == jax.local_device_count()
    assert len(Checkpoints(tmp_path / "checkpoints").history()) == 4


@pytest.mark.slow
def test_every_training_step_lowers_for_cuda_and_none_copies_unasked():
    for objective in OBJECTIVES:
        recipe, state, batches = step_of(objective)
        traced = recipe.jitted(jax.devices()[:1]).trace(state, batches)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "stablehlo.convolution" in program and "callback" not in program
    recipe, state, batches = step_of("adversarial")
    step = recipe.compile("jit", jax.devices()[:1])
    with jax.transfer_guard("disallow"):
        state = step(state, batches)
    assert state.step == 2


def test_every_attack_lowers_for_cuda_in_float16_and_verification_in_float32(monkeypatch):
    model, programs = anf_jax.defend(tiny_classifier(), "lm-cca"), {}
    images = coloured_images(2, side=6)[0]

    def lower_attack(attack, norm, *arguments):
        traced = advance_runs.trace(attack, norm, *arguments)
        programs[attack, norm] = traced.lower(lowering_platforms=("cuda",)).as_text()
        raise InterruptedError

    monkeypatch.setattr(worker, "advance_runs", lower_attack)
    monkeypatch.setattr(engine, "select_search_precision", lambda *_: FLOAT16)
    evaluator = Evaluator(model, Samples(images, [0, 1]))
    stages = {
        (s.attack.program, s.view): s for s in (*ATTACKS.values(), *SUITES["adaptive"], *SEARCH)
    }
    jobs = AttackJobs.from_mask(np.array([True, False]))
    for number, stage in enumerate(stages.values()):
        with pytest.raises(InterruptedError):
            next(evaluator.engine.attack(stage, Threat(NORMS[number % 3], 0.1), jobs))
    assert len(programs) > 8
    for (attack, _), text in programs.items():
        types = set(re.findall(r"stablehlo\.convolution.*x(f\d+)>$", text, re.MULTILINE))
        assert types == ({"f32"} if attack.minimal else {"f16"}) or not any(attack.passes(4))
    verifier = evaluator.engine.model.get_verifier(2, jax.devices()[0])
    traced = call_function.trace(
        verifier, images / np.float32(255), jax.random.split(jax.random.key(0), 2)
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "HIGHEST" in text and "xf16>" not in text


def test_an_adversarial_image_has_room_for_a_faster_precision():
    problem = LinearProblem(count=200)
    eps = problem.radius("linf")
    report = anf_jax.evaluate(
        problem.model, problem.images, problem.labels, eps=eps, attacks="pgd:step_size=0.002"
    )
    logits = np.asarray(problem.model(report.adversarial))
    leads = logits.max(1) - logits[np.arange(200), problem.labels]
    roomy = problem.distances("linf") < eps / 2
    assert leads[roomy & ~report.robust].min() >= ACCELERATOR.margin_tolerance and roomy.sum() > 20


def test_the_batch_follows_the_devices_memory(monkeypatch):
    resnet50 = 224 * 224, 25_000_000, 11_000_000
    monkeypatch.setattr(
        jax,
        "local_devices",
        lambda: [SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60 * 2**30})],
    )
    assert (
        ACCELERATOR.slots(*resnet50) == 64 and ACCELERATOR.slots(32 * 32, 500_000, 200_000) == 1024
    )
