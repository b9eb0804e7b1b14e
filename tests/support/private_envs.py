"""An environment and a wrapper that need secrets, and an environment that changes the current folder."""

import os

import gymnasium as gym
from toy_envs import Toy

# In pieces, so that a search of all files does not find them here.
KEY, PASSWORD, TOKEN = (f"FAKE{number}" for number in (1, 2, 3))
URL = f"tcp://me:{PASSWORD}@sim"


class Remote(Toy):
    """Its errors quote its secrets, as a client's do."""

    def __init__(self, api_key, url, goal_key, **toy):
        super().__init__(**toy)
        if (api_key, url, goal_key) != (KEY, URL, "target"):
            raise TypeError(f"{url} refuses the key {api_key}")

    def step(self, action):
        try:
            return super().step(action)
        except RuntimeError as error:
            raise ConnectionError(111, "refused", URL) from KeyError({"key": KEY}, error)


def signed_in(env, token):
    assert token == TOKEN
    return env


class Wandering(Toy):
    def __init__(self, when, to, **toy):
        super().__init__(**toy)
        self.when, self.to = when, to
        self.wander("init")

    def wander(self, now):
        if self.when == now:
            os.chdir(self.to)

    def reset(self, **options):
        self.wander("reset")
        return super().reset(**options)


gym.register("Remote-v0", Remote, disable_env_checker=True)
gym.register("Wandering-v0", Wandering, disable_env_checker=True)
