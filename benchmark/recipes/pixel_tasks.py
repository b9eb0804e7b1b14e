"""Pendulum-v1, seen only through its rendered frames. Importing this module registers it as PendulumFrames-v0."""

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

REPEATS = 4  # of Pendulum's 200 steps for each action. Their rewards are summed, so returns are Pendulum's own.
DRAWN, MARGIN = 192, 32  # in pixels. The rod never reaches the margin.


def pendulum_frames() -> gym.Env:
    pendulum = PendulumEnv(render_mode="rgb_array")
    pendulum.screen_dim = DRAWN  # the usual 500 takes longer to draw and to resize than a small network takes to learn
    env: gym.Env = gym.wrappers.AddRenderObservation(gym.wrappers.RepeatAction(pendulum, REPEATS))
    side, middle = DRAWN - 2 * MARGIN, slice(MARGIN, -MARGIN)
    images = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda image: image[middle, middle], images)


gym.register("PendulumFrames-v0", f"{__name__}:pendulum_frames", max_episode_steps=200 // REPEATS)
