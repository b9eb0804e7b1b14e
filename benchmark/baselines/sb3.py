"""Trains Stable-Baselines3 into a run folder."""

import argparse
import importlib
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tyro
from filelock import FileLock, Timeout
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ..common.cli import UsageError, require
from ..common.layout import read_json, write_json
from . import peers

SCRIPTS = ("dqn", "dqn_atari", "sac_continuous")
# What the peer always does, and flags that have no counterpart in it or in this runner.
FIXED: dict[str, dict] = {"dqn": {"loss": "huber"}, "sac": {"policy_frequency": 1, "target_network_frequency": 1}}
UNSUPPORTED = ["track", "wandb_project_name", "wandb_entity", "torch_deterministic"]
UNSUPPORTED += ["compile", "save_model", "capture_video", "eval", "checkpoint_seconds", "keep_checkpoint"]


def new_run(name: str | None, flags: list[str]) -> tuple[Any, Any, list[str]]:
    """The script, its `Args` and the run's tags."""
    if name is None:
        raise UsageError(f"give --script, one of {', '.join(SCRIPTS)}")
    script = importlib.import_module(f"cleanrl_scripts.{name}")
    fixed = FIXED["sac" if "sac" in name else "dqn"]
    defaults = script.Args(exp_name="sb3", **fixed)
    args = tyro.cli(script.Args, args=flags, default=defaults)
    for flag in (*UNSUPPORTED, *fixed):
        if getattr(args, flag) != getattr(defaults, flag):
            raise UsageError(f"--{flag.replace('_', '-')} has no effect on Stable-Baselines3; leave it out")
    tags = (tag.strip() for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")))
    return script, args, list(dict.fromkeys(filter(None, tags)))


def stored_run(record: dict[str, Any]) -> tuple[Any, Any, list[str]]:
    script = importlib.import_module(f"cleanrl_scripts.{record['flags_of']}")
    flags = {name: tuple(value) if isinstance(value, list) else value for name, value in record["config"].items()}
    return script, script.Args(**flags), record["tags"]


def train(script: Any, args: Any, agent: Any, folder: Path, events: RecordWriter) -> dict[str, Any]:
    """Trains, evaluates as the script does, and returns the results for run.json."""
    from stable_baselines3.common.callbacks import BaseCallback

    def log(tag: str, value: float, step: int) -> None:
        summary = {"value": [{"tag": tag, "simple_value": value}]}
        events.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())

    class Logging(BaseCallback):
        def _on_step(self) -> bool:
            for step, info in enumerate(self.locals["infos"], self.num_timesteps - args.num_envs + 1):
                if episode := info.get("episode"):
                    log("charts/episodic_return", episode["r"], step)
                    log("charts/episodic_length", episode["l"], step)
            if self.num_timesteps % script.LOG_PERIOD < args.num_envs:
                log("charts/SPS", self.num_timesteps / (time.monotonic() - start), self.num_timesteps)
            return True

    start = time.monotonic()
    agent.learn(args.total_timesteps, Logging())
    steps, runtime_s = agent.num_timesteps, time.monotonic() - start
    log("charts/SPS", steps / runtime_s, steps)
    with closing(script.make_eval_env(args)) as env:
        returns = script.evaluate(args, env, lambda seen: agent.predict(seen, deterministic=True)[0][()], folder)
    for step, value in enumerate(returns, steps + 1):
        log("eval/episodic_return", value, step)
    return {"global_step": steps, "updates": agent._n_updates, "runtime_s": runtime_s, "eval_returns": returns}


def sb3(options: argparse.Namespace) -> int:
    require("peers", "stable_baselines3")
    if options.resume:
        record = read_json(options.resume / "run.json")
        if record.get("script") != "sb3" or options.flags or options.script:
            raise UsageError("--resume takes a run folder of benchmark.sb3, and no other flag")
        if record["status"] == "finished":
            print(f"{options.resume} has finished already")
            return 0
    script, args, tags = stored_run(record) if options.resume else new_run(options.script, options.flags)
    with ExitStack() as stack:
        try:
            script.check_flags(args)
            with script.explaining("cannot build Stable-Baselines3's agent"):
                agent = peers.make_agent("SB3", script, args)
            stack.callback(agent.env.close)
            folder = options.resume or script.create_folder(args)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except (ValueError, Timeout) as error:
            raise UsageError(error) from None
        for stale in (*folder.glob("*tfevents*"), folder / f"{script.SCRIPT}.py"):
            stale.unlink(missing_ok=True)
        record = {"format": 1, "script": "sb3", "flags_of": script.SCRIPT, "tags": tags, "device": agent.device.type}
        record["config"] = json.loads(json.dumps(asdict(replace(args, resume=None))))
        record["versions"] = {name: version(name) for name in ("stable-baselines3", *script.LIBRARIES)}
        write_json(folder / "run.json", record | {"status": "running"})
        stack.callback(lambda: write_json(folder / "run.json", record))
        record["status"] = "failed"
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)))
        try:
            with (folder / f"events.out.tfevents.{time.time():.6f}").open("wb", buffering=0) as file:
                events = RecordWriter(file)
                events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
                record |= train(script, args, agent, folder, events) | {"status": "finished"}
        except (KeyboardInterrupt, SystemExit) as stop:
            record["status"] = "failed" if isinstance(stop, script.Exit) else "interrupted"
            raise
    print(f"run folder: {folder}")
    return 0
