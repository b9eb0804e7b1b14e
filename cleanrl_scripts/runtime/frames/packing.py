"""--compress-frames: a buffer's frames in lz4, behind the indexing of a plain array."""

import math
from typing import Any

import lz4.block
import numpy as np

from ..errors import warn
from ..memory import memory_limit

PAGE_BYTES = 2**20


def packed(frame: np.ndarray) -> bytes:
    """A frame that does not shrink stays as it is, which its length tells."""
    raw = frame.tobytes()
    return min(raw, lz4.block.compress(raw, store_size=False), key=len)


class PackedFrames:
    """Stands in for a uint8 array with a frame in each of `slots`. An index picks whole frames.

    Frames are appended to pages, and a page is dropped once all of its frames are replaced, which a ring does in turn.
    Pages are plain arrays, so a checkpoint takes them without a copy.
    """

    def __init__(self, slots: tuple[int, ...], frame_shape: tuple[int, ...]) -> None:
        self.shape, self.frame_shape, self.frame_bytes = slots + frame_shape, frame_shape, math.prod(frame_shape)
        self.starts = np.zeros(slots, np.int64)  # counted from the start of page 0
        self.lengths = np.zeros(slots, np.int32)  # 0 where nothing was written
        self.pages: dict[int, np.ndarray] = {}
        self.tenants: dict[int, int] = {}  # how many frames each page still holds
        self.page_bytes, self.end, self.warned = max(PAGE_BYTES, 16 * self.frame_bytes), 0, False

    def __getitem__(self, index: Any) -> np.ndarray:
        starts, lengths, parts = self.starts[index], self.lengths[index], []
        for start, length in zip(np.ravel(starts).tolist(), np.ravel(lengths).tolist(), strict=True):
            page, offset = divmod(start, self.page_bytes)
            data = self.pages[page].data[offset : offset + length] if length else bytes(self.frame_bytes)
            parts.append(data if len(data) == self.frame_bytes else lz4.block.decompress(data, self.frame_bytes))
        return np.frombuffer(bytearray().join(parts), np.uint8).reshape(np.shape(starts) + self.frame_shape)

    def __setitem__(self, index: Any, frames: Any) -> None:
        starts, lengths = np.array(self.starts[index]), np.array(self.lengths[index])
        frames = np.broadcast_to(np.asarray(frames, np.uint8), np.shape(starts) + self.frame_shape)
        new = [packed(frame) for frame in frames.reshape(-1, *self.frame_shape)]
        self.starts[index] = np.reshape([self.append(data) for data in new], np.shape(starts))
        self.lengths[index] = np.reshape([len(data) for data in new], np.shape(starts))
        for start in set(np.extract(lengths, starts).tolist()):
            self.release(start // self.page_bytes)

    def append(self, data: bytes) -> int:
        if self.end % self.page_bytes + len(data) > self.page_bytes:
            self.end += -self.end % self.page_bytes
        page, offset = divmod(start := self.end, self.page_bytes)
        if page not in self.pages:
            self.pages[page], self.tenants[page] = np.zeros(self.page_bytes, np.uint8), 0
            self.check_growth(page)
        self.pages[page].data[offset : offset + len(data)] = data
        self.tenants[page] += 1
        self.end += len(data)
        return start

    def release(self, page: int) -> None:
        self.tenants[page] -= 1
        if not self.tenants[page]:
            del self.pages[page], self.tenants[page]

    def check_growth(self, page: int) -> None:
        """The first frames may have been no guide to the rest."""
        if page % 16 == 15 and not self.warned:
            size = len(self.pages) * self.page_bytes * self.starts.size / sum(self.tenants.values())
            limit, whose = memory_limit()
            if size > limit:
                warn(f"the full buffer will take about {size / 1e9:.1f} GB, above {whose} {limit / 1e9:.1f} GB")
                self.warned = True
