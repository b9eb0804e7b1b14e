"""Two small vectorized tasks whose observations hide a part of the state. Importing this module registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Cue(VectorEnv):
    """The first observation shows one of two cues. In the last step, the action that names it earns 1, the other -1.

    An observation is the cue (-1 or 1, and 0 once it is gone), and whether the answer is due. Guessing averages 0.
    """

    def __init__(self, num_envs: int, max_episode_steps: int) -> None:
        self.num_envs, self.delay = num_envs, max_episode_steps - 1
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = Box(-1, 1, (2,)), Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def observe(self) -> np.ndarray:
        observations = np.zeros((self.num_envs, 2), np.float32)
        if self.age == 0:
            observations[:, 0] = 2 * self.cues - 1
        observations[:, 1] = self.age == self.delay
        return observations

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cues, self.age = self.np_random.integers(2, size=self.num_envs), 0
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        answered = np.full(self.num_envs, self.age == self.delay)
        rewards = np.where(actions == self.cues, 1.0, -1.0) * answered
        if self.age > self.delay:
            self.reset()
        else:
            self.age += 1
        return self.observe(), rewards, answered, np.zeros(self.num_envs, bool), {}


def cartpole_without_velocities(num_envs: int, max_episode_steps: int) -> VectorEnv:
    """Shows only the cart's position and the pole's angle."""
    envs = CartPoleVectorEnv(num_envs, max_episode_steps)
    return gym.wrappers.vector.TransformObservation(
        envs, lambda states: states[:, ::2], single_observation_space=Box(-5, 5, (2,))
    )


gym.register("Cue-v0", vector_entry_point=f"{__name__}:Cue", max_episode_steps=21)
gym.register(
    "CartPoleNoVelocity-v0", vector_entry_point=f"{__name__}:cartpole_without_velocities", max_episode_steps=500
)
