"""A folder with the fake training script in it, and ways to watch a sweep over it."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from made_up_runs import ROOT

from benchmark.common.git import git
from benchmark.reading import synthetic


def enter_project(folder, monkeypatch):
    """Makes `folder` the current one, and a repository with dqn.py at the tag v1."""
    shutil.copy(Path(__file__).with_name("fake_trainer.py"), folder / "dqn.py")
    shutil.copy(Path(__file__).with_name("fake_short.py"), folder / "short.py")
    (folder / "events").mkdir()
    for score in [*range(1, 6), *range(100, 600, 100)]:
        (folder / "events" / str(score)).write_bytes(synthetic.encode(synthetic.episodes([score] * 10, 1000, 60, 1)))
    monkeypatch.chdir(folder)
    for name in ("WANDB_TAGS", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    git(folder, "init")
    commit(folder)
    git(folder, "tag", "--no-sign", "v1")
    return folder


def commit(folder):
    git(folder, "add", "dqn.py")
    git(folder, "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "--allow-empty", "-m", "Save")


def command(flags=""):
    return ["--command", f"{shlex.quote(sys.executable)} -S dqn.py --events events {flags}"]


def short_command(flags=""):
    return ["--command", f"{shlex.quote(sys.executable)} -S short.py {flags}"]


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
