"""Restores a fresh agent and replay buffer from the arrays and the layout that `save_state` made."""

import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum
from inspect import isclass
from typing import Any

import numpy as np

from ..algorithm import Algorithm
from ..frame_storage.compressed_frames import PackedFrames
from ..frame_storage.copy_frames import Frames, copy_frames
from ..frame_storage.gpu_frames import DeviceFrames
from .save_state import BLOCKS, CONTAINERS, Layout, container_parts, filled_rows, get_state, path_of, set_state


def restore(algorithm: Algorithm, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    """What was saved at `path`: `live` itself, changed in place, where that can be done."""
    kind, name = layout["kind"], algorithm.framework.stored_name(path)
    if kind == "plain":
        return layout["value"]
    if kind == "enum" and isinstance(live, Enum):
        return type(live)[layout["name"]]
    if isinstance(live, PackedFrames | DeviceFrames) or layout.get("class") == PackedFrames.__name__:
        return restore_frames(algorithm, live, layout, path, arrays)
    if kind == "blocks":
        return restore_blocks(live, layout, path, arrays)
    if kind == "object":
        return restore_object(algorithm, live, layout, path, arrays)
    if kind in CONTAINERS:
        return restore_container(algorithm, live, layout, path, arrays)
    if kind == "kept" or name not in arrays:
        return live
    array = arrays[name]
    if kind == "tensor":
        return algorithm.framework.from_array(array, layout["note"], live)
    shape = (layout["rows"], *array.shape[1:]) if "rows" in layout else array.shape
    fits = isinstance(live, np.ndarray) and (live.shape, live.dtype) == (shape, array.dtype) and live.flags.writeable
    if shape != array.shape:
        return fill(live if fits else np.zeros(shape, array.dtype), array)
    if fits:
        live[...] = array
        return live
    return array[()] if kind == "scalar" else array


def fill(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Write the first rows, and clear the rest. Zeros are not written again, so that their pages stay untouched."""
    array[: len(rows)] = rows
    array[len(rows) : filled_rows(array)] = np.zeros((), array.dtype)
    return array


def restore_blocks(live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    shape, dtype = tuple(layout["shape"]), np.lib.format.descr_to_dtype(layout["dtype"])
    array = live if isinstance(live, np.ndarray) and live.shape == shape else np.zeros(shape, dtype)
    for index, block in enumerate(np.array_split(array, BLOCKS)):
        fill(block, arrays.get(f"{path}/{index}", block[:0]))  # before format 3, a block of zeros was left out
    return array


def restore_frames(
    algorithm: Algorithm, live: Frames, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]
) -> Frames:
    """A buffer's frames go where this run keeps them, wherever the stored run did."""
    if f"{path}/starts" in arrays:  # they were compressed
        if isinstance(live, PackedFrames):
            return restore_object(algorithm, live, layout, path, arrays)
        stored = restore_object(algorithm, PackedFrames((), ()), layout, path, arrays)
        copy_frames(stored, live, stored.frame_shape)
    elif not isinstance(live, np.ndarray):
        if path in arrays:  # an array deeper inside a buffer is stored whole
            copy_frames(arrays[path], live, live.frame_shape)
        for index, rows in enumerate(np.array_split(np.arange(live.shape[0]), BLOCKS)):
            if rows.size and f"{path}/{index}" in arrays:
                copy_frames(arrays[f"{path}/{index}"], live, live.frame_shape, first_row=rows[0])
    return live


def own_class(algorithm: Algorithm, name: str) -> Any:
    """A class that the script defines. A checkpoint can ask for no other."""
    module = algorithm.flags.__module__
    found = getattr(sys.modules.get(module), name, None)
    return found if isclass(found) and found.__module__ == module else None


def restore_object(algorithm: Algorithm, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    if (state := get_state(algorithm, live)) is None:  # the agent made it while it trained
        if (kind := own_class(algorithm, layout["class"])) is None or hasattr(kind, "state_dict"):
            raise ValueError(f"a fresh agent has no {layout['class']} at {path}; make it in __init__")
        live, state = object.__new__(kind), {}
    shapes = {key: np.empty(0) if part["kind"] == "blocks" else None for key, part in layout["parts"].items()}
    for key, part in layout["parts"].items():
        if key in state or part["kind"] != "kept":
            state[key] = restore(algorithm, state.get(key), part, path_of(path, key, shapes), arrays)
    set_state(algorithm, live, state)
    return live


def restore_container(
    algorithm: Algorithm, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]
) -> Any:
    kind: Any = CONTAINERS[layout["kind"]]
    old = container_parts(live, numbered="keys" in layout) if isinstance(live, kind) else {}
    parts = {
        key: restore(algorithm, old.get(key), part, f"{path}/{key}", arrays) for key, part in layout["parts"].items()
    }
    items: Any = list(parts.values())
    if kind is dict:
        keys = restore(algorithm, None, layout["keys"], f"{path}/keys", arrays) if "keys" in layout else parts
        items = dict(zip(keys, items, strict=True))
    if isinstance(live, kind) and hasattr(live, "clear"):
        live.clear()
        (live.extend if hasattr(live, "extend") else live.update)(items)
        return live
    if hasattr(named := type(live) if isinstance(live, kind) else own_class(algorithm, layout["class"]), "_fields"):
        return named(**parts)
    return deque(items, layout["maxlen"]) if kind is deque else kind(items)
