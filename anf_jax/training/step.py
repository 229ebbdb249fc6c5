"""The one training step, written for one device and spread over all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu import metrics
from flax import struct
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from anf_jax.attacks.threat import fold_in
from anf_jax.data.augmentation import Augmentation
from anf_jax.kernels.switch import Formulations, enable_kernels
from anf_jax.models.batching import as_pixels
from anf_jax.models.body import Borrowed
from anf_jax.models.classifier import Classifier
from anf_jax.models.network import Network, Variables
from anf_jax.runtime.platform import DEVICE_AXIS, platform, spread
from anf_jax.training.feed import Batches
from anf_jax.training.objectives import Batch, Loss, Objective, ObjectiveSettings


@struct.dataclass
class TrainState:
    """Everything that a resumed run needs. The two averages cover the current epoch."""

    step: Array
    variables: Variables
    averaged: Variables | None
    optimizer: optax.OptState
    loss: metrics.Average
    accuracy: metrics.Average

    @property
    def weights(self) -> Variables:
        """The variables to evaluate."""
        return self.variables if self.averaged is None else self.averaged

    def new_epoch(self) -> "TrainState":
        loss, accuracy = jax.tree.map(jnp.zeros_like, (self.loss, self.accuracy))
        return replace(self, loss=loss, accuracy=accuracy)


Step = Callable[[TrainState, Batches], TrainState]


@dataclass(frozen=True)
class Recipe:
    """All that defines a step. An `averaging` of 0 keeps no average of the weights.

    Without `formulations`, the first layer takes those that are fastest on this device.
    """

    network: Network
    optimizer: optax.GradientTransformation
    objective: Objective
    settings: ObjectiveSettings
    augmentation: Augmentation
    averaging: float
    seed: int
    formulations: Formulations | None = None

    def initial_state(self, variables: Variables) -> TrainState:
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            variables=variables,
            averaged=jax.tree.map(jnp.array, variables) if self.averaging else None,
            optimizer=self.optimizer.init(variables["params"]),
            loss=metrics.Average.empty(),
            accuracy=metrics.Average.empty(),
        )

    def compile(self, parallelism: str, devices: Sequence[Any]) -> Step:
        """The state must be a whole copy on each of the devices."""
        if parallelism == "pmap":
            mapped = jax.pmap(
                self._steps, DEVICE_AXIS, in_axes=(None, 2), out_axes=None, devices=devices
            )

            def by_device(array: np.ndarray) -> np.ndarray:
                return array.reshape(*array.shape[:2], len(devices), -1, *array.shape[3:])

            return lambda state, batches: mapped(state, jax.tree.map(by_device, batches))

        shares, jitted, programs = spread(devices, axis=2), self.jitted(devices), dict[Any, Any]()

        def step(state: TrainState, batches: Batches) -> TrainState:
            if not isinstance(batches.images, Array):
                batches = jax.make_array_from_process_local_data(shares, batches)
            if (shape := batches.images.shape) not in programs:
                programs[shape] = jitted.lower(state, batches).compile()
                scratch = programs[shape].memory_analysis().temp_size_in_bytes
                cure = "Raise train.accumulation, or lower data.image_size."
                platform().require_memory(len(devices) * scratch, "A training step", cure)
            return programs[shape](state, batches)

        return step

    def jitted(self, devices: Sequence[Any]) -> Any:
        shares = spread(devices, axis=2)
        per_device = jax.shard_map(
            self._steps,
            mesh=shares.mesh,
            in_specs=(PartitionSpec(), shares.spec),
            out_specs=PartitionSpec(),
            check_vma=False,  # The check rejects loops whose carry starts as a constant.
        )
        return jax.jit(per_device, donate_argnums=0)

    def _steps(self, state: TrainState, batches: Batches) -> TrainState:
        return lax.scan(lambda state, parts: (self._step(state, parts), None), state, batches)[0]

    def _step(self, state: TrainState, parts: Batches) -> TrainState:
        params = state.variables["params"]
        zeros = jax.tree.map(jnp.zeros_like, params)
        (state, total), _ = lax.scan(self._add_gradient, (state, zeros), parts)
        # One message, since each costs a CPU's cores a wait for each other.
        flat, unflatten = ravel_pytree(total)
        gradients = unflatten(lax.pmean(flat, DEVICE_AXIS) / len(parts.rows))
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, params)
        variables = state.variables | {"params": optax.apply_updates(params, updates)}
        averaged = self._average(state, variables)
        return replace(
            state, step=state.step + 1, variables=variables, averaged=averaged, optimizer=optimizer
        )

    def _add_gradient(
        self, so_far: tuple[TrainState, Any], part: Batches
    ) -> tuple[tuple[TrainState, Any], None]:
        """One part of a batch. As in PyTorch, it has batch statistics of its own."""
        state, total = so_far
        # Keys follow the image, not the device, so any number of devices draws the same batch.
        step_key = jax.random.fold_in(jax.random.key(self.seed), state.step)
        keys = fold_in(jnp.broadcast_to(step_key, part.rows.shape), part.rows)
        augmented = jax.vmap(self.augmentation)(part.images, fold_in(keys, 0))
        batch = Batch(as_pixels(augmented), part.labels, fold_in(keys, 1), fold_in(keys, 2))

        def mean_loss(params: Any) -> tuple[Array, Loss]:
            model = Classifier(self.network, state.variables | {"params": params})
            with enable_kernels(self.formulations):
                loss = self.objective(self.settings, model, batch)
            return loss.values.mean(), loss

        def tally(average: metrics.Average, values: Array) -> metrics.Average:
            added = metrics.Average.from_model_output(values.astype(jnp.float32))
            return average.merge(lax.psum(added, DEVICE_AXIS))

        gradients, loss = jax.grad(mean_loss, has_aux=True)(state.variables["params"])
        # Our BatchNorm shares its statistics between devices; someone else's may not.
        borrowed = isinstance(self.network.body, Borrowed)
        statistics = lax.pmean(loss.batch_stats, DEVICE_AXIS) if borrowed else loss.batch_stats
        state = replace(
            state,
            variables=state.variables | {"batch_stats": statistics},
            loss=tally(state.loss, loss.values),
            accuracy=tally(state.accuracy, loss.logits.argmax(1) == batch.labels),
        )
        return (state, jax.tree.map(jnp.add, total, gradients)), None

    def _average(self, state: TrainState, variables: Variables) -> Any:
        if state.averaged is None:
            return None
        # A short memory at first keeps the random initial weights out of a short run's average.
        decay = jnp.minimum(self.averaging, (1 + state.step) / (10 + state.step))
        return optax.incremental_update(variables, state.averaged, 1 - decay)
