"""A vectorized simulator that does next to nothing, for timing what surrounds one."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

LENGTH = 50  # steps in an episode; a different part of the environments ends at each


class InstantVectorEnv(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.steps = num_envs, 0
        self.single_observation_space, self.single_action_space = gym.spaces.Box(-1, 1, (16,)), gym.spaces.Discrete(2)
        self.observations, self.rewards = np.zeros((num_envs, 16), np.float32), np.ones(num_envs)
        self.endings = np.arange(num_envs) % (LENGTH + 1) == np.arange(LENGTH + 1)[:, None]
        self.never = np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.observations, {}

    def step(self, actions: np.ndarray) -> Any:
        self.steps += 1
        return self.observations, self.rewards, self.endings[self.steps % (LENGTH + 1)], self.never, {}


gym.register("Instant-v0", vector_entry_point=InstantVectorEnv)  # type: ignore[arg-type]
