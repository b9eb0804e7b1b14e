"""A few steps before a run has a folder. They settle the flags that depend on the environment, and show its faults."""

import json
import math
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from ..algorithm import Algorithm
from ..errors import BadInput, say, warn
from ..flags.definitions import Flags
from .actions import choices_of, from_joint
from .arrays import on_host
from .guard import layers_of
from .images import NATURE_SIDE, refuse_wide_bounds, size_of
from .making import Environments, Spaces, has_step_limit, may_share_a_simulator
from .masks import IGNORING, joint_mask, offered_mask
from .seeding import first_seed, seed_globals
from .spaces import images_in, is_camera, is_film, leaves_of, parts_of, path_of


@dataclass(frozen=True)
class Trial:
    args: Flags  # with those that the environment decides
    spaces: Spaces
    observation: Any  # one that it has shown
    has_step_limit: bool
    may_share: bool  # a simulator between its instances


def harmless_action(env: gym.Env, observation: Any, info: dict[str, Any], masked: bool) -> Any:
    space = env.action_space
    if masked:
        return from_joint(joint_mask(offered_mask(env, observation, info), space).argmax(), space)
    if isinstance(space, gym.spaces.Box):
        return (space.low / 2 + space.high / 2).astype(space.dtype)
    return from_joint(np.int64(0), space) if choices_of(space) or hasattr(space, "start") else space.sample()


def with_own_size(args: Flags, chosen: Collection[str], space: gym.Space) -> Flags:
    """A small grid keeps its channels, and its size if a convolution fits it. Of several, the largest decides."""
    size = max(map(size_of, images_in(space).values()), key=math.prod)
    if "screen_size" in chosen or min(size) >= NATURE_SIDE:
        return args
    grayscale = args.grayscale and "grayscale" in chosen
    return replace(args, screen_size=size if min(size) >= 3 else args.screen_size, grayscale=grayscale)


def mention_goals(algorithm: Algorithm, observation_space: gym.Space) -> None:
    keys = dict(parts_of(observation_space)).keys()
    if "goals" in algorithm.relatives and {"achieved_goal", "desired_goal"} <= keys:
        say(f"the observations hold a goal; if its reward is sparse, use {algorithm.relatives['goals']}")


def refuse_cameras(space: gym.Space, relative: str | None, takes_parts: bool = False) -> None:
    """`relative` is the script to advise. Unless it `takes_parts`, a wrapper has to pick the camera for it."""
    for keys, part in leaves_of(space):
        if not (is_camera(part) or is_film(part)):
            continue
        place = f"the key {path_of(keys)} of the observations" if keys else "the observation"
        ways = ["flatten it on purpose with --wrappers gymnasium.wrappers:FlattenObservation"]
        if keys:
            ways.insert(0, "leave it out with a wrapper")
        if relative and is_camera(part):
            needs_wrapper = keys and not takes_parts
            ways.insert(0, f"use {relative}{' with a wrapper that picks the camera' if needs_wrapper else ''}")
        raise BadInput(f"{place} is an image, {part}, which a flat network learns badly; {', or '.join(ways)}")


def refuse_normalizers(layers: list[Any], flat: bool) -> None:
    """Statistics that are frozen are the same for whoever makes the environment, so those pass."""
    if any("obs_rms" in vars(layer) and getattr(layer, "update_running_mean", True) for layer in layers):
        advice = "use --normalize-observations instead" if flat else "images are scaled by their bounds, so drop it"
        raise BadInput(f"a wrapper normalises observations with statistics that the model would lack; {advice}")


def refuse_lost_masks(layers: list[Any]) -> None:
    """For an environment that offers no mask."""
    if any("action_mask" in dict(parts_of(getattr(layer, "observation_space", None))) for layer in layers):
        problem = "a wrapper hides the action_mask key of the observations"
        raise BadInput(f"""{problem}; have it copy the mask to info["action_mask"], or {IGNORING}""")


def with_masks(args: Flags, offered: bool, usable: bool) -> Flags:
    masked = offered if args.action_masks is None else args.action_masks
    if masked and not usable:
        problem = "the environment offers an action mask" if offered else "--action-masks is given"
        raise BadInput(f"{problem}, and this script cannot keep to one; {IGNORING}")
    return replace(args, action_masks=masked)


def shares_a_simulator(args: Flags, env: gym.Env, other: gym.Env) -> bool:
    """Whether stepping `other` changes what `env` does. An environment that does not repeat itself cannot tell."""
    seed, masked = first_seed(args.seed, 1), bool(args.action_masks)

    def first_step(disturbed: bool) -> Any:
        seed_globals(seed)
        action = harmless_action(env, *env.reset(seed=seed), masked)
        if disturbed:
            other.step(harmless_action(other, *other.reset(seed=seed), masked))
        seed_globals(seed)
        return deepcopy(on_host(env.step(action)[:4]))

    alone = first_step(False)
    # It must hold many times, in no regular order, lest episodes that differ by chance or by turns be taken for it.
    turns = [number.bit_count() % 2 == 0 for number in range(20)]
    return all(data_equivalence(alone, first_step(disturbed), exact=True) != disturbed for disturbed in turns)


def try_env(environments: Environments, args: Flags, chosen: Collection[str], film: Callable) -> Trial:
    """A resumed run stays as it was made, so only a new one has its flags fitted and its observations judged."""
    algorithm, maker, is_new = environments.algorithm, environments.maker, not args.resume
    declines_masks = args.action_masks is False
    with ExitStack() as stack:
        if environments.atari_game(args):
            if args.auto_fire and "use_fire_reset" in json.loads(args.env_kwargs):
                warn(
                    "FIRE is pressed at each life's start whatever use_fire_reset says; --no-auto-fire leaves it to ALE"
                )
            args = with_masks(replace(args, scale_images=False), offered=False, usable=False)
            env = stack.enter_context(closing(environments.for_evaluation(args)))
        else:
            env = stack.enter_context(closing(maker.checked(args, args.capture_video)))
            if is_new:
                refuse_normalizers(layers_of(env), flat=not algorithm.images)
                if algorithm.images:
                    args = with_own_size(args, chosen, env.observation_space)
                    args = replace(args, scale_images=args.scale_images is not False)
                else:
                    relative = algorithm.relatives.get("pixels" if maker.continuous else "images")
                    refuse_cameras(env.observation_space, relative, takes_parts=maker.continuous)
                mention_goals(algorithm, env.observation_space)
            offered = offered_mask(env, *env.reset(seed=first_seed(args.seed, 1))) is not None
            if is_new and not offered and args.action_masks is not False:
                refuse_lost_masks(layers_of(env))
            args = with_masks(args, offered, usable=algorithm.actions == "masked") if is_new else args
            env = maker.for_playing(args, env)
        if args.capture_video:
            film(env)
        observation, info = env.reset(seed=first_seed(args.seed, 1))
        observation, *_, info = env.step(harmless_action(env, observation, info, bool(args.action_masks)))
        observation = deepcopy(observation)
        is_late = not args.action_masks and offered_mask(env, observation, info) is not None
        if is_new and is_late and not declines_masks:
            problem = "the environment offers an action mask in step() but not in reset()"
            raise BadInput(f"{problem}; add it there, or pass --no-action-masks")
        if is_new and algorithm.images and args.scale_images:
            refuse_wide_bounds(layers_of(env))
        may_share = may_share_a_simulator(env)
        if is_new and may_share and args.num_envs > 1 and not args.async_envs:
            second = stack.enter_context(closing(maker.for_evaluation(args)))
            if shares_a_simulator(args, second, env):
                problem = f"instances of {args.env_id} share one simulator, so they would spoil each other's episodes"
                raise BadInput(f"{problem}; pass --async-envs, which gives each a process, or --num-envs 1")
        return Trial(args, environments.spaces_of(env), observation, has_step_limit(env), may_share)
