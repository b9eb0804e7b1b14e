"""Runs jobs on this machine, a few at a time, and shows how far they are."""

import queue
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from tqdm import tqdm

from ..common import machine
from .attempt import attempt
from .jobs import Job
from .processes import Stop

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Progress(tqdm):
    """A bar on a terminal, and a line for each run that ends."""

    def __init__(self, jobs: list[Job]) -> None:
        super().__init__(total=len(jobs), unit="run", disable=None)
        self.jobs, self.count = jobs, 0

    def say(self, line: str) -> None:
        self.write(line)
        sys.stdout.flush()

    def ended(self, job: Job) -> None:
        self.count += 1
        self.say(f"[{self.count}/{len(self.jobs)}] {job.name}: {job.outcome}")
        self.update()


@contextmanager
def _catching_signals(stop: threading.Event) -> Iterator[list[int]]:
    caught: list[int] = []

    def handle(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1 or number != getattr(signal, "SIGHUP", None):  # A closing terminal can send several.
            stop.set()

    # Under nohup, a hang-up stays ignored.
    heeded = [
        number for number in STOP_SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_here(jobs: list[Job], workers: int) -> int | None:
    """Starts the jobs in order. After a signal it waits for the runs to save, and returns the signal's number."""
    stop, free = Stop(), queue.SimpleQueue[machine.Share]()
    # The shares depend on --workers alone, so a sweep's last few runs are no faster for having been rerun.
    for share in machine.shares(workers, machine.cores(), machine.gpus()):
        free.put(share)

    def work(job: Job) -> Job:
        share = free.get()
        try:
            if not stop.is_set():
                progress.say(f"Starting {job.name}")
                attempt(job, share, stop)
        finally:
            free.put(share)
        return job

    with _catching_signals(stop) as caught, Progress(jobs) as progress, ThreadPoolExecutor(workers) as pool:
        for future in as_completed([pool.submit(work, job) for job in jobs]):
            if (job := future.result()).outcome != "not started":
                progress.ended(job)
    return caught[0] if caught else None
