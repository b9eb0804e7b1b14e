"""Races our scripts against their peers, and tabulates the result."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..baselines.peers import MODULES
from ..common.cli import UsageError, require
from ..common.tables import Table
from .turns import PARTS, Trainer, describe_race, race


class Task(NamedTuple):
    flags: dict[str, Any]  # all others have the script's defaults
    peer: str
    peer_script: str  # whose flags the peer is built from
    targets: dict[str, float]  # for each of our scripts, the ratio that it aims at


TASKS = [
    Task({"env_id": "CartPole-v1"}, "SB3", "dqn", {"dqn": 1.6}),
    # SBX's DQN takes only hidden layers of one size.
    Task({"env_id": "CartPole-v1", "hidden_sizes": [120, 120]}, "SBX", "dqn_jax", {"dqn_jax": 2}),
    # SB3's buffer for a million Atari steps would take 56 GB. It has no Rainbow.
    Task(
        {"env_id": "Breakout-v5", "buffer_size": 100_000},
        "SB3",
        "dqn_atari",
        {"dqn_atari": 1.7, "dqn_atari_jax": 1.1, "rainbow_atari": 0.85},
    ),
    Task({"env_id": "HalfCheetah-v5"}, "SB3", "sac_continuous", {"sac_continuous": 1.5}),
    Task({"env_id": "HalfCheetah-v5"}, "SBX", "sac_continuous_jax", {"sac_continuous_jax": 1.2}),
]
SCRIPTS = [script for task in TASKS for script in task.targets]


class Match(NamedTuple):
    ours: Trainer  # with its default threads
    ours_on_one_core: Trainer
    peer: Trainer  # with the faster of its two settings
    target: float


def check_same_work(trainers: Sequence[Trainer]) -> None:
    rates = [trainer.updates / trainer.steps for trainer in trainers]
    if max(rates) > 1.03 * min(rates):  # a turn may end between two rounds of updates
        found = ", ".join(f"{t.script} ({t.library}) {rate:.3f}" for t, rate in zip(trainers, rates, strict=True))
        raise UsageError(f"the updates per step differ: {found}; if only slightly, raise --seconds")


def play(task: Task, scripts: list[str], args: argparse.Namespace) -> list[Match]:
    def both_settings(library: str, script: str) -> list[Trainer]:
        return [Trainer(library, script, task.flags | {"num_envs": 8}, one_core) for one_core in (False, True)]

    peers = both_settings(task.peer, task.peer_script)
    ours = {script: both_settings("ours", script) for script in scripts}
    trainers = peers + [trainer for pair in ours.values() for trainer in pair]
    race(trainers, args.turns, args.seconds)
    check_same_work(trainers)
    best = max(peers, key=lambda peer: peer.rate)
    return [Match(default, one_core, best, task.targets[script]) for script, (default, one_core) in ours.items()]


def speed_table(matches: list[Match]) -> Table:
    header = ["Script", "Task", "Ours", "On one core", "Peer", "Peer's best", "Ratio", "Quartiles", "Target"]
    rows = []
    for ours, one_core, peer, target in matches:
        ratios = [mine / theirs for mine, theirs in zip(ours.rates, peer.rates, strict=True)]
        low, ratio, high = statistics.quantiles(ratios, method="inclusive")
        rates = [f"{trainer.rate:,.0f}" for trainer in (ours, one_core, peer)]
        name = f"{peer.library}, {'one core' if peer.one_core else 'all cores'}"
        outcome = [
            f"{ratio:.2f}x",
            f"{low:.2f} to {high:.2f}",
            f"{target:g}x, {'met' if ratio >= target else 'missed'}",
        ]
        rows.append([ours.script, ours.flags["env_id"], *rates[:2], name, rates[2], *outcome])
    return Table("Steps a second", header, rows)


def profile_table(matches: list[Match]) -> Table:
    rows = []
    for trainer in dict.fromkeys(trainer for match in matches for trainer in (match.peer, match.ours)):
        name = trainer.script if trainer.library == "ours" else f"{trainer.library}, {trainer.flags['env_id']}"
        parts = [f"{trainer.seconds[part] / trainer.steps * 1e6:,.0f}" for part in PARTS]
        rows.append([name, *parts, f"{trainer.memory_gb:.2f} GB", f"{trainer.first_step_s:.1f} s"])
    return Table("Microseconds a step, and other costs", ["", *PARTS, "Peak memory", "First step"], rows)


def speed(args: argparse.Namespace) -> int:
    chosen = [(task, scripts) for task in TASKS if (scripts := [name for name in task.targets if name in args.scripts])]
    require("peers", *{MODULES[task.peer] for task, _ in chosen})
    matches = []
    for task, scripts in chosen:
        print(f"Timing {', '.join(scripts)} and {task.peer}", file=sys.stderr)
        matches += play(task, scripts, args)
    for table in (speed_table(matches), profile_table(matches)):
        print(f"{table.title}\n\n{table.markdown()}")
    print(describe_race(args))
    return 0
