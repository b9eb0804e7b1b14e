"""A run's folder: making it, locking it, and writing files in it that a kill cannot spoil."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from .errors import explaining, fail
from .interface import Flags
from .stored import RECORD


def create_folder(args: Flags) -> Path:
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
    with explaining(f"cannot create a folder in {args.runs_dir}; check --runs-dir"):
        Path(args.runs_dir).mkdir(parents=True, exist_ok=True)
        for second in itertools.count(int(time.time())):  # a twin started in the same second takes the next
            with suppress(FileExistsError):
                (folder := Path(args.runs_dir, f"{name}__{second}")).mkdir()
                break
    return folder


def lock_folder(folder: Path, stack: ExitStack, wait_s: float = 0) -> None:
    with explaining(f"{folder} is locked; stop the run that is using it"):
        stack.enter_context(FileLock(folder / ".lock", timeout=wait_s))


def tags_of(args: Flags) -> list[str]:
    tags = (tag.strip() for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")))
    return list(dict.fromkeys(filter(None, tags)))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a kill or a full disk leaves the old file whole."""
    unfinished = path.with_name(path.name + ".partial")
    try:
        with open(unfinished, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        fail(f"cannot write {path} ({error}); make room, then --resume", 1)


def write_record(folder: Path, record: dict[str, Any]) -> None:
    with replacing(folder / RECORD) as file:
        file.write(json.dumps(record, indent=2).encode())
