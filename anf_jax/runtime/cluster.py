"""Several processes that run one job: joining them, and what they tell each other."""

import os
import pickle
import re
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from anf_jax.errors import InputError
from anf_jax.runtime.memory import initialize_backend

HEARTBEAT_SECONDS = 30  # After this silence from one process, the others end too.


def _slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX alone would give each task just one."""
    variables = os.environ
    visible = len(variables.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split())
    if not visible or "SLURM_LOCALID" not in variables:
        return None
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    by_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
    tasks = by_node[int(variables.get("SLURM_NODEID", 0))]
    if "SLURM_GPUS_PER_TASK" in variables or visible < tasks:  # It sees only its own.
        return list(range(visible))
    return np.array_split(np.arange(visible), tasks)[int(variables["SLURM_LOCALID"])].tolist()


def join(coordinator: str, processes: int | None, process: int | None) -> None:
    """`auto` reads everything from Slurm, Open MPI or Kubernetes."""
    address = None if coordinator == "auto" else coordinator
    # JAX would keep SIGTERM for itself; the training loop answers it with a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            processes,
            process,
            local_device_ids=_slurm_gpus() if address is None else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=address if coordinator.startswith("127.") else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Could not join the other processes ({str(error).splitlines()[0]}). Give each the "
            "same --coordinator=HOST:PORT and --processes=N, and its own --process from 0 to N - 1."
        ) from error


@dataclass(frozen=True)
class Team:
    """Every member must make the same calls in the same order. The first alone writes."""

    rank: int = 0
    size: int = 1

    @classmethod
    def everyone(cls) -> "Team":
        initialize_backend()
        return cls(jax.process_index(), jax.process_count())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[T](self, item: T) -> list[T]:
        """Each member's item, by rank."""
        if self.size == 1:
            return [item]
        message = np.frombuffer(pickle.dumps(item), np.uint8)
        # A power of two, so that few sizes are compiled. Unpickling ignores the padding.
        room = 1 << int(process_allgather(np.int32(len(message))).max()).bit_length()
        messages = process_allgather(np.pad(message, (0, room - len(message))))
        return [pickle.loads(received.tobytes()) for received in messages]

    def leaders[T](self, item: T) -> T:
        """The first member's item, so that all decide alike."""
        return self.gather(item)[0]


ALONE = Team()
