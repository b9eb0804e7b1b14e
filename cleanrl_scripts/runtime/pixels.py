"""Observations as stacks of frames: Atari, and other environments with images."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv

from .environments import is_image, with_settings
from .errors import BadInput, explaining
from .interface import Flags, Script
from .stored import spaces_of

OUR_SETTINGS = {"continuous", "episodic_life", "life_loss_info"}  # of ALE's; the algorithm relies on their defaults


class AtariGame(gym.Env):
    """One Atari environment for evaluation. ALE's vector environment cannot render, so a twin replays it in colour."""

    metadata = {"render_fps": 15}  # noqa: RUF012

    def __init__(self, script: Script, args: Flags, game: str) -> None:
        args, self.epsilon = replace(args, num_envs=1), script["EVAL_EPSILON"]
        self.emulators = [script["make_envs"](args)]
        self.observation_space, self.action_space = spaces_of(self.emulators[0])
        if args.capture_video:
            with closing(AtariEnv(game)) as plain:
                height, width = plain.ale.getScreenDims()
            twin = replace(args, screen_size=(height, width), grayscale=False, frame_stack=1)
            self.emulators.append(script["make_envs"](with_settings(twin, maxpool=False)))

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


class ShowObservations(gym.ObservationWrapper):
    """For videos of an environment that cannot render: its own images, before they are resized."""

    def observation(self, observation: Any) -> Any:
        self.image = np.atleast_3d(np.asarray(observation, np.uint8))
        return observation

    def render(self) -> Any:
        image = self.image.transpose(1, 2, 0) if self.image.shape[2] > max(self.image.shape[0], 4) else self.image
        return image[..., [0, 1, 2] if image.shape[2] > 2 else 0]


class Pixels:
    kind = "images"
    libraries: tuple[str, ...] = ("ale-py",)

    def problem(self, env: Any) -> str | None:
        if isinstance(env.unwrapped, AtariEnv):
            raise BadInput(f"{env.spec.id} is not supported; use Game-v5, GameNoFrameskip-v4 or ALE/Game-v5")
        if not is_image(env.observation_space):
            return f"this script needs uint8 images (HW, HWC or CHW), not {env.observation_space}"
        return None

    @contextmanager
    def making_envs(self, script: Script, args: Flags) -> Iterator[None]:
        settings = json.loads(args.env_kwargs) if script["atari_game"](args.env_id) else {}
        with explaining(f"cannot make {args.env_id}; check --env-kwargs") if settings else nullcontext():
            if taken := sorted(OUR_SETTINGS & settings.keys()):
                raise BadInput(f"{', '.join(taken)} cannot be set")
            yield

    def make_eval_env(self, script: Script, args: Flags) -> gym.Env:
        if game := script["atari_game"](args.env_id):
            return AtariGame(script, args, game)
        env = script["make_pixel_env"](args)
        if args.capture_video and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            return script["make_pixel_env"](with_settings(args, render_mode="rgb_array"))
        if args.capture_video:
            inner = env
            while not isinstance(inner, gym.wrappers.TransformObservation) and isinstance(inner.env, gym.Wrapper):
                inner = inner.env
            inner.env = ShowObservations(inner.env)
        return env

    def agent_space(self, space: Any) -> gym.Space:
        return space

    def to_batch(self, space: Any, observation: Any) -> tuple[np.ndarray, bool]:
        batched = np.ndim(observation) > len(space.shape)
        return np.array(observation if batched else observation[None]), batched
