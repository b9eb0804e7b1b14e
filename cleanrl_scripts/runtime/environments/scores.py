"""An episode's return in the environment's own rewards, whatever wrappers make of them for learning."""

from typing import Any

import gymnasium as gym
import numpy as np

from .guard import MADE_BY_GYMNASIUM, layers_of

OWN_RETURN = "own_return"  # its key in `info`


class Tally(gym.Wrapper):
    """Beneath the wrappers: adds up rewards. The sum is None once one is not a single number."""

    total: float | None = 0.0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if self.total is not None:
            reward = np.asarray(outcome[1])
            is_number = reward.size == 1 and reward.dtype.kind in "biuf"
            self.total = self.total + reward.item() if is_number else None
        return outcome


class OwnReturn(gym.Wrapper):
    """Outside the wrappers: starts the tally with each episode, and reports it in `info`."""

    def __init__(self, env: gym.Env, tally: Tally) -> None:
        super().__init__(env)
        self.tally = tally

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        outcome = self.env.reset(seed=seed, options=options)
        self.tally.total = 0.0
        return outcome

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.tally.total is not None:
            info = info | {OWN_RETURN: self.tally.total}
        return observation, reward, terminated, truncated, info


def with_tally(env: gym.Env, will_be_wrapped: bool) -> tuple[gym.Env, Tally | None]:
    """The tally goes around what the id is registered as, so beneath any wrapper that the script has added.

    Where nothing wraps that, the rewards are the environment's own, and there is no tally.
    """
    layers = layers_of(env)
    made = [index for index, layer in enumerate(layers) if isinstance(layer, MADE_BY_GYMNASIUM)]
    registered = gym.registry.get(env.unwrapped.spec.id) if env.unwrapped.spec else None
    added = made[0] - len(registered.additional_wrappers) if made and registered else 0
    if added > 0:
        layers[added - 1].env = tally = Tally(layers[added])
        return env, tally
    if will_be_wrapped:
        tally = Tally(env)
        return tally, tally
    return env, None
