"""Stopping, failing and resuming, in this process. test_processes.py has real kills."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from harness import (
    ALL,
    FLAT,
    PQN,
    REPLAYING_PIXELS,
    SAC,
    checkpoint_state,
    each,
    exits,
    only_run,
    record,
    resume,
    same_weights,
    scalars,
    script,
    spy,
    train,
    weights,
)
from stored_runs import contents as files_in

from cleanrl_scripts.runtime.storage.formats import FORMAT
from cleanrl_scripts.runtime.storage.save_state import Snapshot

pytestmark = pytest.mark.usefixtures("cwd")


def optimizer_steps(folder):
    with np.load(folder / "checkpoint.npz") as saved:
        return max((saved[key] for key in saved if key.endswith(("/step", "/count"))), default=0)


def contents(buffer):
    parts = {name: value for name, value in vars(buffer).items() if name != "args" and not callable(value)}
    return {name: contents(value) if hasattr(value, "__dict__") else value for name, value in parts.items()}


@each(["dqn_jax", "rainbow", "dqn_atari", "sac_continuous"])
def test_five_stops_leave_the_run_as_if_unbroken(name, capsys):
    toy = {"bandit": True, "fault": "SIGTERM", "fault_at": 20}  # each start makes 80 steps, up to an episode's end
    flags = {"total_timesteps": 460, "train_frequency": 2, "gamma": 0.0}
    flags |= {"policy_lr": 3e-3} if name in SAC else {"learning_rate": 3e-3, "exploration_fraction": 0.9}
    err = exits(143, capsys, train, name, toy, **flags)
    folder = only_run()
    assert f"{name}.py --resume {folder}" in err
    for stop in range(1, 5):
        assert (record(folder)["status"], record(folder)["global_step"]) == ("interrupted", 80 * stop)
        refits = 200 * (name == "rainbow" and stop > 1)  # to its first support
        assert optimizer_steps(folder) == max(0, 80 * stop - 100) // 2 + refits  # Adam has counted on
        before = record(folder)["runtime_s"]
        exits(143, capsys, resume, name, folder)
        assert record(folder)["runtime_s"] > before
    resume(name, folder)
    assert not (folder / "checkpoint.npz").exists()

    Path("cure").touch()
    unbroken = train(name, toy, **flags)
    for key in ("status", "config", "global_step", "updates", "target_updates", "horizon"):
        assert record(folder)[key] == record(unbroken)[key]
    steps = [[step for step, _ in scalars(run)["charts/episodic_return"]] for run in (folder, unbroken)]
    assert steps[0] == steps[1]
    if name in FLAT:  # in a pixel script a stop discards the actions that were already sent, so the draws shift
        assert same_weights(weights(folder), weights(unbroken), name)
    assert name not in SAC or scalars(folder)["losses/alpha"][-1][1] < 0.9


@each(ALL)
def test_a_checkpoint_restores_the_buffer_and_the_learner_exactly(name, monkeypatch):
    module = script(name)
    calls, updates = spy(monkeypatch, module, "train"), spy(monkeypatch, module.Agent, "update")
    size = {"num_steps": 7} if name in PQN else {"buffer_size": 120}
    plain = {"compress_frames": False} if name in REPLAYING_PIXELS else {}
    folder = train(name, {"lengths": [7, 2]}, keep_checkpoint=True, **size, **plain)
    monkeypatch.setattr(module, "train", lambda *args: (calls.append(args), args[-1].continues()))
    resume(name, folder, total_timesteps=300)
    (_, _, agent, buffer, run), (_, _, new_agent, new_buffer, new_run) = calls
    np.testing.assert_equal(contents(buffer), contents(new_buffer))
    assert run.rng.random() == new_run.rng.random()
    _, *last_update = updates[-1]
    results = []
    for learner in (agent, new_agent):  # one more update shows up a misplaced optimizer moment
        with ExitStack() as stack:
            module.runtime.framework.set_up(run.args, False, stack)
            learner.update(*last_update)
        arrays = Snapshot(module.runtime.algorithm(), {"agent": learner}).arrays
        results.append({key: array.copy() for key, array in arrays.items()})
    assert same_weights(*results, name)


@each(["dqn", "rainbow_atari"])
def test_a_larger_total_extends_a_run_without_rewinding_its_schedules(name, capsys, monkeypatch):
    folder = train(name, total_timesteps=199, keep_checkpoint=True)  # the last vector step also covered step 200
    calls = spy(monkeypatch, script(name), "epsilon_at")
    assert "above the 200 steps" in exits(2, capsys, resume, name, folder, total_timesteps=150)
    resume(name, folder, total_timesteps=300, keep_checkpoint=False)
    assert {horizon for _, _, horizon in calls} == {record(folder)["horizon"]} == {199}
    assert (record(folder)["global_step"], record(folder)["updates"]) == (300, 20)
    assert scalars(folder)["eval/episodic_return"] == [(301, 5)]

    before = record(folder)
    (folder / "learner.npz").unlink()
    assert "--init-from" in exits(2, capsys, resume, name, folder, total_timesteps=400)
    resume(name, folder)
    assert "has finished already" in capsys.readouterr().out
    assert record(folder) == before


@each(["dqn", "dqn_atari"])
@pytest.mark.parametrize(("fault", "message"), [("raise", "the simulator broke"), ("exit", "called sys.exit")])
def test_an_env_that_raises_leaves_a_checkpoint(name, fault, message):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(RuntimeError, match=message):
        train(name, {"fault": fault, "fault_at": 33})
    assert signal.getsignal(signal.SIGINT) is handler
    folder = only_run()
    assert (record(folder)["status"], checkpoint_state(folder)["counters"]["global_step"]) == ("failed", 128)
    assert record(resume(name, folder))["updates"] == 10


@each(["dqn", "dqn_jax", "rainbow_atari", "sac_continuous"])
@pytest.mark.parametrize("what", ["observation", "reward", "loss"])
def test_a_non_finite_value_fails_and_keeps_the_last_good_checkpoint(name, what, capsys):
    if what == "observation" and name not in FLAT:
        pytest.skip("uint8 is always finite")
    toy, flags, good_step = {"fault": what, "fault_at": 30}, {}, 116
    if what == "loss":
        toy, flags, good_step = {}, {"q_lr" if name in SAC else "learning_rate": 1e30}, None
    assert f"non-finite {what}" in exits(1, capsys, train, name, toy, checkpoint_seconds=1e-9, **flags)
    folder = only_run()
    assert record(folder)["status"] == "failed"
    assert good_step in (None, checkpoint_state(folder)["counters"]["global_step"])
    with np.load(folder / "checkpoint.npz") as saved:
        assert all(np.isfinite(saved[key]).all() for key in saved if key != "state")


def test_what_was_logged_after_the_checkpoint_is_dropped(capsys):
    exits(130, capsys, train, "dqn", {"fault": "SIGINT", "fault_at": 15}, total_timesteps=100)
    folder = only_run()
    early = {file: (folder / file).read_bytes() for file in ("checkpoint.npz", "run.json")}
    resume("dqn", folder)
    for file, content in early.items():  # as if killed at the very end
        (folder / file).write_bytes(content)
    (folder / "checkpoint.npz.partial").write_bytes(b"half")
    resume("dqn", folder)
    steps = [step for step, _ in scalars(folder)["charts/episodic_return"]]
    assert steps == [20 * round + 17 + env for round in range(5) for env in range(4)]
    assert not list(folder.glob("*.partial"))


def test_without_a_checkpoint_a_resume_starts_over(capsys):
    exits(1, capsys, train, "dqn", {"fault": "reward", "fault_at": 30})
    Path("cure").touch()
    folder = resume("dqn", only_run())
    assert len(scalars(folder)["charts/episodic_return"]) == 40
    assert same_weights(weights(folder), weights(train("dqn")))


@pytest.mark.parametrize("what", ["observation", "reward"])
def test_a_non_finite_value_in_the_evaluation_fails(what, capsys):
    err = exits(1, capsys, train, "dqn", {"fault": what, "fault_at": 60}, eval_episodes=20)
    assert f"non-finite {what} in the evaluation" in err
    assert (record(only_run())["status"], (only_run() / "model.safetensors").exists()) == ("failed", True)


def test_a_signal_during_the_evaluation_loses_no_training(capsys):
    exits(130, capsys, train, "dqn", {"fault": "SIGINT", "fault_at": 60}, eval_episodes=20)
    assert (record(only_run())["status"], record(only_run())["global_step"]) == ("interrupted", 200)
    Path("cure").touch()
    assert record(resume("dqn", only_run()))["eval_returns"] == [5] * 20


def test_a_resume_that_cannot_work_is_refused_and_changes_nothing(capsys):
    folder = train("dqn", keep_checkpoint=True, seed=2)
    checkpoint, before = folder / "checkpoint.npz", files_in(folder)

    def refusal(**flags):
        return exits(2, capsys, resume, "dqn", folder, total_timesteps=400, **flags)

    assert "--gamma --seed cannot change" in refusal(gamma=0.5, seed=1)
    with FileLock(folder / ".lock"):
        assert "locked" in refusal()
    whole, middle = before[checkpoint], before[checkpoint].index(b"agent/") + 200
    for damaged in (whole[: len(whole) // 2], b"", b"other", whole[:middle] + b"flip" + whole[middle + 4 :]):
        checkpoint.write_bytes(damaged)
        assert f"cannot load {checkpoint.absolute()}" in refusal()
    checkpoint.write_bytes(whole)
    edits = [({"format": FORMAT + 1}, "newer script"), ({"script": "ppo"}, "ppo.py"), ({"spaces": "x"}, "but")]
    for change, message in edits:
        (folder / "run.json").write_text(json.dumps(json.loads(before[folder / "run.json"]) | change))
        assert message in refusal()
    (folder / "run.json").write_bytes(before[folder / "run.json"])
    assert files_in(folder) == before


def test_sac_is_extended_without_a_break_in_its_actors_schedule(monkeypatch):
    folder = train("sac_continuous", total_timesteps=190, keep_checkpoint=True)  # 9 updates, so the next is even
    calls = spy(monkeypatch, script("sac_continuous").Agent, "update")
    resume("sac_continuous", folder, total_timesteps=220)
    assert [actor_steps for _, _, actor_steps, _ in calls] == [2, 0, 2]
