"""One environment in a process of its own, where it cannot share a simulator with those that are being trained on.

The process starts afresh and is sent what it needs. It does not import the main module again, as multiprocessing's
would, so a program needs no `if __name__ == "__main__"` for it.
"""

import atexit
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import isclass, isfunction
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import gymnasium as gym
import psutil
from gymnasium.envs.registration import EnvSpec

from ..errors import explaining
from ..flags.definitions import Flags
from .seeding import seed_globals
from .workers import SendableInfo, WorkerDied, kill_children, kill_tree

CLOSING_S = 10  # how long the environment may take to close
BESIDE = Path(__file__).absolute().parent.parent / "beside.py"
# Ctrl-C and a closed terminal are for the parent. Orders and answers take over the standard input and output, before
# any import can print, and the environment prints to the error output.
START = f"""
import json, os, runpy, signal, sys
for name in {{"SIGINT", "SIGHUP"}} & set(dir(signal)):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
orders, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
parent, beside, sys.path[:] = json.loads(sys.argv.pop())
runpy.run_path(beside)
from {__name__} import serve
serve(parent, orders, answers)
"""


def send(pipe: Any, message: Any) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()


@contextmanager
def sending_by_value(module_name: str) -> Iterator[None]:
    """A script's functions travel as code, so that the worker imports neither the script nor its framework."""
    modules = [sys.modules[module_name]] if module_name in sys.modules else []
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def named_in_main(args: Flags) -> dict[str, Any]:
    """What wrappers and registered ids call `__main__:NAME`. The worker has another main module."""
    texts = [*args.wrappers, *(str(spec.entry_point) for spec in gym.registry.values())]
    texts += [str(spec.vector_entry_point) for spec in gym.registry.values()]
    paths = [text.removeprefix("__main__:") for text in texts if text.startswith("__main__:")]
    names = {path.partition("=")[0].partition(".")[0].strip() for path in paths}
    return {name: value for name, value in vars(sys.modules["__main__"]).items() if name in names}


def by_name(spec: EnvSpec, script_module: str) -> EnvSpec:
    """So that the worker imports an environment's module only if it makes that environment."""
    maker: Any = spec.entry_point
    if not (isclass(maker) or isfunction(maker)) or maker.__module__ in ("__main__", script_module):
        return spec
    module, name = maker.__module__, maker.__name__
    if getattr(sys.modules.get(module), name, None) is not maker:
        return spec
    return replace(spec, entry_point=f"{module}:{name}")


def pack(make: Callable[[Flags], gym.Env], args: Flags) -> bytes:
    """With every id that is registered here, since one environment may make another."""
    specs = {}
    with sending_by_value(type(args).__module__):
        for env_id, spec in gym.registry.items():
            try:
                specs[env_id] = cloudpickle.dumps(
                    spec if env_id == args.env_id else by_name(spec, type(args).__module__)
                )
            except Exception:
                if env_id == args.env_id:
                    raise
        return cloudpickle.dumps((make, args, specs, named_in_main(args)))


def unpack_and_make(package: bytes) -> gym.Env:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # by the module that registered it in the parent
    make, args, specs, in_main = pickle.loads(package)
    vars(sys.modules["__main__"]).update(in_main)
    for env_id, spec in specs.items():
        try:
            gym.registry[env_id] = pickle.loads(spec)
        except Exception:
            if env_id == args.env_id:
                raise
    seed_globals(args.seed)
    return SendableInfo(make(args))


def end_with_parent(pid: int) -> None:
    """A worker that hangs in `step` would outlive a run that was killed."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    kill_tree(psutil.Process())


def serve(parent: int, orders: BinaryIO, answers: BinaryIO) -> None:
    """The worker's side."""
    threading.Thread(target=end_with_parent, args=[parent], daemon=True).start()
    atexit.register(kill_children, psutil.Process())  # they ignore Ctrl-C, as this process does
    if hasattr(os, "register_at_fork"):  # a child that kept the pipe open would hide this process's death
        os.register_at_fork(after_in_child=lambda: os.dup2(2, answers.fileno()))
    env: Any = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, value = pickle.load(orders)
            try:
                if method == "make":
                    env = unpack_and_make(value)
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
    """Each reset needs a seed, which also seeds the worker's global generators."""

    def __init__(self, make: Callable[[Flags], gym.Env], args: Flags) -> None:
        problem = f"--eval-frequency plays {args.env_id} in another process, and cannot send it there"
        with explaining(f"{problem}; define it in a module that can be imported"):
            package = pack(make, args)
        surroundings = json.dumps([os.getpid(), str(BESIDE), list(map(str, sys.path))])
        command = [sys.executable, "-P", "-c", START, surroundings]
        self.worker: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.busy = True  # it owes an answer
        try:
            self.observation_space, self.action_space = self.ask("make", package)
        except BaseException:
            self.close()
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

    def close(self) -> None:
        try:
            if not self.busy:
                self.worker.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    self.worker.wait(CLOSING_S)
        finally:
            if self.worker.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    kill_tree(psutil.Process(self.worker.pid))
            self.worker.wait()
            self.worker.stdout.close()
            with suppress(OSError):  # an order may be left in it
                self.worker.stdin.close()
