"""Turns an agent and a replay buffer into arrays and a JSON layout. Nothing is pickled, so loading runs no code.

A layout is a tree of {"kind": ..., "parts": {name: layout}}. Loading fills in a freshly made agent, so functions and
other constants need not be stored, and objects that share a tensor go on sharing it.
"""

import io
import random
import re
from collections import deque
from collections.abc import Mapping
from enum import Enum
from functools import partial
from inspect import isclass, ismodule, isroutine
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithm import Algorithm
from ..frame_storage.gpu_frames import DeviceBlock, DeviceFrames

Layout = dict[str, Any]
BLOCKS = 16  # a buffer's array is stored in this many pieces, so that neither saving nor loading holds a second copy
CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset, deque)}


def get_state(algorithm: Algorithm, value: Any) -> dict[str, Any] | None:
    """The parts of an object, or None if it has some that Python cannot see, as an open file does."""
    if (state := algorithm.framework.get_state(value)) is not None:
        return state
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return dict(value.state_dict())
    is_plain = type(value).__new__ is object.__new__ and not isinstance(value, io.IOBase)  # as of 3.12, files pass that
    is_plain = is_plain or type(value).__name__ == "SimpleNamespace"
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
    if is_plain and (slots or hasattr(value, "__dict__")):
        return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    return None


def set_state(algorithm: Algorithm, value: Any, state: dict[str, Any]) -> None:
    if algorithm.framework.get_state(value) is not None:
        algorithm.framework.set_state(value, state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, random.Random):
        value.setstate(state["state"])
    elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    else:
        for name, part in state.items():
            object.__setattr__(value, name, part)  # a frozen dataclass too


def filled_rows(array: np.ndarray | DeviceBlock) -> int:
    """The number of rows up to the last that holds anything but zeros."""
    if isinstance(array, DeviceBlock):
        is_set = array.frames.is_written[array.numbers]
    else:
        is_set = np.ascontiguousarray(array).view(bool)  # as bools, the scan of a row stops at its first set byte
    if is_set.size == 0 or is_set.reshape(len(array), -1)[-1].any():
        return len(array)
    return int(np.flatnonzero(is_set.reshape(len(array), -1).any(1)).max(initial=-1)) + 1


def path_of(path: str, name: str, parts: Mapping[str, Any]) -> str:
    """A buffer's helper around one array, like a sum tree, is stored as that array."""
    arrays = [key for key, part in parts.items() if isinstance(part, np.ndarray | DeviceFrames)]
    return path if arrays == [name] and re.fullmatch("buffer/[^/]+", path) else f"{path}/{name}"


class Snapshot:
    """`layout` and `arrays` of the `roots`, which are not copied. `unsaveable` names what had to be left out."""

    def __init__(self, algorithm: Algorithm, roots: dict[str, Any]) -> None:
        self.algorithm, self.seen = algorithm, dict[int, Any]()
        self.arrays: dict[str, Any] = {}  # NumPy's, but for frames on a device, which come when NumPy asks
        self.trimmed: set[str] = set()  # the buffer's NumPy arrays, whose last rows are not stored while they are zeros
        self.unsaveable: list[str] = []
        self.layout = {name: self.save(value, name) for name, value in roots.items()}

    def is_constant(self, value: Any) -> bool:
        described = (self.algorithm.flags, gym.Space, np.dtype, np.ufunc, partial, PurePath, range, slice, re.Pattern)
        is_code = isroutine(value) or isclass(value) or ismodule(value)
        return is_code or isinstance(value, described) or self.algorithm.framework.is_constant(value)

    def save(self, value: Any, path: str) -> Layout:
        if isinstance(value, Enum):
            return {"kind": "enum", "name": value.name}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self.save_array(value, path)
        if isinstance(value, DeviceFrames):  # stored as a plain array is
            blocks = [DeviceBlock(value, numbers) for numbers in np.array_split(value.numbers, BLOCKS)]
            return self.save_blocks(blocks, value.shape, np.dtype(np.uint8), path)
        if value is None or isinstance(value, bool | int | float | str):
            return {"kind": "plain", "value": value}
        if (tensor := self.algorithm.framework.to_array(value)) is not None:
            self.arrays[self.algorithm.framework.stored_name(path)] = tensor[0]
            return {"kind": "tensor", "note": tensor[1]}
        if self.is_constant(value) or id(value) in self.seen:
            return {"kind": "kept"}
        if kind := next((name for name, container in CONTAINERS.items() if isinstance(value, container)), None):
            return self.save_container(value, kind, path)
        if (state := get_state(self.algorithm, value)) is None:
            self.unsaveable.append(f"{path.replace('/', '.')} (of type {type(value).__name__})")
            return {"kind": "kept"}
        self.seen[id(value)] = value  # held, so that its id is not reused
        parts = {name: self.save(part, path_of(path, name, state)) for name, part in state.items()}
        return {"kind": "object", "class": type(value).__name__, "parts": parts}

    def save_array(self, array: Any, path: str) -> Layout:
        if re.fullmatch("buffer/[^/]+", path) and array.ndim:
            return self.save_blocks(np.array_split(array, BLOCKS), array.shape, array.dtype, path)
        self.arrays[self.algorithm.framework.stored_name(path)] = np.asarray(array)
        if path.startswith("buffer/") and array.ndim:
            self.trimmed.add(path)
            return {"kind": "array", "rows": len(array)}
        return {"kind": "array" if isinstance(array, np.ndarray) else "scalar"}

    def save_blocks(self, blocks: list[Any], shape: tuple[int, ...], dtype: np.dtype, path: str) -> Layout:
        named = {f"{path}/{index}": block for index, block in enumerate(blocks)}
        self.arrays |= named
        self.trimmed |= named.keys()
        return {"kind": "blocks", "shape": shape, "dtype": np.lib.format.dtype_to_descr(dtype)}

    def save_container(self, value: Any, kind: str, path: str) -> Layout:
        layout: Layout = {"kind": kind, "class": type(value).__name__, "maxlen": getattr(value, "maxlen", None)}
        if kind == "dict" and not all(isinstance(key, str) for key in value):
            layout["keys"] = self.save(list(value), f"{path}/keys")
        parts = container_parts(value, numbered="keys" in layout)
        return layout | {"parts": {name: self.save(part, f"{path}/{name}") for name, part in parts.items()}}


def container_parts(value: Any, numbered: bool = False) -> dict[str, Any]:
    if isinstance(value, dict) and not numbered:
        return dict(value)
    items = value.values() if isinstance(value, dict) else value
    return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), items, strict=True))
