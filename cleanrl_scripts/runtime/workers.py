"""Joining environments into a vector, in this process or in one process each."""

import multiprocessing
import os
import pickle
import random
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from .actions import JointActions, choices_of
from .interface import Flags
from .memory import WORKER_BYTES, check_memory


def seed_globals(*keys: int) -> None:
    """For environments that draw from the global generators instead of their own."""
    np.random.seed(keys)
    random.seed(str(keys))


def end_with_parent() -> None:
    """A worker that hangs in `step` would outlive a run that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def sendable(info: dict[str, Any]) -> dict[str, Any]:
    """Without what cannot cross to another process, such as a lambda."""
    kept = {}
    for key, value in info.items():
        with suppress(Exception):
            kept[key] = pickle.loads(pickle.dumps(value))
    return kept


class SendableInfo(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, sendable(info)

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, sendable(info)


class AnyInfo(gym.vector.VectorEnv):
    """Gymnasium merges the environments' `info` into arrays, and raises where types or shapes differ. We skip those."""

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        try:
            return super()._add_info(vector_infos, env_info, env_num) if env_info else vector_infos
        except Exception:
            for key, value in env_info.items():
                with suppress(Exception):
                    super()._add_info(vector_infos, {key: value}, env_num)
        return vector_infos


class EnvsHere(AnyInfo, gym.vector.SyncVectorEnv):
    pass


class EnvsInWorkers(AnyInfo, gym.vector.AsyncVectorEnv):
    pass


def with_joint_actions(make_one: Callable[[], gym.Env]) -> gym.Env:
    env = make_one()
    return JointActions(env) if choices_of(env.action_space) else env


def make_in_worker(make_one: Callable[[], gym.Env], parent: int, *keys: int) -> gym.Env:
    if os.getpid() != parent:
        for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):  # these are for the parent, which stops its workers
            signal.signal(getattr(signal, name), signal.SIG_IGN)
        threading.Thread(target=end_with_parent, daemon=True).start()
        seed_globals(*keys)
    return SendableInfo(make_one())


def vectorize(args: Flags, joint: bool, makers: Sequence[Callable[[], gym.Env]], **settings: Any) -> Any:
    """With `joint`, actions of several parts become Discrete ones."""
    makers = [partial(with_joint_actions, make) for make in makers] if joint else makers
    if args.async_envs:
        check_memory("a process for each environment", len(makers) * WORKER_BYTES, "drop --async-envs")
        makers = [partial(make_in_worker, make, os.getpid(), args.seed, 2, index) for index, make in enumerate(makers)]
        settings["context"] = "spawn"  # a fork can deadlock once JAX or torch has threads
    envs: Any = (EnvsInWorkers if args.async_envs else EnvsHere)(makers, **settings)
    if envs.call("has_wrapper_attr", "own_action_space")[0]:
        envs.own_action_space = envs.get_attr("own_action_space")[0]
    return envs


def kill_workers(envs: Any) -> None:
    for worker in getattr(envs.unwrapped, "processes", []):
        worker.kill()
        worker.join()


def close_envs(envs: Any, abandon: bool = False) -> None:
    """Gymnasium's close() hangs or raises once a worker has died or hangs, so then the workers are killed."""
    workers = getattr(envs.unwrapped, "processes", [])
    if not (workers and abandon) and all(worker.is_alive() for worker in workers):
        with suppress(EOFError, ConnectionError):  # a worker may be dying right now
            envs.close()
    kill_workers(envs)
    envs.unwrapped.closed = True
