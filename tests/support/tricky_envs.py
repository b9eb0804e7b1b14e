"""Environments that could be learnt wrongly with no error. Scripts reach them as `tricky_envs:Name-v0`."""

import json
import multiprocessing
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BIT, BYTES = spaces.Discrete(2), spaces.Box(0, 255, (8, 8, 3), np.uint8)
COUNTS = spaces.Box(0, 1, (2,), np.int32)
NESTED = spaces.Dict(arm=spaces.Tuple([spaces.Box(0, 1, (2,)), BIT]), counts=COUNTS)
CHOICE = spaces.OneOf([BIT, COUNTS])
# A space, an observation that fits it, and one that is open to doubt.
DOUBTFUL = {
    "fraction": (COUNTS, np.int32([0, 1]), np.array([0, 0.8])),
    "fraction in a list": (COUNTS, [0, 1], [0, 0.8]),
    "wraps": (spaces.Box(0, 255, (2,), np.uint8), np.uint8([0, 1]), np.array([0, 256])),
    "flag": (spaces.Box(0, 1, (2,), bool), np.zeros(2, bool), np.array([0, 2])),
    "below": (BIT, 0, -1),
    "above": (BIT, 0, 2),
    "float": (BIT, 0, 1.0),
    "start": (spaces.Discrete(2, start=5), 5, 0),
    "multi below": (spaces.MultiDiscrete([2, 3]), np.array([0, 0]), np.array([0, -1])),
    "multi above": (spaces.MultiDiscrete([2, 3]), np.array([0, 0]), np.array([2, 2])),
    "binary": (spaces.MultiBinary(2), np.int8([0, 1]), np.array([0.5, 1])),
    "nested choice": (NESTED, {"arm": ([0, 0], 0), "counts": [0, 0]}, {"arm": ([0, 0], 2), "counts": [0, 0]}),
    "nested fraction": (NESTED, {"arm": ([0, 0], 0), "counts": [0, 0]}, {"arm": ([0, 0], 0), "counts": [0.2, 0]}),
    "nested gap": (NESTED, {"arm": ([0, 0], 0), "counts": [0, 0]}, {"arm": ([0, 0], 0)}),
    "one of": (CHOICE, (0, 1), (1, np.array([0.2, 0]))),
    "float image": (BYTES, BYTES.low, np.full(BYTES.shape, 0.5)),
    "byte image": (spaces.Box(0, 1, (8, 8, 3)), np.float32(BYTES.low), np.float32(BYTES.high)),
    "turned image": (BYTES, BYTES.low, BYTES.low.transpose(2, 0, 1)),
    "float64": (spaces.Box(0, 1, (2,)), np.float32([0, 1]), np.array([0.1, 0.7])),
    "outside": (spaces.Box(0, 1, (2,)), np.float32([0, 1]), np.float32([-0.01, 1.5])),
    "whole floats": (COUNTS, np.int32([0, 1]), np.array([1.0, 0.0])),
    "bool": (BIT, 0, True),
    "whole image": (BYTES, BYTES.low, np.full(BYTES.shape, 200.0)),
}


def tricky(kind, **settings):
    """The flags for one of these environments."""
    return {"env_id": f"tricky_envs:{kind}-v0", "env_kwargs": json.dumps(settings)}


class Doubtful(gym.Env):
    """Episodes of five steps, with the doubtful observation from this instance's step `at` on."""

    action_space = BIT

    def __init__(self, case, at=3):
        self.observation_space, self.fitting, self.doubtful = DOUBTFUL[case]
        self.at, self.steps = at, 0

    def observe(self):
        return self.doubtful if self.steps >= self.at else self.fitting

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        return self.observe(), 1.0, self.age == 5, False, {}


class Grid(gym.Env):
    """One step. One cell of one channel is `lit`, and the right action is that channel."""

    action_space = spaces.Discrete(3)

    def __init__(self, shape=(5, 5, 3), dtype="uint8", low=0, high=1, lit=1):
        self.observation_space, self.lit = spaces.Box(low, high, tuple(shape), dtype), lit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = np.zeros_like(self.observation_space.low)
        *cell, self.channel = self.np_random.integers(self.image.shape)
        self.image[*cell, self.channel] = self.lit
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.channel), True, False, {}


class Cards(gym.Env):
    """Ten steps. Two of eight cards may be played, and the higher one pays 1. An illegal move pays 2."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(8)

    def __init__(self, form="flags", in_reset=True):
        self.form, self.in_reset = form, in_reset

    def deal(self):
        self.legal = self.np_random.permutation(8) < 2
        masks = {"flags": self.legal, "logits": np.where(self.legal, 0, -1e9), "numbers": np.flatnonzero(self.legal)}
        return {"action_mask": masks.get(self.form)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, info = 0, self.deal()
        return 0, info if self.in_reset else {}

    def step(self, action):
        self.age += 1
        reward = float(action == np.flatnonzero(self.legal)[-1]) if self.legal[action] else 2.0
        return 0, reward, self.age == 10, False, self.deal()


class Endless(gym.Env):
    action_space = BIT

    def __init__(self, high=1.0, size=1, info=None):
        self.observation_space, self.info = spaces.Box(0, high, (size,)), info or {}

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, 1.0, False, False, dict(self.info)


class Recall(gym.Env):
    """A cue, then a blank. The second action pays if it names the cue."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), BIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.age += 1
        return np.float32([0]), float(self.age == 2 and action == self.cue), self.age == 2, False, {}


class Shared(gym.Env):
    """Episodes of twenty steps, on one clock for all instances in a process."""

    observation_space, action_space, clock = spaces.Box(0, 20, (1,)), BIT, 0

    def reset(self, *, seed=None, options=None):
        Shared.clock = 0
        return np.float32([0]), {}

    def step(self, action):
        Shared.clock += 1
        return np.float32([Shared.clock]), 1.0, Shared.clock >= 20, False, {}


class Torchy(Endless):
    """Its rewards come from torch's global generator: a part that is drawn when it is made, and one at each step."""

    def __init__(self):
        import torch

        super().__init__()
        self.draw, self.level = torch.rand, torch.rand(1).item()

    def step(self, action):
        return self.observation_space.low, self.level + self.draw(1).item(), False, False, {}


class Parent(Endless):
    """Starts a process of its own, whose id it notes in pids/. At its step `at` it hangs, or exits with a `code`."""

    def __init__(self, at=None, code=None):
        super().__init__()
        self.at, self.code, self.steps = at, code, 0
        # A forked child holds its parent's pipes open.
        method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
        self.context, self.child = multiprocessing.get_context(method), None

    def step(self, action):
        self.steps += 1
        if self.steps == 2:  # after the trial, which may run in a process with threads
            self.child = self.context.Process(target=time.sleep, args=[120], daemon=True)
            self.child.start()
            Path("pids").mkdir(exist_ok=True)
            Path("pids", str(self.child.pid)).touch()
        if self.steps == self.at and self.code is None:
            Path("hanging").touch()
            time.sleep(120)
        elif self.steps == self.at:
            os._exit(self.code)
        return super().step(action)

    def close(self):
        if self.child:
            self.child.kill()
            self.child.join()


class Robot(gym.Env):
    def __init__(self, shape=(64, 64, 3), dtype="uint8", nested=False, action_bound=None):
        camera = spaces.Box(0, 1 if "float" in dtype else 255, tuple(shape), dtype)
        self.observation_space = spaces.Dict(camera=camera, joints=spaces.Box(-1, 1, (2,)))
        if nested:
            self.observation_space = spaces.Tuple([BIT, self.observation_space])
        self.action_space = spaces.Box(-action_bound, action_bound, (2,)) if action_bound else BIT

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def camera_only(env):
    return gym.wrappers.TransformObservation(env, lambda seen: seen["camera"], env.observation_space["camera"])


def flattened(env):
    return gym.wrappers.FlattenObservation(env)


def frozen_normalizer(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


def replaced(env):
    return gym.make("Endless-v0", max_episode_steps=3)


for kind in (Doubtful, Grid, Cards, Endless, Recall, Shared):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)
for kind in (Torchy, Parent, Robot):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=5)
gym.register("Short-v0", Endless, max_episode_steps=5)
gym.register("Year-v0", Endless, max_episode_steps=35_040)
gym.register("Normalized-v0", lambda: gym.wrappers.NormalizeReward(gym.make("Short-v0")))
gym.register("Doubled-v0", lambda: gym.wrappers.TransformReward(gym.make("Short-v0"), lambda reward: 2 * reward))
