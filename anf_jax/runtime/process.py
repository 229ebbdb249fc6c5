"""The settings that hold for a whole process. Nothing else in the package changes them."""

import logging
import os
import sys
from contextlib import suppress
from importlib.util import find_spec

from anf_jax.runtime.allocator import keep_freed_memory
from anf_jax.runtime.host import MOST_CORES, cache_folder, cpu_cores

ACCELERATOR_PLUGINS = ("jax_plugins", "libtpu")
PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# By default XLA ends the process when one core waits 40 seconds for another, as after Ctrl-Z.
PATIENCE = " ".join(
    f"--xla_cpu_collective_{wait}_seconds=1000000"
    for wait in ("call_terminate_timeout", "call_warn_stuck_timeout", "timeout")
)


def configure_process(*, cores_as_devices: bool = True, progress: bool = True) -> None:
    """Set this process up as the `anf-jax` command does. Call it before JAX computes anything.

    It keeps compiled programs on disk. Without an accelerator, it also keeps freed memory and
    runs each operation on one core. If PyTorch is installed, JAX allocates GPU memory on demand,
    so that the two can share a GPU. Anything that you have set in the environment is left alone.

    Args:
      cores_as_devices: Make each CPU core a JAX device, so that training uses them all well.
      progress: Print the package's log, and show progress bars.

    Example:
      anf_jax.configure_process()
      anf_jax.train(anf_jax.load_config("quickstart"), "runs/quickstart")
    """
    only_cpu = not any(map(find_spec, ACCELERATOR_PLUGINS))
    if only_cpu:
        keep_freed_memory()
    elif find_spec("torch"):
        os.environ.setdefault(PREALLOCATE_VARIABLE, "false")
    import jax  # Its threads must start after the allocator is set.

    logging.getLogger("absl").setLevel(logging.ERROR)
    if progress:
        log = logging.getLogger("anf_jax")
        log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
        log.setLevel(logging.INFO)
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

    flags = os.environ.get("XLA_FLAGS", "")
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in flags
    if cores_as_devices and only_cpu and not chosen:
        with suppress(RuntimeError):  # JAX has started, and its devices are fixed.
            jax.config.update("jax_num_cpu_devices", cpu_cores())
            os.environ["XLA_FLAGS"] = f"{PATIENCE} {flags}"
            if cpu_cores() < MOST_CORES:
                os.environ.setdefault("PJRT_NPROC", "1")
