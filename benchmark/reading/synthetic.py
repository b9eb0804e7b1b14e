"""Writes made-up run folders, for tests and for timing reports."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from cleanrl_scripts.runtime.storage.formats import FORMAT

from .events import checksums


def scalars(step: int, time: float, values: dict[str, float]) -> Event:
    return Event(
        wall_time=time, step=step, summary={"value": [{"tag": t, "simple_value": v} for t, v in values.items()]}
    )


def encode(events: Sequence[Event]) -> bytes:
    """The bytes that TensorBoard's writer gives, with the checksums of each length of event computed together."""
    payloads = [event.SerializeToString() for event in events]
    lengths, records = np.array(list(map(len, payloads))), [b""] * len(payloads)
    for length in np.unique(lengths):
        index = np.flatnonzero(lengths == length)
        rows = np.frombuffer(b"".join(payloads[i] for i in index), np.uint8).reshape(len(index), length)
        size = np.array([[length]], "<u8").view(np.uint8)
        header = size.tobytes() + checksums(size).astype("<u4").tobytes()
        for i, checksum in zip(index.tolist(), checksums(rows).tolist(), strict=True):
            records[i] = header + payloads[i] + checksum.to_bytes(4, "little")
    return b"".join(records)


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
