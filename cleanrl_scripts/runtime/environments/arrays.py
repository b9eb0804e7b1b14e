"""Batches as a vectorized simulator gives them, in any framework and on any device, and as NumPy's."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BROKEN
from .fit import lost_in_casting, outside_choices
from .spaces import leaves_of, parts_of


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_jax_array(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def foreign_array_in(value: Any) -> Any:
    """The first array of torch or JAX, at any depth of dictionaries and tuples, or None."""
    if isinstance(value, Mapping | tuple):
        found = map(foreign_array_in, value.values() if isinstance(value, Mapping) else value)
        return next((array for array in found if array is not None), None)
    return value if is_tensor(value) or is_jax_array(value) else None


def on_host(value: Any) -> Any:
    """With NumPy's arrays in place of those."""
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    return to_numpy(value) if is_tensor(value) or is_jax_array(value) else value


def to_numpy(value: Any) -> np.ndarray:
    """Always a copy, since simulators write each step into the same arrays."""
    if is_tensor(value):
        is_short = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16
        value = (value.float() if is_short else value).numpy(force=True)
    return np.array(value, order="C")


def converter_to(example: Any) -> Callable[[np.ndarray], Any]:
    """From NumPy to the framework and the device of `example`."""
    if is_tensor(example):
        device, torch = example.device, sys.modules["torch"]
        return lambda array: torch.tensor(array, device=device)
    if is_jax_array(example):
        sharding, jax = example.sharding, sys.modules["jax"]
        return lambda array: jax.device_put(array, sharding if len(sharding.device_set) == 1 else None)
    return lambda array: array


def first_part(space: gym.Space, value: Any) -> Any:
    for key in next(leaves_of(space))[0]:
        value = value[key]
    return value


def each_part(space: gym.Space, change: Callable[..., Any], *values: Any) -> Any:
    """`change(part's space, that part of each value)`, for each innermost part, put together as the space is."""
    if not parts_of(space):
        return change(space, *values)
    parts = {}
    for key, part in parts_of(space):
        try:
            inner = [value[key] for value in values]
        except (LookupError, TypeError):
            problem = f"its observations lack the part {key!r} that single_observation_space declares"
            raise ValueError(f"{BROKEN}{problem}; make the two agree") from None
        parts[key] = each_part(part, change, *inner)
    return parts if isinstance(space, gym.spaces.Dict) else tuple(parts.values())


def in_rows(value: Any, rows: int, shape: tuple[int, ...], what: str) -> np.ndarray:
    array = to_numpy(value)
    if array.shape == (rows, *shape):
        return array
    if array.size != rows * math.prod(shape) or array.squeeze().shape != np.empty((rows, *shape), bool).squeeze().shape:
        raise ValueError(f"{BROKEN}its {what} have the shape {array.shape}, and {(rows, *shape)} is expected")
    return array.reshape(rows, *shape)


def fitted(space: Any, values: np.ndarray) -> np.ndarray:
    """A batch of a space without parts, in that space's type. No value may change on the way, as in `fit`."""
    if isinstance(space, gym.spaces.Box):
        if values.dtype == space.dtype:
            return values
        odd = lost_in_casting(space, values)
    else:
        odd = outside_choices(space, values.reshape(len(values), -1).astype(np.float64))
    if odd.size:
        raise ValueError(f"{BROKEN}it gave the value {odd.flat[0]!s}, which {space} cannot hold; make the two agree")
    return values.astype(space.dtype, copy=False)


def as_observations(space: gym.Space, value: Any, rows: int) -> Any:
    return each_part(space, lambda part, batch: fitted(part, in_rows(batch, rows, part.shape, "observations")), value)


def columns_of(infos: Any) -> dict[str, np.ndarray]:
    """Gymnasium 0.29's final_info has a dictionary for each episode that ended, and None for the others."""
    columns: dict[str, np.ndarray] = {}
    for row, info in enumerate(infos):
        for key, value in (info or {}).items():
            if (
                isinstance(value, int | float | np.number | np.bool_ | np.ndarray)
                and np.asarray(value).dtype.kind in "biuf"
            ):
                columns.setdefault(key, np.zeros((len(infos), *np.shape(value))))[row] = value
    return columns


def batches_in(info: Any, rows: int) -> dict[str, Any]:
    """What `info` has for each environment. The rest, such as a simulator's own logs, stays on its device."""
    batches: dict[str, Any] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if key in ("final_obs", "final_observation"):
            continue
        if key == "final_info" and isinstance(value, list | np.ndarray):
            batches[key] = columns_of(value)
        elif isinstance(value, Mapping):
            batches[key] = batches_in(value, rows)
        elif tuple(getattr(value, "shape", ()))[:1] == (rows,):
            batches[key] = to_numpy(value)
    return batches
