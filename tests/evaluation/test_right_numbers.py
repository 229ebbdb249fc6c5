"""Each of these once gave a wrong number, or none, under default settings."""

import sqlite3

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from PIL import Image
from scipy.special import ndtr

import anf_jax
from anf_jax.data.corruptions import KINDS
from tests.support import LinearProblem, tiny_classifier

PROBLEM = LinearProblem()
EPS = PROBLEM.radius("linf")
TRUTH = PROBLEM.distances("linf") > EPS
SIGN = np.ones(1, np.float32)


def evaluate(model=PROBLEM.model, problem=PROBLEM, **options):
    options = {"eps": EPS, "attacks": "apgd-t"} | options
    return anf_jax.evaluate(model, problem.images, problem.labels, **options)


def reads_a_global(weights, images):
    return SIGN * ((images.reshape(len(images), -1) - 0.5) @ weights)


def test_a_partial_follows_a_global_that_has_changed(monkeypatch):
    model = Partial(reads_a_global, PROBLEM.weights)
    assert evaluate(model, attacks="clean").clean_accuracy == 1
    for sign in (-SIGN, -1.0):
        monkeypatch.setitem(globals(), "SIGN", sign)
        assert evaluate(model, attacks="clean").clean_accuracy == 0


def test_jitted_models_that_differ_only_in_the_weights_they_hold_are_told_apart():
    def holding(weights):
        return evaluate(jax.jit(lambda x: reads_a_global(weights, x)), attacks="clean")

    assert holding(PROBLEM.weights).clean_accuracy == 1
    assert holding(-PROBLEM.weights).clean_accuracy == 0


def test_a_changed_gradient_rule_is_compiled_again():
    def with_gradient(factor):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, gradient: (factor * gradient,))
        return evaluate(lambda x: PROBLEM.model(same(x)), attacks="fgsm").robust_accuracy

    assert with_gradient(1.0) < 0.7 < with_gradient(-1.0)


def test_what_the_fgsm_check_breaks_counts_in_a_suite_and_in_the_worst_case():
    problem = LinearProblem(count=400)
    one_step = evaluate(problem=problem, attacks="fgsm").robust
    alone, listed = (
        evaluate(problem=problem, attacks=a) for a in ("pgd:steps=2", "pgd:steps=2,gaussian")
    )
    assert (alone.robust & ~one_step).any()
    np.testing.assert_array_equal(alone.worst_case, alone.robust & one_step)
    assert not (listed.robust & ~one_step).any() and "fgsm" in listed.broken_by


def test_transfer_needs_a_second_model():
    with pytest.raises(anf_jax.InputError, match="needs a second model"):
        evaluate(attacks="transfer")


def test_a_model_at_chance_gets_a_remark():
    (check,) = evaluate(lambda x: -PROBLEM.model(x), attacks="clean").checks
    assert check.name == "chance-level"


def test_a_class_masked_with_minus_infinity_is_just_never_chosen():
    def masked(x):
        return jnp.pad(PROBLEM.model(x), ((0, 0), (0, 2)), constant_values=-jnp.inf)

    report = evaluate(masked, attacks="apgd-t,fab-t")
    np.testing.assert_array_equal(report.robust, TRUTH)
    assert report.clean.all() and not report.checks


def test_a_random_model_is_judged_on_a_fresh_draw_after_each_stage():
    """As in the original, an image must be right on three draws: clean, and after each APGD."""
    problem, sigma, eps = LinearProblem(classes=2, count=600), 0.06, 0.002

    def noisy(x, key):
        return problem.model(x + sigma * jax.random.normal(key, x.shape))

    clean = problem.distances("l2")
    right, attacked = (
        ndtr(clean / sigma),
        ndtr(clean * (1 - eps / problem.distances("linf")) / sigma),
    )
    report = evaluate(
        noisy, problem, eps=eps, attacks="apgd:steps=5,apgd-dlr:steps=5", randomized=True
    )
    assert report.robust_accuracy == pytest.approx(np.mean(right * attacked**2), abs=0.04)
    assert report.mean_accuracy == pytest.approx((right.mean(), attacked.mean()), abs=0.04)
    assert report.robust_accuracy < attacked.mean() - 0.1


def test_double_precision_changes_no_verdict(python):
    program = "from tests.evaluation.test_right_numbers import *\n"
    program += "assert (evaluate(attacks='fast,fab-t').robust == TRUTH).all()"
    python("-c", program, JAX_ENABLE_X64="1")


def test_a_locked_progress_file_is_named(tmp_path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(path, timeout=0))
    other = connect(tmp_path / "progress.sqlite")
    other.execute("BEGIN EXCLUSIVE")
    with pytest.raises(anf_jax.InputError, match="Another program has it open"):
        evaluate(resume=tmp_path / "progress.sqlite")


def test_radii_as_text_several_norms_a_huge_batch_and_rounded_floats():
    radii, images = f"{EPS},l2:{PROBLEM.radius('l2')}", PROBLEM.images.copy()
    options = {"radii": radii, "attacks": "apgd-t", "batch_size": 10**9}
    linf, l2 = anf_jax.robustness_curve(PROBLEM.model, images, PROBLEM.labels, **options)
    np.testing.assert_array_equal(linf.robust, TRUTH)
    np.testing.assert_array_equal(l2.robust, PROBLEM.distances("l2") > l2.eps)
    images[0, 0, 0] = 1.0000002
    assert anf_jax.evaluate(PROBLEM.model, images, PROBLEM.labels, eps=0).adversarial.max() == 1


def test_a_loaded_model_refuses_other_ranges_and_sizes():
    model = tiny_classifier()
    with pytest.raises(anf_jax.InputError, match="floats in"):
        model(np.full((2, 6, 6, 3), 200.0))
    with pytest.raises(anf_jax.InputError, match="preprocess"):
        model(np.zeros((2, 8, 8, 3)))
    assert model.preprocess([np.zeros((20, 30, 3), np.uint8)]).shape == (1, 6, 6, 3)


def test_pgds_step_size_and_an_attack_towards_a_class():
    problem = LinearProblem(classes=2)
    options = {"problem": problem, "eps": problem.radius("linf")}
    crawling, striding = (
        evaluate(problem.model, attacks=f"pgd:step_size={s}", **options) for s in ("1e-6", "8/255")
    )
    assert (
        crawling.robust.sum()
        > striding.robust.sum()
        == (problem.distances("linf") > options["eps"]).sum()
    )

    report = evaluate(attacks="apgd", towards=2, eps=2 * EPS)
    driven = np.asarray(PROBLEM.model(report.adversarial)).argmax(1)[~report.robust]
    assert len(driven) > 5 and set(driven) == {2} and report.robust[PROBLEM.labels == 2].all()
    assert report.robust.sum() > (PROBLEM.distances("linf") > 2 * EPS).sum()


def test_transfer_is_complete_between_twins_and_poor_between_strangers():
    problem = LinearProblem(classes=2, count=200)
    other = np.random.default_rng(1).normal(size=problem.weights.shape).astype(np.float32)
    models = {
        "a": problem.model,
        "twin": lambda x: 2 * problem.model(x),
        "other": lambda x: (x.reshape(len(x), -1) - 0.5) @ (problem.weights + 2 * other),
    }
    eps = problem.radius("linf")
    found = anf_jax.transfer_matrix(models, problem.images, problem.labels, eps=eps, attack="fgsm")
    assert found.accuracy[0, 0] == found.accuracy[0, 1] == (problem.distances("linf") > eps).mean()
    assert found.accuracy[2, 0] > found.accuracy[0, 0] + 0.1


def test_corruptions_are_averaged_over_kinds_and_severities(tmp_path):
    labels = np.tile([0, 1], 5)
    np.save(tmp_path / "labels.npy", labels)
    for kind in KINDS:
        levels = (
            255 * labels * ((np.arange(10) < 6) | (kind != "fog"))
        )  # Fog hides severities 4, 5.
        np.save(
            tmp_path / f"{kind}.npy",
            np.ones((10, 8, 8, 3), np.uint8) * levels.astype(np.uint8)[:, None, None, None],
        )
    found = anf_jax.corruption_accuracy(lambda x: x.mean((1, 2, 3)) - 0.5, tmp_path)
    assert found.by_kind["fog"] == [1, 1, 1, 0.5, 0.5] and found.accuracy == pytest.approx(74 / 75)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 6 / 255), ("l2", 0.15)])
def test_saved_pngs_lie_in_the_ball_and_still_fool_the_model(norm, eps, tmp_path):
    problem = LinearProblem(shape=(6, 5, 3), count=60)
    images = np.rint(problem.images * 255).astype(np.uint8)
    labels = np.asarray(problem.model(images / 255)).argmax(1)
    report = anf_jax.evaluate(problem.model, images, labels, eps=eps, norm=norm, attacks="fab-t")
    saved = anf_jax.save_pngs(problem.model, images, report, tmp_path)
    assert len(saved.written) + len(saved.lost) == (~report.robust).sum() and len(saved.lost) <= 1
    read = (
        np.stack([Image.open(tmp_path / f"{n}_label{labels[n]}.png") for n in saved.written]) / 255
    )
    assert len(read) > 10 and (problem.model(read).argmax(1) != labels[saved.written]).all()
    deltas = (read - images[saved.written] / 255).reshape(len(read), -1)
    assert np.linalg.norm(deltas, np.inf if norm == "linf" else 2, axis=1).max() <= eps + 1e-6
