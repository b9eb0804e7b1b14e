"""A configurable environment for tests. Scripts reach it as `toy_envs:Toy-v0`, and set it up through --env-kwargs."""

import ctypes
import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GOAL_KEYS = ["achieved_goal", "desired_goal", "observation"]
SPACES = {
    "vector": lambda: spaces.Box(-100, 100, (2,), np.float32),
    "matrix": lambda: spaces.Box(0, 100, (2, 3), np.int16),
    "multi": lambda: spaces.MultiDiscrete([3, 4]),
    "dict": lambda: spaces.Dict(z=spaces.Discrete(3), a=spaces.Box(-1, 1, (3,), np.float64)),
    "dict-reordered": lambda: spaces.Dict(a=spaces.Box(-1, 1, (3,), np.float64), z=spaces.Discrete(3)),
    "goals": lambda: spaces.Dict({key: spaces.Box(-100, 100, (1,)) for key in GOAL_KEYS}),
    "sequence": lambda: spaces.Sequence(spaces.Discrete(2)),
    "discrete": lambda: spaces.Discrete(2),
    "three": lambda: spaces.Discrete(3),
    "offset": lambda: spaces.Discrete(3, start=-1),
    "box": lambda: spaces.Box(-1, 1, (1,), np.float32),
    "box64": lambda: spaces.Box(-2, 2, (2, 2), np.float64),
    "six": lambda: spaces.Box(-0.3, 0.7, (6,), np.float32),
    "skewed": lambda: spaces.Box(np.float32([0, -1, 10]), np.float32([5, 1, 11])),
    "tiny": lambda: spaces.Box(-0.01, 0.01, (3,), np.float32),
    "huge": lambda: spaces.Box(-100, 100, (3,), np.float32),
    "infinite": lambda: spaces.Box(-np.inf, np.inf, (1,), np.float32),
}


def make_space(name):
    return SPACES[name]() if isinstance(name, str) else spaces.Box(0, 255, tuple(name), np.uint8)


class Toy(gym.Env):
    """Shows the step count of its episode, always in the same array, and rejects illegal actions.

    `lengths` are used by turns. `fault` happens at this instance's step `fault_at`, unless the file `cure` exists.
    With `bandit`, the reward is highest for the last Discrete action, or three quarters of the way up a Box.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    seeds = []  # noqa: RUF012

    def __init__(self, observation="vector", action="discrete", lengths=(5,), truncate=False, reward=1.0,
                 bandit=False, blind=False, fault=None, fault_at=0, delay=0, render_mode=None):  # fmt: skip
        self.observation_space, self.action_space = make_space(observation), make_space(action)
        self.lengths, self.truncate, self.reward, self.bandit, self.blind = lengths, truncate, reward, bandit, blind
        self.fault, self.fault_at, self.delay, self.render_mode = fault, fault_at, delay, render_mode
        self.episodes = self.steps = 0
        self.has_goals = observation == "goals"
        self.observation_space.seed(0)
        self.array = self.observation_space.sample()

    def observe(self):
        if self.has_goals:
            age = 1 if self.blind else self.age % 101
            return dict(zip(GOAL_KEYS, np.float32([[age], [0], [age]]), strict=True))
        if not isinstance(self.observation_space, spaces.Box):
            return self.observation_space.sample()
        self.array[...] = (50 if self.array.dtype == np.uint8 else 1) if self.blind else self.age % 101
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            Toy.seeds.append(seed)
        self.age, self.length = 0, self.lengths[self.episodes % len(self.lengths)]
        self.episodes += 1
        return self.observe(), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action) and np.asarray(action).dtype == space.dtype, f"illegal action {action!r}"
        time.sleep(self.delay) if self.delay else None
        self.age, self.steps = self.age + 1, self.steps + 1
        observation, reward = self.observe(), self.reward
        if reward == "random":
            reward = np.random.random() + random.random()
        if self.bandit and isinstance(space, spaces.Discrete):
            reward = float(action == space.start + space.n - 1)
        elif self.bandit:
            reward = -10 * float((((action - space.low) / (space.high - space.low) - 0.75) ** 2).sum())
        if self.steps == self.fault_at and not os.path.exists("cure"):
            match self.fault:
                case "raise":
                    raise RuntimeError("the simulator broke")
                case "exit":
                    raise SystemExit
                case "die":
                    os._exit(1)
                case "hang":
                    open("hanging", "w").close()
                    time.sleep(1000)
                case "hang in C":  # a mutex that is locked twice, which no signal interrupts
                    open("hanging", "w").close()
                    mutex = ctypes.create_string_buffer(64)
                    for _ in range(2):
                        ctypes.CDLL(None).pthread_mutex_lock(mutex)
                case "SIGINT" | "SIGTERM" | "SIGHUP":
                    signal.raise_signal(getattr(signal, self.fault))
                case "observation":
                    observation[...] = np.nan
                case "reward":
                    reward = np.inf
        ended, info = self.age == self.length, {"reward": reward} if self.has_goals else {}
        return observation, reward, ended and not self.truncate, ended and self.truncate, info

    def compute_reward(self, achieved, desired, info):
        """With the observation "goals". The real goal is 0."""
        return info["reward"] - float(np.abs(desired).sum()) / 1000

    def render(self):
        frame = np.zeros((45, 63, 3), np.uint8)
        frame[..., 0], frame[:, : 8 * self.age, 2] = 200, 255
        return frame


class Unrenderable(Toy):
    metadata = {"render_modes": []}  # noqa: RUF012

    def render(self):
        raise NotImplementedError


gym.register("Toy-v0", Toy, disable_env_checker=True)
gym.register("Unrenderable-v0", Unrenderable, disable_env_checker=True)
