"""Counts the results that a script reads back from its device."""

import argparse
import importlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from copy import copy
from io import StringIO
from typing import Any, NamedTuple

import numpy as np

from ..common.cli import require
from ..common.table_formats import Table
from .proxy import Proxy

SCRIPTS = ["dqn", "dqn_jax", "dqn_atari", "dqn_atari_jax", "rainbow", "rainbow_atari"]
SCRIPTS += ["sac_continuous", "sac_continuous_jax", "td3_continuous"]
# What hands a value to the host, or has a shape that depends on one.
TORCH_READS = {"cpu", "item", "tolist", "nonzero", "masked_select", "unique", "equal"}
TORCH_READS |= {"__array__", "__bool__", "__float__", "__index__", "__int__"}


@contextmanager
def torch_reads(agent: Any, count: Callable[[], None]) -> Iterator[Any]:
    from torch.overrides import TorchFunctionMode

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function.__name__ in TORCH_READS:
                count()
            return function(*args, **kwargs or {})

    with Counting():
        yield agent


@contextmanager
def jax_reads(agent: Any, count: Callable[[], None]) -> Iterator[Any]:
    """Boxes what the agent's jitted functions return. A box can be passed back in, or read, and nothing else."""
    import jax

    class Box:
        def __init__(self, array: Any) -> None:
            self.array = array

        def __array__(self, dtype: Any = None, **_: Any) -> np.ndarray:
            count()
            return np.array(self.array, dtype)

        def __float__(self) -> float:
            return float(self.__array__())

        def __bool__(self) -> bool:
            return bool(self.__array__())

    def unbox(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.array if isinstance(leaf, Box) else leaf, tree)

    def boxing(function: Callable) -> Callable:
        return lambda *args: jax.tree.map(Box, function(*unbox(args)))

    twin = copy(agent)
    vars(twin).update({name: boxing(value) for name, value in vars(agent).items() if hasattr(value, "lower")})
    yield twin
    agent.state = unbox(twin.state)


class Syncs(NamedTuple):
    updates: float  # each a mean over the vector steps of learning
    reads: float
    reads_to_log: int  # in each log of the losses


def count_syncs(script: Any, args: Any) -> Syncs:
    reads, marks = [0], []

    def count() -> None:
        reads[0] += 1

    def counted_train(args: Any, envs: Any, agent: Any, buffer: Any, run: Any) -> None:
        def marking() -> bool:
            before, remain = reads[0], run.continues()
            if run.global_step > args.learning_starts:
                marks.append((run.updates, before, reads[0] - before))
            reads[0] = before
            return remain

        with (jax_reads if hasattr(script, "jax") else torch_reads)(agent, count) as counted:
            script.train(args, envs, counted, buffer, Proxy(run, continues=marking))

    with redirect_stdout(StringIO()):
        script.main(args, train=counted_train)
    updates, in_loop, _ = np.subtract(marks[-1], marks[0]) / (len(marks) - 1)
    return Syncs(updates, in_loop, max(to_log for _, _, to_log in marks))


def syncs(options: argparse.Namespace) -> int:
    require("torch,jax", "torch", "flax")
    rows, count = [], options.num_envs
    for name in SCRIPTS:
        script = importlib.import_module(f"cleanrl_scripts.{name}")
        flags = {"env_id": "Pendulum-v1"} if "continuous" in name else {"start_e": 0.0, "end_e": 0.0}
        flags |= {"num_envs": count, "learning_starts": 10 * count, "total_timesteps": 21 * count}
        with tempfile.TemporaryDirectory() as folder:
            args = script.Args(**flags, buffer_size=100 * count, runs_dir=folder, eval_episodes=0, cuda=False)
            found = count_syncs(script, args)
        rows.append([name, *(f"{value:g}" for value in (found.updates, found.reads, found.reads / count, found[2]))])
    header = ["Script", "Updates a vector step", "Syncs a vector step", "Syncs a step", "Reads in each log"]
    print(Table("", header, rows).markdown())
    return 0
