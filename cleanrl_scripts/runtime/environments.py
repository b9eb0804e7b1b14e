"""Making one environment, and refusing one that the algorithm cannot use."""

import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from operator import attrgetter
from typing import Any

import gymnasium as gym
import numpy as np

from .actions import JOINT_LIMIT, JointActions, MaskInInfo, choices_of
from .errors import BadInput, explaining
from .guard import Guard, with_api_guard
from .interface import Flags, View


def is_image(space: Any) -> bool:
    return is_grid(space) and space.dtype == np.uint8


def is_grid(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) in (2, 3)


def unflattenable(space: Any) -> str:
    """Why Gymnasium cannot flatten a space, or nothing if it can."""
    if isinstance(space, gym.spaces.Dict):
        return ", ".join(
            f"the key {key!r} is {type(part).__name__}" for key, part in space.items() if unflattenable(part)
        )
    try:
        return "" if space.is_np_flattenable else str(space)
    except NotImplementedError:  # a package's own kind of space
        return type(space).__name__


def load_wrapper(name: str) -> Callable:
    module, colon, attribute = name.partition(":")
    if not (colon and all(part.isidentifier() for part in f"{module}.{attribute}".split("."))):
        raise BadInput(f"--wrappers takes names as MODULE:NAME, not {name!r}")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise BadInput(f"--wrappers {name}: {error}") from error
    with explaining(f"--wrappers {name} does not exist"):
        return attrgetter(attribute)(found)


def wrapped(env: gym.Env, names: Sequence[str]) -> gym.Env:
    for name in names:
        if not isinstance(env := load_wrapper(name)(env), gym.Env):
            raise BadInput(f"--wrappers {name} returned {type(env).__name__}, and not an environment")
    return env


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
        if (":" in args.env_id or args.wrappers) and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        env = self.make(args)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = self.make(with_settings(args, render_mode="rgb_array"))
        env = self.view.adapt(Guard(wrapped(with_api_guard(env), args.wrappers)))
        if problem := self.view.problem(env) or self.action_problem(env.action_space):
            env.close()
            raise BadInput(problem + self.advice(env))
        if getattr(args, "action_masks", False):  # the algorithm sizes the mask by the actions, so they are joined here
            env = JointActions(MaskInInfo(env)) if choices_of(env.action_space) else MaskInInfo(env)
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
                advice += f"; for Atari use {self.scripts['images', 'Discrete']}, with an id such as Breakout-v5"
            raise BadInput(f"cannot make {args.env_id}; {advice} ({type(error).__name__}: {error})") from error

    def action_problem(self, space: Any) -> str | None:
        if self.actions is gym.spaces.Discrete and (choices := choices_of(space)):
            too_many = f"{space} makes {math.prod(choices):,} joint actions, and the limit is {JOINT_LIMIT:,}"
            return too_many if math.prod(choices) > JOINT_LIMIT else None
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
        choices = choices_of(actions) or []
        taken = "Discrete" if choices else type(actions).__name__
        if (kind, taken) == (self.view.kind, self.actions.__name__) or unflattenable(observations):
            return ""
        if isinstance(actions, gym.spaces.Box) and not (actions.is_bounded() and np.dtype(actions.dtype).kind == "f"):
            return ""
        script = self.scripts.get((kind, taken)) if math.prod(choices) <= JOINT_LIMIT else None
        return f"; use {script}" if script else f"; no script takes {kind} with such {type(actions).__name__} actions"
