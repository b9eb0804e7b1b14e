"""Small environments with the quirks of real simulators. Scripts reach them as `odd_envs:Name-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "multi": lambda: spaces.MultiDiscrete([3, 3, 2], start=[-1, 0, 5]),
    "binary": lambda: spaces.MultiBinary(3),
    "huge": lambda: spaces.MultiDiscrete([50] * 6),
    "int32": lambda: spaces.Discrete(2, dtype=np.int32),
    "box": lambda: spaces.Box(np.float32([0, -1]), np.float32([5, 1])),
}


class Quirky(gym.Env):
    """Episodes of five steps. The reward is the share of an action's parts that are at their highest."""

    def __init__(self, quirk=None, action="int32", image=None):
        self.quirk, self.steps, self.action_space = quirk, 0, ACTIONS[action]()
        self.observation_space = spaces.Box(0, 1, (4,))
        if image:
            self.observation_space = spaces.Box(0, float(image[2]) if "float" in image[1] else 1, image[0], image[1])

    def observe(self, wrong):
        space = self.observation_space
        return np.ones(5, np.float32) if wrong else np.minimum(space.high, 1e6).astype(space.dtype)

    def info(self):
        reason = 0 if self.np_random.random() < 0.5 else "timeout" if self.steps % 2 else {"deep": 1}
        return {"contacts": np.zeros(self.steps % 7), "reason": reason, "hook": lambda: 1, "age": self.age}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        observation = self.observe(self.quirk == "reset shape")
        return observation if self.quirk == "old reset" else (observation, self.info())

    def step(self, action):
        space = self.action_space
        assert space.contains(action) and np.asarray(action).dtype == space.dtype, f"illegal action {action!r}"
        self.age, self.steps = self.age + 1, self.steps + 1
        highest = space.start + space.nvec - 1 if isinstance(space, spaces.MultiDiscrete) else 1
        reward = float(np.mean(action == highest))
        reward = {"array reward": np.array([1.0]), "two rewards": np.array([1.0, 0.5]), "no reward": None}.get(
            self.quirk, reward
        )
        observation = self.observe(self.quirk == "step shape" and self.steps >= 30)
        if self.quirk == "old step":
            return observation, reward, False, {}
        return observation, reward, self.age == 5, False, self.info()


class Masks(gym.Env):
    """In state s, action s % 3 is illegal and raises. Episodes are truncated after four steps."""

    def __init__(self, where="info", zeros_at=None):
        self.where, self.zeros_at = where, zeros_at
        self.observation_space, self.action_space = spaces.Discrete(5), spaces.Discrete(3, start=1)
        if where == "dict":
            self.observation_space = spaces.Dict(state=spaces.Discrete(5), action_mask=spaces.MultiBinary(3))
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        return (np.arange(3) != self.state % 3).astype(np.int8) * (self.state != self.zeros_at)

    def show(self):
        observation = {"state": self.state, "action_mask": self.mask()} if self.where == "dict" else self.state
        return observation, {"action_mask": self.mask()} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.show()

    def step(self, action):
        assert self.mask()[action - 1], "illegal action"
        self.state += 1
        observation, info = self.show()
        return observation, 1.0, False, self.state == 4, info


class Gauge(gym.Env):
    """One step, in which the right action says whether the pressure is above its usual level."""

    def __init__(self, unit=False, action="int32"):
        self.centre, self.spread = np.array([[0, 0, 0], [1, 1, 0]] if unit else [[101_325, 0.002, 7], [40, 0.001, 0]])
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (3,), np.float64), ACTIONS[action]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1], 3)
        return self.centre + self.spread * self.cue, {}

    def step(self, action):
        high = action[1] > 0 if np.ndim(action) else action == 1
        return np.zeros(3), float(high == (self.cue[0] > 0)), True, False, {}


class Mission(gym.Space):
    """As MiniGrid's, it does not say whether it can be flattened."""


class Maze(Quirky):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=Mission())

    def observe(self, wrong):
        return {"image": np.full((7, 7, 3), 9, np.uint8), "mission": "go"}


class Old(Quirky):
    def reset(self):
        return self.observe(False)


def summed(env):
    return gym.wrappers.TransformReward(env, np.sum)


def first_part_fixed(env):
    env.unwrapped.action_masks = lambda: [1, 0, 0, 1, 1, 1, 1, 1]
    return env


def image_only(env):
    return gym.wrappers.TransformObservation(env, lambda seen: seen["image"], env.observation_space["image"])


def plus_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


def twice(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward * 2)


for kind in (Quirky, Masks, Gauge, Old):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=100)
gym.register("Maze-v0", Maze, disable_env_checker=True)
