"""Tells the user when the first updates are slow because they are being compiled."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import say
from .run import Run

COMPILING_S = 2.0  # a first update that takes longer says why


def watch_first_updates(run: Run, over: threading.Event) -> None:
    first_update, seen = run.updates, -1
    while not over.wait(COMPILING_S / 2) and run.updates <= first_update + 2:
        if seen == run.global_step and not run.consistent:
            say("compiling: the first updates take a while", sys.stderr)
            return
        seen = run.global_step


@contextmanager
def compile_notice(run: Run) -> Iterator[None]:
    over = threading.Event()
    if run.learner.algorithm.framework.compiles(run.args):
        threading.Thread(target=watch_first_updates, args=[run, over], daemon=True).start()
    try:
        yield
    finally:
        over.set()
