"""A script's declaration, checked, with its framework and its text."""

import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .declaration import VERSION, Declaration, Images
from .flags.groups import Flags
from .frameworks.base import Framework

# The flags that the runtime reads from a script's own `Args`: always, and for each thing that it may declare.
NEEDED_FLAGS = {
    "always": "env_id env_kwargs num_envs total_timesteps seed exp_name tags runs_dir track cuda",
    "replay": "buffer_size batch_size learning_starts",
    "rollouts": "num_steps num_minibatches",
    "images": "screen_size frame_stack grayscale auto_fire",
}
CHOICES = {
    "observations": ("vectors", "images"),
    "actions": ("discrete", "masked", "continuous"),
    "learns_from": ("replay", "rollouts", None),
}


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """`Declaration` explains all but the first three fields."""

    framework: Framework
    file: Path | None  # None in a notebook
    source: str  # the text of the file or cell; empty where Python has not kept it

    version: int
    name: str
    flags: Any
    observations: str
    images: Images | None = None
    actions: str
    to_env_actions: Callable[[np.ndarray, Any], np.ndarray] | None = None
    make_env: Callable[[Flags], gym.Env]
    join_envs: Callable[..., gym.vector.VectorEnv]
    agent: Callable[..., Any]
    buffer: Callable[..., Any] | None = None
    learns_from: str | None = None
    train: Callable[..., None]
    play: Callable[[Any, Any], Any]
    outputs: Callable[[Any, Any], Any]
    networks: Mapping[str, str | None]
    normalized: Sequence[str] = ()
    warm_start: Callable[[Flags], Mapping[str, Any]] = lambda args: {}
    one_thread: Callable[[Flags], bool] = lambda args: False
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    relatives: Mapping[str, str] = field(default_factory=dict)

    def warm_up(self, args: Flags) -> int:
        """The steps that fill the replay buffer before the first update."""
        return args.learning_starts if self.learns_from == "replay" else 0

    def command(self, flags: Mapping[str, Any]) -> str:
        """What to type to run this script with these flags."""
        if self.file is None:
            return f"main(Args({', '.join(f'{name}={value!r}' for name, value in flags.items())}))"
        return shlex.join([sys.executable, str(self.file), *words_for(flags)])


def words_for(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple | list) else [value])]
    return words


def checked(declaration: Declaration, framework: Framework, file: Path | None, source: str) -> Algorithm:
    """A fault here is a mistake in the script, so it raises a TypeError that keeps its traceback."""
    version = declaration.get("version")
    if version != VERSION:
        raise TypeError(f"the declaration has version {version}, and this runtime reads {VERSION}; upgrade the package")
    for problem, keys in [
        ("lacks", Declaration.__required_keys__ - declaration.keys()),
        ("has the unknown", declaration.keys() - Declaration.__annotations__.keys()),
    ]:
        if keys:
            raise TypeError(f"the declaration {problem} {sorted(keys)}; runtime/declaration.py explains each key")
    keys_and_values: Mapping[str, Any] = declaration
    for key, choices in CHOICES.items():
        if keys_and_values.get(key) not in choices:
            raise TypeError(f'the declaration\'s "{key}" must be one of {choices}')
    algorithm = Algorithm(framework=framework, file=file, source=source, **keys_and_values)
    if (algorithm.observations == "images") != (algorithm.images is not None):
        raise TypeError('the declaration needs "images" if, and only if, its "observations" are "images"')
    if "policy" not in algorithm.networks:
        raise TypeError('the declaration\'s "networks" lacks "policy", which is what a model file holds')
    needed = " ".join(
        NEEDED_FLAGS.get(kind or "", "") for kind in ("always", algorithm.learns_from, algorithm.observations)
    )
    lacking = set(needed.split()) - {flag.name for flag in fields(algorithm.flags)}
    if lacking:
        raise TypeError(f"for what the script declares, its Args needs {sorted(lacking)}")
    return algorithm
