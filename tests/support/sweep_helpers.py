"""A folder with the fake training script in it, and ways to watch a sweep over it."""

import atexit
import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from made_up_runs import ROOT
from submitit.core.utils import DelayedSubmission

from benchmark.common.git import git
from benchmark.launch import run_job, slurm
from benchmark.reading import synthetic_runs


@functools.cache
def _template():
    """Made once, since git takes longer than most tests."""
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    shutil.copy(Path(__file__).with_name("fake_trainer.py"), folder / "dqn.py")
    shutil.copy(Path(__file__).with_name("fake_alone.py"), folder / "alone.py")
    (folder / "events").mkdir()
    for score in [factor * seed for factor in (1, 100, -100) for seed in range(1, 6)]:
        (folder / "events" / str(score)).write_bytes(
            synthetic_runs.encode(synthetic_runs.episodes([score] * 10, 1000, 60, 1))
        )
    git(folder, "init", "--template=")
    commit(folder)
    git(folder, "tag", "--no-sign", "v1")
    atexit.register(scratch.cleanup)
    return folder


def enter_project(folder, monkeypatch):
    """Makes `folder` the current one, and a repository with dqn.py at the tag v1."""
    shutil.copytree(_template(), folder, dirs_exist_ok=True)
    monkeypatch.chdir(folder)
    for name in ("WANDB_TAGS", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(run_job, "POLL_S", 0.02)
    return folder


def commit(folder, *files):
    git(folder, "add", "dqn.py", *files)
    git(folder, "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "--allow-empty", "-m", "Save")


def write_env(folder, factor=1):
    """The environment `maze:A-v0`, whose rewards come from a second module."""
    folder.mkdir(exist_ok=True)
    (folder / "maze.py").write_text("from rewards import FACTOR\n")
    (folder / "rewards.py").write_text(f"FACTOR = {factor}\n")


def fake_slurm(folder, monkeypatch, config=""):
    """An sbatch that runs nothing. It keeps its scripts as batch-1, batch-2 and so on, and the secrets' variable."""
    sbatch = 'n=$(($(ls | grep -c ^batch-) + 1)); cp "$1" batch-$n; echo Submitted batch job $n'
    programs = {"sbatch": f'{sbatch}; printf %s "$CLEANRL_SECRETS" > exported', "scontrol": f"echo '{config}'"}
    for name, body in (programs | {"squeue": "", "srun": ""}).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_S", 0)


def run_submitted(folder):
    """Does the nodes' work."""
    for path in sorted(folder.glob("runs/.sweep/slurm/*_submitted.pkl")):
        DelayedSubmission.load(path).result()


def command(flags=""):
    return ["--command", f"{shlex.quote(sys.executable)} -S dqn.py --events events {flags}"]


def alone_command(flags=""):
    return ["--command", f"{shlex.quote(sys.executable)} -S alone.py {flags}"]


def records(runs="runs"):
    """Each run.json, with its folder, in the order of starting."""
    found = [json.loads(path.read_text()) | {"folder": path.parent} for path in Path(runs).glob("*/run.json")]
    return sorted(found, key=lambda record: record["starts"][0]["time"] if "starts" in record else 0)


def statuses():
    return [record["status"] for record in records()]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


@contextlib.contextmanager
def background_sweep(*words, module="benchmark.sweep", launcher=(), stdout=subprocess.PIPE):
    """A sweep in a process group of its own, none of which outlives the block."""
    argv, environment = [*launcher, sys.executable, "-m", module, *words], os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"stdout": stdout, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(argv, env=environment, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
