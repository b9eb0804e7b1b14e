"""Atari, where a script makes ALE's own vector environment and there are no single ones."""

import importlib.util
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BadInput, explaining
from ..flags.config import with_settings
from ..flags.definitions import Flags

OUR_SETTINGS = {"continuous", "episodic_life", "life_loss_info"}  # of ALE's; the algorithm relies on their defaults


def is_atari_id(env_id: str) -> bool:
    """Whether ALE has such a game. Its package is searched and not imported, which would take a flat script time."""
    match = re.fullmatch(r"(?:ale_py:)?(ALE/)?([A-Za-z0-9]+?)(NoFrameskip|Deterministic)?-v[045]", env_id)
    if match is None or match[1] or match[3]:
        return match is not None
    spec = importlib.util.find_spec("ale_py")
    roms = os.listdir(os.path.join(os.path.dirname(spec.origin), "roms")) if spec and spec.origin else []
    return f"{match[2].lower()}.bin" in [rom.replace("_", "") for rom in roms]


def is_single_game(env: gym.Env) -> bool:
    """Whether this is ALE's single environment, whose frames are not the ones that the scripts' settings are for."""
    return type(env.unwrapped).__module__.startswith("ale_py.")


@contextmanager
def making_atari(args: Flags) -> Iterator[None]:
    """Says what is wrong with the flags, also when ALE refuses them."""
    if args.wrappers:
        raise BadInput("--wrappers cannot reach into Atari's vector environment; wrap that in join_envs")
    settings = json.loads(args.env_kwargs)
    with explaining(f"cannot make {args.env_id}; check --env-kwargs") if settings else nullcontext():
        if taken := sorted(OUR_SETTINGS & settings.keys()):
            raise BadInput(f"{', '.join(taken)} cannot be set")
        yield


class AtariGame(gym.Env):
    """One Atari environment for evaluation. ALE's vector environment cannot render, so a twin replays it in colour."""

    metadata = {"render_fps": 15}  # noqa: RUF012

    def __init__(self, args: Flags, game: str, make_envs: Callable, epsilon: float, shown: bool) -> None:
        args, self.epsilon = replace(args, num_envs=1), epsilon
        self.has_limit = json.loads(args.env_kwargs).get("max_num_frames_per_episode", 1) > 0
        self.emulators = [make_envs(args)]
        self.observation_space = self.emulators[0].single_observation_space
        self.action_space = self.emulators[0].single_action_space
        if shown:
            from ale_py.env import AtariEnv

            with closing(AtariEnv(game)) as plain:
                height, width = plain.ale.getScreenDims()
            twin = replace(args, screen_size=(height, width), grayscale=False, frame_stack=1)
            self.emulators.append(make_envs(with_settings(twin, maxpool=False)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.outcomes: list[Any] = [emulator.reset(seed=seed) for emulator in self.emulators]
        return self.outcomes[0][0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.np_random.random() < self.epsilon:
            action = self.np_random.integers(gym.spaces.flatdim(self.action_space))
        self.outcomes = [emulator.step(np.array([action])) for emulator in self.emulators]
        observations, rewards, terminated, truncated, _ = self.outcomes[0]
        return observations[0], rewards[0], terminated[0], truncated[0], {}

    def render(self) -> Any:
        observations, *_, info = self.outcomes[1]
        return info.get("final_obs", observations)[0, 0]
