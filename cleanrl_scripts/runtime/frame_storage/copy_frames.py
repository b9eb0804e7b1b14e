"""Copies frames from one kind of storage to another, for a run that resumes with other flags."""

import math

import numpy as np

from .compressed_frames import PackedFrames
from .gpu_frames import PIECE_BYTES, DeviceFrames

Frames = np.ndarray | PackedFrames | DeviceFrames


def copy_frames(
    source: np.ndarray | PackedFrames,
    target: Frames,
    frame_shape: tuple[int, ...],
    first_row: int = 0,
) -> None:
    """Write `source` into the rows of a fresh `target` from `first_row` on.

    It goes a few rows at a time, so that no second copy is held. Black frames are skipped, so that empty slots go on
    taking no memory.
    """
    pixel_axes = tuple(range(-len(frame_shape), 0))
    rows_at_once = max(1, PIECE_BYTES // math.prod(source.shape[1:]))
    for start in range(0, source.shape[0], rows_at_once):
        piece = source[start : start + rows_at_once]
        rows, *columns = np.nonzero(piece.any(pixel_axes))
        target[first_row + start + rows, *columns] = piece[rows, *columns]
