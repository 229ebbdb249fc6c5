"""The cells of the speed matrix, and its named subsets."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.foreign import FOREIGN

# Forward passes an image, roughly, which sets how many images a cell gets.
WORKS = {
    "forward": 1,
    "gradient": 2,
    "training": 3,
    "pgd_training": 23,
    "defended": 21,
    "pgd40": 80,
    "autoattack": 7000,
    "fast": 7000,
}
# For each backbone, the shipped configs that lend it their first layers, and its image size.
NETWORKS = {
    "resnet20": ("resnet20", 32),
    "resnet18": ("resnet50_tiny", 32),
    "vgg16": ("vgg16", 32),
    "wrn28_10": ("wrn28_10", 32),
    "efficientnet_b0": ("efficientnet_b0", 32),
    "resnet34": ("resnet50_tiny", 64),
    "resnet50": ("resnet50_imagenet", 224),
}
FIRST_LAYERS, DTYPES, SIDES = ("baseline", "anf"), ("float32", "bfloat16"), (32, 64, 224)
PASSES = ("forward", "gradient", "training")


@dataclass(frozen=True)
class Cell:
    """Without `side`, the network's own; without `images`, about half a second's worth."""

    backbone: str
    first_layer: str
    work: str
    dtype: str = "float32"
    side: int | None = None
    images: int | None = None


@dataclass(frozen=True)
class Case:
    """What both sides get. PyTorch chooses among `batches`; training has one, which both use."""

    cell: Cell
    weights: Path
    images: np.ndarray
    labels: np.ndarray
    batches: list[int]
    eps: float = 1 / 255


def cross(
    backbones: Iterable[str],
    first_layers: Iterable[str],
    works: Iterable[str],
    dtypes: Iterable[str] = DTYPES[:1],
    sides: Iterable[int | None] = (None,),
    images: Iterable[int | None] = (None,),
) -> list[Cell]:
    axes = product(backbones, first_layers, dtypes, sides, images, works)
    return [Cell(backbone, first, work, *rest) for backbone, first, *rest, work in axes]


SUBSETS = {
    "quick": cross(["resnet20"], ["anf"], [*PASSES, "pgd40"]),
    "targets": cross(["resnet20"], ["anf"], WORKS),
    "foreign": cross(FOREIGN, ["own"], ["pgd40"]),
    "attacks": cross(NETWORKS, ["baseline"], ["pgd40"]),
    "backbones": cross(NETWORKS, FIRST_LAYERS, PASSES),
    "all": cross(NETWORKS, FIRST_LAYERS, WORKS, DTYPES, SIDES, (8, None)),
}
