"""What XLA makes of the JAX scripts for an H100. Its CUDA compiler needs no GPU, but takes a download of 200 MB."""

import json
import os
import subprocess
import sys

import jaxlib
import pytest
from harness import ROOT, each, edited, named, script

pytestmark = [pytest.mark.on_request, pytest.mark.usefixtures("cwd")]
FLAGS = {"num_envs": 32, "total_timesteps": 256, "learning_starts": 192, "buffer_size": 2048, "eval_episodes": 0}
UPDATE = "            changes, optimizer_state = optimizer.update"
FAULTS = {
    "a host callback": (UPDATE, f'            jax.debug.print("{{}}", loss)\n{UPDATE}'),
    "a state that is copied, not donated": ("static_argnums=2, donate_argnums=0", "static_argnums=2"),
    "a loop whose condition the host reads": (
        UPDATE,
        f"            loss = jax.lax.fori_loop(0, batch.actions[0], lambda _, x: jnp.sin(x), loss)\n{UPDATE}",
    ),
    "a branch whose condition the host reads": (
        UPDATE,
        f"            loss = jax.lax.cond(loss > 1, lambda: batch.rewards.sort()[1], lambda: loss)\n{UPDATE}",
    ),
}


@pytest.fixture(scope="module")
def faults_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    packages = [f"jax-cuda12-{part}=={jaxlib.__version__}" for part in ("pjrt", "plugin")] + ["nvidia-cuda-nvcc-cu12"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *packages], check=True
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)]),
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={folder / 'nvidia' / 'cuda_nvcc'} --xla_gpu_autotune_level=0",
    }

    def faults_in(module, **flags):
        """Each jitted function's name, with its faults."""
        program = ROOT / "tests" / "support" / "compile_for_gpu.py"
        command = [sys.executable, program, module.__file__, json.dumps(FLAGS | flags)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    return faults_in


@each(named("jax"))
def test_acting_and_updating_never_make_the_host_wait_or_copy_the_state(name, faults_in):
    flags = (
        {"env_id": "Pendulum-v1", "total_timesteps": 225}
        if "sac" in name
        else {"start_e": 0.0, "target_network_frequency": 25}
    )
    faults = faults_in(script(name), **flags, **{"gpu_buffer": True} if "atari" in name else {})
    expected = {"sample_actions", "update_networks", "repeat_updates"} if "sac" in name else {"play", "sync"}
    expected |= {"dqn_jax": {"update_many"}, "dqn_atari_jax": {"update", "write_and_read"}}.get(name, set())
    assert faults.keys() >= expected
    assert {function: found for function, found in faults.items() if found} == {}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, faults_in):
    assert faults_in(edited("dqn_jax", *FAULTS[fault]))["update_many"] == [fault]
