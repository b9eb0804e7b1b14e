"""Holds an environment to Gymnasium's rules at every step, and says which rule it broke."""

import re
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BROKEN
from .fit import misfit

OLD_API = "that is the old Gym API"
STEP_VALUES = "(observation, reward, terminated, truncated, info)"
MADE_BY_GYMNASIUM = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
# These cast observations to the type that the space declares, so a value that does not fit must be caught before them.
CASTING = (
    gym.wrappers.FlattenObservation,
    gym.wrappers.FrameStackObservation,
    gym.wrappers.GrayscaleObservation,
    gym.wrappers.TimeAwareObservation,
)


def kind_of(outcome: Any) -> str:
    return f"{len(outcome)} values" if isinstance(outcome, tuple | list) else f"one {type(outcome).__name__}"


def five_values(outcome: Any) -> Any:
    if not isinstance(outcome, tuple | list) or len(outcome) != 5:
        found = kind_of(outcome) + f": {OLD_API}" * (kind_of(outcome) == "4 values")
        raise ValueError(f"{BROKEN}step() returned {found}. Gymnasium expects {STEP_VALUES}")
    return outcome


class Unlisted(gym.Wrapper):
    """A wrapper that stays out of `spec`, so that gym.make(env.spec) needs nothing of ours."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class ApiGuard(Unlisted):
    """Checks how many values `reset` and `step` return."""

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


class ObservationGuard(ApiGuard):
    """Checks observations too."""

    def check(self, method: str, observation: Any) -> None:
        if problem := misfit(self.observation_space, observation):
            raise ValueError(f"{BROKEN}{method}() returned {problem}; make the two agree")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        self.check("reset", observation)
        return observation, info or {}

    def step(self, action: Any) -> Any:
        outcome = five_values(self.env.step(action))
        self.check("step", outcome[0])
        return outcome


class Guard(ObservationGuard):
    """Checks rewards too, so it goes outside all wrappers, which may have mended them.

    It also hands the environment actions of its own dtype, and makes a reward of one number a float.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.action_type = self.action_space.dtype
        is_box = isinstance(self.observation_space, gym.spaces.Box)
        self.usual = (self.observation_space.shape, self.observation_space.dtype) if is_box else None

    def step(self, action: Any) -> Any:
        if isinstance(action, np.integer) and action.dtype != self.action_type:
            action = action.astype(self.action_type)
        outcome: Any = self.env.step(action)
        if type(outcome) is not tuple or len(outcome) != 5:
            five_values(outcome)
        observation, reward, terminated, truncated, info = outcome
        if type(observation) is not np.ndarray or (observation.shape, observation.dtype) != self.usual:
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


def innermost_of_gymnasium(env: gym.Env) -> gym.Wrapper | None:
    """The wrapper that gym.make has put right around the environment."""
    for layer in layers_of(env):
        if isinstance(layer, MADE_BY_GYMNASIUM) and not isinstance(layer.env, MADE_BY_GYMNASIUM):
            return layer
    return None


def with_api_guard(env: gym.Env) -> gym.Env:
    """It goes beneath the wrappers of gym.make, which would trip over the old API before it could be named."""
    if layer := innermost_of_gymnasium(env):
        layer.env = ApiGuard(layer.env)
    return env


def guarded(env: gym.Env) -> Guard:
    """With a guard outside, and one beneath each wrapper that would cut a fraction before that could see it."""
    for layer in layers_of(env):
        if isinstance(layer, CASTING):
            layer.env = ObservationGuard(layer.env)
    return Guard(env)
