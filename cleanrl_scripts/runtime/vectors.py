"""Observations as flat vectors."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from .actions import JointActions
from .environments import is_large_image, unflattenable
from .interface import Flags, Script


@dataclass
class VectorsFlags:
    normalize_observations: bool = False  # standardise features, with statistics that the model carries


class Vectors:
    kind = "vectors"
    libraries: tuple[str, ...] = ()

    def fit_flags(self, script: Script, args: Flags, given: Collection[str]) -> Flags:
        return args

    def adapt(self, env: Any) -> Any:
        return env

    def problem(self, env: Any) -> str | None:
        if is_large_image(env.observation_space):
            return f"the observations are images, {env.observation_space}"
        if reason := unflattenable(env.observation_space):
            return f"cannot flatten the observations, {reason}; give them a fixed size with --wrappers"
        return None

    def making_envs(self, script: Script, args: Flags) -> AbstractContextManager:
        return nullcontext()

    def make_eval_env(self, script: Script, args: Flags) -> gym.Env:
        env = script["make_env"](args, args.capture_video)
        return env.env if isinstance(env, JointActions) else env  # a policy gives the environment's own actions

    def check_playable(self, script: Script, args: Flags, env: Any) -> None:
        pass

    def agent_space(self, space: Any) -> gym.Space:
        return gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),))

    def to_batch(self, space: Any, observation: Any) -> tuple[np.ndarray, bool]:
        return np.array(gym.spaces.flatten(space, observation), np.float32)[None], False
