"""The latest observations of all of a simulator's environments, stacked without a loop over them."""

import numpy as np


class Stacks:
    """Each method gives (environments, size, ...), the oldest first, in an array that is not written to again."""

    def __init__(self, size: int, pads_with_zeros: bool = False) -> None:
        self.size, self.pads_with_zeros = size, pads_with_zeros

    def padded(self, firsts: np.ndarray) -> np.ndarray:
        stacks = firsts[:, None].repeat(self.size, 1)
        if self.pads_with_zeros:
            stacks[:, :-1] = 0
        return stacks

    def start(self, firsts: np.ndarray) -> np.ndarray:
        self.rows = self.padded(firsts)
        return self.rows

    def push(self, latest: np.ndarray) -> np.ndarray:
        self.rows = np.concatenate([self.rows[:, 1:], latest[:, None]], 1)
        return self.rows

    def restart(self, began: np.ndarray, latest: np.ndarray) -> np.ndarray:
        """Where an episode `began`, `latest` has its first observation."""
        if began.any():
            self.rows = self.rows.copy()
            self.rows[began] = self.padded(latest[began])
        return self.rows
