"""Our networks, written again the ordinary way in PyTorch, to load what `--mode=export` writes.

It shares no code with the JAX networks and needs only `torch` and `safetensors`, so this one file
can be copied to wherever the weights are checked.
"""

import json
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import pad, relu, silu

Spec = dict[str, Any]


def load(file: str | os.PathLike[str]) -> "Twin":
    """A module in inference mode, from (N, C, H, W) pixels in [0, 1] to logits."""
    with safe_open(file, "pt") as stored:
        card = json.loads(stored.metadata()["anf_jax"])
    twin = FAMILIES[card["model"]["family"]](
        card["model"], card["image_shape"][2], len(card["class_names"])
    )
    twin.load_state_dict(load_file(file))
    return twin.eval()


def conv(inputs: int, outputs: int, size: int, stride: int = 1, **options: Any) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, **{"bias": False} | options)


class Twin(nn.Module):
    """Normalisation and the first layer's geometry. Subclasses register the layers."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, self.first = spec, spec["first_layer"]
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(spec[name]).view(-1, 1, 1), persistent=False)
        pool = self.first["pool"], self.first["pool_stride"], self.first["pool_padding"]
        self.pool = nn.MaxPool2d(*pool) if pool[0] > 1 else nn.Identity()

    def first_conv(self, channels: int, bias: bool) -> nn.Conv2d:
        first = self.first
        padding = 0 if first["same"] else first["padding"]
        return nn.Conv2d(
            channels, first["filters"], first["kernel"], first["stride"], padding, bias=bias
        )

    def prepare(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        if not self.first["same"]:
            return x
        size, stride = self.first["kernel"], self.first["stride"]
        totals = [
            max((-(-n // stride) - 1) * stride + size - n, 0) for n in (x.shape[3], x.shape[2])
        ]
        return pad(x, [side for total in totals for side in (total // 2, total - total // 2)])

    def stack(
        self, block: Callable[[int, int, int], tuple[nn.Module, int]]
    ) -> tuple[list[Any], int]:
        """Stages of `block(inputs, stage, stride)`, and the channels that leave the last."""
        stages, channels = [], self.first["filters"]
        for stage, (count, stride) in enumerate(
            zip(self.spec["blocks"], self.spec["strides"], strict=True)
        ):
            stages.append(nn.Sequential())
            for index in range(count):
                module, channels = block(channels, stage, 1 if index else stride)
                stages[-1].append(module)
        return stages, channels

    def add_layers(self, stages: list[Any]) -> None:
        self.stages = stages
        for number, stage in enumerate(stages, 1):
            self.add_module(f"layer{number}", stage)

    def features(self, x: Tensor) -> Tensor:
        x = self.pool(relu(self.bn1(self.conv1(self.prepare(x)))))
        for stage in self.stages:
            x = stage(x)
        return x.mean((2, 3))

    def head(self, features: Tensor) -> Tensor:
        return self.fc(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, spec: Spec) -> None:
        super().__init__()
        self.stride, self.bottleneck = stride, spec["bottleneck"]
        self.outputs = 4 * width if self.bottleneck else width
        if self.bottleneck:
            self.conv1, self.conv2 = conv(inputs, width, 1), conv(width, width, 3, stride)
            self.conv3, self.bn3 = conv(width, self.outputs, 1), nn.BatchNorm2d(self.outputs)
        else:
            self.conv1, self.conv2 = conv(inputs, width, 3, stride), conv(width, width, 3)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.extra = self.outputs - inputs
        self.downsample = nn.Sequential()
        if self.extra < 0 or (spec["shortcut"] == "projection" and (self.extra or stride > 1)):
            self.downsample.extend(
                [conv(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)]
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(relu(y)))
        if len(self.downsample):
            x = self.downsample(x)
        elif self.extra or self.stride > 1:
            channels = (self.extra // 2, self.extra - self.extra // 2)
            x = pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, *channels))
        return relu(x + y)


class ResNet(Twin):
    def __init__(self, spec: Spec, channels: int, classes: int) -> None:
        super().__init__(spec)

        def block(inputs: int, stage: int, stride: int) -> tuple[nn.Module, int]:
            module = ResidualBlock(inputs, spec["width"] * 2**stage, stride, spec)
            return module, module.outputs

        self.conv1, self.bn1 = (
            self.first_conv(channels, False),
            nn.BatchNorm2d(self.first["filters"]),
        )
        stages, features = self.stack(block)
        self.add_layers(stages)
        self.fc = nn.Linear(features, classes)


class WideBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, width, 3, bias=True)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), conv(width, width, 3, stride, bias=True)
        self.downsample = nn.Sequential()
        if inputs != width or stride > 1:
            self.downsample.append(conv(inputs, width, 1, stride, bias=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(x) + self.conv2(relu(self.bn2(self.conv1(relu(self.bn1(x))))))


class WideResNet(Twin):
    def __init__(self, spec: Spec, channels: int, classes: int) -> None:
        super().__init__(spec)

        def block(inputs: int, stage: int, stride: int) -> tuple[nn.Module, int]:
            width = spec["width"] * 2**stage
            return WideBlock(inputs, width, stride), width

        self.conv1 = self.first_conv(channels, True)
        stages, features = self.stack(block)
        self.add_layers(stages)
        self.bn1, self.fc = nn.BatchNorm2d(features), nn.Linear(features, classes)

    def features(self, x: Tensor) -> Tensor:
        x = self.pool(self.conv1(self.prepare(x)))
        for stage in self.stages:
            x = stage(x)
        return relu(self.bn1(x)).mean((2, 3))


class VGG(Twin):
    def __init__(self, spec: Spec, channels: int, classes: int) -> None:
        super().__init__(spec)

        def block(inputs: int, stage: int, _: int) -> tuple[nn.Module, int]:
            width = spec["width"] * min(2**stage, 8)
            layers = OrderedDict(
                conv=conv(inputs, width, 3, bias=True), bn=nn.BatchNorm2d(width), relu=nn.ReLU()
            )
            return nn.Sequential(layers), width

        self.conv1, self.bn1 = (
            self.first_conv(channels, True),
            nn.BatchNorm2d(self.first["filters"]),
        )
        stages, features = self.stack(block)
        for stage, pool in zip(stages, spec["strides"], strict=True):
            stage.append(nn.MaxPool2d(pool) if pool > 1 else nn.Identity())
        self.add_layers(stages)
        self.fc = nn.Linear(features, classes)


class MBConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, expands: bool) -> None:
        super().__init__()
        wide, narrow = 6 * inputs if expands else inputs, max(inputs // 4, 1)
        self.expands, self.residual = expands, stride == 1 and inputs == outputs
        self.conv_dw, self.bn1 = conv(wide, wide, size, stride, groups=wide), nn.BatchNorm2d(wide)
        self.se = nn.Sequential(
            OrderedDict(
                mean=nn.AdaptiveAvgPool2d(1),
                conv_reduce=nn.Conv2d(wide, narrow, 1),
                swish=nn.SiLU(),
                conv_expand=nn.Conv2d(narrow, wide, 1),
                gate=nn.Sigmoid(),
            )
        )
        self.conv_pw = conv(inputs, wide if expands else outputs, 1)
        self.bn2 = nn.BatchNorm2d(wide if expands else outputs)
        if expands:
            self.conv_pwl, self.bn3 = conv(wide, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.expands:
            y = silu(self.bn2(self.conv_dw(silu(self.bn1(self.conv_pw(x))))))
            y = self.bn3(self.conv_pwl(y * self.se(y)))
        else:
            y = silu(self.bn1(self.conv_dw(x)))
            y = self.bn2(self.conv_pw(y * self.se(y)))
        return x + y if self.residual else y


class EfficientNet(Twin):
    """Without stochastic depth and dropout, which act only in training."""

    def __init__(self, spec: Spec, channels: int, classes: int) -> None:
        super().__init__(spec)

        def widened(count: int) -> int:
            exact = count * spec["scale"] * spec["width"] / 16
            rounded = max(8, int(exact + 4) // 8 * 8)
            return rounded if rounded >= 0.9 * exact else rounded + 8

        def block(inputs: int, stage: int, stride: int) -> tuple[nn.Module, int]:
            outputs = widened((16, 24, 40, 80, 112, 192, 320)[stage])
            size = (3, 3, 5, 3, 5, 5, 3)[stage]
            return MBConv(inputs, outputs, size, stride, expands=stage > 0), outputs

        self.conv_stem, self.bn1 = (
            self.first_conv(channels, False),
            nn.BatchNorm2d(self.first["filters"]),
        )
        stages, outputs = self.stack(block)
        self.blocks = nn.Sequential(*stages)
        self.conv_head, self.bn2 = conv(outputs, widened(1280), 1), nn.BatchNorm2d(widened(1280))
        self.classifier = nn.Linear(widened(1280), classes)

    def features(self, x: Tensor) -> Tensor:
        x = self.blocks(self.pool(silu(self.bn1(self.conv_stem(self.prepare(x))))))
        return silu(self.bn2(self.conv_head(x))).mean((2, 3))

    def head(self, features: Tensor) -> Tensor:
        return self.classifier(features)


FAMILIES = {family.__name__: family for family in (ResNet, WideResNet, VGG, EfficientNet)}
