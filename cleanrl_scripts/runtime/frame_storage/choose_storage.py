"""Chooses whether a replay buffer's frames go on the GPU, are compressed, or stay in a plain array."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..errors import BadInput
from ..flags.definitions import Flags
from ..frameworks.base import Framework
from ..memory_limit import available_memory
from .compressed_frames import PackedFrames, packed
from .copy_frames import Frames
from .gpu_frames import DeviceFrames

Place = Literal["device", "compressed", "plain"]

RESERVE_BYTES = 2e9  # left beside the frames, on the host or the GPU, for the libraries and the networks
RESERVE_BATCHES = 128  # and on the GPU the bytes of this many batches, for those in flight and their activations
LEAST_SAVING = 1000  # bytes a frame. With smaller frames, updates are so quick that unpacking would slow them.


def places_to_try(args: Flags, framework: Framework, observation: np.ndarray) -> list[Place]:
    """In order of preference. The newest frame of `observation` stands for all that will follow."""
    if args.gpu_buffer and args.compress_frames:
        advice = "pass --no-compress-frames or --no-gpu-buffer"
        raise BadInput(f"--gpu-buffer and --compress-frames exclude each other; {advice}")
    if args.gpu_buffer:
        return ["device"]
    if args.compress_frames:
        return ["compressed"]

    frame = observation[-1]
    plain_bytes = args.buffer_size * frame.nbytes
    free = framework.free_gpu_memory()
    reserve = RESERVE_BYTES + RESERVE_BATCHES * args.batch_size * observation.nbytes
    places: list[Place] = []
    if args.gpu_buffer is None and free is not None and framework.gpu_bytes_for(plain_bytes) + reserve <= free:
        places.append("device")
    if args.compress_frames is False:
        return [*places, "plain"]

    saving = frame.nbytes - len(packed(frame))
    pays = free is None and saving >= LEAST_SAVING  # beside a GPU, unpacking would set the pace
    is_needed = saving > 0 and plain_bytes + RESERVE_BYTES > available_memory()
    if pays or is_needed:
        return [*places, "compressed"]
    return [*places, "plain", "compressed"]


def frame_options(place: Place, framework: Framework, frame_shape: tuple[int, ...]) -> dict[str, Callable]:
    """The keyword arguments for a script's buffer."""
    made: list[Frames] = []

    def make_frames(shape: tuple[int, ...], dtype: Any) -> Frames:
        slots = shape[: -len(frame_shape)]
        if np.dtype(dtype) != np.uint8 or slots + frame_shape != shape or made:
            raise TypeError(f"a buffer calls make_frames once, for uint8 frames of shape {frame_shape}")
        if place == "plain":
            made.append(np.zeros(shape, dtype))
        elif place == "compressed":
            made.append(PackedFrames(slots, frame_shape))
        else:
            made.append(DeviceFrames(slots, frame_shape, framework.make_frame_store))
        return made[0]

    def load_frames(*stacks: np.ndarray) -> tuple:
        return made[0].load(*stacks) if isinstance(made[0], DeviceFrames) else stacks

    return {"make_frames": make_frames, "load_frames": load_frames}
