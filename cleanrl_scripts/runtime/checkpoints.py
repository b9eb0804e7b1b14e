"""Writing a run's model and checkpoint, and loading the checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from .errors import BadInput, explaining, warn
from .folder import replacing
from .interface import Arrays, Flags, Script
from .normalizing import Normalizer
from .snapshots import Layout, Snapshot, is_blank, restore
from .stored import check_resumable, stored_args


def write_model(path: Path, header: dict[str, Any], weights: Arrays) -> None:
    with replacing(path) as file:
        file.write(safetensors.numpy.save(weights, {key: json.dumps(value) for key, value in header.items()}))


def check_fit(own: Arrays, stored: Arrays) -> None:
    for name in own | stored:
        ours, theirs = (f"shape {arrays[name].shape}" if name in arrays else "nothing" for arrays in (own, stored))
        if ours != theirs:
            problem = f"for {name} they have {theirs} and the network has {ours}"
            raise BadInput(f"the stored weights do not fit this script's network: {problem}")


class Learner:
    """The agent, the buffer and the statistics of observations, as far as files are concerned."""

    def __init__(self, script: Script, agent: Any, buffer: Any, normalizer: Normalizer | None) -> None:
        self.script, self.agent, self.buffer, self.normalizer = script, agent, buffer, normalizer
        start = self.snapshot()
        if start.unsaveable:
            advice = "keep it outside the agent and the buffer, or give it state_dict() and load_state_dict()"
            raise BadInput(f"a checkpoint cannot hold {', '.join(start.unsaveable)}; {advice}")
        self.unbounded = self.non_finite()  # such as a running minimum

    def snapshot(self) -> Snapshot:
        return Snapshot(self.script, {"agent": self.agent, "buffer": self.buffer, "normalizer": self.normalizer})

    def model(self) -> Arrays:
        return self.script.framework.weights(self.agent) | (self.normalizer.arrays() if self.normalizer else {})

    def non_finite(self) -> set[str]:
        arrays = Snapshot(self.script, {"agent": self.agent}).arrays
        return {name for name, array in arrays.items() if array.dtype.kind == "f" and not np.isfinite(array).all()}

    def has_diverged(self) -> bool:
        return bool(self.non_finite() - self.unbounded)

    def save(self, path: Path, state: dict[str, Any]) -> None:
        snapshot = self.snapshot()
        if snapshot.unsaveable:  # made during training; the rest is still worth saving
            warn(f"the checkpoint lacks {', '.join(snapshot.unsaveable)}, which cannot be saved")
        arrays: dict[str, Any] = self.script.framework.random_state()
        for name, array in snapshot.arrays.items():
            if name not in snapshot.blocks or not is_blank(array):
                arrays[name] = array
        with replacing(path) as file:
            np.savez(file, state=json.dumps(state | {"layout": snapshot.layout}).encode(), **arrays)

    def load(self, path: Path, args: Flags) -> dict[str, Any]:
        """Fill in the agent and the buffer, and return the rest of the stored state."""
        framework = self.script.framework
        with explaining(f"cannot load {path}; restore it, or delete it to start over"), np.load(path) as saved:
            state = json.loads(saved["state"].item())
            check_resumable(stored_args(self.script, state, given=args), args)
            layout, fresh = state.get("layout") or self.implied_layout(state, saved), framework.weights(self.agent)
            for name in ("agent", "buffer", "normalizer"):
                restore(self.script, getattr(self, name), layout[name], name, saved)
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
