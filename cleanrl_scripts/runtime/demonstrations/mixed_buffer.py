"""Samples each batch partly from the replay buffer and partly from the demonstrations."""

from typing import Any

import numpy as np


class MixedBuffer:
    """What the loop gets in place of its buffer. All but `sample` goes to that buffer alone."""

    def __init__(self, own: Any, demonstrations: Any, batch_size: int, share: float) -> None:
        vars(self).update(_own=own, _demonstrations=demonstrations, _batch_size=batch_size, _share=share)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._own, name, value)

    def __len__(self) -> int:
        return len(self._own)

    def __bool__(self) -> bool:
        return bool(self._own)

    def sample(self, batch_size: int, *others: Any, **named: Any) -> Any:
        """A multiple of --batch-size is taken for several batches end to end, and each of them has the share.

        own  own  demonstrated  demonstrated | own  own  demonstrated  demonstrated | ...
        """
        batches = 1 if batch_size % self._batch_size else batch_size // self._batch_size
        demonstrated = batches * round(self._share * (batch_size // batches))
        counts = [(self._own, batch_size - demonstrated), (self._demonstrations, demonstrated)]
        samples = [buffer.sample(count, *others, **named) for buffer, count in counts if count]
        return samples[0]._make(interleave(arrays, batches) for arrays in zip(*samples, strict=True))


def interleave(arrays: tuple[np.ndarray, ...], batches: int) -> np.ndarray:
    row = arrays[0].shape[1:]
    return np.concatenate([array.reshape(batches, -1, *row) for array in arrays], 1).reshape(-1, *row)
