"""Makes one timed run on one core, in a run folder that sweeps, searches and reports read like any other."""

import argparse
import importlib
import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cleanrl_scripts.runtime.errors import BadInput
from cleanrl_scripts.runtime.loggers.tensorboard_logger import TensorBoardLogger
from cleanrl_scripts.runtime.loggers.wandb_logger import tags_of
from cleanrl_scripts.runtime.storage.formats import FORMAT
from cleanrl_scripts.runtime.storage.run_folder import create_folder, write_record

from ..common import hardware
from ..common.cli import UsageError, require
from .episode_monitor import EpisodeMonitor

PEERS = ("sbx-sac", "sbx-ppo")
AGENTS = ("sac_continuous_jax", "sac_continuous", "td3_continuous", *PEERS)
# The first three are the final scores of SAC in CleanRL's documentation, on the v4 tasks. The others are those of SAC
# in the RL Baselines3 Zoo's benchmark, on the v3 tasks.
TARGETS = {"Hopper-v5": 2310, "Walker2d-v5": 3591, "HalfCheetah-v5": 9635, "Ant-v5": 4616, "Humanoid-v5": 6232}


def train(options: argparse.Namespace, events: TensorBoardLogger, config: dict[str, Any]) -> dict[str, Any]:
    """Adds the agent's flags to `config`. The agent's libraries are imported only now, since that takes time too."""
    start = time.monotonic()
    agents = importlib.import_module(".sbx_agents" if options.agent in PEERS else ".our_agents", __package__)
    args = agents.parse(options.agent, [*options.flags, "--env-id", options.env_id, "--seed", str(options.seed)])
    config |= {"num_envs": args.num_envs}
    monitor = EpisodeMonitor(events, args.num_envs, TARGETS.get(options.env_id, math.inf), start + options.minutes * 60)
    agents.train(options.agent, args, monitor)
    runtime_s = time.monotonic() - start
    events.log(max(monitor.global_step, 1), {"charts/SPS": monitor.global_step / runtime_s})
    if events.error:
        raise OSError(f"cannot write {events.path} ({events.error})")
    return {"global_step": monitor.global_step, "runtime_s": runtime_s}


def timed_run(options: argparse.Namespace) -> int:
    if options.agent in PEERS:
        require("peers", "sbx")
        require("envpool", "envpool")
    config = {name: getattr(options, name) for name in ("agent", "env_id", "seed", "exp_name", "minutes")}
    record = {"format": FORMAT, "script": "race", "config": config, "tags": tags_of(options), "status": "running"}
    try:
        with ExitStack() as stack:
            cores = hardware.cores()
            hardware.Resources(cores[:1]).pin_thread()  # and so the threads that the libraries start
            stack.callback(hardware.Resources(cores).pin_thread)
            folder, events = create_folder(options, Path.cwd()), TensorBoardLogger()
            write_record(folder, record)
            stack.callback(write_record, folder, record)
            record["status"] = "interrupted"  # unless it ends in another way
            events.open(folder, 0, [], stack)  # reports count a run's time from here
            try:
                record |= train(options, events, config) | {"status": "finished"}
            except Exception:
                record["status"] = "failed"
                raise
    except BadInput as error:
        raise UsageError(error) from None
    print(f"run folder: {folder}")
    return 0
