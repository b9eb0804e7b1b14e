"""Environments with Gymnasium-Robotics' goal API. Scripts reach them as `goal_envs:NAME-v0`."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

RADIUS = 0.15
KEYS = {
    "sorted": ["achieved_goal", "desired_goal", "observation"],
    "reversed": ["observation", "desired_goal", "achieved_goal"],
}


def goal_space(order="sorted"):
    return Dict([(key, Box(-9, 9, (3 if key == "observation" else 2,), np.float64)) for key in KEYS[order]])


def is_near(achieved, desired):
    return np.linalg.norm(achieved - desired, axis=-1) < RADIUS


class Point(gym.Env):
    """A point in a plane, which loses 1 for each step away from its goal. `observation` is its position and its age.

    `takes` is what compute_reward can do. With `repeats` all episodes start alike. It stops its process at the
    `stop_at`-th step after a seeded reset, unless there is a file named cure.
    """

    action_space = Box(-1, 1, (2,))

    def __init__(self, order="sorted", takes="batches", length=5, repeats=False, stop_at=None):
        self.observation_space, self.takes, self.length = goal_space(order), takes, length
        self.repeats, self.stop_at, self.calls = repeats, stop_at, []

    def observe(self):
        position = self.position.copy()
        return {"observation": np.append(position, self.age), "achieved_goal": position, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.steps if seed is None and hasattr(self, "steps") else 0
        self.position, self.age = np.zeros(2), 0
        self.goal = np.array([0.3, -0.2]) if self.repeats else self.np_random.uniform(-0.5, 0.5, 2)
        return self.observe(), {"effort": 99.0}

    def step(self, action):
        self.position, self.age, self.steps = self.position + 0.2 * action, self.age + 1, self.steps + 1
        if self.steps == self.stop_at and not Path("cure").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        info = {"is_success": is_near(self.position, self.goal), "name": "point", "map": np.zeros(17)}
        info["effort"] = float(action[0]) if action[0] > 0 else 0  # of two types
        info |= {"slipped": True} if action[1] > 0 else {}
        reward = self.compute_reward(self.position, self.goal, info)
        return self.observe(), float(reward), self.has_ended(info), self.age == self.length, info

    def has_ended(self, info):
        return False

    def compute_reward(self, achieved, desired, info):
        self.calls.append(np.ndim(achieved))
        match self.takes:
            case "batches":
                return is_near(achieved, desired) - 1.0
            case "one":  # a batch raises
                return 0.0 if is_near(achieved, desired) else -1.0
            case "one quietly":  # a batch gives one number
                return float(np.linalg.norm(achieved - desired) < RADIUS) - 1
            case "one wrongly":  # a batch gives a wrong number for each row
                return (np.linalg.norm(achieved - desired) < RADIUS) - 1.0 + 0 * achieved[..., 0]
            case "info":
                return is_near(achieved, desired) - 1.0 - info["effort"] - 2 * ("slipped" in info)
            case "infos":  # as Stable-Baselines3 passes them
                efforts = info["effort"] if isinstance(info, dict) else np.array([each["effort"] for each in info])
                return is_near(achieved, desired) - 1.0 - efforts
            case "distance":  # whatever the goals
                return float(info["is_success"]) - 1
            case "map":
                return is_near(achieved, desired) - 1.0 + info["map"].sum()
            case "name":
                return is_near(achieved, desired) - 1.0 - ("name" in info)

    def whereabouts(self, *arguments):
        return os.getpid(), self.np_random_seed, arguments


class Ending(Point):
    """It ends at its goal. As in PointMaze, compute_terminated gives one flag even for a batch."""

    def has_ended(self, info):
        return self.compute_terminated(self.position, self.goal, info)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < RADIUS)


class Falling(Point):
    """It ends whatever the goal is, and leaves compute_terminated as GoalEnv has it."""

    def has_ended(self, info):
        return info["effort"] > 0.5

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class Drifting(Point):
    """A goal that is reached gives way to another within that step."""

    def step(self, action):
        _, reward, *rest = super().step(action)
        self.goal = self.goal + (reward == 0)
        return self.observe(), reward, *rest


class OnTheEdge(Point):
    """It stands so near the goal's edge that float32 puts it on the other side."""

    def step(self, action):
        self.goal, self.position = np.zeros(2), np.array([RADIUS - 1e-12, 0])
        return super().step(np.zeros(2))


class Rewardless(gym.Env):
    observation_space, action_space = goal_space(), Point.action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, True, {}


class Filmed(Point):
    """Random images in place of the goals, with or without a vector."""

    def __init__(self, parts="both"):
        super().__init__()
        vector = {"vector": Box(-9, 9, (2,), np.float64)} if parts == "both" else {}
        self.observation_space = Dict({"camera": Box(0, 255, (36, 36, 3), np.uint8)} | vector)

    def observe(self):
        parts = {"camera": self.np_random.integers(256, size=(36, 36, 3), dtype=np.uint8), "vector": self.position}
        return {key: parts[key] for key in self.observation_space}


class Points(VectorEnv):
    """A vectorized simulator of points that end at their goals. By default it spends a step on a reset."""

    def __init__(self, num_envs, mode="NextStep"):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space, self.single_action_space = goal_space("reversed"), Point.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.positions, self.goals, self.ages = np.zeros((num_envs, 2)), np.zeros((num_envs, 2)), np.zeros(num_envs)

    def observe(self):
        observations = np.column_stack([self.positions, self.ages])
        return {"observation": observations, "achieved_goal": self.positions.copy(), "desired_goal": self.goals.copy()}

    def restart(self, which):
        self.positions[which], self.ages[which] = 0, 0
        self.goals[which] = self.np_random.uniform(-0.5, 0.5, (which.sum(), 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.restart(np.ones(self.num_envs, bool))
        self.waiting = np.zeros(self.num_envs, bool)
        return self.observe(), {}

    def step(self, actions):
        self.positions, self.ages = self.positions + 0.2 * actions, self.ages + 1
        self.restart(self.waiting)
        info = {"effort": actions[:, 0].clip(0)}
        rewards = self.compute_reward(self.positions, self.goals, info)
        terminated, truncated = is_near(self.positions, self.goals) & ~self.waiting, self.ages == 5
        if self.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP:
            self.waiting = terminated | truncated
        elif (ended := terminated | truncated).any():
            info = {"effort": np.where(ended, 99, info["effort"]), "final_info": info, "final_obs": self.observe()}
            self.restart(ended)
        return self.observe(), rewards, terminated, truncated, info

    def compute_reward(self, achieved, desired, info):
        return is_near(achieved, desired) - 1.0 - info["effort"]

    def compute_terminated(self, achieved, desired, info):
        return is_near(achieved, desired)


class Bonus(gym.Wrapper):
    """Pays more at the goal, which compute_reward does not know."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + (reward == 0), *rest


class EndsAtTheGoal(gym.Wrapper):
    """Ends episodes, which its compute_terminated denies."""

    def step(self, action):
        observation, reward, _, *rest = self.env.step(action)
        return observation, reward, reward == 0, *rest

    def compute_terminated(self, achieved, desired, info):
        return False


class Doubled(gym.RewardWrapper):
    """A reward wrapper that keeps to the goal API."""

    def reward(self, reward):
        return 2 * reward

    def compute_reward(self, achieved, desired, info):
        return 2 * self.env.get_wrapper_attr("compute_reward")(achieved, desired, info)


def reordered(env):
    return gym.wrappers.TransformObservation(env, lambda observation: observation, goal_space("reversed"))


for kind in (Point, Ending, Falling, Drifting, OnTheEdge, Rewardless, Filmed):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)
gym.register("Points-v0", vector_entry_point=Points)


class Talkative(Point):
    """Its info has ten arrays of seven numbers."""

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {f"joint{index}": np.full(7, 1.0 + index) for index in range(10)}


gym.register("Talkative-v0", Talkative, disable_env_checker=True)
