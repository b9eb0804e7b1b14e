"""Races a pixel script's loop, without its networks, against the bare emulator."""

import argparse
import importlib
import itertools
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np

from ..common.cli import require
from ..common.machine import cores, processor
from ..common.tables import Table
from .memory import SCRIPTS
from .standins import StandIn


def without_networks(script: Any, agent: Any) -> StandIn:
    """The agent, but it only moves its inputs to the device, and computes nothing."""
    rng = np.random.default_rng(0)

    def to_torch(*arrays: Any) -> None:
        for array in arrays:  # torch shares memory with NumPy on a CPU, so a copy stands in for the transfer
            agent.to_device(array.copy() if agent.device.type == "cpu" else array)

    # A JAX script hands its arrays to a jitted function, which takes them much faster than device_put does.
    transfer = script.jax.jit(lambda *_: 0, keep_unused=True) if hasattr(script, "jax") else to_torch

    def act(observations: np.ndarray) -> np.ndarray:
        transfer(observations)
        return rng.integers(agent.num_actions, size=len(observations))

    def update(batch: Any, *_: Any) -> Any:
        transfer(*batch)
        if hasattr(batch, "weights"):  # Prioritized replay wants each sample's loss back.
            return script.torch.from_numpy(rng.random(len(batch.weights))), {}
        return {}

    return StandIn(agent, act=act, update=update, sync_target=lambda: None)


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

    def train(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        free = without_networks(script, agent)
        script.train(args, envs, free, buffer, StandIn(run, continues=lambda: timed(run)))

    with redirect_stdout(StringIO()):
        script.main(args, train=train)
    return rates


def emulator(options: argparse.Namespace) -> int:
    require("torch,jax", "torch", "flax")
    steps, rows = options.blocks * (options.block_size + 1) * options.num_envs, []
    phases = {"before learning": steps - 1, "sampling and transferring": 3 * options.num_envs}
    for name, (phase, learning_starts) in itertools.product(SCRIPTS, phases.items()):
        script = importlib.import_module(f"cleanrl_scripts.{name}")
        with tempfile.TemporaryDirectory() as runs_dir:
            flags = {"total_timesteps": steps, "learning_starts": learning_starts, "exploration_fraction": 0.0}
            flags["compress_frames"] = False  # as on a GPU
            args = script.Args(num_envs=options.num_envs, runs_dir=runs_dir, eval_episodes=0, **flags)
            rates = time_blocks(script, args, options.block_size)
        loop, bare = map(statistics.harmonic_mean, zip(*rates, strict=True))
        low, _, high = statistics.quantiles(ours / theirs for ours, theirs in rates)
        rows.append([name, phase, f"{loop:,.0f}", f"{bare:,.0f}", f"{loop / bare:.0%}", f"{low:.0%} to {high:.0%}"])
    print(Table("", ["Script", "Phase", "Steps a second", "Bare", "Ratio", "Quartiles"], rows).markdown())
    print(f"On {len(cores())} cores of {processor()}.")
    return 0
