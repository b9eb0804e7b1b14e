"""Scripts as users run them: copied into a folder, and then signalled, killed or short of disk."""

import ast
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import (
    ALL,
    NUMPY,
    PIXEL,
    ROOT,
    checkpoint_state,
    command_line,
    each,
    exits,
    finish,
    launch,
    only_run,
    record,
    resume,
    scalars,
    script,
    tiny_flags,
    train,
    wait_until,
)

from cleanrl_scripts.runtime.flags.command_line import parse_command_line

pytestmark = [pytest.mark.usefixtures("cwd"), pytest.mark.slow]
LAUNCHED = ["dqn", "dqn_atari_jax"]  # between them, both frameworks and both kinds of observation


def start(name, toy=None, **flags):
    return launch(name, *command_line(tiny_flags(name, toy, **flags)))


def checkpoint_exists():
    return any(Path("runs").glob("*/checkpoint.npz"))


def absent(name):
    other_framework = ["torch"] if "jax" in name else ["jax", "flax", "optax"]
    for_images = [] if name in PIXEL else ["ale_py", "lz4"]
    return ["stable_baselines3", "wandb", "imageio", *other_framework, *for_images]


def resume_and_evaluate(name, folder, capsys):
    module = script(name)
    # --no-keep-checkpoint is the default, so it overrides the stored value only because it was typed.
    for words in (["--resume", str(folder), "--total-timesteps=300", "--no-keep-checkpoint"], ["--eval", str(folder)]):
        module.main(*parse_command_line(module.Args, words))
    assert (record(folder)["updates"], checkpoint_exists()) == (
        15 if "pqn" in name else 40 if "xqc" in name else 20,
        False,
    )
    out, err = capsys.readouterr()
    assert json.loads(out.splitlines()[-1]) == {"mean_return": 5, "returns": [5]}
    assert "warning" not in err


@each(LAUNCHED)
def test_a_copy_needs_no_other_framework_and_its_run_resumes_and_evaluates(name, capsys):
    words = command_line(tiny_flags(name, keep_checkpoint=True))
    out, _ = finish(launch(name, *[word.replace("num-envs", "num_envs") for word in words], hide=absent(name)))
    assert out.splitlines()[-1] == f"run folder: {only_run()}"
    resume_and_evaluate(name, only_run(), capsys)


@each([name for name in ALL if name not in LAUNCHED])
def test_a_command_line_trains_resumes_and_evaluates(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *command_line(tiny_flags(name, keep_checkpoint=True))])
    resume_and_evaluate(name, script(name).runtime.run_command_line(), capsys)


@each(LAUNCHED)
def test_a_copy_trains_without_the_package(name):
    env_id = "Breakout-v5" if name in PIXEL else "toy_envs:Toy-v0"  # the second is in the current folder
    flags = tiny_flags(name, env_id=env_id, num_envs=8, learning_starts=180)
    del flags["eval_episodes"]
    out, _ = finish(launch(name, *command_line(flags), hide=["cleanrl_scripts", *absent(name)]))
    assert out.splitlines()[0] == script(name).ALONE
    assert (record(only_run())["status"], record(only_run())["global_step"]) == ("finished", 200)


@pytest.mark.parametrize(
    ("name", "number", "flags"),
    [
        (NUMPY, signal.SIGINT, {"async_envs": True, "toy": {"delay": 0.01}}),
        (NUMPY, signal.SIGTERM, {"async_envs": True, "toy": {"delay": 0.01}}),
        ("dqn_atari_jax", signal.SIGINT, {"env_id": "Breakout-v5"}),
    ],
)
def test_a_signal_to_the_process_group(name, number, flags):
    process = start(name, num_envs=2, total_timesteps=10**6, checkpoint_seconds=0.2, **flags)
    wait_until(lambda: checkpoint_exists() and record(only_run())["updates"] > 0, process)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    _, err = finish(process, 128 + number)
    folder = only_run()
    assert "Traceback" not in err and f"--resume {folder}" in err
    assert record(folder)["status"] == "interrupted"
    step = checkpoint_state(folder)["counters"]["global_step"]
    assert step == record(folder)["global_step"]
    _, alive = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_ctrl_c_when_the_reader_of_the_output_has_gone():
    process = start(NUMPY, total_timesteps=10**6, checkpoint_seconds=0.2)
    wait_until(checkpoint_exists, process)
    process.stdout.close(), process.stderr.close()
    process.send_signal(signal.SIGINT)
    assert (process.wait(100), record(only_run())["status"]) == (130, "interrupted")


def test_a_run_finishes_when_the_reader_of_the_output_has_gone(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    process = start(NUMPY, learning_starts=1000)  # above the total, so that there is a warning too
    process.stdout.close(), process.stderr.close()
    assert process.wait(100) == 0
    assert (record(only_run())["status"], checkpoint_exists()) == ("finished", False)


def test_every_message_of_the_runtime_goes_through_say():
    """Any other `print` would raise once the reader has gone."""
    printers = set()
    for path in (ROOT / "cleanrl_scripts" / "runtime").rglob("*.py"):
        for top in ast.parse(path.read_text()).body:
            calls = {ast.unparse(node.func) for node in ast.walk(top) if isinstance(node, ast.Call)}
            printers |= {top.name} if calls & {"print", "sys.stdout.write", "sys.stderr.write"} else set()
    assert printers == {"say"}


def test_envs_that_use_the_global_generators_repeat_in_workers_and_in_evaluation(capsys):
    first, second = (train(NUMPY, {"reward": "random"}, num_envs=2, async_envs=True) for _ in range(2))
    returns = scalars(first)["charts/episodic_return"]
    assert returns == scalars(second)["charts/episodic_return"]
    assert returns[0][1] != returns[1][1]
    script(NUMPY).main(script(NUMPY).Args(eval=str(first)))
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["returns"] == record(first)["eval_returns"]


@pytest.mark.parametrize(("name", "fault"), [(NUMPY, "die"), (NUMPY, "raise")])
def test_a_worker_that_dies_or_raises(name, fault):
    _, err = finish(start(name, {"fault": fault, "fault_at": 60}, num_envs=2, async_envs=True), 1)
    assert ("Traceback" in err, "died with exit code 1" in err) == (fault == "raise", fault == "die")
    assert (record(only_run())["status"], checkpoint_state(only_run())["counters"]["global_step"]) == ("failed", 118)


@pytest.mark.parametrize(
    ("name", "stops"), [(NUMPY, ["SIGHUP", "SIGKILL", "SIGINT", "frozen", "SIGTERM"]), ("dqn_atari_jax", ["frozen"])]
)
def test_any_signal_at_a_random_moment_resumes_to_the_right_count(name, stops):
    rng, saved_step = random.Random(0), 0
    process = start(name, total_timesteps=10**6, checkpoint_seconds=1e-9)
    for attempt, stop in enumerate(stops):
        if attempt:
            process = launch(name, "--resume", only_run())
        wait_until(lambda: checkpoint_exists() and record(only_run())["global_step"] > saved_step + 110, process)  # noqa: B023
        folder = only_run()
        time.sleep(rng.uniform(0, 0.3))
        while stop == "frozen":  # in the middle of a checkpoint, and then killed
            wait_until((folder / "checkpoint.npz.partial").exists, process)
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if (folder / "checkpoint.npz.partial").exists():
                break
            process.send_signal(signal.SIGCONT)
        process.send_signal(number := getattr(signal, stop, signal.SIGKILL))
        finish(process, -number if number == signal.SIGKILL else 128 + number)
        assert record(folder)["status"] == ("running" if number == signal.SIGKILL else "interrupted")
        counters = checkpoint_state(folder)["counters"]
        saved_step = counters["global_step"]
        assert counters["updates"] == saved_step // 10 - 10
    total = saved_step + 100
    resume(name, folder, total_timesteps=total, checkpoint_seconds=0)
    assert not list(folder.glob("*.partial"))
    assert (record(folder)["status"], record(folder)["updates"]) == ("finished", total // 10 - 10)
    steps = [step for step, _ in scalars(folder)["charts/episodic_return"]]
    assert steps == sorted(set(steps))


@pytest.mark.parametrize("full_at", ["run.json", "model.safetensors", "checkpoint.npz"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(full_at, capsys):
    """The limit on a file's size makes writes fail part-way, as a full disk does."""
    folder = train("dqn", {"lengths": [1]}, keep_checkpoint=True, hidden_sizes=(128, 128))  # larger than run.json
    before = (folder / "checkpoint.npz").read_bytes()
    limit = (folder / full_at).stat().st_size - 100
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        err = exits(1, capsys, resume, "dqn", folder, total_timesteps=300, checkpoint_seconds=1e-9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in err and full_at in err
    assert (folder / "checkpoint.npz").read_bytes() == before
    assert not list(folder.glob("*.partial"))
    assert record(resume("dqn", folder, total_timesteps=300, checkpoint_seconds=0))["updates"] == 20
    assert [step for step, _ in scalars(folder)["charts/episodic_return"]] == list(range(1, 301))
