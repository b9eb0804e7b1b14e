"""Playing episodes with a policy, and filming them."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np

from .errors import explaining, fail, warn
from .interface import Flags
from .workers import seed_globals

EVAL_STEP_LIMIT = 27_000  # for an environment that never ends an episode


def open_video(env: gym.Env, path: Path) -> Any:
    """A video writer that holds the environment's current frame."""
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # preventing it takes a fork, which JAX forbids
    with explaining("--capture-video needs `pip install imageio[ffmpeg]` and rgb_array frames (MuJoCo: MUJOCO_GL)"):
        import imageio.v2 as imageio

        frame: Any = env.render()
        pixels = "yuv444p" if any(side % 2 for side in frame.shape[:2]) else "yuv420p"  # the usual needs even sides
        path.parent.mkdir(exist_ok=True)
        fps = env.metadata.get("render_fps") or 30
        video = imageio.get_writer(path, fps=fps, macro_block_size=1, pixelformat=pixels)
        video.append_data(frame)
        return video


def try_video(env: gym.Env) -> None:
    """Find out now whether filming works, not after hours of training."""
    env.reset(seed=0)
    with TemporaryDirectory() as scratch:
        open_video(env, Path(scratch, "trial.mp4")).close()


def first_seed(*keys: int) -> int:
    return int(np.random.default_rng(keys).integers(2**30))


def evaluate(
    args: Flags,
    env: gym.Env,
    policy: Callable,
    folder: Path,
    poll: Callable = lambda: None,
    stream: tuple[int, ...] = (1,),
) -> list[float]:
    """Episodes are played one after another, since the first to finish side by side would be the short ones."""
    seed_globals(args.seed, *stream)
    returns, seed = [], first_seed(args.seed, *stream)
    for episode in range(args.eval_episodes):
        poll()
        observation, info = env.reset(seed=seed + episode)
        total, path = 0.0, folder / "videos" / f"seed{args.seed}-{episode}.mp4"
        with open_video(env, path) if args.capture_video else nullcontext() as video:
            for _ in range(EVAL_STEP_LIMIT):
                poll()
                mask = {"action_mask": info["action_mask"]} if getattr(args, "action_masks", False) else {}
                observation, reward, terminated, truncated, info = env.step(policy(observation, **mask))
                total += float(reward)
                features: Any = gym.spaces.flatten(env.observation_space, observation)
                if not math.isfinite(total) or not np.isfinite(features).all():
                    fail(f"non-finite {'observation' if math.isfinite(total) else 'reward'} in the evaluation", 1)
                if video is not None:
                    video.append_data(env.render())
                if terminated or truncated:
                    break
            else:
                warn(f"stopped an evaluation episode after {EVAL_STEP_LIMIT:,} steps")
        returns.append(total)
    return returns
