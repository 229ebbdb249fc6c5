"""What every attack must do, on a linear model whose true answer is known."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from scipy.special import ndtr

import anf_jax
from anf_jax.attacks.apgd import APGD
from anf_jax.attacks.threat import ORDERS
from anf_jax.evaluation.engine import worker
from anf_jax.evaluation.engine.results import AttackJobs
from anf_jax.evaluation.evaluator import Evaluator
from anf_jax.evaluation.inputs import Samples
from anf_jax.evaluation.suites import ATTACKS, Stage, stages_of
from anf_jax.radii import NORMS, Threat
from tests.attacks.linear import LinearProblem

PROBLEM = LinearProblem()
L1_IS_SLOW = [pytest.param(n, marks=pytest.mark.slow if n == "l1" else ()) for n in NORMS]
NAMES = [name for name in ATTACKS if name not in ("paper-pgd40", "apgd-ce")]
# The share of breakable images that each must break. Those not listed must break them all.
WEAKER = {"fgsm": 0.7, "pgd-foolbox": 0.6, "paper-pgd20": 0.7, "square": 0.8}
WEAKER |= dict.fromkeys(["pgd", "apgd", "apgd-dlr", "transfer"], 0.8)


def size(delta, norm):
    return np.linalg.norm(delta.reshape(len(delta), -1), ORDERS[norm], axis=1)


def attack(name, norm, problem=PROBLEM, **options):
    options.setdefault("eps", problem.radius(norm) if len(problem.labels) > 1 else 0)
    options["surrogate"] = problem.model if name == "transfer" else None
    return anf_jax.evaluate(
        problem.model, problem.images, problem.labels, norm=norm, attacks=[name], **options
    )


def raw_results(name, norm, eps, images):
    """What the attack itself returns, before verification projects it."""
    evaluator = Evaluator(PROBLEM.model, Samples(images, PROBLEM.labels[: len(images)]))
    batches, project = [], worker.project_candidates

    def record_candidates(norm, candidates, clean_images, radius):
        batches.append((candidates, clean_images))
        return project(norm, candidates, clean_images, radius)

    jobs = AttackJobs.from_mask(np.ones(len(images), bool))
    with patch.object(worker, "project_candidates", record_candidates):
        list(evaluator.engine.attack(stages_of(name, norm)[0], Threat(norm, eps), jobs))
    return map(np.concatenate, zip(*batches, strict=True))


@pytest.mark.parametrize("norm", L1_IS_SLOW)
@pytest.mark.parametrize("name", NAMES)
def test_battery(name, norm):
    eps = PROBLEM.radius(norm)
    breakable = PROBLEM.distances(norm) < eps
    report = attack(name, norm)
    assert report.robust[~breakable].all()
    if name != "gaussian":  # It has a known answer of its own, below.
        assert (~report.robust[breakable]).mean() >= WEAKER.get(name, 1)
    predictions = np.asarray(PROBLEM.model(report.adversarial)).argmax(1)
    np.testing.assert_array_equal(predictions == PROBLEM.labels, report.robust)

    np.testing.assert_array_equal(attack(name, norm).adversarial, report.adversarial)
    np.testing.assert_array_equal(attack(name, norm, batch_size=3).robust, report.robust)

    at_the_edges = np.clip((PROBLEM.images[:8] - 0.5) * 4 + 0.5, 0, 1)
    found, clean = raw_results(name, norm, eps, at_the_edges)
    assert found.min() >= 0 and found.max() <= 1
    assert 0 < size(found - clean, norm).max() <= eps * (1 + 1e-4)
    np.testing.assert_array_equal(*raw_results(name, norm, 0.0, at_the_edges))


def test_gaussian_noise_crosses_a_plane_as_often_as_the_normal_tail_says():
    problem = LinearProblem(classes=2, count=4000)
    expected = ndtr(problem.distances("l2") / 0.06).mean()
    report = attack("gaussian", "linf", problem, eps=None, sigma=0.06)
    assert report.robust_accuracy == pytest.approx(expected, abs=0.02) and expected < 0.9


@pytest.mark.parametrize("norm", L1_IS_SLOW)
@pytest.mark.parametrize("suite", ["autoattack", "fast", "adaptive"])
def test_suites_find_the_closed_form_answer(suite, norm):
    expected = PROBLEM.distances(norm) > PROBLEM.radius(norm)
    report = attack(suite, norm)
    np.testing.assert_array_equal(report.robust, expected)
    assert not report.checks


@pytest.mark.parametrize("suite", ["autoattack-plus", "autoattack-rand"])
def test_the_other_suites_find_it_too(suite):
    expected = PROBLEM.distances("linf") > PROBLEM.radius("linf")
    np.testing.assert_array_equal(attack(suite, "linf").robust, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "settings"),
    [
        ("linf", {"classes": 2, "shape": (1, 1, 1)}),
        ("l2", {"classes": 3, "shape": (2, 9, 1)}),
        ("l1", {"classes": 3, "shape": (2, 9, 1)}),
        ("linf", {"classes": 1000}),
        ("linf", {"scale": 1000.0}),
    ],
)
def test_autoattack_on_unusual_models(norm, settings):
    problem = LinearProblem(count=12, **settings)
    report = attack("autoattack", norm, problem)
    np.testing.assert_array_equal(report.robust, problem.distances(norm) > problem.radius(norm))
    assert not report.checks
    assert bool(report.notes) == (settings.get("classes", 5) < 4)


def test_one_gradient_foresees_the_l1_gap_of_a_linear_model():
    """At the distance to the boundary, exactly nothing of the lead is left."""
    problem = LinearProblem(classes=2, count=1)
    engine = Evaluator(problem.model, Samples(problem.images, problem.labels)).engine
    stage = Stage("estimate", APGD("margin", steps=0, targets=1))
    jobs = AttackJobs.from_mask(np.ones(1, bool))
    (results,) = engine.attack(stage, Threat("l1", problem.distances("l1")[0]), jobs)
    assert results.records["target_margins"][0, 0] == pytest.approx(0, abs=1e-5)


def test_one_image_and_no_survivors():
    report = attack("autoattack", "linf", LinearProblem(count=1), eps=0.25)
    assert report.clean.tolist() == [True]
    assert [stage.attacked for stage in report.stages] == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "apgd"), [("linf", [(102, 101), (918, 909)]), ("l1", [(520, 515), (520, 515)])]
)
def test_a_survivor_costs_the_standard_budget(norm, apgd):
    report = attack("autoattack", norm, LinearProblem(classes=10, count=1), eps=1e-6)
    passes = [(stage.forward, stage.backward) for stage in report.stages]
    assert passes == [*apgd, (1809, 900), (5002, 0)]


ON_DEVICES = """
import json
from tests.attacks.test_battery import NAMES, attack
print(json.dumps({name: attack(name, "linf").robust.tolist() for name in NAMES}))
"""


@pytest.mark.slow
def test_an_accelerators_settings_on_two_devices_give_the_same_verdicts(python):
    on_two = json.loads(python("-c", ON_DEVICES, devices=2, ANF_JAX_PLATFORM="accelerator").stdout)
    assert on_two == {name: attack(name, "linf").robust.tolist() for name in NAMES}
