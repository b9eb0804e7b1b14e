"""Joining environments into a vector, in this process or in one process each."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..flags.definitions import Flags
from ..memory_limit import check_memory
from .images import LossWatch
from .notes import Notes, success_in
from .scores import OWN_RETURN
from .single import OwnSpaces, converter_in
from .workers import WORKER_BYTES, Portable, SendableInfo, WorkerDied, kill, settle_in

DYING_S = 5  # how long after closing its pipe a worker may take to end


def make_room_for_floats(vector_infos: dict[str, Any], env_info: dict[str, Any]) -> None:
    """Gymnasium takes an array's type from the first environment, so after a 0 there it would cut a 0.5 to 0."""
    for key, value in env_info.items():
        array = vector_infos.get(key)
        if isinstance(array, np.ndarray) and array.dtype.kind in "biu" and isinstance(value, float | np.floating):
            vector_infos[key] = array.astype(np.float64)


class Joined(gym.vector.VectorEnv):
    """What our vector environments add to Gymnasium's."""

    own_spaces: OwnSpaces
    notes: Notes

    def call_first(self, name: str, *arguments: Any) -> Any:
        """What a method of the first environment gives. AttributeError if it has none of that name."""
        raise NotImplementedError

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        """Gymnasium merges each `info` into arrays, and raises where types or shapes differ. We skip those."""
        if not env_info:
            return vector_infos
        env_info.pop(OWN_RETURN, None)
        if "final_obs" in env_info and "final_info" in env_info:
            self.notes.own_returns[env_num] = env_info["final_info"].pop(OWN_RETURN, math.nan)
            self.notes.successes[env_num] = success_in(env_info["final_info"])
        if env_num:
            make_room_for_floats(vector_infos, env_info)
        try:
            return super()._add_info(vector_infos, env_info, env_num)
        except Exception:
            for key, value in env_info.items():
                with suppress(Exception):
                    super()._add_info(vector_infos, {key: value}, env_num)
        return vector_infos


class EnvsHere(Joined, gym.vector.SyncVectorEnv):
    def call_first(self, name: str, *arguments: Any) -> Any:
        return self.envs[0].get_wrapper_attr(name)(*arguments)


class EnvsInWorkers(Joined, gym.vector.AsyncVectorEnv):
    def check_alive(self, index: int) -> None:
        if (code := self.processes[index].exitcode) is not None:
            raise WorkerDied(f"environment {index}", code) from None

    @contextmanager
    def naming_the_dead(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            if all(self.parent_pipes):  # else it is the environment's own error, which a worker has passed on
                deadline = time.monotonic() + DYING_S
                while time.monotonic() < deadline:
                    for index in range(self.num_envs):
                        self.check_alive(index)
                    time.sleep(0.01)
            raise

    def wait_for(self, index: int) -> None:
        """A dead worker's pipe stays open if a process that it started lives on, so waiting for it would never end."""
        pipe = self.parent_pipes[index]
        while pipe and not pipe.poll(1):
            if not self.processes[index].is_alive() and not pipe.poll():  # it may have left last words
                self.check_alive(index)

    def _poll_pipe_envs(self, timeout: float | None = None) -> bool:
        if timeout is None:
            for index in range(self.num_envs):
                self.wait_for(index)
        return super()._poll_pipe_envs(timeout)

    def _check_spaces(self) -> None:
        with self.naming_the_dead():
            super()._check_spaces()

    def reset(self, **options: Any) -> Any:
        with self.naming_the_dead():
            return super().reset(**options)

    def step(self, actions: Any) -> Any:
        with self.naming_the_dead():
            return super().step(actions)

    def call_first(self, name: str, *arguments: Any) -> Any:
        """Gymnasium's `call` would have every worker do it."""
        self._assert_is_running()
        if self._state != gym.vector.async_vector_env.AsyncState.DEFAULT:
            raise RuntimeError(f"cannot call {name} while the workers' answers to {self._state.value} are unread")
        with self.naming_the_dead():
            self.parent_pipes[0].send(("_call", ("try_method", (name, *arguments), {})))
            self.wait_for(0)
            outcome, is_alive = self.parent_pipes[0].recv()
        self._raise_if_errors([is_alive] + [True] * (self.num_envs - 1))
        result, error, trace = outcome
        if error is not None:
            raise error from RuntimeError(f"in the worker of environment 0:\n{trace}")
        return result


def make_watched(make_one: Callable[[], gym.Env]) -> gym.Env:
    env = make_one()
    converter = converter_in(env)
    return LossWatch(env, converter) if converter and converter.strict else env


def make_in_worker(make_one: Callable[[], gym.Env], parent: int, with_torch: bool, *keys: int) -> gym.Env:
    if os.getpid() != parent:  # Gymnasium also makes one in the parent, to read its spaces
        settle_in(with_torch, *keys)
    return SendableInfo(make_one())


def vectorize(args: Flags, makers: Sequence[Callable[[], gym.Env]], **settings: Any) -> Joined:
    """What the script's `join_envs` gets in place of SyncVectorEnv."""
    makers = [partial(make_watched, make) for make in makers]
    if args.async_envs:
        check_memory("a process for each environment", len(makers) * WORKER_BYTES, "drop --async-envs")
        parent = os.getpid(), "torch" in sys.modules
        makers = [partial(make_in_worker, make, *parent, args.seed, 2, index) for index, make in enumerate(makers)]
        makers = [Portable(make) for make in makers]
        settings["context"] = "spawn"  # a fork can deadlock once JAX or torch has threads
    envs = EnvsInWorkers(makers, **settings) if args.async_envs else EnvsHere(makers, **settings)
    if not envs.call("has_wrapper_attr", "own_spaces")[0]:
        close_envs(envs)
        raise TypeError("join_envs must make its environments with `make_one`, or wrappers and checks miss them")
    envs.own_spaces, envs.notes = envs.get_attr("own_spaces")[0], Notes(envs.num_envs)
    return envs


def kill_workers(envs: gym.vector.VectorEnv) -> None:
    if isinstance(envs.unwrapped, gym.vector.AsyncVectorEnv):
        for worker in envs.unwrapped.processes:
            kill(worker)


def close_envs(envs: gym.vector.VectorEnv, abandon: bool = False) -> None:
    """Gymnasium's close() hangs or raises once a worker has died or hangs, so then the workers are killed."""
    workers = envs.unwrapped.processes if isinstance(envs.unwrapped, gym.vector.AsyncVectorEnv) else []
    if not (workers and abandon) and all(worker.is_alive() for worker in workers):
        with suppress(EOFError, ConnectionError, WorkerDied):  # a worker may be dying right now
            envs.close()
    kill_workers(envs)
    envs.unwrapped.closed = True
