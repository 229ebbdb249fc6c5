"""The launch scripts, beside stand-ins for Python and Slurm that record how they are called."""

import os
import re
import shutil
import subprocess

import pytest

from anf_jax.runtime import cluster, host
from tests.support import ROOT

STAND_INS = {
    "python": 'echo "python $*" >>"$CALLS"; echo "Plan for anf4: 3 jobs"; exit "${FAIL:-0}"',
    "nvidia-smi": "echo GPU 0; echo GPU 1",
    "srun": 'echo "$2" >>"$CALLS"; shift 2; exec "$@"',
    "sbatch": """
        while [ "$1" != /dev/stdin ]; do options="$options $1"; shift; done; shift
        [[ $options == *--array=0-2* ]] && export SLURM_ARRAY_TASK_ID=2
        bash -c "$(cat)" script "$@" >/dev/null; echo 7""",
}


@pytest.fixture
def launch(tmp_path):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    (tmp_path / "launch" / "environment.sh").write_text("")
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(script, *flags, **variables):
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": tmp_path / "calls"}
        variables["SLURM_SUBMIT_DIR"] = tmp_path
        done = subprocess.run([tmp_path / "launch" / script, *flags], env=variables)
        calls = (tmp_path / "calls").read_text().replace("python -m anf_jax.main ", "")
        return done.returncode, sorted(calls.splitlines())

    return run


def test_each_gpu_gets_a_process_and_a_failure_is_passed_on(launch):
    team = "--coordinator=127.0.0.1:12355 --processes=2"
    expected = [f"--config=a {team} --process={number}" for number in (0, 1)]
    assert launch("multi_gpu.sh", "--config=a", FAIL="2") == (2, expected)


def test_slurm_finds_its_own_cluster(launch):
    expected = ["--config=a --coordinator=auto", "--cpus-per-task=6"]
    assert launch("slurm.sh", "--config=a", SLURM_CPUS_PER_TASK="6") == (0, expected)


def test_only_visible_gpus_get_a_process(launch):
    _, calls = launch("multi_gpu.sh", CUDA_VISIBLE_DEVICES="5")
    assert calls == ["--coordinator=127.0.0.1:12355 --processes=1 --process=0"]


def test_a_gpu_gets_the_gpu_build_and_a_slurm_job_never_installs(launch, tmp_path):
    shutil.copy(ROOT / "launch" / "environment.sh", tmp_path / "launch")
    for name in ("requirements.txt", "pyproject.toml", ".python-version", "calls"):
        (tmp_path / name).touch()
    assert launch("run.sh", PYTHON="python", SLURM_JOB_ID="1") == (2, [])
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    shutil.copy(tmp_path / "python", tmp_path / ".venv" / "bin")
    assert any(call.endswith("[cuda]") for call in launch("run.sh", PYTHON="python")[1])


def test_the_gpu_script_continues_after_a_failure_and_skips_finished_parts(launch, tmp_path):
    options = {"PARTS": "resnet20_baseline resnet18_sat", "DATA": "a b"}
    status, calls = launch("first_gpu.sh", tmp_path / "out", FAIL="3", **options)
    assert status == 1 and len(calls) == 2 and "--config.data.source=a b" in calls[0]
    for _ in range(2):
        status, calls = launch("first_gpu.sh", tmp_path / "out", **options)
        assert status == 0 and len(calls) == 4


def test_the_gpu_scripts_timeouts_add_up_to_25_minutes():
    script = (ROOT / "launch" / "first_gpu.sh").read_text()
    timeouts = re.findall(r"^run_(?:part|experiment) \w+ (\d+)", script, re.MULTILINE)
    assert len(timeouts) == 11 and sum(map(int, timeouts)) <= 25 * 60


def test_an_existing_environment_is_used_without_installing(launch, tmp_path):
    shutil.copy(ROOT / "launch" / "environment.sh", tmp_path / "launch")
    for name in ("requirements.txt", "pyproject.toml"):
        (tmp_path / name).touch()
    assert launch("run.sh", "--version", INSTALL="no") == (0, ["--version"])


def test_a_task_uses_every_gpu_that_slurm_gave_it(monkeypatch):
    given = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
    for name, value in (given | {"SLURM_STEP_TASKS_PER_NODE": "8(x2),2"}).items():
        monkeypatch.setenv(name, value)
    assert cluster._slurm_gpus() == [4, 5, 6, 7]


def test_cores_and_memory_respect_a_container_and_slurm(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000")
    (tmp_path / "memory.max").write_text(str(2**30))
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    assert (host.cpu_cores(), host.memory_bytes()) == (1, 2**30)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    assert host.memory_bytes() == 2**29


def test_an_array_has_a_task_for_each_job_and_then_writes_the_table(launch):
    flags = "--workdir=a $(b)"
    assert launch("slurm_array.sh", flags) == (0, [f"{flags} --job=2", *[f"{flags} --plan"] * 2])
