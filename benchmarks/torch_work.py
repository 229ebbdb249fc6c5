"""Each workload in PyTorch. A function here returns the call to time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cells import Case
from benchmarks.torch_twin import DEVICE, Twin, to_tensors

Timed = Callable[[], Any]


def start(as_library: bool) -> None:
    torch.backends.cudnn.benchmark = True


def device_peak() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def prepare(case: Case, style: str, batch: int) -> Timed:
    cell = case.cell
    work = "autoattack" if cell.work == "fast" else cell.work
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        torch.set_float32_matmul_precision("high")  # TF32, as in our training.
        # Tuning cuDNN for each size of AutoAttack's shrinking batch costs more than it saves.
        torch.backends.cudnn.benchmark = not work.endswith("autoattack")
    # Our engine applies autocast itself, and verifies without it.
    dtype = "float32" if work == "module_autoattack" else cell.dtype
    model = Twin(case.weights, style, dtype, cell.backbone, work)
    options = {"eps": case.eps} if work.endswith("autoattack") else {}
    run = globals()[work](model, case.images, case.labels, batch, **options)
    return run if DEVICE == "cpu" else lambda: (run(), torch.cuda.synchronize())[0]


def _capture_step(model: Twin, step: Callable[..., Any], *examples: Tensor) -> Callable[..., Any]:
    """Return `step` as the replay of a CUDA graph, in the styles that use them."""
    if not model.uses_graphs:
        return step
    inputs, stream = [example.clone() for example in examples], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step(*inputs)

    def replay_step(*batch: Tensor) -> None:
        for captured, tensor in zip(inputs, batch, strict=True):
            captured.copy_(tensor)
        graph.replay()

    return replay_step


def forward(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    x, y = to_tensors(images, labels)
    classify = torch.no_grad()(lambda chunk: model(chunk).argmax(1))
    return lambda: int((torch.cat([classify(chunk) for chunk in x.split(batch)]) == y).sum())


def gradient(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    x, y = to_tensors(images, 0 * labels)

    def compute_gradient(chunk: Tensor, classes: Tensor) -> None:
        chunk = chunk.detach().requires_grad_()
        torch.autograd.grad(functional.cross_entropy(model(chunk), classes), chunk)

    step = _capture_step(model, compute_gradient, x[:batch], y[:batch])

    def run() -> None:
        for chunk in zip(x.split(batch), y.split(batch), strict=True):
            step(*chunk)

    return run


def pgd40(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    import foolbox  # Each peer is needed only for its own work.

    x, _ = to_tensors(images, labels)
    predicted = torch.cat([model(chunk).argmax(1) for chunk in x.split(batch)])
    wrapped, attack = foolbox.PyTorchModel(model, bounds=(0, 1)), foolbox.attacks.LinfPGD()
    chunks = list(zip(x.split(batch), predicted.split(batch), strict=True))
    return lambda: sum(
        int((~attack(wrapped, *chunk, epsilons=1 / 255)[2]).sum()) for chunk in chunks
    )


def autoattack(
    model: Twin, images: np.ndarray, labels: np.ndarray, batch: int, eps: float
) -> Timed:
    from pyautoattack import AutoAttack

    x, y = to_tensors(images, labels)
    for size in (batch, 3, 1) if DEVICE == "cuda" else ():  # Compile before the clock starts.
        chunk = x[:size].clone().requires_grad_()
        torch.autograd.grad(model(chunk).sum(), chunk)
        with torch.no_grad():
            model(x[:size].clone())
    attack = AutoAttack(model, norm="Linf", eps=eps, seed=0, device=DEVICE)
    return lambda: int((attack.run_standard_evaluation(x, y, batch_size=batch)[1] == y).sum())


def module_autoattack(
    model: Twin, images: np.ndarray, labels: np.ndarray, batch: int, eps: float
) -> Timed:
    """Our AutoAttack on the same module. Every call compiles the attacks around the module."""
    import anf_jax

    x, y = to_tensors(images, labels)
    anf_jax.evaluate(model, x, y, eps=eps, attacks="apgd:steps=1")
    return lambda: int(anf_jax.evaluate(model, x, y, eps=eps, attacks="autoattack").robust.sum())


def _signed_steps(loss: Callable[[Tensor], Tensor], x: Tensor, center: Tensor) -> Tensor:
    for _ in range(10):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(x), x)
        x = (x.detach() + 2 / 255 * gradient.sign()).clamp(center - 8 / 255, center + 8 / 255)
        x = x.clamp(0, 1)
    return x


def _training(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int, pgd: bool) -> Timed:
    """Augmentation is left out, in PyTorch's favour."""
    x, y = to_tensors(images, labels)
    optimizer = torch.optim.SGD(model.requires_grad_().parameters(), 0.001, 0.9, weight_decay=1e-4)

    def take_step(x: Tensor, y: Tensor) -> None:
        if pgd:
            model.eval().requires_grad_(False)
            start = (x + torch.empty_like(x).uniform_(-8 / 255, 8 / 255)).clamp(0, 1)
            x = _signed_steps(lambda x: functional.cross_entropy(model(x), y), start, x)
        model.train().requires_grad_()
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    step = _capture_step(model, take_step, x[:batch], y[:batch])

    def run() -> None:
        for chunk in zip(x.split(batch), y.split(batch), strict=True):
            step(*chunk)

    return run


def training(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    return _training(model, images, labels, batch, pgd=False)


def pgd_training(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    return _training(model, images, labels, batch, pgd=True)


def defended(model: Twin, images: np.ndarray, labels: np.ndarray, batch: int) -> Timed:
    """LC-CCA."""
    x, y = to_tensors(images, labels)

    def classify(x: Tensor) -> Tensor:
        compressed = _signed_steps(lambda x: -model.features(x).abs().sum(), x, x)
        with torch.no_grad():
            return model(compressed).argmax(1)

    return lambda: int((torch.cat([classify(chunk) for chunk in x.split(batch)]) == y).sum())
