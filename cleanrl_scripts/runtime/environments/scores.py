"""An episode's return in the environment's own rewards, whatever wrappers make of them for learning."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from .guard import Unlisted, layers_of

OWN_RETURN = "cleanrl_scripts/own_return"  # its key in `info`, which no environment will have chosen too


class Tally(Unlisted):
    """Beneath the wrappers: adds up rewards. One that is not a single number spoils the sum."""

    total: float | None = None  # until a step comes this way

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        reward = np.asarray(outcome[1])
        is_number = reward.size == 1 and reward.dtype.kind in "biuf"
        self.total = (self.total or 0.0) + (reward.item() if is_number else math.nan)
        return outcome


class OwnReturn(Unlisted):
    """Outside the wrappers: starts the tally with each episode, and reports it in `info`.

    Where there is no sum, as when a wrapper has to mend the rewards, the wrapped ones are the score.
    """

    def __init__(self, env: gym.Env, tally: Tally) -> None:
        super().__init__(env)
        self.tally = tally

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        outcome = self.env.reset(seed=seed, options=options)
        self.tally.total = None
        return outcome

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.tally.total is not None and math.isfinite(self.tally.total):
            info = info | {OWN_RETURN: self.tally.total}
        return observation, reward, terminated, truncated, info


class VectorTally(gym.vector.VectorWrapper):
    """Beneath the vector wrappers of a script's `join_envs`: notes each episode's return in `own_returns`."""

    def __init__(self, envs: gym.vector.VectorEnv, own_returns: np.ndarray) -> None:
        super().__init__(envs)
        self.own_returns, self.totals = own_returns, np.zeros(envs.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.totals[(options or {}).get("reset_mask", ...)] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self.totals += rewards
        ended = terminated | truncated
        unnoted = ended & np.isnan(self.own_returns)  # another tally may lie deeper
        self.own_returns[unnoted] = self.totals[unnoted]
        self.totals[ended] = 0
        return observations, rewards, terminated, truncated, info


def count_added(layers: list[Any]) -> int:
    """How many of the outer layers are no part of the task.

    The task is what its id is registered as. A normaliser of rewards is never a part of it, wherever it is.
    """
    spec = layers[-1].spec
    registered = gym.registry.get(spec.id) if spec else None
    if registered is None:
        return len(layers) - 1
    # gym.make puts on its checks, then a time limit, then the registered wrappers.
    checks = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
    made = next((index for index, layer in enumerate(layers) if isinstance(layer, checks)), len(layers) - 1)
    if made > 0 and isinstance(layers[made - 1], gym.wrappers.TimeLimit):
        made -= 1
    normalizers = [index + 1 for index, layer in enumerate(layers[:-1]) if "return_rms" in vars(layer)]
    return max(0, made - len(registered.additional_wrappers), *normalizers)


def with_tally(env: gym.Env, will_be_wrapped: bool) -> tuple[gym.Env, Tally | None]:
    """Where nothing wraps the task, the rewards are the environment's own, and there is no tally."""
    layers = layers_of(env)
    if added := count_added(layers):
        layers[added - 1].env = tally = Tally(layers[added])
        return env, tally
    if will_be_wrapped:
        tally = Tally(env)
        return tally, tally
    return env, None


def with_vector_tally(envs: Any, own_returns: np.ndarray) -> gym.vector.VectorEnv:
    if envs is not envs.unwrapped:
        innermost = envs
        while innermost.env is not envs.unwrapped:
            innermost = innermost.env
        innermost.env = VectorTally(innermost.env, own_returns)
    return envs
