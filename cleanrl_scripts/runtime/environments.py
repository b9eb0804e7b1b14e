"""Making one environment, and refusing one that the algorithm cannot use."""

import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import gymnasium as gym
import numpy as np

from .errors import BadInput
from .interface import Flags, View


def is_image(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)


def is_large_image(space: Any) -> bool:
    return is_image(space) and sorted(space.shape)[-2] >= 32


def is_atari_id(env_id: str) -> bool:
    """Whether ALE has such a game. Its package is searched and not imported, which would take a flat script time."""
    match = re.fullmatch(r"(?:ale_py:)?(ALE/)?([A-Za-z0-9]+?)(NoFrameskip|Deterministic)?-v[045]", env_id)
    if match is None or match[1] or match[3]:
        return match is not None
    spec = importlib.util.find_spec("ale_py")
    roms = os.listdir(os.path.join(os.path.dirname(spec.origin), "roms")) if spec and spec.origin else []
    return f"{match[2].lower()}.bin" in [rom.replace("_", "") for rom in roms]


def actions_taken_by(agent: type) -> Any:
    """The class of action space that the agent's annotation names; any space if it names none."""
    kind = list(signature(agent, eval_str=True).parameters.values())[2].annotation
    return kind if isinstance(kind, type) and issubclass(kind, gym.Space) else gym.Space


def with_settings(args: Flags, **settings: Any) -> Flags:
    return replace(args, env_kwargs=json.dumps(json.loads(args.env_kwargs) | settings))


@dataclass
class EnvMaker:
    """The algorithm's `make_env`, checked. It is small, since every worker of --async-envs is sent a copy."""

    make_plain: Callable[[Flags], gym.Env]
    view: View
    actions: Any  # the class of action space that the agent takes
    scripts: Mapping[tuple[str, str], str]  # which script to advise for a kind of observation and of action

    def __call__(self, args: Flags, render: bool = False) -> gym.Env:
        if ":" in args.env_id and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        env = self.make(args)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = self.make(with_settings(args, render_mode="rgb_array"))
        if problem := self.view.problem(env) or self.action_problem(env.action_space):
            env.close()
            raise BadInput(problem + self.advice(env))
        return env

    def make(self, args: Flags) -> gym.Env:
        """A wrong id, a missing package or an unknown argument is bad input. Any other error keeps its traceback."""
        try:
            return self.make_plain(args)
        except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
            module, settings = args.env_id.rpartition(":")[0], json.loads(args.env_kwargs)
            missing = getattr(error.__cause__ or error, "name", None)
            if isinstance(error, TypeError):
                if not any(f"keyword argument '{name}'" in str(error) for name in settings):
                    raise
                advice = "check --env-kwargs"
            elif isinstance(error, ModuleNotFoundError) and not f"{module}.".startswith(f"{missing}."):
                raise
            else:
                advice = "check --env-id"
            if self.view.kind != "images" and is_atari_id(args.env_id):
                advice += f"; for Atari use {self.scripts['images', 'Discrete']}"
            raise BadInput(f"cannot make {args.env_id}; {advice} ({type(error).__name__}: {error})") from error

    def action_problem(self, space: Any) -> str | None:
        if not isinstance(space, self.actions):
            return f"this script needs {self.actions.__name__} actions, not {space}"
        if self.actions is gym.spaces.Box and space.dtype.kind != "f":
            return f"this script needs Box actions of floats, not {space}"
        if self.actions is gym.spaces.Box and not space.is_bounded():
            return f"this script needs finite action bounds, not {space}; use finite bounds in the environment"
        return None

    def advice(self, env: gym.Env) -> str:
        """Another script, but only one that would take this environment."""
        observations, actions = env.observation_space, env.action_space
        kind = "images" if is_large_image(observations) else "vectors"
        if (kind, type(actions)) == (self.view.kind, self.actions) or not observations.is_np_flattenable:
            return ""
        if isinstance(actions, gym.spaces.Box) and not (actions.is_bounded() and np.dtype(actions.dtype).kind == "f"):
            return ""
        script = self.scripts.get((kind, type(actions).__name__))
        return f"; use {script}" if script else f"; no script takes {kind} with {type(actions).__name__} actions"
