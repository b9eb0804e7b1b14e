"""Makes the script's replay buffer, and refuses flags that need more memory than there is."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import signature
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithm import Algorithm
from ..environments.spaces import frames_in
from ..errors import BadInput
from ..flags.definitions import Flags
from ..frame_storage.choose_storage import frame_options, places_to_try
from ..frame_storage.compressed_frames import packed
from ..memory_limit import check_memory
from ..storage.save_state import Snapshot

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
    check_memory("a batch", batch * gym.spaces.flatdim(spaces[0]) * BATCH_COPIES, smaller_batch)
    if algorithm.buffer is None:
        return None, 0
    check_memory("the buffer", slots, fewer_slots)  # beyond that, NumPy cannot even describe the arrays
    has_frames = algorithm.images and algorithm.learns_from == "replay"
    takes_storage = has_frames and takes(algorithm.buffer, "make_frames", "load_frames")
    if has_frames and not takes_storage and (args.compress_frames or args.gpu_buffer):
        raise BadInput("--compress-frames and --gpu-buffer need a buffer that takes make_frames and load_frames")
    if takes_storage:
        make = partial(algorithm.buffer, args, *spaces)
        buffer, size = make_frame_buffer(algorithm, args, make, frames_in(observation))
    else:
        buffer, size = None, math.inf
        with suppress(MemoryError):
            buffer = algorithm.buffer(args, *spaces)
            size = stored_bytes(algorithm, buffer)
        check_memory("the buffer", size, fewer_slots)
    if slots < args.num_envs:
        raise BadInput(f"--buffer-size must be {args.num_envs} or more with --num-envs {args.num_envs}")
    return buffer, size


def takes(function: Callable, *keywords: str) -> bool:
    parameters = signature(function).parameters
    return parameters.keys() >= set(keywords) or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def stored_bytes(algorithm: Algorithm, buffer: Any) -> float:
    return sum(array.nbytes for array in Snapshot(algorithm, {"buffer": buffer}).arrays.values())


def make_frame_buffer(algorithm: Algorithm, args: Flags, make: Callable, observation: np.ndarray) -> tuple[Any, float]:
    """A replay buffer of images, with its frames in the best place that has room for them."""
    framework, frame = algorithm.framework, observation[-1]
    has_gpu = framework.free_gpu_memory() is not None
    advice = "lower --buffer-size"
    if args.gpu_buffer or args.compress_frames is False:
        advice += ", or pass --no-gpu-buffer" if args.gpu_buffer else ", or pass --compress-frames"
    if args.gpu_buffer and not has_gpu:  # the device is the CPU, which would take all of its pages at once
        check_memory("the buffer", args.buffer_size * frame.nbytes, advice)

    buffer, size, on_host = None, math.inf, math.inf
    for place in places_to_try(args, framework, observation):
        try:
            buffer = make(**frame_options(place, framework, frame.shape))
        except MemoryError:  # on a GPU, another run may have taken the memory just now
            continue
        size = on_host = stored_bytes(algorithm, buffer)
        if place == "compressed":  # its pages are yet to come
            size = on_host = size + args.buffer_size * len(packed(frame))
        if place == "device" and has_gpu:
            on_host = size - args.buffer_size * frame.nbytes
        break
    if buffer is None and args.gpu_buffer and has_gpu:
        raise BadInput(f"the buffer's frames exceed the GPU's free memory; {advice}")
    check_memory("the buffer", on_host, advice)
    return buffer, size
