"""Holds an environment to Gymnasium's rules at every step, and says which rule it broke."""

import math
import re
from typing import Any

import gymnasium as gym
import numpy as np

BROKEN = "broken environment: "  # begins a plain ValueError, which survives the way back from a worker process
OLD_API = "that is the old Gym API"
STEP_VALUES = "(observation, reward, terminated, truncated, info)"
MADE_BY_GYMNASIUM = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def misfit(space: Any, observation: Any) -> str | None:
    """How an observation's form differs from its space's. Values out of bounds do no harm, and pass."""
    if space.shape is None and isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            try:
                inner = observation[key]
            except (LookupError, TypeError):
                return f"an observation without the part {key!r} that observation_space declares"
            if problem := misfit(part, inner):
                return f"{problem}, in its part {key!r}"
    elif space.shape is not None and getattr(observation, "shape", None) != space.shape:
        found = np.asarray(observation, object)
        if found.size != math.prod(space.shape) or observation is None:
            return f"an observation of shape {found.shape}, but observation_space declares {space.shape}"
    return None


def kind_of(outcome: Any) -> str:
    return f"{len(outcome)} values" if isinstance(outcome, tuple | list) else f"one {type(outcome).__name__}"


def five_values(outcome: Any) -> Any:
    if not isinstance(outcome, tuple | list) or len(outcome) != 5:
        found = kind_of(outcome) + f": {OLD_API}" * (kind_of(outcome) == "4 values")
        raise ValueError(f"{BROKEN}step() returned {found}. Gymnasium expects {STEP_VALUES}")
    return outcome


class ApiGuard(gym.Wrapper):
    """Checks how many values `reset` and `step` return."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec  # so that gym.make(env.spec) needs nothing of ours

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        expected = "reset(seed=None, options=None) to return (observation, info), and step() " + STEP_VALUES
        try:
            outcome: Any = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            if not re.search("reset.. got an unexpected keyword argument '(seed|options)'", str(error)):
                raise
            raise ValueError(f"{BROKEN}{error}: {OLD_API}. Gymnasium expects {expected}") from error
        if not (isinstance(outcome, tuple | list) and len(outcome) == 2 and isinstance(outcome[1], dict | None)):
            raise ValueError(f"{BROKEN}reset() returned {kind_of(outcome)}: {OLD_API}. Gymnasium expects {expected}")
        return outcome

    def step(self, action: Any) -> Any:
        outcome = five_values(self.env.step(action))
        self.step = self.env.step  # type: ignore[method-assign]  # for speed: one step shows which API it has
        return outcome


class Guard(ApiGuard):
    """Checks observations and rewards too, so it goes outside all wrappers, which may have mended them.

    It also hands the environment actions of its own dtype, and makes a reward of one number a float.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.shape, self.dtype = self.observation_space.shape, self.action_space.dtype  # read at every step

    def check(self, method: str, observation: Any) -> None:
        if problem := misfit(self.observation_space, observation):
            raise ValueError(f"{BROKEN}{method}() returned {problem}; make the two agree")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        self.check("reset", observation)
        return observation, info or {}

    def step(self, action: Any) -> Any:
        if isinstance(action, np.integer) and action.dtype != self.dtype:
            action = action.astype(self.dtype)
        outcome: Any = self.env.step(action)
        if type(outcome) is not tuple or len(outcome) != 5:
            five_values(outcome)
        observation, reward, terminated, truncated, info = outcome
        if getattr(observation, "shape", ()) != self.shape:
            self.check("step", observation)
        if not isinstance(reward, (float, int)):
            reward = as_reward(reward)
        return observation, reward, bool(terminated), bool(truncated), info if isinstance(info, dict) else {}


def as_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1:
        raise ValueError(f"{BROKEN}step() returned a reward of shape {array.shape}; combine it into one number")
    try:
        return float(array.item())
    except (TypeError, ValueError):
        raise ValueError(f"{BROKEN}step() returned the reward {reward!r}; return a number") from None


def layers_of(env: gym.Env) -> list[Any]:
    """The wrappers, from the outside in, and last the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    return layers


def with_api_guard(env: gym.Env) -> gym.Env:
    """It goes beneath the wrappers of gym.make, which would trip over the old API before it could be named."""
    for layer in layers_of(env):
        if isinstance(layer, MADE_BY_GYMNASIUM) and not isinstance(layer.env, MADE_BY_GYMNASIUM):
            layer.env = ApiGuard(layer.env)
            break
    return env
