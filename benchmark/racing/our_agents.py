"""Trains one of our scripts, through its own `main`, for as long as a monitor says."""

import importlib
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np

from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.flags.preset_files import with_preset

from ..timing.proxy import Proxy
from .episode_monitor import EpisodeMonitor

ENDLESS = {"total_timesteps": 10**9, "eval_episodes": 0}


def parse(name: str, words: list[str]) -> Any:
    script = importlib.import_module(f"cleanrl_scripts.{name}")
    return with_preset(*parse_command_line(script.Args, words), name)[0]


def train(name: str, args: Any, monitor: EpisodeMonitor) -> None:
    script = importlib.import_module(f"cleanrl_scripts.{name}")

    def monitored(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        def advance(rewards: np.ndarray, ended: np.ndarray, *observations: np.ndarray) -> range:
            steps = run.advance(rewards, ended, *observations)
            monitor.see(rewards, ended, run.idle)
            return steps

        watched = Proxy(run, advance=advance, continues=lambda: run.continues() and monitor.continues())
        script.train(args, envs, agent, buffer, watched)

    with tempfile.TemporaryDirectory() as runs_dir:  # the script logs as usual, since that is part of its time
        script.main(replace(args, preset=None, runs_dir=runs_dir, **ENDLESS), train=monitored)
