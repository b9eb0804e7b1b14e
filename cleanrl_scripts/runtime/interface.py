"""What the runtime needs from an algorithm, from a framework and from a kind of observation."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Flags = Any  # each script has its own dataclass of flags
Arrays = dict[str, np.ndarray]


class Framework(Protocol):
    """torch or JAX."""

    libraries: tuple[str, ...]  # whose versions a run records

    def set_up(self, args: Flags, names: dict[str, Any], stack: ExitStack) -> str:
        """Seed and configure it until `stack` closes, and name the device."""

    def compiles(self, args: Flags) -> bool: ...

    def building(self) -> AbstractContextManager:
        """A context in which making an agent leaves the global random state alone."""

    def networks(self, agent: Any) -> list[str]:
        """The names of the agent's parts that hold weights: "policy", and such as targets and critics."""

    def weights(self, agent: Any, part: str = "policy") -> Arrays:
        """As a model file holds them."""

    def load_weights(self, agent: Any, weights: Arrays, part: str = "policy") -> None: ...

    def random_state(self) -> Arrays: ...

    def set_random_state(self, arrays: Mapping[str, np.ndarray]) -> None: ...

    def stored_name(self, path: str) -> str:
        """The name in a checkpoint of the array at this path of attributes."""

    def is_constant(self, value: Any) -> bool:
        """Whether `value` only describes, like a device or a dtype, so that a checkpoint can leave it out."""

    def to_array(self, value: Any) -> tuple[np.ndarray, Any] | None:
        """A tensor's numbers and a note, in JSON, for `from_array`; None for anything else."""

    def from_array(self, array: np.ndarray, note: Any, live: Any) -> Any:
        """The tensor again. `live` is what a fresh agent has in its place."""

    def get_state(self, value: Any) -> dict[str, Any] | None:
        """The parts of one of the framework's own objects, such as an optimizer; None for anything else."""

    def set_state(self, value: Any, state: dict[str, Any]) -> None: ...


class View(Protocol):
    """How the agent sees observations: as vectors or as stacks of frames."""

    kind: str  # "vectors" or "images"
    libraries: tuple[str, ...]

    def fit_flags(self, script: "Script", args: Flags, given: Collection[str]) -> Flags:
        """A new run's flags, with any that the environment decides."""

    def adapt(self, env: Any) -> Any:
        """A plain environment, with observations of a type that the algorithm takes."""

    def problem(self, env: Any) -> str | None:
        """Why this view cannot show the observations of a plain environment."""

    def making_envs(self, script: "Script", args: Flags) -> AbstractContextManager:
        """A context that explains what is wrong with the flags when the algorithm's `make_envs` fails."""

    def make_eval_env(self, script: "Script", args: Flags) -> Any: ...

    def check_playable(self, script: "Script", args: Flags, env: Any) -> None:
        """Warn if a model with these flags was trained on another game than the user's `env`."""

    def agent_space(self, space: Any) -> Any:
        """The agent's observation space, given that of `make_eval_env`."""

    def to_batch(self, space: Any, observation: Any) -> tuple[np.ndarray, bool]:
        """The agent's input, and whether `observation` was a batch already."""


@dataclass
class Script:
    """An algorithm and the parts of the runtime that serve it. `script["train"]` is a name that the script defines.

    SCRIPT                         the name that marks its files
    Args                           a dataclass of flags, with those that every script has
    make_env(args)                 one plain environment, made with `args.env_kwargs`
    make_envs(args, vectorize)     all of them, from `make_env`, joined by `vectorize(makers, autoreset_mode=...)`
    Agent(args, observation_space, action_space)
                                   has `act(observations)`, which may take `deterministic=True` for evaluation, and
                                   its policy's weights in `policy` (torch) or `state.policy` (JAX)
    train(args, envs, agent, buffer, run)
                                   loops while `run.continues()`, and calls `run.advance` after each vector step
    ReplayBuffer(args, observation_space, action_space)
                                   optional, and may be named Rollout; without it, `buffer` is None
    to_env_actions(actions, space) optional; turns a batch of the agent's actions into the environment's

    A script for images also has `atari_game(env_id)`, `make_pixel_env(args)` and EVAL_EPSILON. The annotation of the
    agent's `action_space` says which actions it takes. A ValueError that begins with a flag is reported as bad input.
    """

    names: dict[str, Any]  # the script's globals, so that a later cell or a test can replace one
    framework: Framework
    view: View
    ranges: Mapping[str, Any]  # for each flag, a type with rules
    stock: Collection[str]  # fingerprints of this algorithm as we have shipped it; none if it is a user's
    watchers: Collection[Callable] = ()  # each is made from the script and its flags, and sees rewards and episode ends
    packer: Callable | None = None  # makes the buffer with --compress-frames

    def __getitem__(self, name: str) -> Any:
        return self.names[name]

    @property
    def name(self) -> str:
        return self.names["SCRIPT"]
