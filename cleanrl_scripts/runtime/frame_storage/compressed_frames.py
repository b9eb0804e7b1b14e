"""--compress-frames: keeps a replay buffer's frames in lz4, behind the indexing of a plain array."""

import math
from typing import Any

import numpy as np

from ..errors import warn
from ..memory_limit import memory_limit

PAGE_BYTES = 2**20


def packed(frame: np.ndarray) -> bytes:
    """A frame that hardly shrinks stays as it is, which its length tells. It is then quicker to read."""
    import lz4.block  # only here and in `__getitem__`, so that a flat script needs no lz4

    plain = frame.tobytes()
    compressed = lz4.block.compress(plain, store_size=False)
    return compressed if len(compressed) < 0.9 * len(plain) else plain


class PackedFrames:
    """Stands in for a uint8 array with a frame in each of `slots`. An index picks whole frames.

    Frames are appended to pages, and a page is dropped once all of its frames are replaced, which a ring does in turn.
    Pages are plain arrays, so a checkpoint takes them without a copy.
    """

    def __init__(self, slots: tuple[int, ...], frame_shape: tuple[int, ...]) -> None:
        self.shape = slots + frame_shape
        self.frame_shape = frame_shape
        self.frame_bytes = math.prod(frame_shape)
        self.page_bytes = max(PAGE_BYTES, 16 * self.frame_bytes)
        self.starts = np.zeros(slots, np.int64)  # counted from the start of page 0
        self.lengths = np.zeros(slots, np.int32)  # 0 where nothing was written
        self.pages: dict[int, np.ndarray] = {}
        self.tenants: dict[int, int] = {}  # how many frames each page still holds
        self.end = 0  # where the next frame goes
        self.warned = False

    def __getitem__(self, index: Any) -> np.ndarray:
        import lz4.block

        starts, lengths = self.starts[index], self.lengths[index]
        frames: list[bytes | memoryview] = []
        for start, length in zip(starts.ravel().tolist(), lengths.ravel().tolist(), strict=True):
            if length == 0:
                frames.append(bytes(self.frame_bytes))
                continue
            page, offset = divmod(start, self.page_bytes)
            data = self.pages[page].data[offset : offset + length]
            frames.append(data if length == self.frame_bytes else lz4.block.decompress(data, self.frame_bytes))
        return np.frombuffer(bytearray().join(frames), np.uint8).reshape(starts.shape + self.frame_shape)

    def __setitem__(self, index: Any, frames: Any) -> None:
        old_starts, old_lengths = self.starts[index], self.lengths[index]
        replaced = set(old_starts[old_lengths > 0].tolist())
        shape = old_starts.shape
        frames = np.broadcast_to(np.asarray(frames, np.uint8), shape + self.frame_shape)
        new = [packed(frame) for frame in frames.reshape(-1, *self.frame_shape)]
        self.starts[index] = np.reshape([self.append(data) for data in new], shape)
        self.lengths[index] = np.reshape([len(data) for data in new], shape)
        for start in replaced:
            self.release(start // self.page_bytes)

    def append(self, data: bytes) -> int:
        """Returns where it starts."""
        room = self.page_bytes - self.end % self.page_bytes
        start = self.end if len(data) <= room else self.end + room
        page, offset = divmod(start, self.page_bytes)
        if page not in self.pages:
            self.pages[page] = np.zeros(self.page_bytes, np.uint8)
            self.tenants[page] = 0
            self.check_growth(page)
        self.pages[page].data[offset : offset + len(data)] = data
        self.tenants[page] += 1
        self.end = start + len(data)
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
