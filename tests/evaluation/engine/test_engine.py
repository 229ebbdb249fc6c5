"""The engine with an accelerator's settings."""

import cProfile
import logging
import pstats
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anf_jax
from anf_jax.evaluation import mpsnr
from anf_jax.evaluation.engine import engine, verification, worker
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.suites import ONE_STEP
from anf_jax.radii import Threat
from anf_jax.runtime import platform
from anf_jax.runtime.precision import Precision
from benchmarks.reference import ROBUST, Reference
from tests.support import LinearProblem, coloured_images, tiny_classifier

pytestmark = pytest.mark.usefixtures("accelerator_settings")
PROBLEM = LinearProblem(count=600)
EPS = PROBLEM.radius("linf")
TRUTH = PROBLEM.distances("linf") > EPS


def evaluate(model=PROBLEM.model, problem=PROBLEM, **options):
    options = {"eps": EPS, "attacks": "apgd-t:steps=20"} | options
    return anf_jax.evaluate(model, problem.images, problem.labels, **options)


def limit_batch_size(function, max_size, get_size):
    def call_with_limited_memory(*arguments, **options):
        if get_size(*arguments) > max_size:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return function(*arguments, **options)

    return call_with_limited_memory


@pytest.fixture
def precisions(monkeypatch):
    """How many images were attacked at each precision."""
    counts, attack = dict.fromkeys(Precision, 0), engine.Engine._attack_locally

    def count_jobs(self, request, jobs):
        if request.stage is not ONE_STEP:
            counts[request.search.precision] += len(jobs)
        return attack(self, request, jobs)

    monkeypatch.setattr(engine.Engine, "_attack_locally", count_jobs)
    return counts


@pytest.mark.gpu
def test_a_float16_search_gives_the_true_verdicts(precisions):
    np.testing.assert_array_equal(evaluate().robust, TRUTH)
    assert precisions == {Precision.FLOAT16: 600, Precision.TF32: 0, Precision.FLOAT32: 0}


@pytest.mark.gpu
def test_a_model_that_overflows_is_not_searched_in_float16(precisions):
    def apply_with_large_activations(images):
        return (1e6 * (images.reshape(len(images), -1) - 0.5)) @ PROBLEM.weights / 1e6

    np.testing.assert_array_equal(evaluate(apply_with_large_activations).robust, TRUTH)
    assert precisions[Precision.FLOAT16] == 0


@pytest.mark.parametrize("factor", [1e6, 1e-12], ids=["overflow", "underflow"])
def test_images_that_float16_fails_on_are_attacked_again_in_float32(factor, precisions):
    is_extreme = np.arange(600) >= 500  # Beyond the images that choose the precision.
    problem = LinearProblem(count=600)
    problem.images = np.pad(problem.images, ((0, 0), (0, 1), (0, 0), (0, 0)))
    problem.images[is_extreme, -1] = 1

    def apply_scaled(images):
        scale = jnp.where(images[:, -1:, 0, 0] > 0.5, factor, 1)
        return (scale * (images[:, :-1].reshape(len(images), -1) - 0.5)) @ PROBLEM.weights

    np.testing.assert_array_equal(evaluate(apply_scaled, problem).robust, TRUTH)
    assert precisions[Precision.FLOAT16] == 600
    assert TRUTH[is_extreme].sum() <= precisions[Precision.FLOAT32] <= 100


def test_results_do_not_depend_on_the_batch_size_or_the_window(monkeypatch):
    def compute_summary(**options):
        report = evaluate(attacks="square:steps=150:restarts=3", **options)
        return report.adversarial.tobytes(), report.robust.tolist(), report.stages[0].forward

    settings = replace(platform.ACCELERATOR, reduced_precisions=())
    monkeypatch.setattr(platform, "ACCELERATOR", settings)
    expected = compute_summary()
    monkeypatch.setattr(platform, "ACCELERATOR", replace(settings, window_bytes=0))
    assert compute_summary(batch_size=24) == expected


@pytest.mark.parametrize(("attack", "max_overhead"), [("fast", 2.5), ("apgd-t", 1.2)])
def test_the_model_computes_few_rows_beyond_those_that_are_counted(attack, max_overhead):
    problem, row_counts = LinearProblem(classes=10, count=1000), []

    def count_rows(images):
        jax.debug.callback(lambda _: row_counts.append(len(images)), images[0, 0, 0, 0])
        return problem.model(images)

    report = evaluate(count_rows, problem, attacks=attack, eps=problem.radius("linf"))
    jax.effects_barrier()
    counted = 1000 + sum(stage.forward for stage in report.stages)
    assert counted <= sum(row_counts) <= max_overhead * counted


def test_the_host_makes_few_python_calls_for_each_image():
    def count_calls(image_count):
        problem = LinearProblem(count=image_count)
        evaluate(problem=problem, attacks="fast")
        with cProfile.Profile() as profile:
            evaluate(problem=problem, attacks="fast")
        return pstats.Stats(profile).total_calls

    assert count_calls(8192) - count_calls(4096) <= 20 * 4096


@pytest.mark.parametrize(
    ("module", "name", "get_size"),
    [
        (worker, "advance_runs", lambda attack, norm, batch_size, *_: batch_size),
        (verification, "compute_verified_logits", lambda model, images, *_: len(images)),
    ],
    ids=["attack", "clean"],
)
def test_the_batch_halves_when_memory_runs_out(module, name, get_size, monkeypatch, caplog):
    monkeypatch.setattr(module, name, limit_batch_size(getattr(module, name), 24, get_size))
    with caplog.at_level(logging.INFO, "anf_jax"):
        np.testing.assert_array_equal(evaluate(batch_size=96).robust, TRUTH)
    assert "batch_size=48. Continuing with 24" in caplog.text
    monkeypatch.setattr(module, name, limit_batch_size(getattr(module, name), 0, get_size))
    with pytest.raises(anf_jax.InputError, match="out of memory with batch_size=1"):
        evaluate(batch_size=1)


def test_the_batch_halves_for_mpsnr(monkeypatch):
    model, samples = tiny_classifier(), Samples(*coloured_images(8, side=6))

    def measure_mpsnr():
        evaluator = Evaluator(model, samples, batch_size=8)
        values, _ = mpsnr.measure_denoising(model, evaluator, ONE_STEP, Threat("linf", 0.1))
        return values, evaluator.engine.batch_size

    expected, _ = measure_mpsnr()
    limited = limit_batch_size(mpsnr.inverse_figures, 4, lambda model, clean, *_: len(clean))
    monkeypatch.setattr(mpsnr, "inverse_figures", limited)
    assert measure_mpsnr() == (pytest.approx(expected, rel=0.01), 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROBUST)
def test_fast_in_float16_gives_autoattacks_verdicts(name, reference, torch, precisions):
    from benchmarks.translate import to_jax

    known = Reference(reference)
    record, model = known.robust_record(name), to_jax(known.robust_module(name))
    threat = {"eps": record["eps"], "norm": record["norm"]}
    report = anf_jax.evaluate(model, *known.images(256), attacks="fast", batch_size=16, **threat)
    assert (report.robust != known.verdicts(record)).sum() <= 1
    assert precisions[Precision.FLOAT16] > 10 * precisions[Precision.FLOAT32]
