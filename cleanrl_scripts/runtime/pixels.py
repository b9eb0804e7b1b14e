"""Observations as stacks of frames: Atari, and other environments with images."""

import json
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.env import AtariEnv

from .environments import is_grid, is_image, with_settings
from .errors import BadInput, explaining, warn
from .guard import BROKEN
from .interface import Flags, Script
from .stored import default_flags, spaces_of

NATURE_SIDE = 36  # the smallest frame that the usual convolutions take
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


class ToBytes(gym.ObservationWrapper):
    """Images of another type as uint8, with each pixel's bounds at 0 and 255."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.low, high = env.observation_space.low.astype(np.float64), env.observation_space.high
        self.scale = 255 / np.where(high > self.low, high - self.low, 1)
        self.observation_space = gym.spaces.Box(0, 255, self.low.shape, np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        if np.isnan(scaled := (observation - self.low) * self.scale).any():
            raise ValueError(f"{BROKEN}its image holds a NaN")
        return scaled.clip(0, 255).round().astype(np.uint8)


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

    def fit_flags(self, script: Script, args: Flags, given: Collection[str]) -> Flags:
        """A small grid keeps its size and its channels. But uint8 images that need no wrapper are always resized."""
        if getattr(args, "auto_fire", False) and "use_fire_reset" in json.loads(args.env_kwargs):
            warn("FIRE is pressed at each life's start whatever use_fire_reset says; --no-auto-fire leaves it to ALE")
        if script["atari_game"](args.env_id) or args.screen_size != default_flags(script)["screen_size"]:
            return args
        with closing(script["make_env"](args)) as env:
            shape, converted = (*env.observation_space.shape, 1)[:3], isinstance(env, ToBytes)
        channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[2] > max(shape[0], 4))
        size = shape[1:] if channels_first else shape[:2]
        if "screen_size" in given or not (converted or args.wrappers) or not 3 <= min(size) < NATURE_SIDE:
            return args
        return replace(args, screen_size=size, grayscale=args.grayscale and "grayscale" in given)

    def adapt(self, env: Any) -> Any:
        space = env.observation_space
        return ToBytes(env) if is_grid(space) and not is_image(space) and space.is_bounded() else env

    def problem(self, env: Any) -> str | None:
        if isinstance(env.unwrapped, AtariEnv):
            raise BadInput(f"{env.spec.id} is not supported; use Game-v5, GameNoFrameskip-v4 or ALE/Game-v5")
        space = env.observation_space
        if isinstance(space, gym.spaces.Dict):
            return f"this script needs images, not a Dict with the keys {list(space)}; pick the image with --wrappers"
        if not is_grid(space):
            return f"this script needs images (HW, HWC or CHW), not {space}"
        if not is_image(space):
            advice = "declare finite bounds, or scale them with --wrappers"
            return f"images are scaled by their bounds, and {space} has none: {advice}"
        return None

    @contextmanager
    def making_envs(self, script: Script, args: Flags) -> Iterator[None]:
        if args.wrappers and script["atari_game"](args.env_id):
            raise BadInput("--wrappers cannot reach into Atari's vector environment; wrap that in make_envs")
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

    def check_playable(self, script: Script, args: Flags, env: Any) -> None:
        emulator, firing = getattr(env, "unwrapped", None), script.names.get("AutoFire")
        if firing and isinstance(emulator, firing.__base__) and isinstance(emulator, firing) != args.auto_fire:
            warn(f"this model was trained on another game; make its environment with Args(auto_fire={args.auto_fire})")

    def agent_space(self, space: Any) -> gym.Space:
        return space

    def to_batch(self, space: Any, observation: Any) -> tuple[np.ndarray, bool]:
        batched = np.ndim(observation) > len(space.shape)
        return np.array(observation if batched else observation[None]), batched
