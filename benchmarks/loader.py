"""Streaming ImageNet's crops from JPEG files: speed beside PyTorch's DataLoader, and peak memory.

The photographs in the given folder are linked many times over into class folders.
"""

import argparse
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from anf_jax.data.decoding import random_box
from anf_jax.data.sources import open_dataset
from anf_jax.data.splits import Wanted
from anf_jax.runtime.host import cpu_cores
from anf_jax.training.feed import Feed
from benchmarks.commands import timed
from benchmarks.reference import print_row

BATCH, FEW, MANY = 64, 640, 6400
SMALL_RUN = {
    "model.backbone": "resnet8",
    "model.width": 4,
    "model.first_layer.kernel": 3,
    "model.first_layer.filters": 4,
    "model.first_layer.stride": 4,
    "train.epochs": 1,
    "train.batch_size": BATCH,
    "data.validation_samples": 0,
    "eval.attacks": "gaussian",
    "eval.mpsnr_attack": "",
    "analysis.after_training": "",
}


class Photographs(torch.utils.data.Dataset):
    """What torchvision's ImageFolder, RandomResizedCrop and PILToTensor do with Pillow."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.files[index]).convert("RGB")
        crop = image.crop(tuple(random_box(*image.size, np.random.default_rng(index))))
        return torch.from_numpy(np.array(crop.resize((224, 224), Image.Resampling.BILINEAR)))


def link(photographs: list[Path], folder: Path, count: int) -> Path:
    for split, size in (("train", count), ("val", 8)):
        for number, photograph in zip(range(size), cycle(photographs)):
            (parent := folder / split / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
            (parent / f"{number}.jpg").symlink_to(photograph)
    return folder


def images_a_second(batches: object, count: int) -> str:
    began = time.perf_counter()
    for _ in batches:
        pass
    return f"{count / (time.perf_counter() - began):.0f}"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photographs", type=Path)
    photographs = sorted(arguments.parse_args().photographs.resolve().glob("*.JPEG"))
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        folder = link(photographs, root / "speed", 3 * FEW)
        files = sorted(folder.glob("train/*/*"))
        theirs = torch.utils.data.DataLoader(
            Photographs(files), BATCH, True, num_workers=cpu_cores()
        )
        rates = [images_a_second(theirs, len(files)) for _ in range(3)]
        print_row("DataLoader, images a second", *rates)
        split = open_dataset(str(folder), wanted=Wanted(imagenet_crops=True)).train
        feed = Feed(split, BATCH, parts=1, seed=0)
        print_row(
            "anf_jax, images a second",
            *(images_a_second(feed.epoch(n), len(files)) for n in range(3)),
        )
        for count in (FEW, MANY):
            fields = SMALL_RUN | {"data.source": link(photographs, root / str(count), count)}
            flags = [f"--config.{field}={value}" for field, value in fields.items()]
            run = "--config=resnet50_imagenet_baseline", f"--workdir={root}/run{count}", *flags
            seconds, peak = timed(*run, cache=root / f"cache{count}")
            print_row(f"An epoch of {count:,} images", f"{seconds:.0f} s", f"{peak:.2f} GB")


if __name__ == "__main__":
    main()
