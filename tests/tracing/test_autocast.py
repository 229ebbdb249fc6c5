import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from anf_jax.tracing.autocast import apply_with_loss_scaling, autocast
from tests.support import normal

pytestmark = pytest.mark.gpu
IMAGES, WEIGHTS = normal(4, 6, 6, 3), normal(108, 5) / 10


class Assorted(nn.Module):
    """Convolutions, normalisation, attention, a loop, a checkpoint and a custom gradient."""

    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(8, (3, 3))(images)))
        x = nn.avg_pool(x + nn.gelu(nn.Conv(8, (3, 3))(x)), (2, 2), (2, 2)).reshape(4, -1, 8)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x = jax.lax.scan(
            lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, normal(2, 8, 8) / 8
        )[0]
        return nn.Dense(5)(jax.checkpoint(nn.softplus)(x).mean(1))


def apply_linear(images, keys):
    return images.reshape(len(images), -1) @ WEIGHTS


def test_values_and_gradients_are_close_and_every_product_takes_float16():
    model = Partial(Assorted().apply, jax.jit(Assorted().init)(jax.random.key(0), IMAGES))

    def compute_all(function):
        logits, pull_back = jax.vjp(function, IMAGES)
        return logits, *pull_back(normal(4, 5))

    with jax.default_matmul_precision("highest"):
        actual, expected = jax.jit(lambda: (compute_all(autocast(model)), compute_all(model)))()
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == np.float32 and 0 < np.linalg.norm(a - b) < 0.03 * np.linalg.norm(b)
    text = jax.jit(autocast(model)).trace(IMAGES).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "convolution" in line or "dot_gen" in line]
    assert len(products) == 10
    assert not any("xf32>" in line.rpartition("->")[0] for line in products)


def test_a_users_relu_keeps_its_own_gradient():
    @jax.custom_jvp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvps(lambda tangent, *_: tangent)
    gradient = jax.grad(lambda x: autocast(lambda x: relu(apply_linear(x, None)))(x).sum())(IMAGES)
    np.testing.assert_allclose(gradient[0].ravel(), WEIGHTS.sum(1), atol=2e-3)


def test_loss_scaling_keeps_each_images_tiny_or_huge_gradient():
    cotangent = normal(4, 5) * np.array([[1e-20], [1e-8], [1], [1e8]], np.float32)
    expected = (cotangent @ WEIGHTS.T).reshape(IMAGES.shape)

    def compute_errors(model):
        (gradient,) = jax.vjp(lambda images: model(images, None), IMAGES)[1](cotangent)
        return np.abs(gradient - expected).max((1, 2, 3)) / np.abs(expected).max((1, 2, 3))

    half = Partial(autocast(apply_linear))
    assert (compute_errors(Partial(apply_with_loss_scaling, half)) < 2e-3).all()
    assert not (compute_errors(half)[[0, 3]] < 0.5).any()


def test_a_gradient_that_underflows_is_all_zero():
    half = Partial(autocast(lambda images, keys: 1e-8 * apply_linear(images, keys)))
    assert not jax.grad(lambda x: apply_with_loss_scaling(half, x, None).sum())(IMAGES).any()
