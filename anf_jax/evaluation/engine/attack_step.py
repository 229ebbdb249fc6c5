"""The compiled attack loop: an array of slots on the device, each at its own step of a run."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from anf_jax.attacks.protocol import Attack, Task
from anf_jax.attacks.threat import Ball, fold_in, length, select

MAX_STEPS_PER_CALL = 100  # Then the host stores progress, and answers Ctrl-C.
LATE_FRACTION = 0.9  # Progress after this fraction of a run means that it has not converged.
type HostOrDeviceArray = Any


class SlotInputs(NamedTuple):
    """What stays constant during each slot's run."""

    clean_images: Array
    keys: Array
    labels: HostOrDeviceArray
    target_classes: HostOrDeviceArray
    restarts: HostOrDeviceArray


class SlotState(NamedTuple):
    """The large arrays of each slot's run, which never leave the device."""

    attack_state: Any
    best_images: Array


class SlotStatus(NamedTuple):
    """The summary of each slot's run, which the host reads after every call."""

    is_active: HostOrDeviceArray
    step_count: HostOrDeviceArray
    margin: HostOrDeviceArray
    earlier_margin: HostOrDeviceArray  # At `LATE_FRACTION` of the run.
    target_margin: HostOrDeviceArray
    zero_gradient: HostOrDeviceArray
    non_finite_gradient: HostOrDeviceArray


class RuntimeParameters(NamedTuple):
    """Traced settings, so that changing them compiles nothing. A NaN `stop_margin` never stops."""

    radius: HostOrDeviceArray
    stop_margin: HostOrDeviceArray
    iteration_count: HostOrDeviceArray
    attack_parameters: Any


def make_initial_status(is_active: np.ndarray) -> SlotStatus:
    """Return the status of runs that have taken no step."""
    unknown = np.full(len(is_active), np.inf, np.float32)
    return SlotStatus(
        is_active=is_active,
        step_count=np.zeros(len(is_active), np.int32),
        margin=unknown,
        earlier_margin=unknown,
        target_margin=unknown,
        zero_gradient=np.zeros_like(is_active),
        non_finite_gradient=np.zeros_like(is_active),
    )


@jax.jit
def make_keys(seed: Array, stream: Array, image_indices: Array, run_indices: Array) -> Array:
    """Randomness follows the image's index, never its slot or device."""
    key = jax.random.fold_in(jax.random.key(seed), stream)
    return fold_in(fold_in(jnp.broadcast_to(key, image_indices.shape), image_indices), run_indices)


@jax.jit
def take_rows(arrays: Any, rows: Array) -> Any:
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), arrays)


@partial(jax.jit, static_argnums=(0, 1))
def start_runs(
    attack: Attack, norm: str, parameters: RuntimeParameters, inputs: SlotInputs
) -> SlotState:
    """Return the state of a new run in every slot."""
    return SlotState(attack.start(_make_task(norm, parameters, inputs)), inputs.clean_images + 0)


@partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnames="state")
def advance_runs(
    attack: Attack,
    norm: str,
    batch_size: int,
    skips_nan_rows: bool,
    model: Partial,
    parameters: RuntimeParameters,
    inputs: SlotInputs,
    state: SlotState,
    status: SlotStatus,
    min_active_count: Array,
) -> tuple[SlotState, SlotStatus]:
    """Step `batch_size` slots at a time, until fewer than `min_active_count` are active.

    The active slots that are furthest behind go next, so every batch is full for as long as there
    are enough of them, and long runs end together.
    """

    def should_continue(carry: tuple[Array, tuple[SlotState, SlotStatus]]) -> Array:
        call_step_count, (_, status) = carry
        has_work = status.is_active.sum() >= min_active_count
        return has_work & (call_step_count < MAX_STEPS_PER_CALL)

    def step_next_batch(carry: Any) -> Any:
        call_step_count, slots = carry
        status: SlotStatus = slots[1]
        priorities = jnp.where(status.is_active, -status.step_count, -jnp.inf)
        _, rows = lax.top_k(priorities, batch_size)
        batch = take_rows((inputs, *slots), rows)
        stepped = _step_batch(attack, norm, skips_nan_rows, model, parameters, *batch)
        return call_step_count + 1, jax.tree.map(partial(_put_rows, rows), slots, stepped)

    return lax.while_loop(should_continue, step_next_batch, (jnp.int32(0), (state, status)))[1]


def _put_rows(rows: Array, array: Array, values: Array) -> Array:
    return array.at[rows].set(values, mode="promise_in_bounds", unique_indices=True)


def _make_task(norm: str, parameters: RuntimeParameters, inputs: SlotInputs) -> Task:
    return Task(
        ball=Ball(inputs.clean_images, parameters.radius, norm),
        labels=inputs.labels,
        targets=inputs.target_classes,
        restart=inputs.restarts,
        keys=inputs.keys,
        numbers=parameters.attack_parameters,
    )


def _step_batch(
    attack: Attack,
    norm: str,
    skips_nan_rows: bool,
    model: Partial,
    parameters: RuntimeParameters,
    inputs: SlotInputs,
    state: SlotState,
    status: SlotStatus,
) -> tuple[SlotState, SlotStatus]:
    """Take one step. An inactive slot keeps its status and its best image."""

    def apply_model(images: Array, keys: Array) -> Array:
        if skips_nan_rows:
            images = select(status.is_active, images, jnp.full_like(images, jnp.nan))
        return model(images, keys)

    task = _make_task(norm, parameters, inputs)
    attack_state, output = attack.step(apply_model, task, state.attack_state, status.step_count)
    is_better = status.is_active & (attack.last_iterate | (output.margin < status.margin))
    margin, step_count = jnp.minimum(output.margin, status.margin), status.step_count + 1
    gradient_norm = jnp.ones_like(margin)
    if output.gradient is not None:
        gradient_norm = length(output.gradient, "l1")
    is_early = step_count <= LATE_FRACTION * parameters.iteration_count
    stepped = SlotStatus(
        is_active=(step_count < parameters.iteration_count) & ~(margin <= parameters.stop_margin),
        step_count=step_count,
        margin=margin,
        earlier_margin=jnp.where(is_early, margin, status.earlier_margin),
        target_margin=jnp.minimum(
            status.target_margin, jnp.inf if output.gap is None else output.gap
        ),
        zero_gradient=status.zero_gradient | (gradient_norm == 0) & (margin > 0),
        non_finite_gradient=status.non_finite_gradient | ~jnp.isfinite(gradient_norm),
    )
    best_images = select(is_better, output.images, state.best_images)
    return SlotState(attack_state, best_images), select(status.is_active, stepped, status)
