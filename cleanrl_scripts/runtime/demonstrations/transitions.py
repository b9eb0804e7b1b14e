"""Holds demonstrations as arrays of transitions, and saves them as demonstrations.npz."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..declaration import Demonstrated
from ..storage.run_folder import replacing

COLUMNS = Demonstrated._fields[:-1]
INFO = "info"  # begins the names of its arrays, as in info/contacts/left


@dataclass(frozen=True)
class Transitions:
    """Every episode's steps, end to end."""

    arrays: dict[str, np.ndarray]  # the columns, and each part of `info`

    def __len__(self) -> int:
        return len(self.arrays["rewards"])

    def __iter__(self) -> Iterator[Demonstrated]:
        infos = [(name.split("/")[1:], array) for name, array in self.arrays.items() if name not in COLUMNS]
        for index in range(len(self)):
            info: dict[str, Any] = {}
            for (*keys, last), array in infos:
                inner = info
                for key in keys:
                    inner = inner.setdefault(key, {})
                inner[last] = array[index]
            yield Demonstrated._make([*(self.arrays[name][index : index + 1] for name in COLUMNS), info])

    def summary(self) -> dict[str, Any]:
        """What run.json notes of them."""
        digest = hashlib.sha256()
        for name, array in sorted(self.arrays.items()):
            digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
            digest.update(array.tobytes())
        return {"episodes": int(self.arrays["ended"].sum()), "steps": len(self), "sha256": digest.hexdigest()}


def write_steps(path: Path, steps: Transitions) -> None:
    arrays: dict[str, Any] = steps.arrays
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_steps(path: Path) -> Transitions:
    with np.load(path) as saved:
        return Transitions(dict(saved))
