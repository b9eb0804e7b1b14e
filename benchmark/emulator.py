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


def bare_rate(script: Any, args: Any) -> float:
    envs = script.make_envs(args)
    envs.reset(seed=args.seed)
    shape = (args.total_timesteps // args.num_envs, args.num_envs)
    actions = np.random.default_rng(args.seed).integers(envs.single_action_space.n, size=shape)
    start = time.perf_counter()
    for row in actions:
        envs.step(row)
    return actions.size / (time.perf_counter() - start)


def loop_rate(script: Any, args: Any) -> float:
    """With logging on, from the first step to the last. Loading the ROM counts on neither side."""
    times, continues = [], script.Run.continues

    def timed(run: Any) -> bool:
        times.append(time.perf_counter())
        return continues(run)

    with patch.object(script.Run, "continues", timed), redirect_stdout(StringIO()):
        script.main(args)
    return (len(times) - 1) * args.num_envs / (times[-1] - times[0])


def emulator(options: argparse.Namespace) -> int:
    for name in SCRIPTS:
        script = importlib.import_module(f"cleanrl_scripts.{name}")
        with tempfile.TemporaryDirectory() as runs_dir:
            steps = {"total_timesteps": options.steps, "learning_starts": options.steps - 1}
            args = script.Args(num_envs=options.num_envs, runs_dir=runs_dir, eval_episodes=0, **steps)
            args.train_frequency = args.target_network_frequency = options.steps + 1  # no update, not even at the end
            pairs = [(loop_rate(script, args), bare_rate(script, args)) for _ in range(options.repeats)]
        loop, bare = map(statistics.median, zip(*pairs, strict=True))
        shares = sorted(ours / theirs for ours, theirs in pairs)
        spread = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(f"{name}: {loop:,.0f} steps/s against {bare:,.0f} bare: {spread} on {processor()}", flush=True)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--num-envs", type=at_least(1), default=8, help="environments (8)")
    parser.add_argument("--steps", type=at_least(1000), default=6000, help="steps in a timing (6,000)")
    parser.add_argument("--repeats", type=at_least(1), default=5, help="timings of each side (5)")
    exit_with(emulator, parser.parse(argv))


if __name__ == "__main__":
    main()
