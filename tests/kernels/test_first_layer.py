"""The GPU formulations against the plain layers."""

import jax
import numpy as np
import pytest

import anf_jax
from anf_jax.kernels.first_layer import GPU_CONVOLUTIONS
from anf_jax.kernels.switch import Formulations, enable_kernels
from anf_jax.runtime.precision import Precision, use_precision
from anf_jax.tracing.autocast import autocast
from tests.support import assert_same_values_and_gradients, normal, tiny_classifier

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("accelerator_settings")]
IMAGES = normal(4, 12, 11, 3)
STATISTICS = {"bn": {"mean": normal(6), "var": 1 + normal(6) ** 2}}
SCALE = np.array([1.5, -0.7, 0.3, -2, 1, -1], np.float32)
PARAMS = {"kernel": normal(7, 7, 3, 6) / 12, "bn": {"scale": SCALE, "bias": normal(6)[::-1]}}


def make_functions(formulation, train=False, **settings):
    layer = anf_jax.ANF(kernel=7, filters=6, pool=3, **settings)

    def apply_plain(images, params):
        variables = {"params": params, "batch_stats": STATISTICS}
        return layer.apply(variables, images, train, mutable="batch_stats")[0]

    def apply_formulation(images, params):
        with enable_kernels(Formulations(formulation, formulation)):
            return anf_jax.accelerated(apply_plain)(images, params)

    return apply_formulation, apply_plain


@pytest.mark.parametrize("formulation", GPU_CONVOLUTIONS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train": True, "padding": 3, "pool_stride": 2},
        {"train": True, "activation": "swish", "stride": 2, "same": True},
        {"activation": "none", "stride": 3, "padding": 0},
    ],
    ids=["relu", "training", "swish", "linear"],
)
def test_a_formulation_matches_the_plain_layer(formulation, settings):
    assert_same_values_and_gradients(*make_functions(formulation, **settings), IMAGES, PARAMS)


@pytest.mark.parametrize("formulation", GPU_CONVOLUTIONS)
def test_a_formulation_in_float16_is_close_and_lowers_for_cuda_without_a_scatter(formulation):
    apply_formulation, apply_plain = make_functions(formulation)

    def make_gradient(apply):
        return jax.jit(jax.grad(lambda images: (apply(images, PARAMS) ** 2).sum()))

    with use_precision(Precision.FLOAT16):
        gradient = make_gradient(autocast(apply_formulation))
        actual, traced = gradient(IMAGES), gradient.trace(IMAGES)
    expected = make_gradient(apply_plain)(IMAGES)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    text, plain_text = (
        program.lower(lowering_platforms=("cuda",)).as_text()
        for program in (traced, make_gradient(apply_plain).trace(IMAGES))
    )
    assert "select_and_scatter" in plain_text and "select_and_scatter" not in text
    assert "xf16>" in text and "stablehlo.case" not in text


def test_batch_norm_is_folded_into_the_kernels_in_inference_mode():
    model, images = tiny_classifier(), np.abs(normal(2, 6, 6, 3)) / 4
    apply = model.network.apply
    assert_same_values_and_gradients(anf_jax.accelerated(apply), apply, model.variables, images)
    plain, folded = (
        str(jax.make_jaxpr(function)(model.variables, images))
        for function in (apply, anf_jax.accelerated(apply))
    )
    assert "f32[3,3,16,16] = mul" in folded and "f32[3,3,16,16] = mul" not in plain
