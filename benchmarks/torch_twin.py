"""An exported network in PyTorch, in each of the styles that a tuned program chooses from."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anf_jax import pytorch
from benchmarks.foreign import FOREIGN, torch_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAPTURED_WORKS = ("gradient", "training", "pgd_training")


class _ChannelsLast(torch.autograd.Function):
    """AutoAttack needs contiguous input gradients, so the backward pass converts back."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad.contiguous()


class _Foreign(nn.Module):
    def __init__(self, name: str, file: Path, style: str) -> None:
        super().__init__()
        with torch.device(DEVICE):
            self.features = torch_model(name, pickle.loads(file.read_bytes()), style != "eager")
        self.head = nn.Identity()


class Twin(nn.Module):
    """`style` is `eager` (the paper's stack), `channels_last`, or on top of that `graphed` or
    `compiled`. On a GPU, the last two replay each step of `CAPTURED_WORKS` as one CUDA graph.
    """

    def __init__(
        self, file: Path, style: str, dtype: str = "float32", name: str = "", work: str = ""
    ) -> None:
        super().__init__()
        self.style, self.dtype = style, getattr(torch, dtype)
        self.uses_graphs = DEVICE == "cuda" and style in ("graphed", "compiled")
        self.net = _Foreign(name, file, style) if name in FOREIGN else pytorch.load(file).to(DEVICE)
        self._features: Callable[[Tensor], Tensor] = self.net.features
        if style != "eager":
            self.net.to(memory_format=torch.channels_last)
        if style == "compiled":
            torch.compiler.reset()
            is_dynamic = work == "autoattack"  # Its batch shrinks as images are broken.
            captures = self.uses_graphs and not is_dynamic and work not in CAPTURED_WORKS
            options = {"freezing": True, "triton.cudagraphs": captures}
            self._features = torch.compile(self.net.features, options=options, dynamic=is_dynamic)
        self.eval().requires_grad_(False)

    def features(self, x: Tensor) -> Tensor:
        dtype = None if self.dtype == torch.float32 else self.dtype
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None, cache_enabled=False):
            return self._features(x if self.style == "eager" else _ChannelsLast.apply(x)).float()

    def forward(self, x: Tensor) -> Tensor:
        return self.net.head(self.features(x))


def to_tensors(images: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float() / 255
    return pixels.to(DEVICE), torch.from_numpy(labels).long().to(DEVICE)
