"""From an agent or a model file to `action = policy(observation)`."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .checkpoints import check_fit
from .errors import BadInput
from .interface import Arrays, Flags, Script
from .stored import read_model, spaces_of


def agent_spaces(script: Script, env: Any) -> tuple[Any, Any]:
    observation_space, action_space = spaces_of(env)
    return script.view.agent_space(observation_space), action_space


def make_agent(script: Script, args: Flags, env: Any) -> Any:
    try:
        return script["Agent"](args, *agent_spaces(script, env))
    except RuntimeError as error:
        if "Kernel size can't be greater" not in str(error) or not hasattr(args, "screen_size"):
            raise
        raise BadInput(f"--screen-size {args.screen_size} is too small for the convolutions") from error


def as_env_actions(script: Script, actions: np.ndarray, space: Any) -> np.ndarray:
    if "to_env_actions" in script.names:
        return script["to_env_actions"](actions, space)
    return (actions + space.start).astype(space.dtype) if isinstance(space, gym.spaces.Discrete) else actions


def policy_of(script: Script, agent: Any, env: Any) -> Callable:
    """The agent without its exploration. Only `env`'s spaces are read."""
    observation_space, action_space = spaces_of(env)
    act = partial(agent.act, deterministic=True) if "deterministic" in signature(agent.act).parameters else agent.act
    first: Any = (0, ...) if isinstance(action_space, gym.spaces.Box) else 0  # a Box's action is always an array

    def policy(observation: Any) -> Any:
        observations, batched = script.view.to_batch(observation_space, observation)
        actions = as_env_actions(script, act(observations), action_space)
        return actions if batched else actions[first]

    return policy


def policy_with(script: Script, args: Flags, weights: Arrays, env: Any) -> Callable:
    with script.framework.building():
        agent = make_agent(script, args, env)
    try:
        check_fit(script.framework.weights(agent), weights)
    except BadInput as error:
        raise BadInput(f"{error}; use the copy in the run's folder") from None
    script.framework.load_weights(agent, weights)
    return policy_of(script, agent, env)


def read_policy(script: Script, path: str | Path, env: Any) -> Callable:
    return policy_with(script, *read_model(script, path, env), env)
