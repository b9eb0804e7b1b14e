"""Times our scripts against Stable-Baselines3 and SBX, and tabulates the result."""

import argparse
import shutil
import statistics
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from cleanrl_scripts.runtime.algorithm import words_for

from .. import PACKAGE
from ..baselines.sb3_agents import MODULES
from ..common.cli import UsageError, require
from ..common.table_formats import Table
from .take_turns import PARTS, Trainer, describe_race, race


class Task(NamedTuple):
    flags: dict[str, Any]  # all others have the script's defaults
    peer: str
    peer_script: str  # whose flags the peer is built from
    scripts: list[str]  # ours
    peer_flags: tuple[tuple[str, Any], ...] = ()  # those that only the peer gets


TASKS = [
    Task({"env_id": "CartPole-v1"}, "SB3", "dqn", ["dqn"]),
    # SBX's DQN takes only hidden layers of one size.
    Task({"env_id": "CartPole-v1", "hidden_sizes": [120, 120]}, "SBX", "dqn_jax", ["dqn_jax"]),
    # SB3's buffer for a million Atari steps would take 56 GB. It has no Rainbow.
    Task(
        {"env_id": "Breakout-v5", "buffer_size": 100_000},
        "SB3",
        "dqn_atari",
        ["dqn_atari", "dqn_atari_jax", "rainbow_atari"],
    ),
    Task({"env_id": "HalfCheetah-v5"}, "SB3", "sac_continuous", ["sac_continuous"]),
    Task({"env_id": "HalfCheetah-v5"}, "SBX", "sac_continuous_jax", ["sac_continuous_jax"]),
    Task({"env_id": "HalfCheetah-v5"}, "SB3", "td3_continuous", ["td3_continuous"]),
    # FetchReach's reward needs no `info`, so SB3 is spared copying it.
    Task({"env_id": f"{PACKAGE}.recipes.fetch:FetchReach-v4"}, "SB3", "sac_her", ["sac_her"], (("info_size", 0),)),
    # With the default batch, one turn on a CPU would take a minute.
    Task(
        {"env_id": f"{PACKAGE}.recipes.pixel_tasks:PendulumFrames-v0", "batch_size": 32, "buffer_size": 10_000},
        "SB3",
        "sac_pixels",
        ["sac_pixels"],
    ),
]
# These do other work than the script of ours that they are timed against: a script, and its switches.
Variant = tuple[str, dict[str, bool]]
VARIANTS: dict[str, list[Variant]] = {
    "dqn": [("pqn", {})],
    "dqn_atari": [("pqn_atari", {}), ("dqn_atari", {"compress_frames": False}), ("dqn_atari", {"bfloat16": True})],
    "rainbow_atari": [("rainbow_atari", {"bfloat16": True})],
    "sac_continuous": [("xqc_continuous", {}), ("xqc_continuous", {"bfloat16": True})],
}
# With a GPU, each script that has a buffer of frames also meets itself with those on the host.
if shutil.which("nvidia-smi"):
    for script in ("dqn_atari", "dqn_atari_jax", "rainbow_atari"):
        VARIANTS.setdefault(script, []).append((script, {"gpu_buffer": False}))
SCRIPTS = [*(script for task in TASKS for script in task.scripts), "pqn", "pqn_atari", "xqc_continuous"]


class Matchup(NamedTuple):
    ours: Trainer  # with its default threads
    ours_on_one_core: Trainer
    peer: Trainer  # with the faster of its two settings


def check_same_work(trainers: Sequence[Trainer]) -> None:
    rates = [trainer.updates / trainer.steps for trainer in trainers]
    if max(rates) > 1.03 * min(rates):  # a turn may end between two rounds of updates
        found = ", ".join(f"{t.script} ({t.library}) {rate:.3f}" for t, rate in zip(trainers, rates, strict=True))
        raise UsageError(f"the updates per step differ: {found}; if only slightly, raise --seconds")


def play(task: Task, scripts: list[str], args: argparse.Namespace) -> list[Matchup]:
    def both_settings(library: str, script: str, **flags: Any) -> list[Trainer]:
        return [Trainer(library, script, task.flags | {"num_envs": 8} | flags, one_core) for one_core in (False, True)]

    peers = both_settings(task.peer, task.peer_script, **dict(task.peer_flags))
    ours = {script: both_settings("ours", script) for script in scripts}
    trainers = peers + [trainer for pair in ours.values() for trainer in pair]
    race(trainers, args.turns, args.seconds)
    check_same_work(trainers)
    best = max(peers, key=lambda peer: peer.rate)
    return [Matchup(default, one_core, best) for default, one_core in ours.values()]


def compared(ours: Trainer, other: Trainer) -> list[str]:
    """Cells for the median ratio of their turns, and for its quartiles."""
    ratios = [mine / theirs for mine, theirs in zip(ours.rates, other.rates, strict=True)]
    low, ratio, high = statistics.quantiles(ratios, method="inclusive")
    return [f"{ratio:.2f}x", f"{low:.2f} to {high:.2f}"]


def task_of(trainer: Trainer) -> str:
    return trainer.flags["env_id"].rpartition(":")[2]


def speed_table(matches: list[Matchup]) -> Table:
    header = ["Script", "Task", "Ours", "On one core", "Peer", "Peer's best", "Ratio", "Quartiles"]
    rows = []
    for ours, one_core, peer in matches:
        rates = [f"{trainer.rate:,.0f}" for trainer in (ours, one_core, peer)]
        name = f"{peer.library}, {'one core' if peer.one_core else 'all cores'}"
        rows.append([ours.script, task_of(ours), *rates[:2], name, rates[2], *compared(ours, peer)])
    return Table("Steps a second", header, rows)


def profile_table(matches: list[Matchup]) -> Table:
    rows = []
    for trainer in dict.fromkeys(trainer for match in matches for trainer in (match.peer, match.ours)):
        name = trainer.script if trainer.library == "ours" else f"{trainer.library}, {task_of(trainer)}"
        parts = [f"{trainer.seconds[part] / trainer.steps * 1e6:,.0f}" for part in PARTS]
        rows.append([name, *parts, f"{trainer.memory_gb:.2f} GB", f"{trainer.first_step_s:.1f} s"])
    return Table("Microseconds a step, and other costs", ["", *PARTS, "Peak memory", "First step"], rows)


def variant_rows(baseline: str, variants: list[Variant], args: argparse.Namespace) -> list[list[str]]:
    plain = Trainer("ours", baseline, {"num_envs": 8})
    others = [Trainer("ours", script, {"num_envs": 8} | flags) for script, flags in variants]
    race([plain, *others], args.turns, args.seconds)
    rows = []
    for trainer, (script, flags) in zip(others, variants, strict=True):
        name = " ".join([script, *words_for(flags)])
        rows.append([name, f"{trainer.rate:,.0f}", baseline, f"{plain.rate:,.0f}", *compared(trainer, plain)])
    return rows


def speed(args: argparse.Namespace) -> int:
    chosen = [(task, scripts) for task in TASKS if (scripts := [name for name in task.scripts if name in args.scripts])]
    require("peers", *{MODULES[task.peer] for task, _ in chosen})
    matches = []
    for task, scripts in chosen:
        print(f"Timing {', '.join(scripts)} and {task.peer}", file=sys.stderr)
        matches += play(task, scripts, args)
    rows = []
    for baseline, variants in VARIANTS.items():
        if variants := [variant for variant in variants if variant[0] in args.scripts]:
            print(f"Timing variants of {baseline}", file=sys.stderr)
            rows += variant_rows(baseline, variants, args)
    unlike = Table(
        "Steps a second, on other work", ["Script", "Rate", "Against", "Its rate", "Ratio", "Quartiles"], rows
    )
    for table in (table for table in (speed_table(matches), profile_table(matches), unlike) if table.rows):
        print(f"{table.title}\n\n{table.markdown()}")
    print(describe_race(args))
    return 0
