"""Masked models must raise the right check. The battery shows that honest ones raise none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anf_jax
from tests.support import LinearProblem

PROBLEM = LinearProblem()
EPS = PROBLEM.radius("linf")
TRUTH = PROBLEM.distances("linf") > EPS


def evaluate(model, attacks, **options):
    report = anf_jax.evaluate(
        model, PROBLEM.images, PROBLEM.labels, eps=EPS, attacks=attacks, **options
    )
    return report, {check.name for check in report.checks}


def quantised(x):
    """It rounds by comparison, which no straight-through gradient sees."""
    return PROBLEM.model((x[..., None] > np.arange(0.2, 0.8, 1e-3)).sum(-1) * 1e-3 + 0.1995)


def test_quantised_input_makes_fast_escalate():
    misled, raised = evaluate(quantised, "apgd")
    assert raised == {"zero-gradients"}
    assert misled.stages[0].zero_gradients > 20

    report, raised = evaluate(quantised, "fast")
    assert {"zero-gradients", "square-wins"} <= raised
    assert "went on to autoattack" in report.notes[0]
    assert report.robust.sum() <= TRUTH.sum() + 1 < misled.robust.sum()


def test_a_surrogate_restores_the_gradient_of_a_model_jax_cannot_differentiate():
    def opaque(x):
        return PROBLEM.model(jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x))

    with pytest.raises(anf_jax.InputError, match="surrogate="):
        evaluate(opaque, "apgd-t")
    report, raised = evaluate(opaque, "apgd-t", surrogate=PROBLEM.model)
    np.testing.assert_array_equal(report.robust, TRUTH)
    assert not raised


def test_saturated_softmax():
    report, raised = evaluate(lambda x: jax.nn.softmax(30 * PROBLEM.model(x)), "fast")
    assert "probabilities" in raised
    np.testing.assert_array_equal(report.robust, TRUTH)


@pytest.mark.slow
def test_added_noise_makes_fast_use_eot():
    def noisy(x, key):
        return PROBLEM.model(x + 0.002 * jax.random.normal(key, x.shape))

    report, raised = evaluate(noisy, "fast", randomized=True)
    assert "randomness" in raised
    assert report.stages[-1].settings["eot"] == 20
    assert abs(report.robust.sum() - TRUTH.sum()) <= 3


def test_a_random_models_verdicts_do_not_depend_on_the_batch():
    def noisy(x, key):
        return PROBLEM.model(x + 0.1 * jax.random.normal(key, x.shape))

    first, second = (evaluate(noisy, "fgsm", randomized=True, batch_size=n)[0] for n in (3, 8))
    assert not first.clean.all()
    np.testing.assert_array_equal(first.broken_by, second.broken_by)


def test_a_model_in_training_mode_is_refused():
    with pytest.raises(anf_jax.InputError, match="inference mode"):
        evaluate(lambda x: PROBLEM.model(x - x.mean(0) + 0.5), "fgsm")


def test_non_finite_gradients():
    _, raised = evaluate(lambda x: PROBLEM.model(x + jnp.sqrt(0 * x)), "fgsm")
    assert raised == {"non-finite-gradients"}


def test_too_few_steps():
    problem = LinearProblem(count=400)
    report = anf_jax.evaluate(
        problem.model, problem.images, problem.labels, eps=EPS, attacks="pgd:steps=2"
    )
    assert {check.name for check in report.checks} == {"one-step-wins", "still-improving"}
