"""Backbones by name."""

import re

from anf_jax.errors import InputError
from anf_jax.models.body import Body, Borrowed
from anf_jax.models.efficientnet import EfficientNet
from anf_jax.models.resnet import ResNet
from anf_jax.models.vgg import VGG
from anf_jax.models.wide_resnet import WideResNet
from anf_jax.registry import Registry

THREE_STAGES, FOUR_STAGES = (1, 2, 2), (1, 2, 2, 2)

_SHIPPED = {
    **{f"resnet{6 * n + 2}": ResNet((n,) * 3, THREE_STAGES, 16, "fan_in") for n in (1, 3, 5, 9)},
    "resnet18": ResNet((2, 2, 2, 2), FOUR_STAGES, 64),
    "resnet34": ResNet((3, 4, 6, 3), FOUR_STAGES, 64),
    "resnet50": ResNet((3, 4, 6, 3), FOUR_STAGES, 64, bottleneck=True),
    "vgg16": VGG((1, 2, 3, 3, 3), (2, 2, 2, 2, 2), 64),
    "efficientnet_b0": EfficientNet.scaled(1.0, 1.0, dropout=0.2),
    "efficientnet_b1": EfficientNet.scaled(1.0, 1.1, dropout=0.2),
    "efficientnet_b2": EfficientNet.scaled(1.1, 1.2, dropout=0.3),
    "efficientnet_b3": EfficientNet.scaled(1.2, 1.4, dropout=0.3),
    "wrn28_10": WideResNet((4, 4, 4), THREE_STAGES, 160, "fan_in"),
}
BACKBONES = Registry[Body]("backbone", _SHIPPED)


def backbone(name: str) -> Body:
    """One of `BACKBONES`, or `wrn<depth>_<widening>`."""
    if wide := re.fullmatch(r"wrn-?(\d{1,3})[_-](\d{1,2})", name):
        depth, widening = map(int, wide.groups())
        if depth < 10 or depth % 6 != 4 or not widening:
            raise InputError(
                f"There is no {name}. Give a depth of 10, 16, 22, 28, ... and a widening of 1 or "
                "more, as in wrn28_10."
            )
        return WideResNet((depth // 6,) * 3, THREE_STAGES, 16 * widening, "fan_in")
    part = BACKBONES.get_part(name)
    return part if isinstance(part, Body) else Borrowed((1,), (1,), 1, module=part)
