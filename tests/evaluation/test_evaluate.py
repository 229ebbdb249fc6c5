import logging
import signal
import weakref
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anf_jax
from anf_jax.attacks.gaussian import Gaussian
from anf_jax.attacks.protocol import Probe
from anf_jax.evaluation.engine.engine import Engine
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.report import wilson_interval
from anf_jax.evaluation.suites import ATTACKS, Stage
from tests.support import LinearProblem

PROBLEM = LinearProblem()
EPS = PROBLEM.radius("linf")


def evaluate(model=PROBLEM.model, images=PROBLEM.images, labels=PROBLEM.labels, **options):
    return anf_jax.evaluate(model, images, labels, **{"eps": EPS, "attacks": ["pgd"]} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": -0.1}, "zero or more"),
        ({"eps": None}, "eps is missing"),
        ({"norm": "l3"}, "Unknown norm"),
        ({"attacks": ["apdg"]}, "Did you mean 'apgd'"),
        ({"attacks": ["apgd:step=3"]}, "Did you mean 'steps'"),
        ({"attacks": ["apgd:steps=0"]}, "whole number"),
        ({"attacks": ["autoattack:steps=3"]}, "fixed budget"),
        ({"attacks": []}, "at least one"),
        ({"images": (PROBLEM.images - 0.5) / 0.1}, "normalise inside the model"),
        ({"images": PROBLEM.images * 255}, "Divide by 255"),
        ({"images": PROBLEM.images * np.nan}, "NaN"),
        ({"images": PROBLEM.images.astype(np.int64)}, "Pass uint8"),
        ({"labels": None}, "labels is missing"),
        ({"images": PROBLEM.images[:0]}, "no images"),
        ({"images": PROBLEM.images[:, :4]}, "The model failed"),
        ({"labels": PROBLEM.labels + 1}, "from 0 to 4"),
        ({"labels": PROBLEM.labels + 0.5}, "one whole number"),
        ({"model": lambda x: x.sum(3)}, "must return"),
        ({"model": lambda x: np.asarray(x)}, "a JAX function"),
    ],
)
def test_bad_input_names_its_cure(options, message):
    with pytest.raises(anf_jax.InputError, match=message):
        evaluate(**options)


def test_uint8_equals_float_and_inputs_are_untouched():
    as_bytes = (PROBLEM.images * 255).astype(np.uint8)
    as_floats = as_bytes.astype(np.float32) / 255
    as_bytes.flags.writeable = as_floats.flags.writeable = False
    reports = [evaluate(images=images) for images in (as_bytes, as_floats, jnp.asarray(as_floats))]
    for report in reports[1:]:
        np.testing.assert_array_equal(report.adversarial, reports[0].adversarial)


def test_a_wrong_image_is_never_robust_nor_attacked(tmp_path):
    labels = np.where(np.arange(37) < 5, (PROBLEM.labels + 1) % 5, PROBLEM.labels)
    report = evaluate(labels=labels, attacks=["fgsm", "pgd"])
    assert report.clean_accuracy == 32 / 37
    assert set(report.broken_by[:5]) == {"clean"}
    assert [stage.attacked for stage in report.stages] == [32, report.stages[0].correct]
    np.testing.assert_array_equal(report.broken_by == "", report.robust)
    report.save(tmp_path / "found.npz")
    np.testing.assert_array_equal(
        np.load(tmp_path / "found.npz")["adversarial"], report.adversarial
    )


def test_a_broken_image_costs_no_more_steps():
    (stage,) = evaluate(eps=0.25, attacks=["apgd"]).stages
    assert stage.correct == 0
    assert stage.backward <= 3 * 37


def test_the_seed_and_the_index_decide_the_noise():
    def noise(count, seed):
        report = evaluate(
            images=PROBLEM.images[:count], labels=PROBLEM.labels[:count], seed=seed, eps=0.25
        )
        return report.adversarial[:9]

    np.testing.assert_array_equal(noise(9, 0), noise(37, 0))
    assert not np.array_equal(noise(9, 0), noise(9, 1))


def test_gaussian_noise_without_a_radius_has_its_deviation():
    images = np.full((200, 6, 5, 2), 0.5, np.float32)

    def fragile(x):
        return jnp.stack([jnp.full(len(x), 1e-6), jnp.abs(x - 0.5).sum((1, 2, 3))], 1)

    report = evaluate(fragile, images, np.zeros(200, int), attacks="gaussian", eps=None, sigma=0.06)
    assert report.adversarial.std() == pytest.approx(0.06, rel=0.03)


@dataclass(frozen=True)
class Cheat(Gaussian):
    """Claims success with an image far outside the ball."""

    def step(self, model, task, state, step):
        return state, Probe(
            (1 - task.ball.center).at[:, 0].set(jnp.nan), jnp.full(len(state), -1.0)
        )


def test_the_judge_trusts_no_attack(monkeypatch):
    monkeypatch.setitem(ATTACKS, "cheat", Stage("cheat", Cheat()))
    report = evaluate(attacks=["cheat"])
    assert report.robust[PROBLEM.distances("linf") > EPS].all()
    assert np.abs(report.adversarial - PROBLEM.images).max() <= EPS + 1e-7


def test_non_finite_logits_are_not_robust():
    def breaks_when_moved(x):
        return jnp.array([[1.0, 0.0]]) + jnp.where((x == 0.5).all((1, 2, 3)), 0, jnp.nan)[:, None]

    images = np.stack([np.full((4, 4, 1), value, np.float32) for value in (0.5, 0.4)])
    report = evaluate(breaks_when_moved, images, np.zeros(2, int))
    assert (report.clean.tolist(), report.robust.tolist()) == ([True, False], [False, False])


def test_a_closure_is_read_afresh_on_every_call():
    state = {"sign": 1}

    def model(x):
        return state["sign"] * PROBLEM.model(x)

    assert evaluate(model, eps=0).clean_accuracy == 1
    state["sign"] = -1
    assert evaluate(model, eps=0).clean_accuracy == 0


def test_another_radius_or_other_weights_compile_nothing(caplog, request):
    other = LinearProblem(seed=1)
    evaluate()
    request.addfinalizer(lambda: jax.config.update("jax_log_compiles", False))
    jax.config.update("jax_log_compiles", True)  # The context manager covers only this thread.
    with caplog.at_level(logging.WARNING):
        evaluate(other.model, other.images[:20], other.labels[:20], eps=EPS / 2, seed=3)
        assert "Compiling" not in caplog.text
        evaluate(attacks=["pgd:steps=7"])
        assert "Compiling" in caplog.text


def test_curve_is_exact_and_attacks_only_survivors():
    radii = [2 * EPS, 0, EPS]
    reports = anf_jax.robustness_curve(
        PROBLEM.model, PROBLEM.images, PROBLEM.labels, radii=radii, attacks=["apgd-t"]
    )
    for report, radius in zip(reports, sorted(radii), strict=True):
        np.testing.assert_array_equal(report.robust, PROBLEM.distances("linf") > radius)
    assert reports[2].stages[0].attacked == reports[1].robust.sum() < 37


KILLED = """
import os, signal, sys
from anf_jax.evaluation import progress_store
from tests.evaluation.test_evaluate import evaluate

progress_store.COMMIT_SECONDS = 0
write, counts = progress_store.ProgressStore.write, []

def write_then_die(self, key, results):
    write(self, key, results)
    counts.append(len(results))
    if sum(counts) > 37:
        print(sum(counts) - 37, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

progress_store.ProgressStore.write = write_then_die
evaluate(attacks=["pgd", "apgd-t"], resume=sys.argv[1], batch_size=2)
"""


def test_a_killed_evaluation_resumes_and_foreign_progress_is_ignored(python, tmp_path, monkeypatch):
    file, attacks = tmp_path / "progress.sqlite", ["pgd", "apgd-t"]
    killed = python("-c", KILLED, file, check=False)
    assert killed.returncode == -signal.SIGKILL
    whole = evaluate(attacks=attacks)

    attacked, attack = {}, Engine.attack

    def counting(self, stage, threat, jobs, **options):
        attacked[stage.name] = len(jobs)
        return attack(self, stage, threat, jobs, **options)

    monkeypatch.setattr(Engine, "attack", counting)
    resumed = evaluate(attacks=attacks, resume=file, batch_size=5)
    np.testing.assert_allclose(resumed.adversarial, whole.adversarial, atol=1e-6)
    np.testing.assert_array_equal(resumed.broken_by, whole.broken_by)
    assert "pgd" not in attacked
    assert attacked["apgd-t"] == whole.stages[1].attacked - int(killed.stdout)

    rescaled = LinearProblem(scale=2.0).model
    for change in (
        {"model": rescaled},
        {"images": PROBLEM.images + 1e-6},
        {"seed": 1},
        {"eps": EPS / 2},
    ):
        attacked.clear()
        evaluate(resume=file, **change)
        assert attacked["pgd"] == 37


def test_images_are_streamed(monkeypatch):
    alive, counts, pixels = weakref.WeakValueDictionary(), [], Samples.__getitem__

    def tracked(self, index):
        alive[len(counts)] = image = pixels(self, index)
        counts.append(len(alive))
        return image

    monkeypatch.setattr(Samples, "__getitem__", tracked)
    rows = np.arange(3000) % 37
    images, labels = list(PROBLEM.images[rows]), PROBLEM.labels[rows]
    report = evaluate(images=images, labels=labels, attacks="fgsm", keep_images=False)
    assert report.adversarial is None and report.clean.all()
    assert max(counts) < 1000


def test_wilson_interval_known_values():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_a_model_may_take_one_batch_size_only():
    def fixed(x):
        return PROBLEM.model(x.reshape(5, *x.shape[1:]))

    assert (evaluate(fixed, batch_size=5).robust == evaluate().robust).all()
    with pytest.raises(anf_jax.InputError, match="The model failed on float32 images"):
        evaluate(fixed, batch_size=4)
