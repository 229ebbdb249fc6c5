import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import anf_jax

# The tests run in the process that the command sets up, and on a GPU if JAX finds one.
anf_jax.configure_process(progress=False)
os.environ["NUMBA_DISABLE_JIT"] = "1"

from tests.support import ROOT, tiny_config, write_parquet_folder  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for all workers and subprocesses, and none in the user's home."""
    import jax

    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(base / "compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="session", autouse=True)
def autotuning_cache(tmp_path_factory):
    """Timed choices are not written to the user's home either."""
    directory = tmp_path_factory.mktemp("cache")
    with patch("anf_jax.kernels.autotuning.cache_folder", lambda: directory):
        yield


@pytest.fixture(scope="module")
def accelerator_settings():
    """Use an accelerator's settings, on the CPU if there is no GPU. Traces depend on them."""
    import jax

    with patch.dict(os.environ, ANF_JAX_PLATFORM="accelerator"):
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture(params=["first_device", "last_device"])
def default_device(request):
    """A second CPU device stands for a GPU, on which a module that is on the CPU must not run."""
    import jax

    if request.param == "last_device" and jax.device_count() == 1:
        pytest.skip("There is only one device")
    jax.config.update("jax_default_device", jax.devices()[0 if "first" in request.param else -1])
    yield
    jax.config.update("jax_default_device", None)


@pytest.fixture(autouse=True)
def skip_page_rendering(request, monkeypatch):
    """A job still reads its runs for the page. Only tests that look at it wait for its plots."""
    if not request.node.get_closest_marker("page") and request.path.parent.name != "reporting":
        monkeypatch.setattr("anf_jax.reporting.page.write_report", lambda *_: None)


@pytest.fixture(autouse=True)
def log_is_as_on_import():
    """`main` sends the log to the output of the test that called it."""
    yield
    log = logging.getLogger("anf_jax")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def reference():
    folder = Path(os.environ.get("ANF_JAX_REFERENCE", ""))
    if not (folder / "reference" / "results.json").is_file():
        pytest.skip("ANF_JAX_REFERENCE does not name a folder with CIFAR-10 and PyTorch weights")
    return folder


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="PyTorch is optional: pip install torch")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_parquet_folder(tmp_path_factory.mktemp("données"))


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished tiny run. Copy it before writing to it."""
    return anf_jax.train(tiny_config(data), tmp_path_factory.mktemp("trained"))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved é")


@pytest.fixture
def python():
    """Run Python in a fresh process, perhaps on some number of simulated devices."""

    def run(*arguments, devices=None, check=True, **variables):
        variables |= {"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {}
        command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    return run
