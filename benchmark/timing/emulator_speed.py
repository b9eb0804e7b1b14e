"""Times an Atari script's loop, without its networks, against the bare emulator."""

import argparse
import importlib
import itertools
import statistics
import tempfile
import time
from typing import Any

import numpy as np

from ..common.cli import require
from ..common.hardware import cores, processor
from ..common.table_formats import Table
from .buffer_memory import SCRIPTS
from .host_time import Place, host_cost, run_without_networks
from .proxy import Proxy

PLACES: dict[Place, str] = {"plain": "on the host", "device": "on the device"}


def time_blocks(script: Any, args: Any, block: int) -> list[tuple[float, float]]:
    """Steps a second of the loop and of a second, bare emulator, for each `block` of vector steps.

    The two take turns inside one run, so that a drift in the machine's speed favours neither.
    """
    bare, rng = script.make_envs(args), np.random.default_rng(args.seed)
    bare.reset(seed=args.seed)
    rates, stamps = [], []

    def timed(run: Any) -> bool:
        stamps.append(time.perf_counter())
        if len(stamps) == block + 2:  # The first step is not counted: the emulator made it during the pause.
            actions = rng.integers(bare.single_action_space.n, size=(block, args.num_envs))
            for row in actions[:2]:  # untimed, while the step that the loop has just sent ends
                bare.step(row)
            start = time.perf_counter()
            for row in actions:
                bare.step(row)
            rates.append((actions.size / (stamps[-1] - stamps[1]), actions.size / (time.perf_counter() - start)))
            stamps[:] = [time.perf_counter()]
        return run.continues()

    def loop(envs: Any, run: Any, _: Any) -> tuple[Any, Proxy]:
        return envs, Proxy(run, continues=lambda: timed(run))

    run_without_networks(script, args, "device", loop)
    return rates


def make_args(script: Any, num_envs: int, runs_dir: str, learning_starts: int, total_timesteps: int) -> Any:
    return script.Args(
        num_envs=num_envs,
        learning_starts=learning_starts,
        total_timesteps=total_timesteps,
        exploration_fraction=0.0,
        runs_dir=runs_dir,
        eval_episodes=0,
        save_model=False,
        compress_frames=True,  # the run's own buffer stays empty, so it should take no room on a GPU
    )


def race_table(options: argparse.Namespace, runs_dir: str) -> Table:
    steps, rows = options.blocks * (options.block_size + 1) * options.num_envs, []
    phases = {"before learning": steps - 1, "sampling and transferring": 3 * options.num_envs}
    for name, (phase, learning_starts) in itertools.product(SCRIPTS, phases.items()):
        script = importlib.import_module(f"cleanrl_scripts.{name}")
        args = make_args(script, options.num_envs, runs_dir, learning_starts, steps)
        rates = time_blocks(script, args, options.block_size)
        loop, bare = map(statistics.harmonic_mean, zip(*rates, strict=True))
        low, _, high = statistics.quantiles(ours / theirs for ours, theirs in rates)
        rows.append([name, phase, f"{loop:,.0f}", f"{bare:,.0f}", f"{loop / bare:.0%}", f"{low:.0%} to {high:.0%}"])
    return Table("", ["Script", "Phase", "Steps a second", "Bare", "Ratio", "Quartiles"], rows)


def host_table(options: argparse.Namespace, runs_dir: str) -> Table:
    filled = max(options.filled, 3 * options.num_envs)
    steps, rows = filled + (options.blocks * options.block_size + 1) * options.num_envs, []
    for name, place in itertools.product(SCRIPTS, PLACES):
        script = importlib.import_module(f"cleanrl_scripts.{name}")
        cost = host_cost(script, make_args(script, options.num_envs, runs_dir, filled, steps), place)
        megabytes = [f"{size / 1e6:.2f}" for size in (cost.bytes_to_act, cost.bytes_to_learn)]
        rows.append([name, PLACES[place], f"{cost.seconds * 1e3:.2f}", *megabytes, f"{cost.arrays_to_learn:.0f}"])
    columns = ["Script", "Frames", "Host's ms a vector step", "MB to act", "MB to learn", "Arrays to learn"]
    return Table("", columns, rows)


def emulator(options: argparse.Namespace) -> int:
    require("torch,jax", "torch", "flax")
    with tempfile.TemporaryDirectory() as runs_dir:
        for make_table in (race_table, host_table):
            print(make_table(options, runs_dir).markdown(), flush=True)
    print(f"On {len(cores())} cores of {processor()}.")
    return 0
