"""One environment in a process of its own, where it cannot share a simulator with those that are being trained on.

The process starts afresh and is sent what it needs. It does not import the main module again, as multiprocessing's
would, so a program needs no `if __name__ == "__main__"` for it.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil

from ..errors import explaining
from .seeding import seed_globals
from .workers import SendableInfo, WorkerDied, kill_tree

CLOSING_S = 10  # how long the environment may take to close
START = f"""
import pickle, runpy, sys
sys.path[:], beside = pickle.load(sys.stdin.buffer)
runpy.run_path(beside)
from {__name__} import serve
serve()
"""


def send(pipe: Any, message: Any) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()


def end_with_parent(parent: psutil.Process) -> None:
    while parent.is_running():
        time.sleep(1)
    kill_tree(psutil.Process())


def serve() -> None:
    """The worker's side: it answers over its standard output, and the environment prints to the error output."""
    orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):  # these are for the parent
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=end_with_parent, args=[psutil.Process().parent()], daemon=True).start()
    env: Any = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, value = pickle.load(orders)
            try:
                if method == "make":
                    make, specs = pickle.loads(value)
                    gym.registry.update(specs)
                    env = SendableInfo(make())
                    answer = env.observation_space, env.action_space
                elif method == "reset":
                    seed_globals(value)
                    answer = env.reset(seed=value)
                else:
                    answer = env.step(value)
            except Exception:
                send(answers, (False, traceback.format_exc()))
            else:
                send(answers, (True, answer))
    if env is not None:
        env.close()


class EnvApart(gym.Env):
    """`make` is sent by value if it is from `script_module`, so that the worker need not import the framework."""

    def __init__(self, make: Callable[[], gym.Env], env_id: str, script_module: str) -> None:
        specs = {env_id: gym.registry[env_id]} if env_id in gym.registry else {}  # a program may have registered it
        by_value = [sys.modules[script_module]] if script_module in sys.modules else []
        with explaining(f"--eval-frequency plays {env_id} in another process, and cannot send it there"):
            for module in by_value:
                cloudpickle.register_pickle_by_value(module)
            try:
                order = cloudpickle.dumps((make, specs))
            finally:
                for module in by_value:
                    cloudpickle.unregister_pickle_by_value(module)
        self.worker: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", START], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        try:
            send(self.worker.stdin, (sys.path, os.path.join(os.path.dirname(os.path.dirname(__file__)), "beside.py")))
            self.observation_space, self.action_space = self.ask("make", order)
        except BaseException:
            self.kill()
            raise

    def ask(self, method: str, value: Any) -> Any:
        self.busy = True
        try:
            send(self.worker.stdin, (method, value))
            succeeded, answer = pickle.load(self.worker.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerDied("the evaluation's environment", self.worker.wait()) from None
        self.busy = False
        if not succeeded:
            raise RuntimeError(f"the evaluation's environment raised, in its own process:\n{answer}")
        return answer

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.ask("reset", seed)

    def step(self, action: Any) -> Any:
        return self.ask("step", action)

    def kill(self) -> None:
        if self.worker.poll() is None:
            with suppress(psutil.NoSuchProcess):
                kill_tree(psutil.Process(self.worker.pid))
        self.worker.wait()

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self.worker.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.worker.wait(0 if self.busy else CLOSING_S)
        self.kill()
        self.worker.stdout.close()
