"""Times each pixel script's loop before learning starts, by turns with the bare Atari emulator."""

import argparse
import importlib
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any
from unittest.mock import patch

import numpy as np

from .cli import Parser, at_least, exit_with
from .machine import processor
from .memory import SCRIPTS


def time_blocks(script: Any, args: Any, block: int) -> list[tuple[float, float]]:
    """Steps a second of the loop and of a second, bare emulator, for each `block` of vector steps.

    The two take turns inside one run, so that a drift in the machine's speed favours neither.
    """
    bare, rng = script.make_envs(args), np.random.default_rng(args.seed)
    bare.reset(seed=args.seed)
    rates, stamps, continues = [], [], script.Run.continues

    def timed(run: Any) -> bool:
        stamps.append(time.perf_counter())
        if len(stamps) == block + 2:  # The first step is not counted: the emulator made it during the pause.
            time.sleep(0.05)  # for the step that the loop has just sent
            actions = rng.integers(bare.single_action_space.n, size=(block, args.num_envs))
            start = time.perf_counter()
            for row in actions:
                bare.step(row)
            rates.append((actions.size / (stamps[-1] - stamps[1]), actions.size / (time.perf_counter() - start)))
            stamps[:] = [time.perf_counter()]
        return continues(run)

    with patch.object(script.Run, "continues", timed), redirect_stdout(StringIO()):
        script.main(args)
    return rates


def emulator(options: argparse.Namespace) -> int:
    steps = options.blocks * (options.block_size + 1) * options.num_envs
    for name in SCRIPTS:
        script = importlib.import_module(f"cleanrl_scripts.{name}")
        with tempfile.TemporaryDirectory() as runs_dir:
            flags = {"total_timesteps": steps, "learning_starts": steps - 1, "train_frequency": steps + 1}
            args = script.Args(num_envs=options.num_envs, runs_dir=runs_dir, eval_episodes=0, **flags)
            rates = time_blocks(script, args, options.block_size)
        loop, bare = map(statistics.harmonic_mean, zip(*rates, strict=True))
        low, _, high = statistics.quantiles(ours / theirs for ours, theirs in rates)
        share = f"{loop / bare:.0%} (quartiles {low:.0%} to {high:.0%})"
        print(f"{name}: {loop:,.0f} steps/s against {bare:,.0f} bare: {share} on {processor()}", flush=True)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--num-envs", type=at_least(1), default=8, help="environments (8)")
    parser.add_argument("--block-size", type=at_least(2), default=100, help="vector steps in a turn (100)")
    parser.add_argument("--blocks", type=at_least(2), default=25, help="turns of each side (25)")
    exit_with(emulator, parser.parse(argv))


if __name__ == "__main__":
    main()
