import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import anf_jax
from anf_jax.kernels.spectral import spectral_filter
from anf_jax.kernels.winograd import best_tile
from anf_jax.layers.convolution import conv2d as plain_conv
from anf_jax.layers.pooling import max_pool as plain_pool
from tests.support import assert_same_values_and_gradients, normal, tiny_classifier


def conv2d(x, kernel, stride, padding):
    return anf_jax.accelerated(lambda *arrays: plain_conv(*arrays, stride, padding))(x, kernel)


def spectral_conv2d(x, kernel, stride, padding):
    return spectral_filter(kernel, x.shape[1], stride, padding)(x).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("fast", "shape", "size", "filters", "stride", "padding"),
    [
        (spectral_conv2d, (2, 32, 32, 3), 15, 8, 1, 1),
        (spectral_conv2d, (1, 21, 18, 1), 15, 4, 2, 7),
        (spectral_conv2d, (3, 13, 13, 3), 15, 4, 1, 1),
        (spectral_conv2d, (2, 9, 16, 2), 8, 3, 3, 0),
        (spectral_conv2d, (2, 4, 3, 3), 7, 3, 1, 8),
        (conv2d, (32, 6, 7, 4), 3, 5, 1, 1),
        (conv2d, (3, 9, 8, 4), 3, 5, 2, 1),
        (conv2d, (8, 5, 6, 32), 3, 2, 1, 1),
        (conv2d, (2, 11, 12, 3), 7, 4, 2, 3),
        (conv2d, (2, 10, 9, 3), 2, 4, 3, 0),
        (conv2d, (2, 4, 5, 3), 3, 4, 2, 4),
        (conv2d, (4, 8, 8, 16), 3, 16, 2, 1),
        (conv2d, (2, 6, 8, 16), 3, 16, 1, 1),
        (conv2d, (2, 2, 2, 20), 3, 20, 1, 1),
        (conv2d, (2, 7, 6, 3), 1, 40, 2, 0),
        (conv2d, (2, 7, 6, 3), 1, 4, 2, 0),
    ],
)
def test_convolution_matches_lax(fast, shape, size, filters, stride, padding):
    assert_same_values_and_gradients(
        lambda x, kernel: fast(x, kernel, stride, padding),
        lambda x, kernel: plain_conv(x, kernel, stride, padding),
        normal(*shape),
        normal(size, size, shape[-1], filters),
    )


@pytest.mark.parametrize(
    ("shape", "filters", "tile"),
    [((6, 31, 32, 64), 80, 4), ((16, 9, 6, 96), 128, 3), ((128, 2, 2, 192), 192, 2)],
)
def test_winograd_matches_lax(shape, filters, tile):
    assert best_tile(shape, filters) == tile
    test_convolution_matches_lax(conv2d, shape, 3, filters, 1, 1)


@pytest.mark.parametrize(
    ("shape", "size", "stride"), [((16, 6, 7, 5), 3, 1), ((3, 8, 7, 4), 5, 2), ((2, 1, 2, 3), 5, 2)]
)
def test_depthwise_convolution_matches_lax(shape, size, stride):
    assert_same_values_and_gradients(
        lambda x, kernel: conv2d(x, kernel, stride, size // 2),
        lambda x, kernel: plain_conv(x, kernel, stride, size // 2),
        normal(*shape),
        normal(size, size, 1, shape[-1]),
    )


@pytest.mark.parametrize(
    ("geometry", "ties"),
    list(itertools.product([(5, 1, 1), (5, 2, 2), (3, 2, 1), (2, 3, 0)], [False, True])),
)
def test_pool_matches_lax(geometry, ties):
    x = normal(2, 11, 9, 3)
    assert_same_values_and_gradients(
        anf_jax.accelerated(lambda x: plain_pool(x, *geometry)),
        lambda x: plain_pool(x, *geometry),
        x.round() if ties else x,
    )


@pytest.mark.parametrize(
    ("train", "activation", "stride", "padding"),
    [(False, "relu", 1, 1), (True, "relu", 1, 1), (True, "swish", 2, "SAME")],
)
def test_first_layer_equals_conv_norm_activation_pool_in_that_order(
    train, activation, stride, padding, monkeypatch
):
    monkeypatch.setattr("anf_jax.kernels.first_layer.RESPONSES_IN_A_PIECE", 600)
    layer = anf_jax.ANF(
        7, 6, 3, stride, same=padding == "SAME", activation=activation, use_bias=True
    )
    stats = {"mean": normal(6), "var": 1 + normal(6) ** 2}
    scale = np.array([1.5, -0.7, 0.3, -2, 1, -1], np.float32)

    @anf_jax.accelerated
    def apply(x, params):
        variables = {"params": params, "batch_stats": {"bn": stats}}
        return layer.apply(variables, x, train, mutable="batch_stats")

    def plain(x, params):
        y = plain_conv(x, params["kernel"], stride, padding) + params["bias"]
        mean, var = (y.mean((0, 1, 2)), y.var((0, 1, 2))) if train else stats.values()
        y = (y - mean) / jnp.sqrt(var + 1e-5) * params["bn"]["scale"] + params["bn"]["bias"]
        return plain_pool(getattr(nn, activation)(y), 3, 1, 1)

    x = normal(4, 12, 11, 3)
    params = {"kernel": normal(7, 7, 3, 6), "bn": {"scale": scale, "bias": normal(6)[::-1]}}
    bias = {"bias": 3 * normal(6)}  # In training its gradient is only rounding error.
    assert_same_values_and_gradients(
        lambda x, params: apply(x, params | bias)[0],
        lambda x, params: plain(x, params | bias),
        x,
        params,
    )
    if train:
        updated = jax.jit(apply)(x, params | bias)[1]["batch_stats"]["bn"]
        y = (
            np.asarray(plain_conv(x, params["kernel"], stride, padding)).reshape(-1, 6)
            + bias["bias"]
        )
        np.testing.assert_allclose(
            updated["mean"], 0.9 * stats["mean"] + 0.1 * y.mean(0), atol=1e-5
        )
        np.testing.assert_allclose(
            updated["var"], 0.9 * stats["var"] + 0.1 * y.var(0, ddof=1), 1e-5
        )


class Assorted(nn.Module):
    """What other people write: uneven padding, groups, dilation, oblong kernels and windows."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (4, 4), 2)(nn.Conv(8, (3, 3), 2)(x))
        x = nn.Conv(8, (3, 3), 2, feature_group_count=8)(x) + nn.max_pool(x, (3, 2), (2, 2), "SAME")
        x = nn.Conv(8, (2, 2), padding="VALID", feature_group_count=8)(x)
        x = nn.Conv(4, (1, 3), feature_group_count=2)(nn.Conv(8, (3, 3), kernel_dilation=2)(x))
        channels_first = lax.conv(x.transpose(0, 3, 1, 2), normal(5, 4, 3, 3), (1, 1), "SAME")
        return jax.checkpoint(lambda x: lax.conv(x, normal(2, 5, 1, 1), (1, 1), "SAME"))(
            channels_first
        )


def test_other_peoples_networks_get_the_kernels_and_the_same_answer(monkeypatch):
    images = normal(2, 29, 30, 3)
    variables = Assorted().init(jax.random.key(0), images)
    fast = anf_jax.accelerated(Assorted().apply)
    assert_same_values_and_gradients(fast, Assorted().apply, variables, images)
    assert str(jax.make_jaxpr(fast)(variables, images)).count("custom_vjp_call") >= 7
    monkeypatch.setenv("ANF_JAX_KERNELS", "plain")
    plain = anf_jax.accelerated(Assorted().apply)
    assert "custom_vjp" not in str(jax.make_jaxpr(plain)(variables, images))


def test_a_model_stays_plain_for_forward_mode_even_after_it_was_accelerated():
    model, images = tiny_classifier(), np.abs(normal(2, 6, 6, 3)) / 4
    gradient = jax.grad(lambda x: anf_jax.accelerated(model)(x).sum())(images)
    _, slope = jax.jvp(lambda x: model(x).sum(), (images,), (np.ones_like(images),))
    assert slope == pytest.approx(float(gradient.sum()), rel=1e-4)
