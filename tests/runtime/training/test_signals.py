"""A closed terminal, an environment that hangs, and loggers that fail: none of them loses a run."""

import os
import pty
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from harness import (
    NUMPY,
    checkpoint_state,
    command_line,
    finish,
    launch,
    only_run,
    record,
    scalars,
    script,
    tiny_flags,
    train,
    wait_until,
)

from cleanrl_scripts.runtime.training import compile_notice

pytestmark = [pytest.mark.usefixtures("cwd"), pytest.mark.slow]
ENDLESS = {"total_timesteps": 10**6, "checkpoint_seconds": 0}


def is_training():
    return any(path.stat().st_size > 5000 for path in Path("runs").glob("*/events.*"))


def assert_saved(folder):
    assert record(folder)["status"] == "interrupted"
    assert checkpoint_state(folder)["counters"]["global_step"] == record(folder)["global_step"] > 0


def assert_gone(children):
    _, alive = psutil.wait_procs(children, timeout=5)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_closing_the_terminal_saves_the_run():
    terminal, screen = pty.openpty()
    process = launch(NUMPY, *command_line(tiny_flags(NUMPY, **ENDLESS)), stdout=screen, stderr=screen)
    wait_until(is_training, process)
    os.close(terminal), os.close(screen)
    time.sleep(0.3)  # so that the progress bar meets the closed terminal first
    process.send_signal(signal.SIGHUP)
    assert process.wait(100) == 129
    assert_saved(only_run())


def test_under_nohup_the_run_carries_on():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert record(train("dqn", {"fault": "SIGHUP", "fault_at": 20}))["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(("fault", "async_envs"), [("hang", True), ("hang in C", False)])
def test_a_second_signal_ends_a_run_whose_environment_hangs(fault, async_envs):
    flags = tiny_flags(NUMPY, {"fault": fault, "fault_at": 115}, num_envs=1, async_envs=async_envs)
    process = launch(NUMPY, *command_line(flags))
    wait_until(Path("hanging").exists, process)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    while "waiting for the environment's step" not in process.stderr.readline():
        assert process.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    _, err = finish(process, 130)
    assert "Traceback" not in err
    assert_saved(only_run())
    assert (record(only_run())["updates"], record(only_run())["global_step"]) == (1, 114)
    if async_envs:
        assert_gone(children)


def test_a_hanging_worker_ends_with_a_run_that_is_killed():
    flags = tiny_flags(NUMPY, {"fault": "hang", "fault_at": 3}, num_envs=1, async_envs=True)
    process = launch(NUMPY, *command_line(flags))
    wait_until(Path("hanging").exists, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert_gone(children)


def test_a_run_is_saved_when_wandbs_service_is_stopped_with_it():
    process = launch(NUMPY, *command_line(tiny_flags(NUMPY, track=True, **ENDLESS)))
    wait_until(is_training, process)
    children = psutil.Process(process.pid).children(recursive=True)
    assert children
    for child in children:  # as Slurm signals every process of a job
        child.kill()
    time.sleep(0.5)
    process.terminate()
    finish(process, 143)
    assert_saved(only_run())


def test_wandb_that_fails_is_named_once_and_training_goes_on(monkeypatch, capsys):
    def broken(*_):
        raise OSError("gone")

    monkeypatch.setattr("wandb.sdk.wandb_run.Run.log", broken)
    folder = train("dqn", track=True)
    assert (record(folder)["status"], record(folder)["updates"]) == ("finished", 10)
    assert capsys.readouterr().err.count("warning: cannot log to W&B (OSError: gone)") == 1


def test_a_run_on_another_thread_trains():
    folders = []
    thread = threading.Thread(target=lambda: folders.append(train("dqn")))
    thread.start(), thread.join()
    assert record(folders[0])["status"] == "finished"


def test_a_slow_first_update_says_that_it_is_compiling(monkeypatch):
    module, said = script("dqn_jax"), threading.Event()
    monkeypatch.setattr(compile_notice, "COMPILING_S", 0.02)
    monkeypatch.setattr(compile_notice, "say", lambda message, file=None: "compiling" in str(message) and said.set())
    monkeypatch.setattr(module.Agent, "update", lambda *_: {"said": float(said.wait(6))})
    assert scalars(train("dqn_jax"))["losses/said"][0][1] == 1
