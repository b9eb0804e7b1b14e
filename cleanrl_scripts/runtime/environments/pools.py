"""--vectorize envpool."""

import json
import warnings
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from ..errors import BadInput, explaining
from ..flags.definitions import Flags
from .autoreset import Simulator
from .joining import Joined
from .notes import Notes
from .single import OwnSpaces
from .stacks import Stacks

OUR_SETTINGS = {"num_envs", "batch_size", "seed", "env_seed", "max_num_players"}
OUR_ATARI_SETTINGS = {"stack_num", "img_height", "img_width", "gray_scale", "episodic_life", "reward_clip"}


def settings_of(args: Flags, taken: set[str]) -> dict[str, Any]:
    settings = json.loads(args.env_kwargs)
    if given := sorted(taken & settings.keys()):
        raise BadInput(f"--env-kwargs cannot set EnvPool's {', '.join(given)}, which the script's flags decide")
    return settings


class Pool(gym.vector.VectorEnv):
    """EnvPool takes a seed only when it is made, so a reset with a seed makes it afresh."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, env_id: str, num_envs: int, settings: dict[str, Any]) -> None:
        with explaining("--vectorize envpool needs `pip install envpool`"):
            import envpool
        if env_id not in envpool.list_all_envs():
            raise BadInput(f"EnvPool has no {env_id}; envpool.list_all_envs() has its ids")
        self.make = lambda seed: envpool.make(env_id, "gymnasium", num_envs=num_envs, seed=seed, **settings)
        with explaining(f"EnvPool cannot make {env_id}; check --env-kwargs"):
            self.pool, self.num_envs = self.made(0), num_envs
        self.single_observation_space, actions = self.pool.observation_space, self.pool.action_space
        if isinstance(actions, gym.spaces.Box):  # as in Gymnasium's environment, so that a model plays in both
            actions = gym.spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        self.single_action_space = actions

    def made(self, seed: int) -> Any:
        pool = self.make(seed)
        with warnings.catch_warnings(action="ignore"):  # of the precision of its own bounds
            _ = pool.observation_space, pool.action_space
        return pool

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self.close_extras()
            self.pool = self.made(seed)
        return self.pool.reset()

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()
        self.pool = None  # which ends its threads


def make_pool(args: Flags, env_id: str, settings: dict[str, Any]) -> Simulator:
    pool = Pool(env_id, args.num_envs, settings)
    return Simulator(pool, args.num_envs, has_step_limit=pool.pool.config["max_episode_steps"] < 2**31 - 1)


def fire_action(game: str, settings: dict[str, Any]) -> np.ndarray:
    """Its number, or none in a game without FIRE."""
    from ale_py.env import AtariEnv

    with closing(AtariEnv(game, full_action_space=bool(settings.get("full_action_space")))) as env:
        return np.flatnonzero([meaning == "FIRE" for meaning in env.get_action_meanings()])


class AtariPool(Joined):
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
        self.simulator = make_pool(args, "".join(map(str.capitalize, game.split("_"))) + "-v5", settings)
        self.fire = fire_action(game, settings) if args.auto_fire else np.zeros(0, int)
        self.num_envs, self.notes, self.stacks = args.num_envs, Notes(args.num_envs), Stacks(args.frame_stack, True)
        self.is_grey, shape = args.grayscale, (args.frame_stack, *args.screen_size, *[3] * (not args.grayscale))
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.single_action_space, self.action_space = self.simulator.single_action_space, self.simulator.action_space
        self.observation_space = batch_space(self.single_observation_space, args.num_envs)
        self.own_spaces = OwnSpaces(self.single_observation_space, self.single_action_space, scaled_bytes=False)

    def frames(self, screens: np.ndarray) -> np.ndarray:
        return screens[:, 0] if self.is_grey else screens.transpose(0, 2, 3, 1)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        screens, info = self.simulator.reset(seed=seed, options=options)
        self.lives, self.waiting, self.notes.idle = info["lives"], np.ones(self.num_envs, bool), self.simulator.idle
        return self.stacks.start(self.frames(screens)), {"lives": self.lives}

    def step(self, actions: Any) -> Any:
        if self.fire.size:
            actions = np.where(self.waiting, self.fire, actions)
        screens, rewards, terminated, truncated, info = self.simulator.step(actions)
        self.notes.idle = idle = self.simulator.idle
        self.lives, self.waiting = info["lives"], idle | (info["lives"] < self.lives)
        self.stacks.push(self.frames(screens))
        shown = self.stacks.restart(idle, self.frames(screens))
        info = {"lives": self.lives, "played_action": actions}
        return (
            shown,
            rewards,
            terminated,
            truncated,
            info | ({"final_obs": shown} if self.simulator.ended.any() else {}),
        )

    def close_extras(self, **kwargs: Any) -> None:
        self.simulator.close()
