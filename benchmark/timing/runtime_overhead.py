"""What the runtime adds to a step of a vectorized simulator: converting, checking, counting and logging."""

import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple

import numpy as np

from .instant_env import LENGTH


class Cost(NamedTuple):
    seconds: float
    lines: float  # of Python; a loop over environments would multiply them, whatever the machine


def count_lines(work: Callable[[], None]) -> int:
    lines = 0

    def trace(frame: Any, event: str, value: Any) -> Callable:
        nonlocal lines
        lines += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


def cost_of_a_step(num_envs: int, repeats: int) -> Cost:
    """Medians, in a real run whose loop only steps."""
    script, costs = importlib.import_module("cleanrl_scripts.dqn"), []

    def loop(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        actions = np.zeros(num_envs, np.int64)

        def step() -> None:
            shown, rewards, terminated, truncated, _ = envs.step(actions)
            run.advance(rewards, terminated | truncated, shown, shown)
            run.continues()

        def timed() -> float:
            start = time.perf_counter()
            step()
            return time.perf_counter() - start

        envs.reset(seed=0)
        for _ in range(2 * LENGTH):
            step()
        seconds = statistics.median(timed() for _ in range(repeats))
        costs.append(Cost(seconds, statistics.median(count_lines(step) for _ in range(LENGTH))))

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        flags = {"num_envs": num_envs, "total_timesteps": 10**12, "eval_episodes": 0, "runs_dir": folder}
        script.main(script.Args(env_id=f"{__package__}.instant_env:Instant-v0", **flags), train=loop)
    return costs[0]
