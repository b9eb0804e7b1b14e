"""Observations as flat vectors: the latest few of them, and then the mask."""

from typing import Any

import gymnasium as gym
import numpy as np

from .spaces import is_large_image, unflattenable


def vector_problem(space: gym.Space) -> str | None:
    if is_large_image(space):
        return f"the observations are images, {space}"
    if reason := unflattenable(space):
        return f"cannot flatten the observations, {reason}; give them a fixed size with --wrappers"
    return None


def vector_space(space: gym.Space, stack: int, mask_size: int) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space) * stack + mask_size,))


class EpisodeRows:
    """A row for each environment, which holds until its episode ends."""

    def __init__(self) -> None:
        self.rows: np.ndarray | None = None
        self.fresh: Any = False  # for each environment, whether its next row begins an episode

    def reset(self, mask: Any = None) -> None:
        if mask is None or self.rows is None:
            self.rows, self.fresh = None, False
        elif np.shape(mask) not in [(), (len(self.rows),)]:
            raise ValueError(f"reset() needs a flag for each of {len(self.rows)} environments, not {np.shape(mask)}")
        else:
            self.fresh = self.fresh | np.asarray(mask, bool)

    def going_on(self, count: int) -> np.ndarray:
        """For each of `count` environments, whether its row still holds."""
        if self.rows is not None and len(self.rows) != count:
            raise ValueError(f"the policy remembers {len(self.rows)} environments; call policy.reset() first")
        return ~np.broadcast_to(self.fresh, count)


class History(EpisodeRows):
    """The latest `stack` rows of features of each environment, oldest first. An episode's first row fills it."""

    def __init__(self, stack: int) -> None:
        super().__init__()  # the rows are (environments, stack, features)
        self.stack = stack

    def after(self, features: np.ndarray) -> np.ndarray:
        """(environments, features) in, and (environments, stack * features) out."""
        if self.stack == 1:
            return features
        filled = features[:, None].repeat(self.stack, 1)
        if self.rows is not None:
            going_on = self.going_on(len(features))
            filled[going_on, :-1] = self.rows[going_on, 1:]
        self.rows, self.fresh = filled, False
        return filled.reshape(len(features), -1).copy()


class Features(gym.Wrapper):
    """For training under --frame-stack or --action-masks. The mask is in the observation, so the buffer keeps it."""

    def __init__(self, env: gym.Env, stack: int, masked: bool) -> None:
        super().__init__(env)
        self.own_space, self.history, self.masked = env.observation_space, History(stack), masked
        self.observation_space = vector_space(self.own_space, stack, masked * gym.spaces.flatdim(env.action_space))

    def features(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        features = self.history.after(np.asarray(gym.spaces.flatten(self.own_space, observation))[None])[0]
        return np.concatenate([features, info["action_mask"]] if self.masked else [features], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self.history.reset()
        return self.features(observation, info), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.features(observation, info), reward, terminated, truncated, info
