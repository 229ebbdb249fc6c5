"""What each kernel pays: the time of a work without it, over the time with it. Run on one core."""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import anf_jax
from benchmarks.reference import print_row


def _plain_kernel_gradient(grad: Any, x: Any, size: int, stride: int, padding: int) -> Any:
    import jax

    from anf_jax.layers.convolution import conv2d

    kernel = jax.numpy.zeros((size, size, x.shape[3], grad.shape[3]))
    return jax.vjp(lambda kernel: conv2d(x, kernel, stride, padding), kernel)[1](grad)[0]


def _removals() -> list[tuple[str, str, bool, str, Any]]:
    """A kernel, the config that it is timed on, whether in training, and what to put where."""
    from anf_jax.kernels import switch
    from anf_jax.kernels.direct import lax_conv
    from anf_jax.kernels.first_layer import Formulation

    kernel_for = switch._kernel_for

    def without(unwanted: Callable[[Any], bool]) -> Any:
        return lambda step, others: None if unwanted(step) else kernel_for(step, others)

    def convolves(step: Any) -> bool:
        return step.primitive.name == "conv_general_dilated"

    def grouped(step: Any) -> bool:
        return step.params.get("feature_group_count", 1) > 1

    def pools(step: Any) -> bool:
        return not convolves(step)

    def select_plain(*_: Any) -> Formulation:
        return Formulation.PLAIN

    def ungrouped(x: Any, kernel: Any, stride: int, margins: Any) -> Any:
        return lax_conv(x, kernel, (stride, stride), margins)

    own_gradient = "convolution.direct_kernel_gradient", _plain_kernel_gradient
    return [
        ("convolution", "resnet20_baseline", False, "switch._kernel_for", without(convolves)),
        ("direct", "resnet20_baseline", False, "convolution.direct_conv2d", ungrouped),
        ("direct, kernel gradients", "resnet20_baseline", True, *own_gradient),
        ("winograd", "resnet18_sat", False, "convolution.best_tile", lambda *_: None),
        ("depthwise", "efficientnet_b0_baseline", False, "switch._kernel_for", without(grouped)),
        ("pooling", "vgg16_baseline", False, "switch._kernel_for", without(pools)),
        ("spectral", "resnet20_anf", False, "first_layer.spectral_is_cheaper", lambda *_: False),
        ("first_layer", "resnet20_anf", False, "switch.select_formulation", select_plain),
    ]


def seconds(config: str, train: bool) -> float:
    """Of a gradient inside a loop, as attacks and training take it."""
    import jax
    import numpy as np

    from anf_jax.config.files import settings_of
    from anf_jax.models.batching import chunk_size
    from anf_jax.models.network import variable_shapes
    from anf_jax.runs.assembly import build_network
    from benchmarks.jax_work import _draw

    jax.clear_caches()
    shape, rng = (32, 32, 3), np.random.default_rng(0)
    network = build_network(settings_of(anf_jax.load_config(config)).model, shape, 10)
    variables = jax.tree.map_with_path(lambda *a: _draw(rng, *a), variable_shapes(network, shape))
    images = rng.random((2, 64 if train else chunk_size(variables, shape), *shape), np.float32)

    @anf_jax.accelerated
    def loss(variables: Any, x: Any) -> Any:
        features, _ = network.apply(variables, x, train, method="features", mutable="batch_stats")
        return jax.numpy.square(features).sum()

    gradient = jax.grad(loss, 0 if train else 1)
    loop = jax.jit(lambda variables, images: jax.lax.map(lambda x: gradient(variables, x), images))
    arguments, times = jax.device_put((variables, images)), []
    for _ in range(4):
        began = time.process_time()
        jax.block_until_ready(loop(*arguments))
        times.append(time.process_time() - began)
    return min(times)


def main() -> None:
    anf_jax.configure_process(progress=False)
    print_row("Kernel", "Network", "Work", "Without it, over with it")
    for name, config, train, place, replacement in _removals():
        with patch(f"anf_jax.kernels.{place}", replacement):
            slower = seconds(config, train)
        work = "training" if train else "attack"
        print_row(name, config, work, f"{slower / seconds(config, train):.2f}")


if __name__ == "__main__":
    main()
