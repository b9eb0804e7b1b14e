"""Making the script's buffer, and refusing flags that need more memory than there is."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ..algorithm import Algorithm
from ..errors import BadInput
from ..flags.groups import Flags
from ..frames.packing import PackedFrames, packed
from ..memory import check_memory
from ..storage.snapshots import Snapshot

BATCH_COPIES = 8  # bytes that an update holds, at the least, for each number in an observation


def make_buffer(algorithm: Algorithm, args: Flags, spaces: tuple[Any, Any], observation: Any) -> tuple[Any, float]:
    """The buffer, if there is one, and its bytes. Pages are taken only as it fills, so its size is checked here."""
    if algorithm.learns_from == "replay":
        slots, batch = args.buffer_size, args.batch_size
        fewer_slots, smaller_batch = "lower --buffer-size", "lower --batch-size"
    else:
        slots = args.num_envs * (args.num_steps if algorithm.learns_from else 1)
        batch = slots // (args.num_minibatches if algorithm.learns_from else 1)
        fewer_slots, smaller_batch = "lower --num-envs or --num-steps", "lower --num-envs"
    check_memory("a batch", batch * math.prod(spaces[0].shape) * BATCH_COPIES, smaller_batch)
    if algorithm.buffer is None:
        return None, 0
    check_memory("the buffer", slots, fewer_slots)  # beyond that, NumPy cannot even describe the arrays
    has_frames = bool(algorithm.images) and algorithm.learns_from == "replay"
    buffer, size = None, math.inf
    with suppress(MemoryError):
        if has_frames and args.compress_frames:
            frame_shape = spaces[0].shape[1:]

            def make_frames(shape: tuple[int, ...], dtype: np.dtype) -> PackedFrames:
                return PackedFrames(shape[: -len(frame_shape)], frame_shape)

            buffer = algorithm.buffer(args, *spaces, make_frames=make_frames)
            size = slots * len(packed(observation[-1]))
        else:
            buffer, size = algorithm.buffer(args, *spaces), 0
        size += sum(array.nbytes for array in Snapshot(algorithm, {"buffer": buffer}).arrays.values())
    check_memory(
        "the buffer", size, fewer_slots + ", or pass --compress-frames" * (has_frames and not args.compress_frames)
    )
    if slots < args.num_envs:
        raise BadInput(f"--buffer-size must be {args.num_envs} or more with --num-envs {args.num_envs}")
    return buffer, size
