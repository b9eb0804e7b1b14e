"""What an agent sees of a vectorized simulator's batches: flat vectors, or stacks of frames."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from ..errors import BROKEN
from .actions import choices_of, joint_space
from .arrays import each_part
from .masks import IGNORING
from .spaces import parts_of
from .stacks import Stacks
from .vectors import vector_space


class View(Protocol):
    space: gym.Space

    def start(self, observations: Any) -> Any: ...

    def step(self, reached: Any, shown: Any, ended: np.ndarray, began: np.ndarray) -> tuple[Any, np.ndarray]:
        """What to show, and the final observations, of which only those that `ended` are read.

        `reached` is what the actions led to. Where an episode `began`, `shown` has its first observation.
        """


def flattened(space: Any, batch: Any) -> np.ndarray:
    """gym.spaces.flatten for a whole batch, in float32."""
    if parts_of(space):
        return np.concatenate([flattened(part, batch[key]) for key, part in parts_of(space)], 1)
    rows = np.reshape(batch, (len(batch), -1))
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return rows.astype(np.float32, copy=False)
    counts = np.ravel(space.nvec if isinstance(space, gym.spaces.MultiDiscrete) else space.n)
    one_hot = np.zeros((len(rows), counts.sum()), np.float32)
    np.put_along_axis(one_hot, rows.astype(np.int64) - np.ravel(space.start) + np.cumsum(counts) - counts, 1, 1)
    return one_hot


def joint_masks(masks: Any, space: Any, may_be_empty: np.ndarray) -> np.ndarray:
    """`masks.joint_mask` for a whole batch. Where no action is needed and none is legal, all are."""
    choices, rows = choices_of(space) or [int(space.n)], len(may_be_empty)
    values = np.concatenate(masks, 1) if isinstance(masks, tuple) else np.asarray(masks)
    if values.shape[:1] != (rows,) or math.prod(values.shape[1:]) != sum(choices):
        problem = f"its action masks have the shape {values.shape}, and {(rows, sum(choices))} is expected"
        raise ValueError(f"{BROKEN}{problem}; {IGNORING}")
    if values.dtype.kind not in "biuf" or not values.min() >= 0:
        raise ValueError(f"{BROKEN}its action masks must be 1 for a legal action and 0 for an illegal one; {IGNORING}")
    flags, *others = np.split(values.reshape(rows, -1) != 0, np.cumsum(choices)[:-1], 1)
    for other in others:
        flags = (flags[:, :, None] & other[:, None]).reshape(rows, -1)
    empty = ~flags.any(1, keepdims=True)
    if (empty.ravel() & ~may_be_empty).any():
        raise ValueError(f"{BROKEN}its action mask is all zeros, yet the episode goes on; end it there")
    return flags | empty


class Vectors:
    """As `vectors.Features` shows them, but for the mask, for which `space` has room."""

    def __init__(self, observations: gym.Space, actions: gym.Space, stack: int, masked: bool) -> None:
        self.own_space, self.stacks = observations, Stacks(stack)
        self.space: gym.Space = vector_space(observations, stack, int(joint_space(actions).n) if masked else 0)

    def start(self, observations: Any) -> np.ndarray:
        features = flattened(self.own_space, observations)
        return self.stacks.start(features).reshape(len(features), -1)

    def step(self, reached: Any, shown: Any, ended: np.ndarray, began: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        finals = flattened(self.own_space, reached)
        latest = finals if shown is reached else flattened(self.own_space, shown)
        if self.stacks.size == 1:
            return latest, finals
        finals = self.stacks.push(finals).reshape(len(ended), -1)
        return self.stacks.restart(began, latest).reshape(len(ended), -1), finals


class Puppet(gym.Env):
    """A single environment that shows what it is told to, so that a single environment's wrappers can work on that."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.observation: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.observation, {}

    def step(self, action: Any) -> Any:
        return self.observation, 0.0, False, False, {}


class Frames:
    """The script resizes and stacks images one environment at a time, so here there is a loop over them."""

    def __init__(self, observations: gym.Space, actions: gym.Space, wrap: Callable, num_envs: int) -> None:
        self.own_space, self.puppets = observations, [Puppet(observations, actions) for _ in range(num_envs)]
        self.envs = [wrap(puppet) for puppet in self.puppets]
        self.space: gym.Space = self.envs[0].observation_space

    def showing(self, batch: Any, index: int) -> gym.Env:
        self.puppets[index].observation = each_part(self.own_space, lambda _, rows: rows[index], batch)
        return self.envs[index]

    def joined(self, stacks: list[Any]) -> Any:
        batch: Any = create_empty_array(self.space, len(stacks))
        return concatenate(self.space, stacks, batch)

    def start(self, observations: Any) -> Any:
        return self.joined([self.showing(observations, index).reset()[0] for index in range(len(self.envs))])

    def step(self, reached: Any, shown: Any, ended: np.ndarray, began: np.ndarray) -> tuple[Any, np.ndarray]:
        stacks, finals = [], np.full(len(ended), None)
        for index in range(len(ended)):
            if ended[index] or not began[index]:
                stack = finals[index] = self.showing(reached, index).step(None)[0]
            stacks.append(self.showing(shown, index).reset()[0] if began[index] else stack)
        return self.joined(stacks), finals
