"""Tiny tasks whose best return is known. Scripts reach them as benchmark.recipes.easy_tasks:EasyCue-v0.

Each takes `scale` and `shift`, which change every reward and leave the best policy as it is, and `penalty`, the cost of
an action that the best policy never takes.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class EasyTask(gym.Env):
    best: float  # the return of the best policy, before `scale` and `shift`
    poor: float  # that of a policy which only avoids the penalty
    length = 10

    def __init__(self, scale: float = 1.0, shift: float = 0.0, penalty: float = 1.0) -> None:
        self.scale, self.shift, self.penalty = scale, shift, penalty

    def begin(self) -> None:
        raise NotImplementedError

    def move(self, action: Any) -> tuple[float, bool]:
        """The reward before `scale` and `shift`, and whether the episode has terminated."""
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.age = 0
        self.begin()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward, terminated = self.move(action)
        self.age += 1
        return self.observe(), self.scale * reward + self.shift, terminated, self.age == self.length, {}


class Cue(EasyTask):
    """The cued one of two actions pays 1. A third ends the episode with the penalty.

    With a `risk`, the third pays 2, and brings the penalty only that often.
    """

    observation_space, action_space = Discrete(2), Discrete(3)
    best, poor = 10, 5

    def __init__(self, risk: float = 1.0, **rewards: float) -> None:
        super().__init__(**rewards)
        self.risk = risk

    def begin(self) -> None:
        self.cue = int(self.np_random.integers(2))

    def move(self, action: int) -> tuple[float, bool]:
        reward = 2.0 if action == 2 else float(action == self.cue)
        self.begin()
        return (-self.penalty, True) if action == 2 and self.np_random.random() < self.risk else (reward, False)

    def observe(self) -> int:
        return self.cue


class Chain(EasyTask):
    """Of four steps, each idle one pays 0.1, and four steps forward pay 1. A third action brings the penalty."""

    observation_space, action_space = MultiDiscrete([5, 2]), Discrete(3)
    best, poor, length = 1, 0.4, 4

    def begin(self) -> None:
        self.is_on_track = True

    def move(self, action: int) -> tuple[float, bool]:
        self.is_on_track, is_last = self.is_on_track and action == 1, self.age == self.length - 1
        return [0.1, float(self.is_on_track and is_last), -self.penalty][action], is_last

    def observe(self) -> np.ndarray:
        return np.array([self.age, self.is_on_track])


class Aim(EasyTask):
    """One step, which loses the squared distance from a target. An action above 0.9 brings the penalty."""

    observation_space = action_space = Box(-1, 1, (1,))
    best, poor, length = 0, -1 / 12, 1

    def begin(self) -> None:
        self.target = self.np_random.uniform(-0.5, 0.5, 1).astype(np.float32)

    def move(self, action: np.ndarray) -> tuple[float, bool]:
        return -float((action[0] - self.target[0]) ** 2 + self.penalty * (action[0] > 0.9)), True

    def observe(self) -> np.ndarray:
        return self.target.copy()


class Slide(EasyTask):
    """A point starts at -1 or 1, and loses its distance from 0 at each step. Going beyond 1.5 brings the penalty."""

    observation_space, action_space = Box(-2, 2, (1,)), Box(-1, 1, (1,))
    best, poor = -1.5, -10

    def begin(self) -> None:
        self.place = self.np_random.choice([-1.0, 1.0])

    def move(self, action: np.ndarray) -> tuple[float, bool]:
        self.place = np.clip(self.place + 0.25 * action[0], -2, 2)
        return -float(abs(self.place) + self.penalty * (abs(self.place) > 1.5)), False

    def observe(self) -> np.ndarray:
        return np.array([self.place], np.float32)


class Goal(EasyTask):
    """A point in a plane loses 1 for each step away from its goal. Going beyond 1.5 brings the penalty."""

    action_space = Box(-1, 1, (2,))
    observation_space = Dict(achieved_goal=Box(-2, 2, (2,)), desired_goal=Box(-2, 2, (2,)))
    best, poor = -1, -10  # a goal is two steps away

    def begin(self) -> None:
        self.place = np.zeros(2, np.float32)
        self.goal = np.float32(0.7) * self.np_random.choice([-1, 1], 2).astype(np.float32)

    def move(self, action: np.ndarray) -> tuple[float, bool]:
        self.place = np.clip(self.place + 0.4 * action, -2, 2)
        return float(self.plain_reward(self.place, self.goal)), False

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.place.copy(), "desired_goal": self.goal.copy()}

    def plain_reward(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        is_near = np.linalg.norm(achieved - desired, axis=-1) < 0.25
        return is_near - 1.0 - self.penalty * (np.abs(achieved).max(-1) > 1.5)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return self.scale * self.plain_reward(achieved, desired) + self.shift


for task in (Cue, Chain, Aim, Slide, Goal):
    gym.register(f"Easy{task.__name__}-v0", f"{__name__}:{task.__name__}", disable_env_checker=True)
