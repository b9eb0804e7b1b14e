"""The subprocess that `take_turns` times. It trains until its turn ends, reports, and waits for the next.

python -m benchmark.timing.timed_process ours|SB3|SBX SCRIPT FLAGS_AS_JSON
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import psutil

from ..baselines import sb3_agents
from .proxy import Proxy
from .take_turns import PARTS

ENVIRONMENTS, NETWORKS, BUFFER, REST = PARTS


def peak_memory() -> int:
    """In bytes. Linux's own record starts afresh with each program, unlike getrusage's."""
    if (status := Path("/proc/self/status")).exists() and "VmHWM:" in (text := status.read_text()):
        return int(text.split("VmHWM:")[1].split()[0]) * 1024
    return psutil.Process().memory_info().rss


class Stopwatch:
    """Charges every moment to one part of the loop: the innermost watched method that is running."""

    def __init__(self) -> None:
        self.seconds, self.part, self.since = dict.fromkeys(PARTS, 0.0), REST, time.perf_counter()

    def switch(self, part: str) -> str:
        now, previous = time.perf_counter(), self.part
        self.seconds[previous] += now - self.since
        self.part, self.since = part, now
        return previous

    def watched(self, part: str, method: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            previous = self.switch(part)
            result = method(*args, **kwargs)
            self.switch(previous)
            return result

        return call

    def proxy(self, part: str, real: Any, *methods: str) -> Any:
        return Proxy(real, **{name: self.watched(part, getattr(real, name)) for name in methods if hasattr(real, name)})

    def watch(self, part: str, owner: Any, method: str) -> None:
        """For a peer, whose loop cannot be handed stand-ins."""
        setattr(owner, method, self.watched(part, getattr(owner, method)))


class TurnTimer(Stopwatch):
    """Called between vector steps. The first report comes after the first update, and closes no turn."""

    def __init__(self, reports: TextIO) -> None:
        super().__init__()
        self.reports, self.first_step_at, self.turn_s = reports, 0.0, 0.0
        self.start: tuple[int, int] | None = None

    def __call__(self, steps: int, updates: int) -> None:
        self.switch(REST)
        if steps and not self.first_step_at:
            self.first_step_at = time.time()
        if self.start is None:  # so the step that follows a pause is not timed: an emulator may have made it already
            self.start, self.seconds = (steps, updates), dict.fromkeys(PARTS, 0.0)
        elif updates > self.start[1] and sum(self.seconds.values()) >= self.turn_s:
            report = {"steps": steps - self.start[0], "updates": updates - self.start[1], "seconds": self.seconds}
            facts = {"first_step_at": self.first_step_at, "memory": peak_memory()}
            print(json.dumps(report | facts), file=self.reports, flush=True)
            if not (line := sys.stdin.readline()):  # the parent has gone
                sys.exit()
            self.turn_s, self.start = float(line), None


def train_ours(script: Any, args: Any, pace: TurnTimer) -> None:
    def train(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        def continues() -> bool:
            pace(run.global_step, run.updates)
            return run.continues()

        envs = pace.proxy(ENVIRONMENTS, envs, "step", "send", "recv")
        agent = pace.proxy(NETWORKS, agent, "act", "q_values", "update", "update_many", "sync_target")
        buffer = pace.proxy(BUFFER, buffer, "add", "begin_episodes", "sample", "update_priorities")
        script.train(args, envs, agent, buffer, Proxy(run, continues=continues))

    script.main(args, train=train)


def train_peer(library: str, script: Any, args: Any, pace: TurnTimer) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    class Paced(BaseCallback):
        def _on_rollout_start(self) -> None:
            pace(self.model.num_timesteps, self.model._n_updates)

        def _on_step(self) -> bool:
            return True

    agent = sb3_agents.make_agent(library, script, args)
    pace.watch(ENVIRONMENTS, agent.env, "step")
    for method in ("predict", "train", "_on_step"):  # the last syncs DQN's target
        pace.watch(NETWORKS, agent, method)
    pace.watch(BUFFER, agent, "_store_transition")
    pace.watch(BUFFER, agent.replay_buffer, "sample")
    agent.learn(args.total_timesteps, Paced())


def main() -> None:
    library, name, flags = sys.argv[1:]
    pace = TurnTimer(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # what the trainer prints must stay out of the reports
    script = importlib.import_module(name if "." in name else f"cleanrl_scripts.{name}")
    args = script.Args(**{key: tuple(v) if isinstance(v, list) else v for key, v in json.loads(flags).items()})
    if library == "ours":
        train_ours(script, args, pace)
    else:
        train_peer(library, script, args, pace)


if __name__ == "__main__":
    main()
