"""The JAX array that holds the frames of --gpu-buffer."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


@partial(jax.jit, donate_argnums=0, static_argnums=3)  # donated, so that the frames are written in place
def write_and_read(
    frames: jax.Array,
    numbers: jax.Array,
    new_frames: jax.Array,
    shapes: tuple[tuple[int, ...], ...],
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """`numbers` lists those of the new frames, and then those to read, which make arrays of these `shapes`."""
    first = len(new_frames)
    frames = frames.at[numbers[:first]].set(new_frames, mode="drop")
    read = []
    for shape in shapes:
        last = first + math.prod(shape)
        read.append(frames[numbers[first:last].reshape(shape)])
        first = last
    return frames, tuple(read)


class JaxFrameStore:
    def __init__(self, shape: tuple[int, ...]) -> None:
        try:
            self.frames = jnp.zeros(shape, jnp.uint8).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(str(error)) from error

    def exchange(
        self,
        new_numbers: np.ndarray,
        new_frames: np.ndarray,
        wanted: Sequence[np.ndarray],
    ) -> tuple[jax.Array, ...]:
        # Each count of new frames is compiled anew, so it is rounded up to a power of two.
        count = len(new_numbers)
        spare = 2 ** (count - 1).bit_length() - count if count else 0
        dropped = np.full(spare, len(self.frames), np.int32)  # past the end
        if spare:
            new_frames = np.concatenate([new_frames, new_frames[:spare]])
        # All numbers cross as one array, since each crossing has a fixed cost.
        numbers = np.concatenate([new_numbers, dropped, *wanted], axis=None)
        self.frames, read = write_and_read(self.frames, numbers, new_frames, tuple(array.shape for array in wanted))
        return read

    def to_numpy(self, frames: jax.Array) -> np.ndarray:
        return np.asarray(frames)
