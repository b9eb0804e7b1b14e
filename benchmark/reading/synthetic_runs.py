"""Writes made-up run folders, for tests and for timing reports."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from cleanrl_scripts.runtime.loggers import tensorboard_logger
from cleanrl_scripts.runtime.storage.formats import FORMAT


def scalars(step: int, time: float, values: dict[str, float]) -> Event:
    event = tensorboard_logger.scalars_event(step, values)
    event.wall_time = time
    return event


def encode(events: Sequence[Event]) -> bytes:
    return b"".join(map(tensorboard_logger.encode, events))


def episodes(returns: Sequence[float] | np.ndarray, total_steps: int, runtime_s: float, started: int) -> list[Event]:
    """Evenly spaced episodes, each logged with its length as the scripts do."""
    events = [Event(wall_time=started, file_version="brain.Event:2")]
    for number, value in enumerate(returns, 1):
        step, time = total_steps * number // len(returns), started + runtime_s * number / len(returns)
        length = total_steps / len(returns)
        events.append(scalars(step, time, {"charts/episodic_return": value, "charts/episodic_length": length}))
    return events


def write_run(runs_dir: Path, config: dict[str, Any], events: bytes, started: int, **stored: Any) -> Path:
    """`stored` holds run.json's tags and runtime_s, and whatever should differ from a finished run."""
    name = "{env_id}__{exp_name}__{seed}__{started}".format(**config, started=started).replace("/", "_")
    folder = runs_dir / name
    folder.mkdir(parents=True)
    (folder / f"events.out.tfevents.{started}").write_bytes(events)
    content = {"format": FORMAT, "config": config, "status": "finished", "global_step": config["total_timesteps"]}
    (folder / "run.json").write_text(json.dumps(content | stored))
    return folder
