"""`trial` for a vectorized simulator. It takes its few steps in the instance that will be trained on."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BadInput
from ..flags.definitions import Flags
from .arrays import each_part
from .guard import layers_of
from .images import refuse_wide_bounds
from .making import Environments
from .seeding import first_seed
from .simulated import Simulated, offered_masks
from .simulators import Instance
from .trial import Trial, mention_goals, refuse_cameras, refuse_normalizers, with_masks, with_own_size
from .views import Frames, Puppet


def vector_layers(envs: gym.vector.VectorEnv) -> list[Any]:
    """The wrappers, from the outside in, and last the vector itself."""
    layers = [envs]
    while isinstance(layers[-1], gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def harmless_actions(envs: Simulated, shown: Any) -> np.ndarray:
    space: Any = envs.single_action_space
    if isinstance(space, gym.spaces.Box):
        return (space.low / 2 + space.high / 2).astype(space.dtype)[None].repeat(envs.num_envs, 0)
    return space.start + (shown[:, -space.n :].argmax(1) if envs.is_masked else np.zeros(envs.num_envs, int))


def fitted_flags(environments: Environments, instance: Instance, args: Flags, chosen: Collection[str]) -> Flags:
    algorithm, space = environments.algorithm, instance.wrapped.single_observation_space
    refuse_normalizers(vector_layers(instance.wrapped) + vector_layers(instance.simulator.envs), not algorithm.images)
    if algorithm.images:
        args = replace(with_own_size(args, chosen, space), scale_images=args.scale_images is not False)
    else:
        continuous = environments.maker.continuous
        refuse_cameras(space, algorithm.relatives.get("pixels" if continuous else "images"), takes_parts=continuous)
    mention_goals(algorithm, space)
    offered = offered_masks(instance, *instance.wrapped.reset(seed=first_seed(args.seed, 1))) is not None
    return with_masks(args, offered, usable=algorithm.actions == "masked")


def try_simulator(environments: Environments, instance: Instance, args: Flags, chosen: Collection[str]) -> Trial:
    own = instance.wrapped.single_observation_space, instance.wrapped.single_action_space
    if problem := environments.maker.problem(Puppet(*own)):
        raise BadInput(problem)
    declines_masks = args.action_masks is False
    if not args.resume:
        args = fitted_flags(environments, instance, args, chosen)
    envs = Simulated(environments.maker, args, instance)
    shown, _ = envs.reset(seed=first_seed(args.seed, 1))
    shown, *_, info = envs.step(harmless_actions(envs, shown))
    if "action_mask" in info and not (args.resume or args.action_masks or declines_masks):
        problem = "the simulator offers action masks in step() but not in reset()"
        raise BadInput(f"{problem}; add them there, or pass --no-action-masks")
    if isinstance(envs.view, Frames) and args.scale_images and not args.resume:
        refuse_wide_bounds(layers_of(envs.view.envs[0]))
    observation = each_part(envs.single_observation_space, lambda _, rows: rows[0], shown)
    may_share = not instance.is_independent()
    return Trial(args, environments.spaces_of(envs), observation, instance.simulator.has_step_limit, may_share)
