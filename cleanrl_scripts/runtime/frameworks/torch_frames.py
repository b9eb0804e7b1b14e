"""Frames in a torch tensor."""

from collections.abc import Sequence

import numpy as np
import torch


class TorchFrameStore:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        try:
            self.frames = torch.zeros(shape, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.frames.device, non_blocking=True)

    def exchange(
        self,
        new_numbers: np.ndarray,
        new_frames: np.ndarray,
        wanted: Sequence[np.ndarray],
    ) -> tuple[torch.Tensor, ...]:
        # All numbers cross as one array, since each crossing has a fixed cost.
        numbers = self.to_device(np.concatenate([new_numbers, *wanted], axis=None, dtype=np.int64))
        written, *read = numbers.split([len(new_numbers), *(array.size for array in wanted)])
        if len(new_numbers):
            self.frames.index_copy_(0, written, self.to_device(new_frames))
        return tuple(
            self.frames.index_select(0, part).view(array.shape + self.frames.shape[1:])
            for part, array in zip(read, wanted, strict=True)
        )

    def to_numpy(self, frames: torch.Tensor) -> np.ndarray:
        return frames.cpu().numpy()
