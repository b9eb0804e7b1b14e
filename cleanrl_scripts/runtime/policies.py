"""From an agent or a model file to `action = policy(observation)`."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .actions import from_joint, joint_mask, joint_space, offered_mask
from .checkpoints import check_fit
from .environments import actions_taken_by
from .errors import BadInput
from .interface import Arrays, Flags, Script
from .normalizing import Normalizer, split_model
from .stored import read_model, spaces_of


def agent_spaces(script: Script, args: Flags, env: Any) -> tuple[Any, Any]:
    observations, actions = spaces_of(env)
    observations = script.view.agent_space(observations)
    actions = joint_space(actions) if actions_taken_by(script["Agent"]) is gym.spaces.Discrete else actions
    if getattr(args, "action_masks", False):
        observations = gym.spaces.Box(-np.inf, np.inf, (observations.shape[0] + int(actions.n),))
    return observations, actions


def make_agent(script: Script, args: Flags, env: Any) -> Any:
    try:
        return script["Agent"](args, *agent_spaces(script, args, env))
    except RuntimeError as error:
        if "Kernel size can't be greater" not in str(error) or not hasattr(args, "screen_size"):
            raise
        raise BadInput(f"--screen-size {args.screen_size} is too small for the convolutions") from error


def action_converter(script: Script) -> Callable:
    """From a batch of the agent's actions, and the environment's space, to the environment's actions."""
    numbered = actions_taken_by(script["Agent"]) is gym.spaces.Discrete
    return script.names.get("to_env_actions", from_joint if numbered else lambda actions, space: actions)


def with_mask(observations: np.ndarray, mask: Any, space: Any) -> np.ndarray:
    if mask is None:
        raise ValueError(
            "this policy was trained with --action-masks; call it as policy(observation, action_mask=mask)"
        )
    if not (flags := joint_mask(mask, space)).any():
        raise ValueError("the action mask is all zeros")
    return np.concatenate([observations, flags[None]], 1, dtype=np.float32)


def policy_of(script: Script, args: Flags, agent: Any, env: Any, normalizer: Normalizer | None) -> Callable:
    """The agent without its exploration. Only `env`'s spaces are read."""
    observation_space, action_space = spaces_of(env)
    act = partial(agent.act, deterministic=True) if "deterministic" in signature(agent.act).parameters else agent.act
    first: Any = (0, ...) if isinstance(action_space, gym.spaces.Box) else 0  # a Box's action is always an array
    convert = action_converter(script)

    def policy(observation: Any, action_mask: Any = None) -> Any:
        observations, batched = script.view.to_batch(observation_space, observation)
        if getattr(args, "action_masks", False):
            mask = offered_mask(None, observation, {}) if action_mask is None else action_mask
            observations = with_mask(observations, mask, action_space)
        elif action_mask is not None:
            raise ValueError("this policy was trained without --action-masks, so it takes no action_mask")
        actions = convert(act(normalizer(observations) if normalizer else observations), action_space)
        return actions if batched else actions[first]

    return policy


def policy_with(script: Script, args: Flags, arrays: Arrays, env: Any) -> Callable:
    weights, normalizer = split_model(arrays)
    with script.framework.building():
        agent = make_agent(script, args, env)
    try:
        check_fit(script.framework.weights(agent), weights)
    except BadInput as error:
        raise BadInput(f"{error}; use the copy in the run's folder") from None
    script.framework.load_weights(agent, weights)
    return policy_of(script, args, agent, env, normalizer)


def read_policy(script: Script, path: str | Path, env: Any) -> Callable:
    args, arrays = read_model(script, path, env)
    script.view.check_playable(script, args, env)
    return policy_with(script, args, arrays, env)
