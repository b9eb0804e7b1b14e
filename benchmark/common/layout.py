"""The files in a runs folder that sweeps write and reports read."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

SWEEP_FOLDER = ".sweep"  # in the runs folder: a record of each job, whether or not it got as far as a run
SWEEP_FILE = "sweep.json"  # in a run's folder: the commit, processor and tags that it was launched with
OUTPUT_FILE = "output.log"
CHECKPOINT_FILE = "checkpoint.npz"
LOCK_FILE = ".lock"  # held by a full script while it runs
RUN_NAME = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>-?\d+)__(?P<time>\d+).*")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if the file is missing or holds none."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replaces the file in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    partial.replace(path)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def loosely(env_id: str) -> str:
    """An id without the punctuation that a folder's name may have replaced."""
    return re.sub(r"[\W_]", "", env_id)
