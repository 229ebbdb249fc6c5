"""Learning-rate schedules and optimisers, matching PyTorch's updates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array


def make_schedule(
    name: str, peak: float, steps: int, warmup: int, milestones: Sequence[float] = ()
) -> optax.Schedule:
    """A linear warm-up, then a decay that ends at `steps`.

    `step` divides the rate by ten at each milestone, given as a share of `steps`. Past its end,
    `cosine` rises again, as PyTorch's CosineAnnealingLR does.
    """
    remaining = steps - warmup
    drops = {round(share * steps) - warmup: 0.1 for share in milestones if name == "step"}
    decays = {
        # Optax's cosine stays at zero past its end.
        "cosine": lambda step: peak * (1 + jnp.cos(jnp.pi * step / remaining)) / 2,
        "linear": optax.linear_schedule(peak, 0, remaining),
    }
    rise = optax.linear_schedule(peak / max(warmup, 1), peak, warmup - 1)
    decay = decays.get(name) or optax.piecewise_constant_schedule(peak, drops)
    return optax.join_schedules([rise, decay], [warmup])


def make_optimizer(
    name: str,
    schedule: optax.Schedule,
    momentum: float,
    weight_decay: float,
    muon_share: float = 1.0,
) -> optax.GradientTransformation:
    """Weight decay applies to every parameter, BatchNorm's included.

    `muon` orthogonalises the backbone's kernel updates (Jordan et al., 2024), at `muon_share` of
    the rate. The first layer keeps SGD, which learns low frequencies first.
    """
    if name == "adamw":
        return optax.adamw(schedule, b1=momentum, weight_decay=weight_decay)
    sgd = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, momentum))
    if name == "sgd":
        return sgd
    as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            beta=momentum,
            weight_dimension_numbers=lambda kernels: jax.tree.map(lambda _: as_matrix, kernels),
        ),
        optax.scale(muon_share),
        # The kernels then shrink by as much in a step as they would under SGD with momentum.
        optax.add_decayed_weights(weight_decay / (1 - momentum)),
        optax.scale_by_learning_rate(schedule),
    )
    return optax.partition({"muon": muon, "sgd": sgd}, partial(jax.tree.map_with_path, _updater))


def _updater(path: tuple[Any, ...], parameter: Array) -> str:
    mixes_channels = parameter.ndim == 4 and parameter.shape[2] > 1
    return "muon" if path[0].key == "body" and mixes_channels else "sgd"
