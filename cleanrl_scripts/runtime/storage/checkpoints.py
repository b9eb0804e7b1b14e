"""Saves and loads a checkpoint: the agent, the replay buffer and the statistics of observations."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithm import Algorithm
from ..errors import BadInput, warn
from ..flags.definitions import Flags
from .headers import stored_args
from .load_state import restore
from .model_files import check_fit
from .run_folder import replacing
from .save_state import Layout, Snapshot, filled_rows
from .stored_flags import check_resumable


class Learner:
    """All that a run has learnt and gathered, as far as files are concerned."""

    def __init__(self, algorithm: Algorithm, agent: Any, buffer: Any, normalizer: Any) -> None:
        self.algorithm, self.agent, self.buffer, self.normalizer = algorithm, agent, buffer, normalizer
        start = self.snapshot()
        if start.unsaveable:
            advice = "keep it outside the agent and the buffer, or give it state_dict() and load_state_dict()"
            raise BadInput(f"a checkpoint cannot hold {', '.join(start.unsaveable)}; {advice}")
        self.unbounded = self.non_finite()  # such as a running minimum

    def snapshot(self, with_buffer: bool = True) -> Snapshot:
        buffer = {"buffer": self.buffer} if with_buffer else {}
        return Snapshot(self.algorithm, {"agent": self.agent} | buffer | {"normalizer": self.normalizer})

    def non_finite(self) -> set[str]:
        arrays = Snapshot(self.algorithm, {"agent": self.agent}).arrays
        return {name for name, array in arrays.items() if array.dtype.kind == "f" and not np.isfinite(array).all()}

    def has_diverged(self) -> bool:
        return bool(self.non_finite() - self.unbounded)

    def save(self, path: Path, state: dict[str, Any], with_buffer: bool = True) -> None:
        snapshot = self.snapshot(with_buffer)
        if snapshot.unsaveable:  # made during training; the rest is still worth saving
            warn(f"the checkpoint lacks {', '.join(snapshot.unsaveable)}, which cannot be saved")
        arrays: dict[str, Any] = self.algorithm.framework.random_state()
        for name, array in snapshot.arrays.items():
            arrays[name] = array[: filled_rows(array)] if name in snapshot.trimmed else array
        with replacing(path) as file:
            np.savez(file, state=json.dumps(state | {"layout": snapshot.layout}).encode(), **arrays)

    def load(self, path: Path, args: Flags) -> dict[str, Any]:
        """Fill in what the file holds, and return its stored state."""
        framework = self.algorithm.framework
        with np.load(path) as saved:
            state = json.loads(saved["state"].item())
            check_resumable(stored_args(self.algorithm, state, given=args), args)
            state["layout"] = state.get("layout") or self.implied_layout(state, saved)
            fresh = framework.weights(self.agent)
            for name, part in [("agent", self.agent), ("buffer", self.buffer), ("normalizer", self.normalizer)]:
                if name in state["layout"]:
                    restore(self.algorithm, part, state["layout"][name], name, saved)
            check_fit(fresh, framework.weights(self.agent))
            framework.set_random_state(saved)
        return state

    def implied_layout(self, state: dict[str, Any], saved: Mapping[str, np.ndarray]) -> Layout:
        """For a checkpoint without a layout: a fresh agent's, with the optimizers' moments and the buffer's numbers."""
        fresh = self.snapshot()
        for name in saved:
            if name.startswith("agent/") and name not in fresh.arrays and not name.startswith("agent/rng/"):
                *path, leaf = name.split("/")[1:]
                node = fresh.layout["agent"]
                for part in path:
                    node = node["parts"].setdefault(part, {"kind": "dict", "class": "dict", "parts": {}})
                node["parts"][leaf] = {"kind": "tensor", "note": None}
        numbers = {name: {"kind": "plain", "value": value} for name, value in state["buffer"].items()}
        fresh.layout["buffer"]["parts"] |= numbers
        return fresh.layout
