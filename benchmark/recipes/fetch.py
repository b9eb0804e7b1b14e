"""Gymnasium-Robotics' ids, mended for MuJoCo 4.2: --env-id benchmark.recipes.fetch:FetchReach-v4.

Gymnasium-Robotics 1.4.2 compares a joint's type with a NumPy integer. MuJoCo 4.2 never finds those equal, so making a
Fetch task ends in an AssertionError.
"""

import gymnasium as gym
import gymnasium_robotics
import mujoco
import numpy as np

gym.register_envs(gymnasium_robotics)

JOINT = mujoco.mjtJoint.mjJNT_SLIDE
if np.int32(int(JOINT)) not in (JOINT,):
    same_type = mujoco.mjtJoint.__eq__
    mujoco.mjtJoint.__eq__ = lambda kind, other: same_type(kind, int(other) if isinstance(other, np.integer) else other)
