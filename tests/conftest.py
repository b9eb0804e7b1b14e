import gc
import os
import signal
import site
import sys
from pathlib import Path

import pytest
import submitit  # noqa: F401  (its import closes all log handlers, and a later one from JAX would close pytest's stderr)

# Set before torch, JAX and W&B are imported. Tests run side by side, off the network, and on the CPU unless asked.
ON_GPU = os.environ.get("TEST_ON_GPU") == "1"
if ON_GPU:  # TF32 keeps three digits, which is too few to compare torch with JAX
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")
    os.environ.update(NVIDIA_TF32_OVERRIDE="0")
    os.environ.update(PJRT_GPU_ENABLE_ASYNC_DISPATCH="1")  # as in a run; here JAX starts before the runtime
else:
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
os.environ.update(OMP_NUM_THREADS="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.update(ORT_DISABLE_TELEMETRY="1")
os.environ.pop("WANDB_TAGS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of subprocesses would compile the runtime
# The tests' networks are tiny, so compiling them takes far longer than running them.
os.environ.setdefault("XLA_FLAGS", "" if ON_GPU else "--xla_backend_optimization_level=0")

site.USER_SITE = str(Path(__file__).parents[1])  # as if installed, or each run would hash all of the tests' modules

if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup. Scripts would inherit that, but not a handler.
    signal.signal(signal.SIGHUP, lambda *_: None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background


def pytest_collection_finish():
    gc.freeze()  # the collector would walk through all of torch and JAX again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu" if ON_GPU else "gpu"):
        pytest.skip("holds only on a CPU" if ON_GPU else "needs a GPU, and TEST_ON_GPU=1")


@pytest.fixture
def cwd(tmp_path, monkeypatch):
    """Work in an empty folder, so that runs/ and wandb/ land there."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # or it would remember this folder


@pytest.fixture
def lone_run(cwd, monkeypatch):
    """A script that runs alone sets up its process for good. This undoes that."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture(scope="session", autouse=True)
def own_key(tmp_path_factory):
    """Runs are signed with a key of the tests' own, and not with that of whoever runs them."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session", autouse=True)
def jax_cache(tmp_path_factory):
    """Most tests compile the same few tiny JAX functions, so they share the results."""
    import jax

    own_folder = tmp_path_factory.getbasetemp()
    session_folder = own_folder.parent if "PYTEST_XDIST_WORKER" in os.environ else own_folder
    for name, value in [
        ("jax_compilation_cache_dir", str(session_folder / "jax_cache")),
        ("jax_persistent_cache_min_compile_time_secs", 0),
    ]:
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)  # for scripts that run in another process
    if ON_GPU:
        assert jax.default_backend() == "gpu"  # starts it, before a run with --no-cuda can rule it out
