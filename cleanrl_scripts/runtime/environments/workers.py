"""What a process that holds an environment needs, on its side and on its parent's."""

import importlib
import multiprocessing
import operator
import os
import pickle
import runpy
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil

from .seeding import seed_globals

WORKER_BYTES = 50e6  # the least that a process with NumPy and Gymnasium takes


class WorkerDied(RuntimeError):
    def __init__(self, whose: str, code: int | None) -> None:
        cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        super().__init__(f"the worker of {whose} died with exit code {code}{cause}")


class ThisRuntime:
    def __reduce__(self) -> tuple:
        return runpy.run_path, (str(Path(__file__).parent.parent / "beside.py"),)


@dataclass
class Portable:
    """A maker that a worker unpickles only after it has found this runtime, which need not be the installed one."""

    make: Callable[[], gym.Env]

    def __call__(self) -> gym.Env:
        return self.make()

    def __reduce__(self) -> tuple:
        return operator.getitem, ((ThisRuntime(), self.make), 1)


def end_with_parent() -> None:
    """A worker that hangs in `step` would outlive a run that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        kill_tree(psutil.Process())


def settle_in(with_torch: bool, *keys: int) -> None:
    """The first thing that a worker does."""
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):  # these are for the parent, which stops its workers
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    multiprocessing.current_process().daemon = False  # or the environment could not start a process of its own
    threading.Thread(target=end_with_parent, daemon=True).start()
    if with_torch:  # now, so that it is seeded before the environment imports it
        importlib.import_module("torch")
    seed_globals(*keys)


def kill_children(process: psutil.Process) -> None:
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


def kill_tree(process: psutil.Process) -> None:
    kill_children(process)
    process.kill()


def kill(worker: Any) -> None:
    """With any process that its environment has started."""
    if worker.is_alive() and worker.pid != os.getpid():
        with suppress(psutil.NoSuchProcess):
            kill_tree(psutil.Process(worker.pid))
    worker.join()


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

    def try_method(self, name: str, *arguments: Any) -> tuple[Any, Exception | None, str]:
        """Its result, or its error and the traceback. Gymnasium ends a worker in which an error is raised."""
        try:
            return self.get_wrapper_attr(name)(*arguments), None, ""
        except Exception as error:
            plain = RuntimeError(f"{type(error).__name__}: {error}")
            return None, sendable({"error": error}).get("error", plain), traceback.format_exc()
