"""What only a GPU can show. With TEST_ON_GPU=1, nearly all other tests use the GPU too."""

import json

import jax
import numpy as np
import pytest
import torch
from harness import (
    ALL,
    TORCH,
    command_line,
    each,
    finish,
    launch,
    only_run,
    record,
    resume,
    same_weights,
    script,
    spy,
    tiny_flags,
    train,
    weights,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cwd")]


def on_gpu(agent):
    """For each of the agent's weights, whether it is on the GPU."""
    if hasattr(agent, "state"):
        return {leaf.device.platform == "gpu" for leaf in jax.tree.leaves(agent.state)}
    modules = [part for part in vars(agent).values() if isinstance(part, torch.nn.Module)]
    return {tensor.is_cuda for module in modules for tensor in module.state_dict().values()}


@each(ALL)
@pytest.mark.parametrize("cuda", [True, False])
def test_a_run_uses_the_device_asked_for_and_resumes_on_the_other(name, cuda, monkeypatch):
    calls, devices = spy(monkeypatch, script(name), "train"), {True: torch.cuda.get_device_name(), False: "cpu"}
    folder = train(name, cuda=cuda, keep_checkpoint=True)
    before = weights(folder)
    assert (record(folder)["device"], on_gpu(calls[0][2])) == (devices[cuda], {cuda})
    resume(name, folder, cuda=not cuda, total_timesteps=300)
    assert (record(folder)["device"], on_gpu(calls[1][2])) == (devices[not cuda], {not cuda})
    assert record(folder)["updates"] == (15 if "pqn" in name else 20)
    assert 0 < max(np.abs(array - before[key]).max() for key, array in weights(folder).items()) < 0.02


@each(ALL)
def test_a_model_from_a_gpu_plays_on_a_machine_without_one(name, monkeypatch):
    folder = train(name, {"bandit": True})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    out, _ = finish(launch(name, "--eval", folder))
    assert json.loads(out.splitlines()[-1])["returns"] == pytest.approx(record(folder)["eval_returns"], rel=1e-4)


@each(TORCH)
def test_in_torch_the_same_command_gives_the_same_weights(name):
    finish(launch(name, *command_line(tiny_flags(name))))
    assert same_weights(weights(only_run()), weights(train(name)), name)
