"""Joining environments into a vector, in this process or in one process each."""

import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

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


def make_in_worker(make_one: Callable[[], gym.Env], parent: int, *keys: int) -> gym.Env:
    if os.getpid() != parent:
        for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):  # these are for the parent, which stops its workers
            signal.signal(getattr(signal, name), signal.SIG_IGN)
        threading.Thread(target=end_with_parent, daemon=True).start()
        seed_globals(*keys)
    return make_one()


def vectorize(args: Flags, makers: Sequence[Callable[[], gym.Env]], **settings: Any) -> gym.vector.VectorEnv:
    if not args.async_envs:
        return gym.vector.SyncVectorEnv(makers, **settings)
    check_memory("a process for each environment", len(makers) * WORKER_BYTES, "lower --num-envs, or drop --async-envs")
    makers = [partial(make_in_worker, make, os.getpid(), args.seed, 2, index) for index, make in enumerate(makers)]
    return gym.vector.AsyncVectorEnv(makers, context="spawn", **settings)  # a fork can deadlock once there are threads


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
