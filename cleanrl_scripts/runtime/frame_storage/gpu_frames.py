"""--gpu-buffer: keeps a replay buffer's frames on the GPU, so that each frame is transferred once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..frameworks.base import FrameStore

PIECE_BYTES = 2**23  # frames cross in pieces of about this size, unless a batch needs them sooner


class DeviceFrames:
    """Stands in for a uint8 array with a frame in each of `slots`. An index picks whole frames.

    It is written as an array is. Reading gives the frames' numbers, for which `load` gives the frames, on the device.
    Number 0 is a black frame, so setting a number to 0 does what setting its frame to 0 would.
    """

    def __init__(
        self,
        slots: tuple[int, ...],
        frame_shape: tuple[int, ...],
        make_store: Callable[[tuple[int, ...]], FrameStore],
    ) -> None:
        self.shape = slots + frame_shape
        self.frame_shape = frame_shape
        self.numbers = np.arange(1, math.prod(slots) + 1, dtype=np.int32).reshape(slots)
        self.store = make_store((self.numbers.size + 1, *frame_shape))
        self.piece = max(1, PIECE_BYTES // math.prod(frame_shape))  # in frames
        self.is_written = np.zeros(self.numbers.size + 1, bool)  # by number
        self.waiting: dict[int, np.ndarray] = {}  # written, and still on the host

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(self.numbers[index])

    def __setitem__(self, index: Any, frames: Any) -> None:
        numbers = self.numbers[index]
        copies = np.empty(numbers.shape + self.frame_shape, np.uint8)  # an environment may reuse its array
        copies[...] = frames
        self.is_written[numbers] = True
        self.waiting.update(zip(numbers.ravel().tolist(), copies.reshape(-1, *self.frame_shape), strict=True))
        if len(self.waiting) >= self.piece:
            self.load()

    def load(self, *numbers: np.ndarray) -> tuple[Any, ...]:
        """For each array of numbers, those frames. What is waiting crosses in the same call."""
        new_numbers = np.array(list(self.waiting), np.int32)
        new_frames = np.array(list(self.waiting.values()), np.uint8).reshape(-1, *self.frame_shape)
        self.waiting.clear()
        return self.store.exchange(new_numbers, new_frames, numbers)

    def to_host(self, numbers: np.ndarray) -> np.ndarray:
        """Those frames in NumPy. They come in pieces, so that the device needs no room for a second copy."""
        frames = np.zeros((numbers.size, *self.frame_shape), np.uint8)
        written = np.flatnonzero(self.is_written[numbers])
        for first in range(0, written.size, self.piece):
            places = written[first : first + self.piece]
            (loaded,) = self.load(numbers.flat[places])
            frames[places] = self.store.to_numpy(loaded)
        return frames.reshape(numbers.shape + self.frame_shape)


class DeviceBlock:
    """Some of the frames, as an array that is on the host only while NumPy works with it."""

    def __init__(self, frames: DeviceFrames, numbers: np.ndarray) -> None:
        self.frames = frames
        self.numbers = numbers
        self.nbytes = numbers.size * math.prod(frames.frame_shape)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "DeviceBlock":
        return DeviceBlock(self.frames, self.numbers[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.frames.to_host(self.numbers), dtype)
