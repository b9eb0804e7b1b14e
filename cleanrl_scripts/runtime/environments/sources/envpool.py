"""--vectorize envpool."""

import json
import warnings
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from ...errors import BadInput, explaining
from ...flags.definitions import Flags
from ..adapters.frame_stack import FrameStack
from ..checks.vector_api import CheckedVectorEnv
from ..spaces import Spaces
from .episode_statistics import EpisodeStatistics
from .source import Source

OUR_SETTINGS = {"num_envs", "batch_size", "seed", "env_seed", "max_num_players"}
OUR_ATARI_SETTINGS = {"stack_num", "img_height", "img_width", "gray_scale", "episodic_life", "reward_clip"}


def settings_of(args: Flags, taken: set[str]) -> dict[str, Any]:
    settings = json.loads(args.env_kwargs)
    if given := sorted(taken & settings.keys()):
        raise BadInput(f"--env-kwargs cannot set EnvPool's {', '.join(given)}, which the script's flags decide")
    return settings


class EnvPool(gym.vector.VectorEnv):
    """EnvPool takes a seed only when it is made, so a reset makes it. Thousands of environments take seconds."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, env_id: str, num_envs: int, settings: dict[str, Any]) -> None:
        with explaining("--vectorize envpool needs `pip install envpool`"):
            import envpool
        if env_id not in envpool.list_all_envs():
            raise BadInput(f"EnvPool has no {env_id}; envpool.list_all_envs() has its ids")
        self.make = lambda count, seed: envpool.make(env_id, "gymnasium", num_envs=count, seed=seed, **settings)
        with explaining(f"EnvPool cannot make {env_id}; check --env-kwargs"):
            self.pool, self.num_envs = self.made(1, 0), num_envs  # one is enough to tell the spaces
        if self.pool.config["max_num_players"] > 1:
            raise BadInput(f"{env_id} is a game of several players, and these scripts train one agent")
        self.max_episode_steps = self.pool.config["max_episode_steps"] % (2**31 - 1)  # which stands for no limit
        self.single_observation_space, actions = self.pool.observation_space, self.pool.action_space
        if isinstance(actions, gym.spaces.Box):  # as in Gymnasium's environment, so that a model plays in both
            actions = gym.spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        self.single_action_space = actions

    def made(self, count: int, seed: int) -> Any:
        pool = self.make(count, seed)
        with warnings.catch_warnings(action="ignore"):  # of the precision of its own bounds
            _ = pool.observation_space, pool.action_space
        return pool

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None or len(self.pool) != self.num_envs:
            self.close_extras()
            self.pool = self.made(self.num_envs, seed or 0)
        return self.pool.reset()

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()
        self.pool = None  # which ends its threads


def fire_action(game: str, settings: dict[str, Any]) -> np.ndarray:
    """Its number, or none in a game without FIRE."""
    from ale_py.env import AtariEnv

    with closing(AtariEnv(game, full_action_space=bool(settings.get("full_action_space")))) as env:
        return np.flatnonzero([meaning == "FIRE" for meaning in env.get_action_meanings()])


class AtariEnvPool(Source):
    """EnvPool's Atari as a script expects ALE's: stacks padded with zeros, --auto-fire, and info["lives"]."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "atari": True}  # noqa: RUF012

    def __init__(self, args: Flags, game: str) -> None:
        settings = {
            "repeat_action_probability": 0.25 if "ALE/" in args.env_id else 0.0,
            "use_fire_reset": not args.auto_fire,
            "stack_num": 1,
            "img_height": args.screen_size[0],
            "img_width": args.screen_size[1],
            "gray_scale": args.grayscale,
        } | settings_of(args, OUR_SETTINGS | OUR_ATARI_SETTINGS)
        pool = EnvPool("".join(map(str.capitalize, game.split("_"))) + "-v5", args.num_envs, settings)
        self.env, self.num_envs = CheckedVectorEnv(pool, args.num_envs), args.num_envs
        self.fire = fire_action(game, settings) if args.auto_fire else np.zeros(0, int)
        self.statistics = EpisodeStatistics(args.num_envs, resets_late=True)
        self.stack, self.is_grey = FrameStack(args.frame_stack, pads_with_zeros=True), args.grayscale
        shape = (args.frame_stack, *args.screen_size, *[3] * (not args.grayscale))
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.single_action_space, self.action_space = self.env.single_action_space, self.env.action_space
        self.observation_space = batch_space(self.single_observation_space, args.num_envs)
        self.own_spaces = Spaces(self.single_observation_space, self.single_action_space)

    def frames(self, screens: np.ndarray) -> np.ndarray:
        return screens[:, 0] if self.is_grey else screens.transpose(0, 2, 3, 1)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        screens, info = self.env.reset(seed=seed, options=options)
        self.statistics.reset()
        self.lives, self.waiting = info["lives"], self.statistics.began
        return self.stack.restart(self.statistics.began, self.frames(screens)), {"lives": self.lives}

    def step(self, actions: Any) -> Any:
        if self.fire.size:
            actions = np.where(self.waiting, self.fire, actions)
        screens, rewards, terminated, truncated, info = self.env.step(actions)
        self.lives, self.waiting = info["lives"], self.env.idle | (info["lives"] < self.lives)
        self.stack.reset(self.env.idle)
        info = {"lives": self.lives, "played_action": actions}
        return self.statistics.record(self.stack.push(self.frames(screens)), rewards, terminated, truncated, info)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()
