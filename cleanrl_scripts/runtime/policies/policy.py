"""The object that `load_policy` returns, which is called as `action = policy(observation)`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from ..algorithm import Algorithm
from ..environments.actions import choices_of, from_joint, joint_space
from ..environments.arrays import converter_to, foreign_array_in, on_host
from ..environments.fit import misfit, misfit_of_values
from ..environments.making import Spaces
from ..environments.masks import joint_mask, offered_mask
from ..environments.spaces import leaves_of
from ..environments.vectors import History
from ..flags.definitions import Flags
from .normalize_observations import Normalizer
from .predict import Predictor


def batch_size_of(space: gym.Space, observation: Any) -> int | None:
    """None for a single observation. A batch has one more axis in front, in each of its parts."""
    keys, leaf = next(leaves_of(space))
    try:
        for key in keys:
            observation = observation[key]
    except (LookupError, TypeError):
        return None
    shape = np.shape(observation) if leaf.shape is not None else ()
    return shape[0] if shape and shape[1:] == leaf.shape else None


def finite(features: np.ndarray) -> np.ndarray:
    if not np.isfinite(features).all():
        raise ValueError("the policy was given a non-finite observation: it holds a NaN or an infinity")
    return features


def misfit_of_batch(space: Any, batch: Any, size: int) -> str | None:
    """For a Box, or a Dict of them."""
    if isinstance(space, gym.spaces.Box):
        if np.shape(batch) != (size, *space.shape):
            return f"a batch of shape {np.shape(batch)}, where {(size, *space.shape)} is expected"
        return misfit_of_values(space, batch) if np.size(batch) else None
    for key, part in space.items():
        if key not in batch:
            return f"observations without the part {key!r}"
        if problem := misfit_of_batch(part, batch[key], size):
            return f"{problem}, in its part {key!r}"
    return None


def as_stacks(space: Any, observation: Any, *batch: int) -> Any:
    """What a script that takes images is shown, as arrays of their declared types and shapes."""
    if isinstance(space, gym.spaces.Dict):
        return {key: as_stacks(part, observation[key], *batch) for key, part in space.items()}
    with np.errstate(over="ignore"):
        array = np.array(observation, space.dtype, order="C").reshape(*batch, *space.shape)
    return array if space.dtype == np.uint8 else finite(array)


class Policy:
    """It takes one observation or a batch, as the environment gives them, and answers in the environment's actions.

    With `as_trained`, both are instead those of the script's own vector environment.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        args: Flags,
        agent: Any,
        spaces: Spaces,
        normalizer: Normalizer | None,
        as_trained: gym.Space | None = None,
    ) -> None:
        self.algorithm, self.agent, self.normalizer = algorithm, agent, normalizer
        self.observation_space = as_trained or spaces.observations
        self.action_space = joint_space(spaces.actions) if as_trained else spaces.actions
        self.is_masked = bool(args.action_masks)
        self.adds_mask = self.is_masked and not as_trained
        self.history = History(1 if algorithm.images or as_trained else args.frame_stack)
        self.predictor = Predictor(algorithm, agent)

    def reset(self, mask: Any = None) -> None:
        """Forget the episode so far: in every environment, or in those of a batch where `mask` is true."""
        self.history.reset(mask)
        self.predictor.reset(mask)

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """A batch of torch's or JAX's is answered in kind, on its device, as a vectorized simulator needs."""
        as_given = converter_to(foreign_array_in(observation))
        observation, action_mask = on_host(observation), on_host(action_mask)
        size = batch_size_of(self.observation_space, observation)
        if size is None:
            return self.for_one(observation, action_mask)
        return as_given(self.for_batch(observation, action_mask, size))

    def for_batch(self, observation: Any, action_mask: Any, size: int) -> np.ndarray:
        masks = self.mask_for_each(action_mask, size)
        if not (self.algorithm.images or isinstance(self.observation_space, gym.spaces.Box)):
            return self.for_each(list(iterate(batch_space(self.observation_space, size), observation)), masks)
        flags = None if action_mask is None and not self.adds_mask else self.flags_for_each(masks, [None] * size)
        return self.actions_for(self.as_batch(observation, size), flags, size)

    def mask_for_each(self, masks: Any, size: int) -> list[Any]:
        """They come one for each observation, or as a tuple with a batch for each part of the action."""
        if masks is None:
            return [None] * size
        by_part = [(size, count) for count in choices_of(self.action_space) or []]
        if isinstance(masks, tuple) and [getattr(part, "shape", None) for part in masks] == by_part:
            return list(zip(*masks, strict=True))
        if len(masks) != size:
            raise ValueError(f"a batch of {size} observations needs {size} action masks, not {len(masks)}")
        return list(masks)

    def for_one(self, observation: Any, action_mask: Any = None) -> Any:
        actions = self.for_each([observation], [action_mask])
        return actions[0, ...] if isinstance(self.action_space, gym.spaces.Box) else actions[0]  # a Box's is an array

    def for_each(self, observations: list[Any], masks: list[Any]) -> np.ndarray:
        rows = [self.as_array(observation) for observation in observations]
        if isinstance(rows[0], dict):
            inputs: Any = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        else:
            inputs = np.stack(rows)
        return self.actions_for(inputs, self.flags_for_each(masks, observations), len(rows))

    def actions_for(self, inputs: Any, flags: Any, size: int) -> np.ndarray:
        inputs = self.history.after(inputs)
        if self.adds_mask:
            inputs = np.concatenate([inputs, np.array(flags)], 1, dtype=np.float32)
        if self.normalizer:
            inputs = self.normalizer(inputs)
        actions = self.predictor(inputs, size)
        if self.algorithm.to_env_actions:
            return self.algorithm.to_env_actions(actions, self.action_space)
        return actions if self.algorithm.actions == "continuous" else from_joint(actions, self.action_space)

    def as_array(self, observation: Any) -> Any:
        space = self.observation_space
        if problem := misfit(space, observation):
            raise ValueError(f"the policy was given {problem}")
        if self.algorithm.images:
            return as_stacks(space, observation)
        with np.errstate(over="ignore"):
            return finite(np.asarray(gym.spaces.flatten(space, observation), np.float32))

    def as_batch(self, observations: Any, size: int) -> Any:
        """`as_array` for all rows at once: a simulator may show thousands."""
        space = self.observation_space
        if problem := misfit_of_batch(space, observations, size):
            raise ValueError(f"the policy was given {problem}")
        if self.algorithm.images:
            return as_stacks(space, observations, size)
        with np.errstate(over="ignore"):
            return finite(np.array(np.asarray(observations, space.dtype), np.float32, order="C").reshape(size, -1))

    def flags_for_each(self, masks: list[Any], observations: list[Any]) -> list[np.ndarray | None]:
        return [self.flags_for(mask, observation) for mask, observation in zip(masks, observations, strict=True)]

    def flags_for(self, mask: Any, observation: Any) -> np.ndarray | None:
        if not self.is_masked and mask is not None:
            raise ValueError("this policy was trained without --action-masks, so it takes no action_mask")
        if not self.adds_mask:
            return None
        mask = offered_mask(None, observation, {}) if mask is None else mask
        if mask is None:
            advice = "call it as policy(observation, action_mask=mask)"
            raise ValueError(f"this policy was trained with --action-masks; {advice}")
        flags = joint_mask(mask, self.action_space)
        if not flags.any():
            raise ValueError("the action mask is all zeros")
        return flags
