"""Two processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import anf_jax
from anf_jax.main import main
from anf_jax.training.checkpoints import Checkpoints
from tests.support import ROOT, flags_of, tiny_config

# Process 1 sends itself a signal after some steps.
SIGNALLED = """
import os, sys
from anf_jax.runtime import cluster
from anf_jax.main import main
from anf_jax.training import loop

cluster.HEARTBEAT_SECONDS = 5
number, steps = map(int, sys.argv[1:3])
def count(*_):
    global steps
    steps -= 1
    if steps == 0 and "--process=1" in sys.argv:
        os.kill(os.getpid(), number)
loop.MemoryWatch.after_step = count
sys.exit(main(sys.argv[3:]))
"""


def run_pair(flags, number=0, steps=0):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), str(steps), *flags]
    command += [f"--coordinator=127.0.0.1:{port}", "--processes=2"]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    pair = [
        subprocess.Popen([*command, f"--process={n}"], env=environment, **options) for n in (0, 1)
    ]
    try:
        return [(process.communicate(timeout=600)[0], process.returncode) for process in pair]
    finally:
        for process in pair:
            process.kill()


@pytest.mark.slow
def test_two_processes_survive_a_kill_and_end_where_one_does(trained, run, data, tmp_path):
    workdir = tmp_path / "pair"
    flags = [*flags_of(tiny_config(data)), f"--workdir={workdir}", "--config.data.streaming"]
    attacks = ["--config.eval.attacks=pgd:steps=3", "--config.eval.eps=0.06"]

    def saved():
        return Checkpoints(workdir / "checkpoints").step("last")

    (_, first), (_, second) = run_pair(flags, signal.SIGKILL, steps=6)
    assert (first != 0, second, saved()) == (True, -signal.SIGKILL, 4)
    (lead, first), (other, second) = run_pair(
        [*flags, *attacks, "--config.analysis.after_training=filters"]
    )
    assert (first, second) == (0, 0)
    assert "Resuming from step 4" in lead and "Epoch" not in other
    assert "First-layer filters" in (workdir / "report" / "index.html").read_text()

    weights = (anf_jax.load(folder, checkpoint="last").variables for folder in (workdir, trained))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *weights)
    assert main(["--mode=eval", f"--workdir={run}", *attacks]) == 0
    shared, alone = (
        json.loads((f / "results.json").read_text())["attacks"][-1] for f in (workdir, run)
    )
    assert shared["verdicts"] == alone["verdicts"] and set(alone["verdicts"]) == {"0", "1"}
