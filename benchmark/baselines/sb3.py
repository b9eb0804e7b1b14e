"""Trains Stable-Baselines3 into a run folder."""

import argparse
import importlib
import signal
import sys
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cleanrl_scripts.runtime.errors import Exit, explaining
from cleanrl_scripts.runtime.evaluation import evaluate
from cleanrl_scripts.runtime.flags import parse_command_line
from cleanrl_scripts.runtime.folder import create_folder, lock_folder, tags_of, write_record
from cleanrl_scripts.runtime.logs import LOG_PERIOD, Logs, scalars_event
from cleanrl_scripts.runtime.ranges import check_flags, with_home
from cleanrl_scripts.runtime.stored import AS_MADE, FORMAT, LATER_FLAGS, RECORD, config_of

from ..common.cli import UsageError, require
from ..common.layout import read_json
from . import peers

SCRIPTS = ("dqn", "dqn_atari", "sac_continuous", "td3_continuous")
# What the peer always does, and flags that have no counterpart in it or in this runner.
FIXED: dict[str, dict] = {"dqn": {"loss": "huber"}, "sac": {"policy_frequency": 1, "target_network_frequency": 1}}
UNSUPPORTED = ["track", "wandb_project_name", "wandb_entity", "torch_deterministic"]
UNSUPPORTED += ["compile", "save_model", "capture_video", "eval", "checkpoint_seconds", "keep_checkpoint"]


def new_run(name: str | None, flags: list[str]) -> tuple[Any, Any, list[str]]:
    """The script, its `Args` and the run's tags."""
    if name is None:
        raise UsageError(f"give --script, one of {', '.join(SCRIPTS)}")
    script = importlib.import_module(f"cleanrl_scripts.{name}")
    fixed = FIXED.get(name[:3], {})
    defaults = script.Args(exp_name="sb3", **fixed)
    args = parse_command_line(script.Args, flags, defaults)[0]
    for flag in (*UNSUPPORTED, *LATER_FLAGS, *fixed):
        if getattr(args, flag, None) != getattr(defaults, flag, None):
            raise UsageError(f"--{flag.replace('_', '-')} has no effect on Stable-Baselines3; leave it out")
    return script, args, tags_of(args)


def stored_run(record: dict[str, Any]) -> tuple[Any, Any, list[str]]:
    script = importlib.import_module(f"cleanrl_scripts.{record['flags_of']}")
    config = {name: value for name, value in AS_MADE.items() if hasattr(script.Args, name)} | record["config"]
    flags = {name: tuple(value) if isinstance(value, list) else value for name, value in config.items()}
    return script, script.Args(**flags), record["tags"]


def train(script: Any, args: Any, agent: Any, folder: Path, events: Any) -> dict[str, Any]:
    """Trains, evaluates as the script does, and returns the results for run.json."""
    from stable_baselines3.common.callbacks import BaseCallback

    def log(tag: str, value: float, step: int) -> None:
        events.write(scalars_event(step, {tag: value}).SerializeToString())

    class Logging(BaseCallback):
        def _on_step(self) -> bool:
            for step, info in enumerate(self.locals["infos"], self.num_timesteps - args.num_envs + 1):
                if episode := info.get("episode"):
                    log("charts/episodic_return", episode["r"], step)
                    log("charts/episodic_length", episode["l"], step)
            if self.num_timesteps % LOG_PERIOD < args.num_envs:
                log("charts/SPS", self.num_timesteps / (time.monotonic() - start), self.num_timesteps)
            return True

    start = time.monotonic()
    agent.learn(args.total_timesteps, Logging())
    steps, runtime_s = agent.num_timesteps, time.monotonic() - start
    log("charts/SPS", steps / runtime_s, steps)
    with closing(script.make_eval_env(args)) as env:
        returns = evaluate(args, env, lambda seen: agent.predict(seen, deterministic=True)[0][()], folder)
    for step, value in enumerate(returns, steps + 1):
        log("eval/episodic_return", value, step)
    return {"global_step": steps, "updates": agent._n_updates, "runtime_s": runtime_s, "eval_returns": returns}


def sb3(options: argparse.Namespace) -> int:
    require("peers", "stable_baselines3")
    if options.resume:
        record = read_json(options.resume / RECORD)
        if record.get("script") != "sb3" or options.flags or options.script:
            raise UsageError("--resume takes a run folder of benchmark.sb3, and no other flag")
        if record["status"] == "finished":
            print(f"{options.resume} has finished already")
            return 0
    script, args, tags = stored_run(record) if options.resume else new_run(options.script, options.flags)
    with ExitStack() as stack:
        try:
            args = check_flags(with_home(args), script.RANGES)
            with explaining("cannot build Stable-Baselines3's agent"):
                agent = peers.make_agent("SB3", script, args)
            stack.callback(agent.env.close)
            folder = options.resume or create_folder(args)
            lock_folder(folder, stack)
        except ValueError as error:
            raise UsageError(error) from None
        for stale in folder.glob("*tfevents*"):
            stale.unlink()
        record = {"format": FORMAT, "script": "sb3", "flags_of": script.SCRIPT, "tags": tags, "config": config_of(args)}
        libraries = ("stable-baselines3", "torch", "numpy", "gymnasium", *script.runtime.view.libraries)
        record |= {"device": agent.device.type, "versions": {name: version(name) for name in libraries}}
        write_record(folder, record | {"status": "running"})
        stack.callback(lambda: write_record(folder, record))
        record["status"] = "failed"
        for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
            if signal.getsignal(number := getattr(signal, name)) != signal.SIG_IGN:  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, lambda heard, _: sys.exit(128 + heard)))
        try:
            logs = Logs(stack)
            logs.open(folder, first_step=0)
            record |= train(script, args, agent, folder, logs.events) | {"status": "finished"}
        except (KeyboardInterrupt, SystemExit) as stop:
            record["status"] = "failed" if isinstance(stop, Exit) else "interrupted"
            raise
    print(f"run folder: {folder}")
    return 0
