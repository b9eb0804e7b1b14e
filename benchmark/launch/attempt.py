"""Runs one job as a child process, from its start or from its checkpoint."""

import shlex
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ..common.layout import OUTPUT_FILE, RUN_NAME, SWEEP_FILE, SWEEP_FOLDER, loosely, write_json
from ..common.machine import Share, processor
from .command import digest
from .jobs import Job

POLL_S = 0.1
START_UP_S = 120  # how long others wait for a script to make its folder, in case it never makes one
STOPPED = (130, 143, -2, -15)  # the exit codes after SIGINT and SIGTERM


def attempt(job: Job, share: Share, stop: threading.Event) -> None:
    """Leaves the outcome in the job's record. Call it on a thread that may be pinned to the share's cores."""
    lock = FileLock(job.path("lock"))
    if _acquire(lock, stop):  # Another sweep may be at this very job; then it is finished when the lock is free.
        try:
            if not job.finished:
                job.note(status=_Attempt(job, share, stop).run())
        except OSError as error:
            job.note(status=f"failed: {error}")
        finally:
            lock.release()


def _acquire(lock: FileLock, stop: threading.Event) -> bool:
    while not stop.is_set():
        with suppress(Timeout):
            return bool(lock.acquire(timeout=POLL_S))
    return False


class _Attempt:
    def __init__(self, job: Job, share: Share, stop: threading.Event) -> None:
        self.job, self.share, self.stop = job, share, stop
        self.older: set[Path] = set()  # folders that were there before the script started

    def run(self) -> str:
        job = self.job
        if digest(job.command.script.read_bytes()) != job.script_digest:
            return f"failed: {job.command.script} has changed since the sweep began"
        resuming = bool(job.run_status)
        child = self._resume() if resuming else self._start()
        if child is None:
            return "not started"
        while not _has_ended(child):
            if self.stop.is_set():
                _terminate(child)
        if not resuming and not job.folder:
            job.note(run=None)
            self._claim()
        self._move_log()
        if child.returncode == 0:
            return "finished" if job.run_status in (None, "finished") else f"failed: its status is {job.run_status}"
        return "interrupted" if child.returncode in STOPPED else f"failed: exit code {child.returncode}"

    def _resume(self) -> subprocess.Popen:
        self._move_log()
        self.job.note(status="running")
        self._describe()
        return self._spawn()

    def _start(self) -> subprocess.Popen | None:
        """The script names its own folder. Jobs of one environment and seed start in turn, so the new one is ours."""
        job = self.job
        turn = FileLock(job.runs_dir / SWEEP_FOLDER / f"{loosely(job.env_id)}__{job.seed}.lock")
        if not _acquire(turn, self.stop):
            return None
        try:
            job.note(status="running", run=None, tags=job.all_tags, planned=time.time())
            self.older = self._namesakes()
            child, deadline = self._spawn(), time.monotonic() + START_UP_S
            while not self.stop.is_set() and time.monotonic() < deadline:
                ended = _has_ended(child)
                if self._claim() or ended:
                    break
            return child
        finally:
            turn.release()

    def _spawn(self) -> subprocess.Popen:
        job, environment = self.job, self.share.environment() | {"PYTHONUNBUFFERED": "1"}
        environment.pop("WANDB_TAGS", None)
        if tags := job.record["tags"]:
            environment["WANDB_TAGS"] = ",".join(tags)  # Unlike a flag, this reaches CleanRL's scripts too.
        self.share.pin_thread()
        with job.log.open("a", encoding="utf-8") as log:
            print("$", shlex.join(job.argv()), file=log, flush=True)
            return subprocess.Popen(job.argv(), env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _namesakes(self) -> set[Path]:
        """The folders of this environment and seed. CleanRL puts those of ALE/Pong-v5 under ALE/."""
        runs_dir, pattern = self.job.runs_dir, f"*__{self.job.seed}__*"
        return {
            folder
            for folder in (*runs_dir.glob(pattern), *(runs_dir / Path(self.job.env_id).parent).glob(pattern))
            if RUN_NAME.fullmatch(folder.name)
            and loosely(str(folder.relative_to(runs_dir))).startswith(loosely(self.job.env_id))
        }

    def _claim(self) -> bool:
        new = sorted(folder for folder in self._namesakes() - self.older if not (folder / SWEEP_FILE).exists())
        # A run that somebody started by hand meanwhile most likely has another name.
        new.sort(key=lambda folder: loosely(self.job.config["exp_name"]) not in loosely(folder.name))
        if new:
            self.job.note(run=str(new[0].relative_to(self.job.runs_dir)), commit=self.job.commit, hardware={})
            self._describe()
            with suppress(OSError):  # A link and not a move, in case the script gives up and removes its folder.
                (new[0] / OUTPUT_FILE).hardlink_to(self.job.path("log"))
        return bool(new)

    def _describe(self) -> None:
        """A run that was resumed on other hardware names both."""
        record, now = self.job.record, {"processor": processor(), "cores": self.share.size}
        seen = {key: record["hardware"].get(key, value).split(" + ") for key, value in now.items()}
        hardware = {key: " + ".join(dict.fromkeys([*seen[key], value])) for key, value in now.items()}
        self.job.note(hardware=hardware)
        if folder := self.job.folder:
            command = shlex.join(self.job.command.start + self.job.command.flags)
            facts = {"command": command, "commit": record["commit"], "tags": record["tags"], "hardware": hardware}
            with suppress(FileNotFoundError):  # A script that refuses to start removes its folder.
                write_json(folder / SWEEP_FILE, facts)

    def _move_log(self) -> None:
        early = self.job.path("log")
        if (folder := self.job.folder) and early.exists():
            early.replace(folder / OUTPUT_FILE)
            early.unlink(missing_ok=True)  # Renaming does nothing where the two are links to one file.


def _has_ended(child: subprocess.Popen) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(POLL_S)
    return child.returncode is not None


def _terminate(child: subprocess.Popen) -> None:
    """Signals the whole tree, since a wrapper such as xvfb-run passes nothing on, and waits for the checkpoint."""
    tree = []
    with suppress(psutil.NoSuchProcess):
        tree = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    child.wait()
    psutil.wait_procs(tree[1:], timeout=START_UP_S)
