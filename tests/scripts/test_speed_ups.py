"""What makes the scripts fast leaves their results, and the program around them, as they were."""

import os
import shutil
import weakref
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from harness import (
    ALL,
    CONTINUOUS,
    PIXEL,
    RAINBOW,
    REPLAYING,
    SOFT,
    TD3,
    XQC,
    each,
    resume,
    script,
    spy,
    tiny_args,
    train,
    weights,
)

from benchmark.timing.device_syncs import count_syncs


@each(["dqn_atari", "rainbow_atari"])
def test_a_wide_linear_layer_is_a_linear_layer(name):
    plain, wide = torch.nn.Linear(50, 7), script(name).WideLinear(50, 7)
    wide.load_state_dict(plain.state_dict())
    features, results = torch.randn(3, 50, requires_grad=True), []
    for layer in (plain, wide):
        output = layer(features)
        results.append([output, *torch.autograd.grad(output.square().sum(), [features, *layer.parameters()])])
    torch.testing.assert_close(*results)


@each(ALL)
def test_only_the_small_default_networks_keep_to_one_thread(name):
    module = script(name)
    assert module.runtime.algorithm().one_thread(module.Args()) == (name not in PIXEL + CONTINUOUS)


def flushes_denormals():
    return torch.tensor(1e-30).mul(1e-10).item() == 0


@pytest.mark.cpu
@each(["dqn", "dqn_atari"])
@pytest.mark.parametrize("chosen", [False, True])
def test_torchs_settings_last_for_the_run_and_heed_the_users_threads(name, chosen, monkeypatch, cwd):
    if not chosen:
        monkeypatch.delenv("OMP_NUM_THREADS")
    seen = []
    monkeypatch.setattr(script(name), "train", lambda *_: seen.append((torch.get_num_threads(), flushes_denormals())))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)
        train(name, eval_episodes=0)
        assert seen == [(2 if chosen or name in PIXEL else 1, True)]
        assert (torch.get_num_threads(), flushes_denormals()) == (2, False)


@pytest.mark.cpu
@pytest.mark.parametrize(("has_gpu", "threads"), [(False, "1"), (True, None)])
def test_jax_keeps_its_threads_beside_a_gpu_and_a_missed_gpu_is_named(has_gpu, threads, monkeypatch, cwd, capsys):
    module, seen = script("dqn_jax"), []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES"), monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(shutil, "which", lambda program: has_gpu)
    monkeypatch.setattr(module, "train", lambda *_: seen.append(os.environ.get("PJRT_NPROC")))
    train("dqn_jax", eval_episodes=0)
    assert seen == [threads]
    assert "PJRT_NPROC" not in os.environ
    assert ("not using the GPU" in capsys.readouterr().err) == has_gpu


def syncs(name, **flags):
    flags |= {"train_frequency": 2, "total_timesteps": 120}
    if name not in CONTINUOUS:
        flags |= {"start_e": 0.0, "end_e": 0.0}
    return count_syncs(script(name), tiny_args(name, eval_episodes=0, **flags))


@each([name for name in REPLAYING if name not in XQC])  # its reward scale is a tensor that stays on the host
def test_the_host_waits_only_for_actions_priorities_and_logs(name, cwd):
    assert syncs(name) == (2, 3 if name in RAINBOW else 1, 8 if name in SOFT else 6 if name in TD3 else 2)


@each(["dqn_atari", "rainbow_atari"])
def test_frames_on_the_device_add_no_wait(name, cwd):
    assert syncs(name, gpu_buffer=True) == syncs(name, gpu_buffer=False)


@each(["dqn", "dqn_jax"])
def test_a_stray_read_is_counted(name, monkeypatch, cwd):
    update = script(name).Agent.update
    monkeypatch.setattr(script(name).Agent, "update", lambda *args: {"loss": float(update(*args)["td_loss"])})
    assert syncs(name).reads == (2 if "jax" in name else 3)  # in JAX, the two updates are one call


@each(["dqn_atari", "rainbow_atari", "pqn_atari"])
def test_bfloat16_is_for_the_networks_in_an_update(name, monkeypatch, cwd):
    seen, forward, backward = set(), torch.nn.Conv2d.forward, spy(monkeypatch, torch.Tensor, "backward")
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *args: (out := forward(*args), seen.add(out.dtype))[0])
    calls = spy(monkeypatch, script(name), "train")
    folder = train(name, bfloat16=True, keep_checkpoint=True)
    rounded = weights(folder)
    assert all(weight.grad.any() for weight in calls[0][2].policy.parameters())
    assert seen == {torch.bfloat16, torch.float32}
    assert {loss.dtype for loss, *_ in backward} == {torch.float32}
    for key, exact in weights(train(name)).items():
        assert rounded[key].dtype == np.float32 and np.abs(rounded[key] - exact).mean() < 5e-4
    seen.clear()
    resume(name, folder, bfloat16=False, total_timesteps=220)
    assert seen == {torch.float32}


@pytest.mark.cpu
@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_warned_of_where_it_is_emulated(native, monkeypatch, cwd, capsys):
    assert any("bf16" in name for name in torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "amx_bf16": False, "avx512_bf16": native})
    train("dqn_atari", bfloat16=True, total_timesteps=104)
    assert ("--bfloat16 will be slower" in capsys.readouterr().err) != native


def test_the_buffer_is_freed_when_main_returns(monkeypatch, cwd):
    seen = []
    monkeypatch.setattr(script("dqn"), "train", lambda *args: seen.append(weakref.ref(args[3])))
    train("dqn")
    assert seen[0]() is None
