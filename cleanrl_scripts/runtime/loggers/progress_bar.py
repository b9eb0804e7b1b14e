"""Shows training's progress: a bar on a terminal, and elsewhere a line every 30 seconds."""

import sys
from collections import deque
from contextlib import suppress
from io import StringIO
from typing import Any

import numpy as np
from tqdm import tqdm

from ..errors import say


class ProgressBar:
    """A bar on a terminal, and elsewhere a line every 30 seconds."""

    def __init__(self, total: int, initial: int) -> None:
        line = "step {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"
        self.on_terminal = sys.stderr.isatty()
        output: Any = {} if self.on_terminal else {"file": StringIO(), "mininterval": 30, "bar_format": line}
        self.bar = tqdm(total=total, initial=initial, unit="step", miniters=1, **output)
        self.returns: deque[float] = deque(maxlen=100)
        self.notes: dict[str, float] = {}

    def show(self, name: str, value: float) -> None:
        self.notes[name] = value
        self.bar.set_postfix_str(", ".join(f"{key} {note:.1f}" for key, note in self.notes.items()), refresh=False)

    def add_episodes(self, returns: np.ndarray) -> None:
        self.returns.extend(returns[-100:].tolist())
        self.show("return", sum(self.returns) / len(self.returns))

    def move_to(self, step: int) -> None:
        try:
            if self.bar.update(step - self.bar.n) and not self.on_terminal:
                say(self.bar)
        except OSError:
            self.bar.disable = True

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()
