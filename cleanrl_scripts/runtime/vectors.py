"""Observations as flat vectors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium as gym
import numpy as np

from .environments import is_large_image
from .interface import Flags, Script


class Vectors:
    kind = "vectors"
    libraries: tuple[str, ...] = ()

    def problem(self, env: Any) -> str | None:
        if is_large_image(env.observation_space):
            return f"the observations are images, {env.observation_space}"
        if not env.observation_space.is_np_flattenable:
            return f"cannot flatten the observations, {env.observation_space}; wrap them to have a fixed size"
        return None

    def making_envs(self, script: Script, args: Flags) -> AbstractContextManager:
        return nullcontext()

    def make_eval_env(self, script: Script, args: Flags) -> gym.Env:
        return script["make_env"](args, args.capture_video)

    def agent_space(self, space: Any) -> gym.Space:
        return gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),))

    def to_batch(self, space: Any, observation: Any) -> tuple[np.ndarray, bool]:
        return np.array(gym.spaces.flatten(space, observation), np.float32)[None], False
