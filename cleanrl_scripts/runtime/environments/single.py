"""Making one environment, and refusing one that the algorithm cannot use."""

import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from ..errors import BadInput
from ..flags.config import with_settings
from ..flags.definitions import Flags
from .actions import JOINT_LIMIT, JointActions, choices_of
from .atari import is_atari_id, is_single_game
from .guard import guarded, layers_of, with_api_guard
from .images import ShowObservations, ToBytes, image_problem, parts_problem
from .masks import MaskInInfo
from .scores import OwnReturn, with_tally
from .seeding import seed_torch
from .spaces import has_camera, is_bounded, is_camera, unflattenable
from .vectors import Features, vector_problem
from .wrappers import wrapped

# The key of the declaration's "relatives", by whether there are images and whether actions are continuous.
RELATIVES = {(False, False): "discrete", (False, True): "continuous", (True, False): "images", (True, True): "pixels"}


@dataclass(frozen=True)
class OwnSpaces:
    """What a training environment was before it was adapted to the algorithm."""

    observations: gym.Space
    actions: gym.Space
    scaled_bytes: bool  # its images were uint8, and are scaled


def action_problem(space: Any, continuous: bool) -> str | None:
    if not continuous:
        count = math.prod(choices_of(space) or [])
        if count > JOINT_LIMIT:
            return f"{space} makes {count:,} joint actions, and the limit is {JOINT_LIMIT:,}"
        is_taken = choices_of(space) or isinstance(space, gym.spaces.Discrete)
        return None if is_taken else f"this script needs Discrete actions, not {space}"
    if not isinstance(space, gym.spaces.Box):
        return f"this script needs Box actions, not {space}"
    if space.low.dtype.kind != "f":
        return f"this script needs Box actions of floats, not {space}"
    if not is_bounded(space):
        return f"this script needs finite action bounds, not {space}; use finite bounds in the environment"
    return None


@dataclass(frozen=True)
class EnvMaker:
    """The script's plain environment, checked and adapted. It is small, since each worker is sent a copy."""

    make_plain: Callable[[Flags], gym.Env]
    stack: Callable[[Flags, gym.Env], gym.Env] | None  # a script that takes images has one
    continuous: bool
    relatives: Mapping[str, str]
    takes_parts: bool = False  # `stack` takes a Dict or a Tuple with images in it

    def checked(self, args: Flags, render: bool = False) -> gym.Env:
        """With its wrappers, held to its spaces, and with images as bytes."""
        if (":" in args.env_id or args.wrappers) and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        if args.env_id.startswith("ALE/"):
            importlib.import_module("ale_py")  # which registers them
        had_torch = "torch" in sys.modules
        env = self.plain(args)
        if not had_torch and "torch" in sys.modules:  # so this instance has drawn from a generator that had no seed
            env.close()
            seed_torch(args.seed)
            env = self.plain(args)
        renders = render and "rgb_array" in env.metadata.get("render_modes", ())
        if renders:
            env.close()
            env = self.plain(with_settings(args, render_mode="rgb_array"))
        env, tally = with_api_guard(env), None
        if not args.score_wrapped_rewards:
            env, tally = with_tally(env, bool(args.wrappers))
        env = guarded(wrapped(env, args.wrappers))
        env = OwnReturn(env, tally) if tally else env
        if problem := self.problem(env):
            env.close()
            raise BadInput(problem)
        if self.stack:
            env = self.as_bytes(args, env)
            env = ShowObservations(env) if render and not renders else env
        return env

    def as_bytes(self, args: Flags, env: gym.Env) -> gym.Env:
        """What the script's `stack` takes."""
        return ToBytes(env, strict=args.scale_images is not False)

    def for_playing(self, args: Flags, env: gym.Env) -> gym.Env:
        """A checked environment as a policy takes it: the policy joins actions and stacks vectors itself."""
        if self.stack:
            return self.stack(args, env)
        return MaskInInfo(env) if args.action_masks else env

    def for_evaluation(self, args: Flags, render: bool = False) -> gym.Env:
        return self.for_playing(args, self.checked(args, render))

    def for_training(self, args: Flags) -> gym.Env:
        """What the script's `join_envs` gets as `make_one`."""
        env: Any = self.checked(args)
        converter = converter_in(env)
        scaled_bytes = bool(converter and converter.scales_bytes())
        own_spaces = OwnSpaces(env.observation_space, env.action_space, scaled_bytes)
        env = MaskInInfo(env, needs_final=not args.allow_missing_final_obs) if args.action_masks else env
        env = JointActions(env) if choices_of(env.action_space) else env
        if not self.stack and (args.action_masks or args.frame_stack > 1):
            env = Features(env, args.frame_stack, bool(args.action_masks))
        env.own_spaces = own_spaces
        return env

    def plain(self, args: Flags) -> gym.Env:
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
            if not self.stack and "images" in self.relatives and is_atari_id(args.env_id):
                advice += f"; for Atari use {self.relatives['images']}, with an id such as Breakout-v5"
            raise BadInput(f"cannot make {args.env_id}; {advice} ({type(error).__name__}: {error})") from error

    def problem(self, env: gym.Env) -> str | None:
        if self.stack and is_single_game(env):
            name = env.unwrapped.spec.id if env.unwrapped.spec else "this game"
            return f"{name} is not supported; use Game-v5, GameNoFrameskip-v4 or ALE/Game-v5"
        judge = parts_problem if self.takes_parts else image_problem if self.stack else vector_problem
        problem = judge(env.observation_space)
        problem = problem or action_problem(env.action_space, self.continuous)
        return problem and problem + self.advice(env)

    def advice(self, env: gym.Env) -> str:
        """A way on. Another script is named only if it would take this environment."""
        observations, actions = env.observation_space, env.action_space
        continuous = isinstance(actions, gym.spaces.Box)
        images = has_camera(observations) if continuous or self.takes_parts else is_camera(observations)
        if self.continuous and any(isinstance(layer, gym.wrappers.ClipAction) for layer in layers_of(env)):
            return "; drop ClipAction, which declares infinite bounds: this script keeps within the environment's"
        is_own_kind = (images, continuous) == (bool(self.stack), self.continuous)
        if is_own_kind or unflattenable(observations) or (continuous and action_problem(actions, True)):
            return ""
        if action_problem(actions, continuous):
            return f"; no script takes {'images' if images else 'vectors'} with such {type(actions).__name__} actions"
        kind = RELATIVES[images, continuous]
        if kind not in self.relatives:
            return ""
        needs_wrapper = kind == "images" and not is_camera(observations)
        return f"; use {self.relatives[kind]}{' with a wrapper that picks the camera' if needs_wrapper else ''}"


def converter_in(env: gym.Env) -> ToBytes | None:
    return next((layer for layer in layers_of(env) if isinstance(layer, ToBytes)), None)
