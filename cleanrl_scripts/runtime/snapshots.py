"""All that an agent and a buffer hold, as arrays and a layout in JSON. Nothing is pickled, so loading runs no code.

A layout is a tree of {"kind": ..., "parts": {name: layout}}. Loading fills in a freshly made agent, so functions and
other constants need not be stored, and objects that share a tensor go on sharing it.
"""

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

from .interface import Arrays, Script

Layout = dict[str, Any]
BLOCKS = 16  # a buffer's array is stored in this many pieces, so that neither saving nor loading holds a second copy
CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset, deque)}


def get_state(script: Script, value: Any) -> dict[str, Any] | None:
    """The parts of an object, or None if it has some that Python cannot see, as an open file does."""
    if (state := script.framework.get_state(value)) is not None:
        return state
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return dict(value.state_dict())
    is_plain = type(value).__new__ is object.__new__ or type(value).__name__ == "SimpleNamespace"
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
    if is_plain and (slots or hasattr(value, "__dict__")):
        return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    return None


def set_state(script: Script, value: Any, state: dict[str, Any]) -> None:
    if script.framework.get_state(value) is not None:
        script.framework.set_state(value, state)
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


def path_of(path: str, name: str, parts: Mapping[str, Any]) -> str:
    """A buffer's helper around one array, like a sum tree, is stored as that array."""
    arrays = [key for key, part in parts.items() if isinstance(part, np.ndarray)]
    return path if arrays == [name] and re.fullmatch("buffer/[^/]+", path) else f"{path}/{name}"


class Snapshot:
    """`layout` and `arrays` of the `roots`, which are not copied. `unsaveable` names what had to be left out."""

    def __init__(self, script: Script, roots: dict[str, Any]) -> None:
        self.script, self.seen = script, dict[int, Any]()
        self.arrays: Arrays = {}
        self.blocks: set[str] = set()  # the arrays that are pieces of the buffer's
        self.unsaveable: list[str] = []
        self.layout = {name: self.save(value, name) for name, value in roots.items()}

    def is_constant(self, value: Any) -> bool:
        described = (self.script["Args"], gym.Space, np.dtype, np.ufunc, partial, PurePath, range, slice, re.Pattern)
        is_code = isroutine(value) or isclass(value) or ismodule(value)
        return is_code or isinstance(value, described) or self.script.framework.is_constant(value)

    def save(self, value: Any, path: str) -> Layout:
        if isinstance(value, Enum):
            return {"kind": "enum", "name": value.name}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self.save_array(value, path)
        if value is None or isinstance(value, bool | int | float | str):
            return {"kind": "plain", "value": value}
        if (tensor := self.script.framework.to_array(value)) is not None:
            self.arrays[self.script.framework.stored_name(path)] = tensor[0]
            return {"kind": "tensor", "note": tensor[1]}
        if self.is_constant(value) or id(value) in self.seen:
            return {"kind": "kept"}
        if kind := next((name for name, container in CONTAINERS.items() if isinstance(value, container)), None):
            return self.save_container(value, kind, path)
        if (state := get_state(self.script, value)) is None:
            self.unsaveable.append(f"{path.replace('/', '.')} (of type {type(value).__name__})")
            return {"kind": "kept"}
        self.seen[id(value)] = value  # held, so that its id is not reused
        parts = {name: self.save(part, path_of(path, name, state)) for name, part in state.items()}
        return {"kind": "object", "class": type(value).__name__, "parts": parts}

    def save_array(self, array: Any, path: str) -> Layout:
        if re.fullmatch("buffer/[^/]+", path) and array.ndim:
            blocks = {f"{path}/{index}": block for index, block in enumerate(np.array_split(array, BLOCKS))}
            self.arrays |= blocks
            self.blocks |= blocks.keys()
            return {"kind": "blocks", "shape": array.shape, "dtype": np.lib.format.dtype_to_descr(array.dtype)}
        self.arrays[self.script.framework.stored_name(path)] = np.asarray(array)
        return {"kind": "array" if isinstance(array, np.ndarray) else "scalar"}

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


def restore(script: Script, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    """What was saved at `path`: `live` itself, changed in place, where that can be done."""
    kind, name = layout["kind"], script.framework.stored_name(path)
    if kind == "plain":
        return layout["value"]
    if kind == "enum" and isinstance(live, Enum):
        return type(live)[layout["name"]]
    if kind == "blocks":
        return restore_blocks(live, layout, path, arrays)
    if kind == "object":
        return restore_object(script, live, layout, path, arrays)
    if kind in CONTAINERS:
        return restore_container(script, live, layout, path, arrays)
    if kind == "kept" or name not in arrays:
        return live
    array = arrays[name]
    if kind == "tensor":
        return script.framework.from_array(array, layout["note"], live)
    if isinstance(live, np.ndarray) and (live.shape, live.dtype) == (array.shape, array.dtype) and live.flags.writeable:
        live[...] = array
        return live
    return array[()] if kind == "scalar" else array


def restore_blocks(live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """A block of zeros is not stored, and is not written either, so that its pages stay untouched."""
    shape, dtype = tuple(layout["shape"]), np.lib.format.descr_to_dtype(layout["dtype"])
    array = live if isinstance(live, np.ndarray) and live.shape == shape else np.zeros(shape, dtype)
    for index, block in enumerate(np.array_split(array, BLOCKS)):
        if f"{path}/{index}" in arrays:
            block[:] = arrays[f"{path}/{index}"]
        elif not is_blank(block):
            block[:] = 0
    return array


def is_blank(block: np.ndarray) -> bool:
    return not np.ascontiguousarray(block).view(bool).any()  # as bools, the scan stops at the first set byte


def own_class(script: Script, name: str) -> Any:
    """A class that the script defines. A checkpoint can ask for no other."""
    found = script.names.get(name)
    return found if isclass(found) and found.__module__ == script["Args"].__module__ else None


def restore_object(script: Script, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    if (state := get_state(script, live)) is None:  # the agent made it while it trained
        if (kind := own_class(script, layout["class"])) is None or hasattr(kind, "state_dict"):
            raise ValueError(f"a fresh agent has no {layout['class']} at {path}; make it in __init__")
        live, state = object.__new__(kind), {}
    shapes = {key: np.empty(0) if part["kind"] == "blocks" else None for key, part in layout["parts"].items()}
    for key, part in layout["parts"].items():
        if key in state or part["kind"] != "kept":
            state[key] = restore(script, state.get(key), part, path_of(path, key, shapes), arrays)
    set_state(script, live, state)
    return live


def restore_container(script: Script, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    kind: Any = CONTAINERS[layout["kind"]]
    old = container_parts(live, numbered="keys" in layout) if isinstance(live, kind) else {}
    parts = {key: restore(script, old.get(key), part, f"{path}/{key}", arrays) for key, part in layout["parts"].items()}
    items: Any = list(parts.values())
    if kind is dict:
        keys = restore(script, None, layout["keys"], f"{path}/keys", arrays) if "keys" in layout else parts
        items = dict(zip(keys, items, strict=True))
    if isinstance(live, kind) and hasattr(live, "clear"):
        live.clear()
        (live.extend if hasattr(live, "extend") else live.update)(items)
        return live
    if hasattr(named := type(live) if isinstance(live, kind) else own_class(script, layout["class"]), "_fields"):
        return named(**parts)
    return deque(items, layout["maxlen"]) if kind is deque else kind(items)
