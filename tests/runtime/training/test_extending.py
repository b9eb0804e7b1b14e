"""A finished run keeps its learner, from which --resume and --init-from go on."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    CONTINUOUS,
    PQN,
    REPLAYING,
    TORCH,
    each,
    exits,
    only_run,
    record,
    resume,
    same_weights,
    script,
    spy,
    train,
)
from stored_runs import arrays_in

pytestmark = pytest.mark.usefixtures("cwd")


def watch(monkeypatch, name):
    """Notes the learner as the loop gets it, and the step by which each update has been made."""
    module, loop, seen = script(name), script(name).train, {"updated": []}

    def watched(args, envs, agent, buffer, run):
        seen["start"] = {key: np.array(array) for key, array in run.learner.snapshot(False).arrays.items()}
        first, continues = run.updates, run.continues

        def counting():
            seen["updated"] += [run.global_step] * (run.updates - first - len(seen["updated"]))
            return continues()

        run.continues = counting
        loop(args, envs, agent, buffer, run)

    monkeypatch.setattr(module, "train", watched)
    return seen


@each([*TORCH, "dqn_jax"])
def test_an_extension_has_all_but_the_buffer_and_refills_that_before_it_learns(name, monkeypatch):
    folder = train(name, **{"gradient_steps": 1} if name in REPLAYING else {})
    kept = {key: array for key, array in arrays_in(folder / "learner.npz").items() if "/rng/" not in key}
    assert any(key.startswith("buffer") for key in kept) == (name in PQN)  # a rollout may be under way
    steps = 210 if name == "rainbow" else 10  # with those that fit its first support
    assert any(key.endswith(("/step", "/count")) and array == steps for key, array in kept.items())  # an optimizer's

    seen = watch(monkeypatch, name)
    resume(name, folder, total_timesteps=340)
    assert same_weights(seen["start"], {key: array for key, array in kept.items() if key.startswith("agent")})
    assert seen["updated"] == ([312, 320, 332, 340] if name in REPLAYING else list(range(220, 341, 20)))
    assert record(folder)["updates"] == 10 + len(seen["updated"])
    assert [path.name for path in folder.glob("*.npz")] == ["learner.npz"]


@each(["sac_continuous", "td3_continuous"])
@pytest.mark.parametrize("how", ["resume", "init_from"])
def test_the_policy_and_not_chance_refills_the_buffer(name, how, monkeypatch):
    folder = train(name)
    acts = spy(monkeypatch, script(name).Agent, "act")
    if how == "resume":
        resume(name, folder, total_timesteps=300)
    else:
        train(name, init_from=str(folder), total_timesteps=100)
    assert len(acts) == 100 / 4


@each(CONTINUOUS)
def test_a_run_that_starts_from_a_finished_one_has_all_of_its_networks(name, monkeypatch):
    folder, networks = train(name), script(name).declare()["networks"]
    kept, seen = arrays_in(folder / "learner.npz"), watch(monkeypatch, name)
    result = record(train(name, init_from=str(folder), seed=2, total_timesteps=120, gradient_steps=1))
    assert result["init_from"]["parts"] == list(networks)
    for network, target in networks.items():
        keys = [key for key in kept if f"{key}/".startswith(f"agent/{network}/") and "/+" not in key]
        assert keys and all(np.array_equal(seen["start"][key], kept[key]) for key in keys)
        assert all(np.array_equal(seen["start"][key.replace(network, target or network, 1)], kept[key]) for key in keys)
    assert seen["updated"] == [112, 120]


def test_a_stop_during_the_refill_does_not_shorten_it(monkeypatch, capsys):
    folder = train("dqn", {"fault": "SIGTERM", "fault_at": 10}, total_timesteps=36, learning_starts=60)
    exits(143, capsys, resume, "dqn", folder, total_timesteps=112)
    assert [path.name for path in only_run().glob("*.npz")] == ["checkpoint.npz"]
    seen = watch(monkeypatch, "dqn")
    resume("dqn", folder)
    assert seen["updated"] == [100, 112]


def test_an_extension_that_ends_before_its_first_update_says_so(capsys):
    resume("dqn", train("dqn"), total_timesteps=240)
    assert "nothing will be learned" in capsys.readouterr().err


def test_a_run_that_fails_in_its_evaluation_has_lost_no_training(monkeypatch, capsys):
    exits(1, capsys, train, "dqn", {"fault": "reward", "fault_at": 60}, eval_episodes=20, checkpoint_seconds=1e-9)
    assert [path.name for path in only_run().glob("*.npz")] == ["learner.npz"]
    Path("cure").touch()
    seen = watch(monkeypatch, "dqn")
    assert (record(resume("dqn", only_run()))["updates"], seen["updated"]) == (10, [])


@pytest.mark.parametrize(
    ("kind", "options", "device"), [(torch.optim.RAdam, {}, "cpu"), (torch.optim.Adam, {"fused": True}, "meta")]
)
def test_a_resume_leaves_an_optimizers_count_where_torch_keeps_it(kind, options, device):
    """The weights are on torch's `meta` device, which stands for a GPU. Only a fused or capturable count goes there."""
    framework, weight = script("pqn").runtime.framework, torch.nn.Parameter(torch.ones(()))
    stored = kind([weight], **options)
    weight.grad = torch.ones(())
    stored.step()
    far_weight = torch.nn.Parameter(torch.ones((), device="meta"))
    fresh = kind([far_weight])
    framework.set_state(fresh, framework.get_state(stored))
    state = fresh.state[far_weight]
    assert (state["step"].device.type, state["exp_avg"].device.type) == (device, "meta")
