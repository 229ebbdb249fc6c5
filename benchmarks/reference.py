"""The reference folder: CIFAR-10, PyTorch weights, and what Foolbox and AutoAttack found on them.

It holds `data/cifar10/*.parquet`, `reference/<model>.safetensors` and `reference/results.json`,
and four public robust networks in `reference/robust`.
"""

import argparse
import json
import os
import runpy
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from anf_jax.config.files import load_config, settings_of
from anf_jax.data.decoding import Framing
from anf_jax.data.sources import open_dataset

MODELS = ("resnet20_anf", "resnet20_baseline", "resnet20_idelbayev")
CLASSES = tuple("0123456789")
ROBUST = ("resnet4b", "cnn_a_mix", "provable_linf", "provable_l2")


class Reference:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.records = json.loads((self.folder / "reference" / "results.json").read_text())

    def weights(self, name: str) -> Path:
        return self.folder / "reference" / f"{name}.safetensors"

    def config(self, name: str) -> ConfigDict:
        config = load_config("resnet20_anf" if name == "resnet20_anf" else "resnet20_baseline")
        config.data.source = str(self.folder / "data" / "cifar10")
        config.model.weights = str(self.weights(name))
        config.model.update(mean="0", std="1")
        if name == "resnet20_idelbayev":
            config.model.update(
                shortcut="zero-pad", mean="0.485,0.456,0.406", std="0.229,0.224,0.225"
            )
        return config

    def model(self, name: str) -> Any:
        # Imported here, so that the PyTorch side of a benchmark runs without JAX in its process.
        import jax

        from anf_jax.models.classifier import Classifier
        from anf_jax.models.torch_weights import fitted
        from anf_jax.models.weights import read_weights
        from anf_jax.runs.assembly import build_network

        network = build_network(settings_of(self.config(name)).model, (32, 32, 3), 10)
        variables = fitted(read_weights(str(self.weights(name))), network, (32, 32, 3))
        return Classifier(network, jax.device_put(variables), CLASSES, Framing((32, 32, 3)))

    def robust_module(self, name: str) -> Any:
        """One of the small public robust networks, in PyTorch."""
        folder = self.folder / "reference" / "robust"
        return runpy.run_path(str(folder / "networks.py"))["load"](folder / f"{name}.safetensors")

    def robust_record(self, name: str) -> dict[str, Any]:
        records = json.loads((self.folder / "reference" / "robust" / "results.json").read_text())
        return next(record for record in records if record["model"] == name)

    def images(self, count: int, first: int = 0) -> tuple[np.ndarray, np.ndarray]:
        test = open_dataset(str(self.folder / "data" / "cifar10")).test
        chosen = test.select(slice(first, first + count))
        return chosen.load(), chosen.labels

    def record(self, model: str, attack: str) -> dict[str, Any]:
        return next(r for r in self.records if (r["model"], r["attack"]) == (model, attack))

    @staticmethod
    def verdicts(record: dict[str, Any]) -> np.ndarray:
        return np.array([digit == "1" for digit in record["robust"]])


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    folder = os.environ.get("ANF_JAX_REFERENCE")
    arguments.add_argument("--reference", type=Reference, default=folder, required=not folder)
    return arguments


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
