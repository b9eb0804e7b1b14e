"""How much memory a run may take, and the refusal of flags that need more."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .errors import BadInput
from .interface import Flags, Script
from .snapshots import Snapshot
from .threads import batch_size_of

WORKER_BYTES = 50e6  # the least that a process with NumPy and Gymnasium takes
BATCH_COPIES = 8  # bytes that an update holds, at the least, for each number in an observation


def memory_limit(root: Path = Path("/")) -> tuple[float, str]:
    """The smallest of the machine's memory, a container's limit and a Slurm job's, in bytes, and whose it is."""
    limits = [(float(psutil.virtual_memory().total), "this machine's")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            file = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, or v2
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    text = (root / "sys/fs/cgroup" / controllers / group.relative_to("/") / file).read_text()
                    limits.append((int(text), "this container's or job's"))
    for name, count in [("SLURM_MEM_PER_NODE", "1"), ("SLURM_MEM_PER_CPU", os.environ.get("SLURM_CPUS_ON_NODE", ""))]:
        with suppress(KeyError, ValueError):
            limits.append((int(os.environ[name]) * int(count) * 2**20 or math.inf, "this Slurm job's"))
    return min(limits)


def check_memory(what: str, size: float, advice: str) -> None:
    limit, whose = memory_limit()
    if size > limit:
        raise BadInput(f"{what} exceeds {whose} {limit / 1e9:.1f} GB of memory; {advice}")


def make_buffer(script: Script, args: Flags, spaces: tuple[Any, Any], observation: Any) -> tuple[Any, float]:
    """The buffer, if there is one, and its bytes. Pages are taken only as it fills, so its size is checked here."""
    batch = batch_size_of(args) * math.prod(spaces[0].shape) * BATCH_COPIES
    check_memory("a batch", batch, "lower --batch-size" if hasattr(args, "batch_size") else "lower --num-envs")
    if (kind := script.names.get("ReplayBuffer") or script.names.get("Rollout")) is None:
        return None, 0
    slots = getattr(args, "buffer_size", args.num_envs * getattr(args, "num_steps", 1))
    advice = "lower --buffer-size" if hasattr(args, "buffer_size") else "lower --num-envs or --num-steps"
    check_memory("the buffer", slots, advice)  # beyond that, NumPy cannot even describe the arrays
    buffer, size, compressed = None, math.inf, getattr(args, "compress_frames", None)
    with suppress(MemoryError):
        if compressed and script.packer:
            buffer, size = script.packer(lambda space: kind(args, space, spaces[1]), spaces[0], observation)
        else:
            buffer, size = kind(args, *spaces), 0
        size += sum(array.nbytes for array in Snapshot(script, {"buffer": buffer}).arrays.values())
    check_memory("the buffer", size, advice + ", or pass --compress-frames" * (compressed is False and not args.resume))
    if slots < args.num_envs:
        raise BadInput(f"--buffer-size must be {args.num_envs} or more with --num-envs {args.num_envs}")
    return buffer, size
