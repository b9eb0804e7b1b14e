"""Whether an observation fits its space: in its form, and in that no value changes on its way to the network.

A number outside a Box's bounds changes nothing, and passes.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from .spaces import parts_of


def lost_in_casting(space: Any, values: np.ndarray) -> np.ndarray:
    """The values that the space's type would cut or wrap. Rounding a float to a shorter float is no loss."""
    if space.dtype.kind == "f" or np.can_cast(values.dtype, space.dtype):
        return values[:0]
    with np.errstate(invalid="ignore"):
        return values[values.astype(space.dtype) != values]


def outside_choices(space: Any, values: np.ndarray) -> np.ndarray:
    """For a space that is read as one-hot or as flags, where any other value lights the wrong feature."""
    if isinstance(space, gym.spaces.MultiBinary):
        low, count = np.array([0]), np.array([2])
    else:
        low, count = np.ravel(space.start), np.ravel(space.nvec if space.shape else space.n)
    return values[(values < low) | (values - low >= count) | (values != np.round(values))]


def misfit_of_values(space: Any, observation: Any) -> str | None:
    values = np.asarray(observation).ravel()
    if values.dtype.kind == "O":
        values = np.array(values.tolist())
    if values.dtype.kind not in "biuf":
        return f"{values[:1].tolist()[0]!r}, which is no real number, where observation_space declares {space}"
    if isinstance(space, gym.spaces.Box):
        odd = lost_in_casting(space, values)
    else:
        odd = outside_choices(space, values.astype(np.int64) if values.dtype.kind in "bu" else values)
    if odd.size:
        return f"the value {odd[0]!s}, which {space} cannot hold"
    if values.dtype.kind == "f" and isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return f"the float {values[0]!s}, where {space} takes integers"
    return None


def misfit(space: Any, observation: Any) -> str | None:
    """How an observation differs from its space."""
    if isinstance(space, gym.spaces.Box):
        if isinstance(observation, np.ndarray) and observation.shape == space.shape:
            kind = observation.dtype
            if kind == space.dtype or kind.kind == np.dtype(space.dtype).kind == "f":  # for speed: the usual case
                return None
    elif isinstance(space, gym.spaces.Discrete):
        if isinstance(observation, int | np.integer) and 0 <= int(observation) - int(space.start) < space.n:
            return None
    elif isinstance(space, gym.spaces.OneOf):
        return misfit_of_choice(space, observation)
    elif not isinstance(space, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return misfit_of_parts(space, observation)
    try:
        shape = np.shape(observation)
    except ValueError:  # ragged
        shape = np.asarray(observation, object).shape
    if math.prod(shape) != math.prod(space.shape) or observation is None:
        return f"an observation of shape {shape}, but observation_space declares {space.shape}"
    return misfit_of_values(space, observation) if math.prod(shape) else None


def misfit_of_parts(space: Any, observation: Any) -> str | None:
    for key, part in parts_of(space):
        try:
            inner = observation[key]
        except (LookupError, TypeError):
            return f"an observation without the part {key!r} that observation_space declares"
        if problem := misfit(part, inner):
            return f"{problem}, in its part {key!r}"
    return None


def misfit_of_choice(space: gym.spaces.OneOf, observation: Any) -> str | None:
    index, inner = observation
    return misfit(gym.spaces.Discrete(len(space)), index) or misfit(space[int(index)], inner)
