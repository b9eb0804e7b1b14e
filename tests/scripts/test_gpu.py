"""What only a GPU can show. With TEST_ON_GPU=1, nearly all other tests use the GPU too."""

import json

import jax
import numpy as np
import pytest
import torch
from harness import (
    ALL,
    REPLAYING_PIXELS,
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

from cleanrl_scripts.runtime.frame_storage.gpu_frames import DeviceFrames
from cleanrl_scripts.runtime.frameworks import gpu_memory

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cwd")]


def on_gpu(agent):
    """For each of the agent's weights, whether it is on the GPU."""
    if hasattr(agent, "state"):
        return {leaf.device.platform == "gpu" for leaf in jax.tree.leaves(agent.state)}
    parts = [part for name, part in vars(agent).items() if name != "reward_scaler"]  # XQC updates that one in NumPy
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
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
    assert record(folder)["updates"] == (15 if "pqn" in name else 40 if "xqc" in name else 20)
    moved = [np.abs(array - before[key]).max() for key, array in weights(folder).items() if "running" not in key]
    assert 0 < np.median(moved) < 0.1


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


@each(REPLAYING_PIXELS)
def test_frames_stay_on_the_gpu_by_default_and_teach_what_the_hosts_do(name, monkeypatch):
    calls = spy(monkeypatch, script(name), "train")
    by_default, on_host = weights(train(name)), weights(train(name, gpu_buffer=False))
    assert [type(buffer.frames) for _, _, _, buffer, _ in calls] == [DeviceFrames, np.ndarray]
    assert same_weights(by_default, on_host, name)


@each(["dqn_atari", "dqn_atari_jax"])
def test_a_buffer_of_more_than_4_gb_keeps_its_last_frames_apart_from_its_first(name):
    train(name)  # sets the framework up
    frames = DeviceFrames((125_000, 8), (84, 84), script(name).runtime.framework.make_frame_store)
    rows = np.arange(0, 125_000, 499)
    written = np.random.default_rng(0).integers(256, size=(len(rows), 8, 84, 84), dtype=np.uint8)
    frames[rows] = written
    assert np.array_equal(frames.to_host(frames[rows]), written)


def test_the_driver_and_torch_agree_on_the_free_memory():
    assert gpu_memory.free_memory(0) == pytest.approx(torch.cuda.mem_get_info(0)[0], rel=0.1)
