"""CartPole as a slow simulator, for timing --async-envs."""

import time
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class SlowCartPole(CartPoleEnv):
    def __init__(self, seconds: float, busy: bool) -> None:
        """Each step takes `seconds` more: of the processor if `busy`, or else of waiting, as for another program."""
        super().__init__()
        self.seconds, self.busy = seconds, busy

    def step(self, action: Any) -> Any:
        if self.busy:
            deadline = time.thread_time() + self.seconds
            while time.thread_time() < deadline:
                pass
        else:
            time.sleep(self.seconds)
        return super().step(action)


gym.register("SlowCartPole-v0", SlowCartPole, max_episode_steps=500)  # type: ignore[arg-type]
