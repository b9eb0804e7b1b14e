import os
import sys

# Set before torch, JAX and W&B are imported. Tests run side by side, on the CPU, and off the network.
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.pop("WANDB_TAGS", None)

import pytest
import submitit  # noqa: F401  (its import closes all log handlers, and a later one from JAX would close pytest's stderr)


@pytest.fixture
def cwd(tmp_path, monkeypatch):
    """Work in an empty folder, so that runs/ and wandb/ land there."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # or it would remember this folder


@pytest.fixture(scope="session", autouse=True)
def jax_cache(tmp_path_factory):
    """Most tests compile the same few tiny JAX functions, so they share the results."""
    import jax

    for name, value in [
        ("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("jax_cache"))),
        ("jax_persistent_cache_min_compile_time_secs", 0),
    ]:
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)  # for scripts that run in another process
