"""Measures a pixel script's memory as its buffer fills, is saved and is loaded."""

import argparse
import importlib
import itertools
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import psutil

from .timed_process import peak_memory

SCRIPTS = ("dqn_atari_jax", "dqn_atari", "rainbow_atari")
PLAYED = 4_000  # frames. Each is packed alone, so repeating them makes them no smaller.


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e9


def peak() -> float:
    return peak_memory() / 1e9


def peak_of_loading(name: str, folder: str) -> float:
    """For a process of its own, as a resume has."""
    script, peaks = importlib.import_module(f"cleanrl_scripts.{name}"), []
    args = script.Args(resume=folder, total_timesteps=10**8)
    script.main(args, given=["keep_checkpoint"], train=lambda *_: peaks.append(peak()))
    return peaks[0]


def memory(options: argparse.Namespace) -> int:
    script = importlib.import_module(f"cleanrl_scripts.{options.script}")
    sizes: dict[str, float] = {}

    def fill(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        zeros, played = np.zeros(args.num_envs, int), [envs.reset(seed=0)[0][:, -1:].copy()]
        for _ in range(min(buffer.rows, PLAYED // args.num_envs)):
            played.append(envs.step(run.rng.integers(agent.num_actions, size=args.num_envs))[0][:, -1:].copy())
        buffer.begin_episodes(np.arange(args.num_envs), played[0])
        sizes["empty"] = resident()
        for moment in ("full", "wrapped"):
            for frames in itertools.islice(itertools.cycle(played), buffer.rows):
                ended = run.rng.random(args.num_envs) < 0.005
                buffer.add(script.Step(zeros, frames, frames, zeros, zeros, ended, ended))
            sizes[moment] = resident()

    with tempfile.TemporaryDirectory() as runs_dir:
        flags = {"num_envs": options.num_envs, "buffer_size": options.buffer_size, "runs_dir": runs_dir}
        flags |= {"env_id": options.env_id, "compress_frames": options.compress_frames}
        folder = script.main(script.Args(**flags, gpu_buffer=False, keep_checkpoint=True, eval_episodes=0), train=fill)
        sizes["saved"] = peak()
        on_disk = (folder / "checkpoint.npz").stat().st_size / 1e9
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            sizes["loaded"] = pool.submit(peak_of_loading, options.script, str(folder)).result()
    print(f"buffer when full: {sizes['full'] - sizes['empty']:.2f} GB, in a process of {sizes['full']:.2f} GB")
    for moment, label in [
        ("wrapped", "after as many frames again"),
        ("saved", "peak of saving"),
        ("loaded", "peak of loading"),
    ]:
        print(f"{label}: {sizes[moment] - sizes['full']:+.2f} GB")
    print(f"checkpoint on disk: {on_disk:.2f} GB")
    return 0
