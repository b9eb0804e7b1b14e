"""The torch tensor that holds the frames of --gpu-buffer."""

from collections.abc import Sequence

import numpy as np
import torch


class TorchFrameStore:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.frame_shape = shape[1:]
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
        if len(new_numbers):
            self.frames.index_copy_(0, numbers[: len(new_numbers)], self.to_device(new_frames))
            numbers = numbers[len(new_numbers) :]
        if not wanted:
            return ()
        read = self.frames.index_select(0, numbers).split_with_sizes([array.size for array in wanted])
        return tuple(part.view(*array.shape, *self.frame_shape) for part, array in zip(read, wanted, strict=True))

    def to_numpy(self, frames: torch.Tensor) -> np.ndarray:
        return frames.cpu().numpy()
