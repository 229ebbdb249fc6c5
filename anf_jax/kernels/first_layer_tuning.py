"""Which formulation of the first layer to use on this device."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from anf_jax.kernels.autotuning import select_fastest
from anf_jax.kernels.first_layer import GPU_CONVOLUTIONS, Formulation, apply_first_layer
from anf_jax.layers.first_layer import ANF
from anf_jax.runtime.platform import platform
from anf_jax.runtime.precision import Precision, use_precision
from anf_jax.tracing.autocast import autocast

MAX_UNTUNED_KERNEL = 5  # Without a pool, a kernel of this size is an ordinary convolution.
# Pixels in the timed batch. One batch size stands for all, so that they share their arithmetic.
TIMED_PIXELS = {"cpu": 2**11, "accelerator": 2**18}
IRRELEVANT_FIELDS = ("parent", "name", "kernel_init", "axis_name")


def are_kernels_enabled() -> bool:
    return os.environ.get("ANF_JAX_KERNELS") != "plain"


def select_formulation(
    layer: ANF, image_shape: tuple[int, ...], train: bool, precision: Precision
) -> Formulation:
    """Time the weights' gradient if `train`, and otherwise the images' gradient."""
    if not are_kernels_enabled():
        return Formulation.PLAIN
    if platform().is_cpu:
        return Formulation.CPU
    if layer.kernel <= MAX_UNTUNED_KERNEL and layer.pool == 1:
        return Formulation.PLAIN
    names = (field.name for field in fields(layer) if field.name not in IRRELEVANT_FIELDS)
    settings = {name: getattr(layer, name) for name in names}
    candidates = {
        str(formulation): partial(
            _compile_gradient, formulation, settings, image_shape, train, precision
        )
        for formulation in (Formulation.PLAIN, *GPU_CONVOLUTIONS)
    }
    return Formulation(select_fastest(candidates, (settings, image_shape, train, precision)))


def intercept_first_layer(get_formulation: Callable[[ANF, Array, bool], Formulation]) -> Any:
    """Return a context in which each `ANF` uses `get_formulation(layer, images, train)`."""

    def intercept(method: Any, arguments: Any, options: Any, context: Any) -> Any:
        if type(context.module) is ANF and context.method_name == "respond":
            images, *_, train = arguments
            formulation = get_formulation(context.module, images, train)
            if formulation is not Formulation.PLAIN:
                return apply_first_layer(formulation, context.module, *arguments)
        return method(*arguments, **options)

    return nn.intercept_methods(intercept)


def _compile_gradient(
    formulation: Formulation,
    settings: dict[str, Any],
    image_shape: tuple[int, ...],
    train: bool,
    precision: Precision,
) -> Callable[[], Any]:
    layer, generator = ANF(**settings), np.random.default_rng(0)
    pixel_count = TIMED_PIXELS["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    batch_shape = max(pixel_count // (image_shape[0] * image_shape[1]), 1), *image_shape
    images = generator.random(batch_shape, np.float32)
    variables = jax.tree.map(
        lambda leaf: generator.random(leaf.shape, np.float32) / 16,
        jax.eval_shape(layer.init, jax.random.key(0), images),
    )

    def apply_layer(variables: Any, images: Array) -> Array:
        with intercept_first_layer(lambda *_: formulation):
            return layer.apply(variables, images, train, mutable="batch_stats")[0]

    def compute_loss(variables: Any, images: Array) -> Array:
        apply = autocast(apply_layer) if precision is Precision.FLOAT16 else apply_layer
        return jnp.square(apply(variables, images)).sum()

    arguments = jax.device_put((variables, images))
    with use_precision(precision):
        lowered = jax.jit(jax.grad(compute_loss, 0 if train else 1)).lower(*arguments)
    return partial(lowered.compile(), *arguments)
