"""Measures a pixel script's memory as its buffer fills, is saved and is loaded."""

import argparse
import gc
import importlib
import resource
import tempfile
from typing import Any

import numpy as np
import psutil

from .standins import run_with

SCRIPTS = ("dqn_atari_jax", "dqn_atari", "rainbow_atari")


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e9


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def memory(options: argparse.Namespace) -> int:
    script = importlib.import_module(f"cleanrl_scripts.{options.script}")
    sizes: dict[str, float] = {}

    def fill(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        frames, zeros = envs.observation_space.sample(), np.zeros(args.num_envs, int)
        buffer.begin_episodes(np.arange(args.num_envs), frames)
        sizes["empty"] = resident()
        for moment in ("full", "wrapped"):
            for _ in range(buffer.rows):
                ended = run.rng.random(args.num_envs) < 0.005
                buffer.add(script.Step(zeros, frames, frames, zeros, zeros, ended, ended))
            sizes[moment] = resident()

    with tempfile.TemporaryDirectory() as runs_dir:
        flags = {"num_envs": options.num_envs, "buffer_size": options.buffer_size, "runs_dir": runs_dir}
        folder = run_with(script, script.Args(**flags, keep_checkpoint=True, eval_episodes=0), fill)
        sizes["saved"] = peak()
        gc.collect()
        args = script.Args(resume=str(folder), total_timesteps=10**8)
        run_with(script, args, lambda *_: sizes.update(loaded=peak()), given=("keep_checkpoint",))
    print(f"buffer when full: {sizes['full'] - sizes['empty']:.2f} GB, in a process of {sizes['full']:.2f} GB")
    for moment, label in [
        ("wrapped", "after as many frames again"),
        ("saved", "peak of saving"),
        ("loaded", "peak of loading"),
    ]:
        print(f"{label}: {sizes[moment] - sizes['full']:+.2f} GB")
    return 0
