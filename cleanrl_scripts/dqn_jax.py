# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "flax>=0.12",
#   "jax>=0.10",
#   "optax>=0.2.6",
#   "gymnasium>=1.4",
#   "tensorboard",
#   "tyro>=1",
#   "wandb>=0.22.1",
#   "filelock>=3.13",
#   "imageio[ffmpeg]>=2.34",
#   "numpy>=2",
#   "psutil>=5.9",
#   "pydantic>=2.11",
#   "safetensors>=0.8",
#   "tqdm>=4.66",
#   "gymnasium[classic-control]>=1.4",
# ]
# ///
# Built by `python -m cleanrl_scripts.bundle` from cleanrl_scripts/short/dqn_jax.py.
# In a repository, edit that file and build again. A copy of your own can be edited as it is.
"""DQN (Mnih et al., 2015, https://doi.org/10.1038/nature14236) for flat observations and discrete actions.

Unlike the paper: a small MLP, Adam, a squared loss by default, and several environments that share one buffer.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, Discrete

SCRIPT = "dqn_jax"  # marks the files that this script writes, even if you rename it


@dataclass
class Args:
    """Train DQN. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    action_masks: bool = False  # play and bootstrap from legal actions only, as info["action_mask"] has them
    num_envs: int = 1  # environments that step together
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 500_000  # steps to train for

    hidden_sizes: tuple[int, ...] = (120, 84)  # units in each hidden layer
    learning_rate: float = 2.5e-4  # Adam's step size
    loss: Literal["mse", "huber"] = "mse"  # the penalty on the TD error
    max_grad_norm: float | None = None  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 10_000  # transitions kept, over all environments
    batch_size: int = 128  # transitions in an update
    learning_starts: int = 10_000  # steps of random actions before the first update
    train_frequency: int = 10  # steps between rounds of updates
    gradient_steps: int = 1  # updates in a round
    target_network_frequency: int = 500  # steps between target syncs
    tau: float = 1.0  # how far a sync moves the target; 1 copies the network
    start_e: float = 1.0  # epsilon at step 0
    end_e: float = 0.05  # epsilon after its decay
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon decays

    exp_name: str = Path(globals().get("__file__", SCRIPT)).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases


def make_env(args: Args) -> gym.Env:
    return gym.make(args.env_id, **json.loads(args.env_kwargs))


class Masked(gym.Wrapper):
    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return np.append(observation, info["action_mask"]), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return np.append(observation, info["action_mask"]), *outcome, info


def make_envs(args: Args, vectorize: Any = gym.vector.SyncVectorEnv) -> gym.vector.VectorEnv:
    """Environments that show float32 vectors. Each resets in the step that ends its episode, so no step is idle."""

    def make_flat_env() -> gym.Env:
        env: Any = gym.wrappers.FlattenObservation(make_env(args))
        size = env.observation_space.shape[0]
        if args.action_masks:  # each observation ends in its mask, so that the buffer keeps both
            env, size = Masked(env), size + env.action_space.n
        return gym.wrappers.TransformObservation(env, np.float32, Box(-np.inf, np.inf, (size,)))

    return vectorize([make_flat_env] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class Batch(NamedTuple):
    observations: Any  # (batch, features)
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of transitions with one column for each environment."""

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.rows, self.added = args.buffer_size // args.num_envs, 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.next_observations = np.zeros(shape + observation_space.shape, np.float32)
        self.terminated = np.zeros(shape, bool)

    def add(self, transitions: Batch) -> None:
        for name, values in transitions._asdict().items():
            getattr(self, name)[self.added % self.rows] = values
        self.added += 1

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch:
        num_envs = self.rewards.shape[1]
        rows, envs = np.divmod(rng.integers(min(self.added, self.rows) * num_envs, size=batch_size), num_envs)
        return Batch(*(getattr(self, name)[rows, envs] for name in Batch._fields))


class MLP(nn.Module):
    sizes: tuple[int, ...]
    masked: bool = False  # an illegal action gets a value that no maximum picks, in acting and in the target

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        legal = features[:, -self.sizes[-1] :] > 0 if self.masked else True
        for size in self.sizes[:-1]:
            features = nn.relu(nn.Dense(size)(features))
        return jnp.where(legal, nn.Dense(self.sizes[-1])(features), -1e30)


def make_network(args: Args, action_space: Discrete) -> Any:
    return MLP((*args.hidden_sizes, int(action_space.n)), args.action_masks)


def td_target(next_q_values: jax.Array, rewards: jax.Array, terminated: jax.Array, gamma: float) -> jax.Array:
    """r + gamma * max_a Q_target(s', a), or r alone where the episode terminated."""
    return rewards + gamma * ~terminated * next_q_values.max(1)


def td_loss(args: Args, network: Any, params: Any, target_params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    next_q_values = network.apply(target_params, batch.next_observations)
    targets = td_target(next_q_values, batch.rewards, batch.terminated, args.gamma)
    q_values = jnp.take_along_axis(network.apply(params, batch.observations), batch.actions[:, None], 1)[:, 0]
    penalty = optax.huber_loss if args.loss == "huber" else optax.squared_error
    return penalty(q_values, targets).mean(), q_values.mean()


class State(NamedTuple):
    policy: Any  # the Q-network's parameters
    target: Any
    optimizer: Any


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.num_actions, network = int(action_space.n), make_network(args, action_space)
        params = jax.jit(network.init)(jax.random.key(args.seed), np.zeros((1, *observation_space.shape), np.float32))
        clip = optax.clip_by_global_norm(args.max_grad_norm) if args.max_grad_norm else optax.identity()
        optimizer = optax.chain(clip, optax.flatten(optax.adam(args.learning_rate)))  # flat for speed, as in `pack`
        self.state = State(params, jax.tree.map(jnp.copy, params), optimizer.init(params))

        def update(state: State, packed: jax.Array) -> tuple[State, dict[str, jax.Array]]:
            batch = unpack(packed, observation_space.shape[0])
            loss_and_gradients = jax.value_and_grad(partial(td_loss, args, network), has_aux=True)
            (loss, q_values), gradients = loss_and_gradients(state.policy, state.target, batch)
            changes, optimizer_state = optimizer.update(gradients, state.optimizer)
            state = state._replace(policy=optax.apply_updates(state.policy, changes), optimizer=optimizer_state)
            return state, {"td_loss": loss, "q_values": q_values}

        self._act = jax.jit(lambda params, observations: network.apply(params, observations).argmax(1))
        self._update = jax.jit(update, donate_argnums=0)  # donated, so that the state is updated in place
        self._blend = jax.jit(partial(optax.incremental_update, step_size=args.tau), donate_argnums=1)

    def act(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(self._act(self.state.policy, observations))

    def update(self, batch: Batch) -> dict[str, jax.Array]:
        self.state, losses = self._update(self.state, pack(batch))
        return losses  # left on the device: reading them would make the host wait

    def sync_target(self) -> None:
        self.state = self.state._replace(target=self._blend(self.state.policy, self.state.target))


def pack(batch: Batch) -> np.ndarray:
    """For speed, one array: a small update spends much of its time taking in its arguments one by one."""
    return np.concatenate([array.reshape(len(array), -1) for array in batch], 1, dtype=np.float32)


def unpack(packed: jax.Array, features: int) -> Batch:
    actions, rewards, terminated = packed[:, features], packed[:, features + 1], packed[:, -1]
    return Batch(packed[:, :features], actions.astype(int), rewards, packed[:, features + 2 : -1], terminated > 0)


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 until learning starts, then a line from --start-e at step 0 down to --end-e."""
    if step < args.learning_starts:
        return 1.0
    duration = args.exploration_fraction * horizon
    return args.start_e + (args.end_e - args.start_e) * step / duration if step < duration else args.end_e


def train(args: Args, envs: Any, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
    while run.continues():
        actions = run.rng.integers(agent.num_actions, size=args.num_envs)
        if args.action_masks:
            actions = np.array([run.rng.choice(mask.nonzero()[0]) for mask in observations[:, -agent.num_actions :]])
        greedy = run.rng.random(args.num_envs) >= epsilon_at(args, run.global_step, run.horizon)
        if greedy.any():
            actions = np.where(greedy, agent.act(observations), actions)
        shown, rewards, terminated, truncated, info = envs.step(actions + envs.single_action_space.start)
        ended, next_observations = terminated | truncated, shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(Batch(observations, actions, rewards, next_observations, terminated))
        observations = shown

        for step in steps:  # one number for each transition just made, so the schedule ignores --num-envs
            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng))
                    run.updates += 1
            if step > args.learning_starts and step % args.target_network_frequency == 0:
                agent.sync_target()
                run.target_updates += 1


# ======== The algorithm ends here. Below: the runtime, which checks, logs, saves, resumes and evaluates. ========

import ast
import functools
import hashlib
import importlib.util
import itertools
import linecache
import math
import multiprocessing
import os
import pickle
import random
import re
import shlex
import shutil
import signal
import socket
import sys
import threading
import time
import tokenize
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import MISSING, fields, make_dataclass, replace
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from importlib.metadata import version
from inspect import getmembers, isclass, isfunction, ismodule, isroutine, signature
from io import StringIO
from operator import attrgetter
from pathlib import PurePath
from tempfile import TemporaryDirectory
from typing import Annotated, BinaryIO, NoReturn, Protocol, get_type_hints

import flax.linen
import psutil
import pydantic
import safetensors
import safetensors.numpy
import tyro
from filelock import FileLock
from pydantic_core import to_jsonable_python
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm


# ---- errors: Messages and exits.


class BadInput(ValueError):
    """Something that the user can mend without reading code. `main` reports it in a line, with no traceback."""


class Exit(SystemExit):
    """This script's own exits, as opposed to an environment that calls sys.exit."""


class Failure(Exit, Exception):
    """Bad input (code 2) or a failed run (code 1). `except Exception` catches it too; a stop by signal it does not."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return self.args[0]


def say(message: object, file: Any = None) -> None:
    """Print, and carry on if the reader has gone: Ctrl-C ends the `tee` in a pipe first, and terminals get closed."""
    try:
        print(message, file=file, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


def warn(message: object) -> None:
    say(f"warning: {message}", sys.stderr)


def fail(message: object, code: int) -> NoReturn:
    say(f"error: {message}", sys.stderr)
    raise Failure(str(message), code)


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    """Report any failure as bad input. Not for an algorithm's or an environment's code, which keeps its traceback."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
        raise BadInput(f"{problem} ({cause})") from error


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# ---- interface: What the runtime needs from an algorithm, from a framework and from a kind of observation.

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


# ---- guard: Holds an environment to Gymnasium's rules at every step, and says which rule it broke.

BROKEN = "broken environment: "  # begins a plain ValueError, which survives the way back from a worker process
OLD_API = "that is the old Gym API"
STEP_VALUES = "(observation, reward, terminated, truncated, info)"
MADE_BY_GYMNASIUM = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def misfit(space: Any, observation: Any) -> str | None:
    """How an observation's form differs from its space's. Values out of bounds do no harm, and pass."""
    if space.shape is None and isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            try:
                inner = observation[key]
            except (LookupError, TypeError):
                return f"an observation without the part {key!r} that observation_space declares"
            if problem := misfit(part, inner):
                return f"{problem}, in its part {key!r}"
    elif space.shape is not None and getattr(observation, "shape", None) != space.shape:
        found = np.asarray(observation, object)
        if found.size != math.prod(space.shape) or observation is None:
            return f"an observation of shape {found.shape}, but observation_space declares {space.shape}"
    return None


def kind_of(outcome: Any) -> str:
    return f"{len(outcome)} values" if isinstance(outcome, tuple | list) else f"one {type(outcome).__name__}"


def five_values(outcome: Any) -> Any:
    if not isinstance(outcome, tuple | list) or len(outcome) != 5:
        found = kind_of(outcome) + f": {OLD_API}" * (kind_of(outcome) == "4 values")
        raise ValueError(f"{BROKEN}step() returned {found}. Gymnasium expects {STEP_VALUES}")
    return outcome


class ApiGuard(gym.Wrapper):
    """Checks how many values `reset` and `step` return."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec  # so that gym.make(env.spec) needs nothing of ours

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        expected = "reset(seed=None, options=None) to return (observation, info), and step() " + STEP_VALUES
        try:
            outcome: Any = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            if not re.search("reset.. got an unexpected keyword argument '(seed|options)'", str(error)):
                raise
            raise ValueError(f"{BROKEN}{error}: {OLD_API}. Gymnasium expects {expected}") from error
        if not (isinstance(outcome, tuple | list) and len(outcome) == 2 and isinstance(outcome[1], dict | None)):
            raise ValueError(f"{BROKEN}reset() returned {kind_of(outcome)}: {OLD_API}. Gymnasium expects {expected}")
        return outcome

    def step(self, action: Any) -> Any:
        outcome = five_values(self.env.step(action))
        self.step = self.env.step  # type: ignore[method-assign]  # for speed: one step shows which API it has
        return outcome


class Guard(ApiGuard):
    """Checks observations and rewards too, so it goes outside all wrappers, which may have mended them.

    It also hands the environment actions of its own dtype, and makes a reward of one number a float.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.shape, self.dtype = self.observation_space.shape, self.action_space.dtype  # read at every step

    def check(self, method: str, observation: Any) -> None:
        if problem := misfit(self.observation_space, observation):
            raise ValueError(f"{BROKEN}{method}() returned {problem}; make the two agree")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        self.check("reset", observation)
        return observation, info or {}

    def step(self, action: Any) -> Any:
        if isinstance(action, np.integer) and action.dtype != self.dtype:
            action = action.astype(self.dtype)
        outcome: Any = self.env.step(action)
        if type(outcome) is not tuple or len(outcome) != 5:
            five_values(outcome)
        observation, reward, terminated, truncated, info = outcome
        if getattr(observation, "shape", ()) != self.shape:
            self.check("step", observation)
        if not isinstance(reward, (float, int)):
            reward = as_reward(reward)
        return observation, reward, bool(terminated), bool(truncated), info if isinstance(info, dict) else {}


def as_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1:
        raise ValueError(f"{BROKEN}step() returned a reward of shape {array.shape}; combine it into one number")
    try:
        return float(array.item())
    except (TypeError, ValueError):
        raise ValueError(f"{BROKEN}step() returned the reward {reward!r}; return a number") from None


def layers_of(env: gym.Env) -> list[Any]:
    """The wrappers, from the outside in, and last the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    return layers


def with_api_guard(env: gym.Env) -> gym.Env:
    """It goes beneath the wrappers of gym.make, which would trip over the old API before it could be named."""
    for layer in layers_of(env):
        if isinstance(layer, MADE_BY_GYMNASIUM) and not isinstance(layer.env, MADE_BY_GYMNASIUM):
            layer.env = ApiGuard(layer.env)
            break
    return env


# ---- actions: Actions with several parts as one Discrete action, and masks of the legal ones.

JOINT_LIMIT = 4_096  # the network has an output for each joint action, and exploration has to try each


def choices_of(space: Any) -> list[int] | None:
    """How many values each part of an action takes; None unless the space is MultiDiscrete or MultiBinary."""
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return space.nvec.ravel().tolist() if isinstance(space, gym.spaces.MultiDiscrete) else None


def joint_space(space: Any) -> Any:
    return gym.spaces.Discrete(math.prod(choices)) if (choices := choices_of(space)) else space


def from_joint(actions: Any, space: Any) -> np.ndarray:
    """Numbers from 0 as the actions of a Discrete space or one with several parts, whose last part changes fastest."""
    if choices := choices_of(space):
        actions = np.stack(np.unravel_index(actions, choices), -1).reshape(*np.shape(actions), *space.shape)
    return (actions + getattr(space, "start", 0)).astype(space.dtype)


class JointActions(gym.ActionWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space, self.own_action_space = joint_space(env.action_space), env.action_space

    def action(self, action: Any) -> np.ndarray:
        return from_joint(action, self.own_action_space)


def offered_mask(env: Any, observation: Any, info: dict[str, Any]) -> Any:
    if "action_mask" in info:
        return info["action_mask"]
    if isinstance(observation, dict) and "action_mask" in observation:
        return observation["action_mask"]
    return env.get_wrapper_attr("action_masks")() if env and env.has_wrapper_attr("action_masks") else None


class JointMask(np.ndarray):
    """Marks a mask that has its flag for each joint action already."""


def joint_mask(mask: Any, space: Any) -> np.ndarray:
    """One flag for each of the agent's actions. With several parts, `mask` holds each part's flags in turn."""
    choices = choices_of(space) or [int(space.n)]
    flags = (np.concatenate(mask, axis=None) if isinstance(mask, tuple) else np.asarray(mask).ravel()) != 0
    if isinstance(mask, JointMask):
        return flags
    if len(flags) != sum(choices):
        raise ValueError(f"{BROKEN}its action mask has {len(flags)} entries, and {space} needs {sum(choices)}")
    if len(choices) == 1:
        return flags
    return functools.reduce(np.multiply.outer, np.split(flags, np.cumsum(choices)[:-1])).ravel()


class MaskInInfo(gym.Wrapper):
    """Wherever the environment offers its mask, the algorithm finds it in info["action_mask"]."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = env.action_space  # spares each step the way through all the wrappers

    def with_mask(self, observation: Any, info: dict[str, Any], ended: bool) -> dict[str, Any]:
        if (offered := offered_mask(self.env, observation, info)) is None and not ended:
            places = 'info["action_mask"], an action_mask key of its observation, or action_masks()'
            raise ValueError(f"--action-masks needs the environment to offer a mask, as {places}")
        mask = None if offered is None else joint_mask(offered, self.action_space)
        if mask is None or not mask.any():
            if not ended:
                raise ValueError(f"{BROKEN}its action mask is all zeros, yet the episode goes on; end it there")
            mask = np.ones(joint_space(self.action_space).n, bool)
        return info | {"action_mask": mask.view(JointMask) if choices_of(self.action_space) else mask}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self.with_mask(observation, info, ended=False)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self.with_mask(observation, info, terminated or truncated)


# ---- snapshots: All that an agent and a buffer hold, as arrays and a layout in JSON. Nothing is pickled, so loading
# runs no code.
#
# A layout is a tree of {"kind": ..., "parts": {name: layout}}. Loading fills in a freshly made agent, so functions and
# other constants need not be stored, and objects that share a tensor go on sharing it.

Layout = dict[str, Any]
BLOCKS = 16  # a buffer's array is stored in this many pieces, so that neither saving nor loading holds a second copy
CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset, deque)}


def get_state(script: Script, value: Any) -> dict[str, Any] | None:
    """The parts of an object, or None if it has some that Python cannot see, as an open file does."""
    if (state := script.framework.get_state(value)) is not None:
        return state
    if isinstance(value, np.random.Generator):
        return dict(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return dict(value.state_dict())
    is_plain = type(value).__new__ is object.__new__ or type(value).__name__ == "SimpleNamespace"
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
    if is_plain and (slots or hasattr(value, "__dict__")):
        return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    return None


def set_state(script: Script, value: Any, state: dict[str, Any]) -> None:
    if script.framework.get_state(value) is not None:
        script.framework.set_state(value, state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, random.Random):
        value.setstate(state["state"])
    elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    else:
        for name, part in state.items():
            object.__setattr__(value, name, part)  # a frozen dataclass too


def path_of(path: str, name: str, parts: Mapping[str, Any]) -> str:
    """A buffer's helper around one array, like a sum tree, is stored as that array."""
    arrays = [key for key, part in parts.items() if isinstance(part, np.ndarray)]
    return path if arrays == [name] and re.fullmatch("buffer/[^/]+", path) else f"{path}/{name}"


class Snapshot:
    """`layout` and `arrays` of the `roots`, which are not copied. `unsaveable` names what had to be left out."""

    def __init__(self, script: Script, roots: dict[str, Any]) -> None:
        self.script, self.seen = script, dict[int, Any]()
        self.arrays: Arrays = {}
        self.blocks: set[str] = set()  # the arrays that are pieces of the buffer's
        self.unsaveable: list[str] = []
        self.layout = {name: self.save(value, name) for name, value in roots.items()}

    def is_constant(self, value: Any) -> bool:
        described = (self.script["Args"], gym.Space, np.dtype, np.ufunc, partial, PurePath, range, slice, re.Pattern)
        is_code = isroutine(value) or isclass(value) or ismodule(value)
        return is_code or isinstance(value, described) or self.script.framework.is_constant(value)

    def save(self, value: Any, path: str) -> Layout:
        if isinstance(value, Enum):
            return {"kind": "enum", "name": value.name}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self.save_array(value, path)
        if value is None or isinstance(value, bool | int | float | str):
            return {"kind": "plain", "value": value}
        if (tensor := self.script.framework.to_array(value)) is not None:
            self.arrays[self.script.framework.stored_name(path)] = tensor[0]
            return {"kind": "tensor", "note": tensor[1]}
        if self.is_constant(value) or id(value) in self.seen:
            return {"kind": "kept"}
        if kind := next((name for name, container in CONTAINERS.items() if isinstance(value, container)), None):
            return self.save_container(value, kind, path)
        if (state := get_state(self.script, value)) is None:
            self.unsaveable.append(f"{path.replace('/', '.')} (of type {type(value).__name__})")
            return {"kind": "kept"}
        self.seen[id(value)] = value  # held, so that its id is not reused
        parts = {name: self.save(part, path_of(path, name, state)) for name, part in state.items()}
        return {"kind": "object", "class": type(value).__name__, "parts": parts}

    def save_array(self, array: Any, path: str) -> Layout:
        if re.fullmatch("buffer/[^/]+", path) and array.ndim:
            blocks = {f"{path}/{index}": block for index, block in enumerate(np.array_split(array, BLOCKS))}
            self.arrays |= blocks
            self.blocks |= blocks.keys()
            return {"kind": "blocks", "shape": array.shape, "dtype": np.lib.format.dtype_to_descr(array.dtype)}
        self.arrays[self.script.framework.stored_name(path)] = np.asarray(array)
        return {"kind": "array" if isinstance(array, np.ndarray) else "scalar"}

    def save_container(self, value: Any, kind: str, path: str) -> Layout:
        layout: Layout = {"kind": kind, "class": type(value).__name__, "maxlen": getattr(value, "maxlen", None)}
        if kind == "dict" and not all(isinstance(key, str) for key in value):
            layout["keys"] = self.save(list(value), f"{path}/keys")
        parts = container_parts(value, numbered="keys" in layout)
        return layout | {"parts": {name: self.save(part, f"{path}/{name}") for name, part in parts.items()}}


def container_parts(value: Any, numbered: bool = False) -> dict[str, Any]:
    if isinstance(value, dict) and not numbered:
        return dict(value)
    items = value.values() if isinstance(value, dict) else value
    return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), items, strict=True))


def restore(script: Script, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    """What was saved at `path`: `live` itself, changed in place, where that can be done."""
    kind, name = layout["kind"], script.framework.stored_name(path)
    if kind == "plain":
        return layout["value"]
    if kind == "enum" and isinstance(live, Enum):
        return type(live)[layout["name"]]
    if kind == "blocks":
        return restore_blocks(live, layout, path, arrays)
    if kind == "object":
        return restore_object(script, live, layout, path, arrays)
    if kind in CONTAINERS:
        return restore_container(script, live, layout, path, arrays)
    if kind == "kept" or name not in arrays:
        return live
    array = arrays[name]
    if kind == "tensor":
        return script.framework.from_array(array, layout["note"], live)
    if isinstance(live, np.ndarray) and (live.shape, live.dtype) == (array.shape, array.dtype) and live.flags.writeable:
        live[...] = array
        return live
    return array[()] if kind == "scalar" else array


def restore_blocks(live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """A block of zeros is not stored, and is not written either, so that its pages stay untouched."""
    shape, dtype = tuple(layout["shape"]), np.lib.format.descr_to_dtype(layout["dtype"])
    array = live if isinstance(live, np.ndarray) and live.shape == shape else np.zeros(shape, dtype)
    for index, block in enumerate(np.array_split(array, BLOCKS)):
        if f"{path}/{index}" in arrays:
            block[:] = arrays[f"{path}/{index}"]
        elif not is_blank(block):
            block[:] = 0
    return array


def is_blank(block: np.ndarray) -> bool:
    return not np.ascontiguousarray(block).view(bool).any()  # as bools, the scan stops at the first set byte


def own_class(script: Script, name: str) -> Any:
    """A class that the script defines. A checkpoint can ask for no other."""
    found = script.names.get(name)
    return found if isclass(found) and found.__module__ == script["Args"].__module__ else None


def restore_object(script: Script, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    if (state := get_state(script, live)) is None:  # the agent made it while it trained
        if (kind := own_class(script, layout["class"])) is None or hasattr(kind, "state_dict"):
            raise ValueError(f"a fresh agent has no {layout['class']} at {path}; make it in __init__")
        live, state = object.__new__(kind), {}
    shapes = {key: np.empty(0) if part["kind"] == "blocks" else None for key, part in layout["parts"].items()}
    for key, part in layout["parts"].items():
        if key in state or part["kind"] != "kept":
            state[key] = restore(script, state.get(key), part, path_of(path, key, shapes), arrays)
    set_state(script, live, state)
    return live


def restore_container(script: Script, live: Any, layout: Layout, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    kind: Any = CONTAINERS[layout["kind"]]
    old = container_parts(live, numbered="keys" in layout) if isinstance(live, kind) else {}
    parts = {key: restore(script, old.get(key), part, f"{path}/{key}", arrays) for key, part in layout["parts"].items()}
    items: Any = list(parts.values())
    if kind is dict:
        keys = restore(script, None, layout["keys"], f"{path}/keys", arrays) if "keys" in layout else parts
        items = dict(zip(keys, items, strict=True))
    if isinstance(live, kind) and hasattr(live, "clear"):
        live.clear()
        (live.extend if hasattr(live, "extend") else live.update)(items)
        return live
    if hasattr(named := type(live) if isinstance(live, kind) else own_class(script, layout["class"]), "_fields"):
        return named(**parts)
    return deque(items, layout["maxlen"]) if kind is deque else kind(items)


# ---- threads: When more threads slow an update down.


def batch_size_of(args: Flags) -> int:
    """Transitions in an update: as a flag gives it, or else a rollout's share."""
    rollout = args.num_envs * getattr(args, "num_steps", 1)
    return getattr(args, "batch_size", rollout // max(getattr(args, "num_minibatches", 1), 1))


def is_small(args: Flags) -> bool:
    """Whether an update is so little work that handing parts of it to other threads costs more than it saves."""
    return hasattr(args, "hidden_sizes") and batch_size_of(args) * max(args.hidden_sizes, default=0) ** 2 < 4e6


# ---- memory: How much memory a run may take, and the refusal of flags that need more.

WORKER_BYTES = 50e6  # the least that a process with NumPy and Gymnasium takes
BATCH_COPIES = 8  # bytes that an update holds, at the least, for each number in an observation


def memory_limit(root: Path = Path("/")) -> tuple[float, str]:
    """The smallest of the machine's memory, a container's limit and a Slurm job's, in bytes, and whose it is."""
    limits = [(float(psutil.virtual_memory().total), "this machine's")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            file = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, or v2
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    text = (root / "sys/fs/cgroup" / controllers / group.relative_to("/") / file).read_text()
                    limits.append((int(text), "this container's or job's"))
    for name, count in [("SLURM_MEM_PER_NODE", "1"), ("SLURM_MEM_PER_CPU", os.environ.get("SLURM_CPUS_ON_NODE", ""))]:
        with suppress(KeyError, ValueError):
            limits.append((int(os.environ[name]) * int(count) * 2**20 or math.inf, "this Slurm job's"))
    return min(limits)


def check_memory(what: str, size: float, advice: str) -> None:
    limit, whose = memory_limit()
    if size > limit:
        raise BadInput(f"{what} exceeds {whose} {limit / 1e9:.1f} GB of memory; {advice}")


def make_buffer(script: Script, args: Flags, spaces: tuple[Any, Any], observation: Any) -> tuple[Any, float]:
    """The buffer, if there is one, and its bytes. Pages are taken only as it fills, so its size is checked here."""
    batch = batch_size_of(args) * math.prod(spaces[0].shape) * BATCH_COPIES
    check_memory("a batch", batch, "lower --batch-size" if hasattr(args, "batch_size") else "lower --num-envs")
    if (kind := script.names.get("ReplayBuffer") or script.names.get("Rollout")) is None:
        return None, 0
    slots = getattr(args, "buffer_size", args.num_envs * getattr(args, "num_steps", 1))
    advice = "lower --buffer-size" if hasattr(args, "buffer_size") else "lower --num-envs or --num-steps"
    check_memory("the buffer", slots, advice)  # beyond that, NumPy cannot even describe the arrays
    buffer, size, compressed = None, math.inf, getattr(args, "compress_frames", None)
    with suppress(MemoryError):
        if compressed and script.packer:
            buffer, size = script.packer(lambda space: kind(args, space, spaces[1]), spaces[0], observation)
        else:
            buffer, size = kind(args, *spaces), 0
        size += sum(array.nbytes for array in Snapshot(script, {"buffer": buffer}).arrays.values())
    check_memory("the buffer", size, advice + ", or pass --compress-frames" * (compressed is False and not args.resume))
    if slots < args.num_envs:
        raise BadInput(f"--buffer-size must be {args.num_envs} or more with --num-envs {args.num_envs}")
    return buffer, size


# ---- workers: Joining environments into a vector, in this process or in one process each.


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


# ---- evaluation: Playing episodes with a policy, and filming them.

EVAL_STEP_LIMIT = 27_000  # for an environment that never ends an episode


def open_video(env: gym.Env, path: Path) -> Any:
    """A video writer that holds the environment's current frame."""
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # preventing it takes a fork, which JAX forbids
    with explaining("--capture-video needs `pip install imageio[ffmpeg]` and rgb_array frames (MuJoCo: MUJOCO_GL)"):
        import imageio.v2 as imageio

        frame: Any = env.render()
        pixels = "yuv444p" if any(side % 2 for side in frame.shape[:2]) else "yuv420p"  # the usual needs even sides
        path.parent.mkdir(exist_ok=True)
        fps = env.metadata.get("render_fps") or 30
        video = imageio.get_writer(path, fps=fps, macro_block_size=1, pixelformat=pixels)
        video.append_data(frame)
        return video


def try_video(env: gym.Env) -> None:
    """Find out now whether filming works, not after hours of training."""
    env.reset(seed=0)
    with TemporaryDirectory() as scratch:
        open_video(env, Path(scratch, "trial.mp4")).close()


def first_seed(*keys: int) -> int:
    return int(np.random.default_rng(keys).integers(2**30))


def evaluate(
    args: Flags,
    env: gym.Env,
    policy: Callable,
    folder: Path,
    poll: Callable = lambda: None,
    stream: tuple[int, ...] = (1,),
) -> list[float]:
    """Episodes are played one after another, since the first to finish side by side would be the short ones."""
    seed_globals(args.seed, *stream)
    returns, seed = [], first_seed(args.seed, *stream)
    for episode in range(args.eval_episodes):
        poll()
        observation, info = env.reset(seed=seed + episode)
        total, path = 0.0, folder / "videos" / f"seed{args.seed}-{episode}.mp4"
        with open_video(env, path) if args.capture_video else nullcontext() as video:
            for _ in range(EVAL_STEP_LIMIT):
                poll()
                mask = {"action_mask": info["action_mask"]} if getattr(args, "action_masks", False) else {}
                observation, reward, terminated, truncated, info = env.step(policy(observation, **mask))
                total += float(reward)
                features: Any = gym.spaces.flatten(env.observation_space, observation)
                if not math.isfinite(total) or not np.isfinite(features).all():
                    fail(f"non-finite {'observation' if math.isfinite(total) else 'reward'} in the evaluation", 1)
                if video is not None:
                    video.append_data(env.render())
                if terminated or truncated:
                    break
            else:
                warn(f"stopped an evaluation episode after {EVAL_STEP_LIMIT:,} steps")
        returns.append(total)
    return returns


# ---- source: A script's own text, by which a resume tells whether the algorithm is still the run's.

MARK = re.compile(r"^# =+ The algorithm\sends here\b.*\n", re.MULTILINE)


def source_of(script: Script) -> str:
    """The text of the file or notebook cell; empty where Python has not kept it."""
    return "".join(linecache.getlines(script.names.get("__file__") or script["main"].__code__.co_filename))


@cache
def fingerprint(source: str) -> str:
    """A digest of the code above the marked line, whatever its imports, comments, docstrings and layout."""
    algorithm = MARK.split(source)[0]
    lines = StringIO(algorithm).readlines()
    for token in tokenize.generate_tokens(StringIO(algorithm).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]] + "\n"
    for node in ast.walk(ast.parse(algorithm)):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and (is_text or isinstance(node, ast.Import | ast.ImportFrom)):
            for number in range(node.lineno, (node.end_lineno or 0) + 1):
                lines[number - 1] = ""
    # Indentation is code, so only the space within lines goes.
    code = "".join(re.sub(r"(?<=\S)\s+", "", line) + "\n" for line in lines if line.strip())
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def algorithm_of(script: Script) -> str | None:
    return fingerprint(source) if (source := source_of(script)) else None


def is_stock(script: Script) -> bool:
    return algorithm_of(script) in script.stock


def warn_of_another_algorithm(script: Script, folder: Path, record: dict[str, Any]) -> None:
    """A run.json from before fingerprints has none, and then the copy of the script in the folder tells."""
    copies = [
        text for path in sorted(folder.glob("*.py")) if MARK.search(text := "".join(linecache.getlines(str(path))))
    ]
    theirs = record.setdefault("algorithm", fingerprint(copies[0]) if copies else None)
    ours = algorithm_of(script)
    if theirs and ours and theirs != ours and not {theirs, ours} <= set(script.stock):
        warn(f"this script's algorithm differs from the one that began the run, of which {folder} holds a copy")
        record["resumed_with"] = list(dict.fromkeys([*record.get("resumed_with", []), ours]))


# ---- stored: What run.json, a model and a checkpoint say about their run, and reading it back.

FORMAT = 1  # of run.json, the model and the checkpoint
RECORD, CHECKPOINT = "run.json", "checkpoint.npz"
MODEL, BEST_MODEL = "model.safetensors", "best_model.safetensors"
RESUME_FLAGS = {"total_timesteps", "cuda", "checkpoint_seconds", "keep_checkpoint", "eval_frequency", "stop_at_return"}
RESUME_FLAGS |= {"bfloat16"}
# Flags that came after the first release, each with the value that stands for how runs without it were made.
LATER_FLAGS: dict[str, Any] = {
    "wrappers": [],
    "normalize_observations": False,
    "action_masks": False,
    "eval_frequency": 0,
    "stop_at_return": None,
    "init_from": None,
    **dict.fromkeys(["auto_fire", "compress_frames", "bfloat16"], False),
    **dict.fromkeys(["noisy", "double_q", "dueling"], True),
}
# A user's script may have a flag of such a name too. These values hold only for runs that have the flag beside them.
BESIDE = dict.fromkeys(["auto_fire", "compress_frames", "bfloat16"], "screen_size")
BESIDE |= dict.fromkeys(["noisy", "double_q", "dueling"], "noisy_std")
AS_MADE = LATER_FLAGS | {"torch_deterministic": True}  # which only the torch scripts had
RECORD_FIELDS = {"status": Literal["running", "finished", "interrupted", "failed"], "tags": list[str], "wandb_id": str}


def as_made(config: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that a stored run is too old to have, with the values that it was made with."""
    lacking = {name: value for name, value in AS_MADE.items() if name not in config}
    return {name: value for name, value in lacking.items() if name not in BESIDE or BESIDE[name] in config}


def to_json(value: Any) -> Any:
    """Any flag's value as JSON's own types."""
    return to_jsonable_python(value, fallback=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def config_of(args: Flags) -> dict[str, Any]:
    return {field.name: to_json(getattr(args, field.name)) for field in fields(args)} | {"resume": None}


def describe_space(space: Any) -> str:
    """Like repr, but complete, and the same in every version of Gymnasium and NumPy."""
    if hasattr(space, "spaces"):
        parts = space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)
        return f"{type(space).__name__}({', '.join(f'{key}: {describe_space(part)}' for key, part in parts)})"
    facts = [f"shape={space.shape}", f"dtype={space.dtype}"]
    for name in ("n", "nvec", "start", "low", "high", "max_length"):
        if values := np.ravel(getattr(space, name, [])).tolist():
            facts.append(f"{name}={values[0] if len(set(values)) == 1 else values}")
    return f"{type(space).__name__}({', '.join(facts)})"


def spaces_of(env: Any) -> tuple[Any, Any]:
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def describe_spaces(env: Any) -> str:
    observations, actions = spaces_of(env)
    actions = getattr(env, "own_action_space", actions)  # a vector of environments shows joint actions
    return f"observations {describe_space(observations)} and actions {describe_space(actions)}"


def make_header(script: Script, args: Flags, env: Any) -> dict[str, Any]:
    header = {"format": FORMAT, "script": script.name, "config": config_of(args), "spaces": describe_spaces(env)}
    return header | {"algorithm": algorithm_of(script)}


def read_field(stored: dict[str, Any], name: str, kind: Any) -> Any:
    """A stored value as its type. What has one meaning, like "1" or 128.0 for a count, is taken to have it."""
    if name not in stored:
        raise BadInput(f'it has no "{name}"')
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        return pydantic.TypeAdapter(tuple[kind], config=config).validate_python([stored[name]])[0]
    except pydantic.ValidationError as error:
        raise BadInput(f'its "{name}" is {json.dumps(stored[name])[:60]}: {error.errors()[0]["msg"]}') from None


def default_flags(script: Script) -> dict[str, Any]:
    known = [field for field in fields(script["Args"]) if (field.default, field.default_factory) != (MISSING, MISSING)]
    return {field.name: field.default_factory() if field.default is MISSING else field.default for field in known}  # type: ignore[operator]


def stored_args(script: Script, stored: dict[str, Any], env: Any = None, given: Flags = None) -> Flags:
    """The flags in a file's header, which must be this script's and, if `env` is given, have its spaces.

    Flags that this script lacks are left out. A value of a type that JSON cannot carry must be in `given` again.
    """
    if read_field(stored, "format", int) > FORMAT:
        raise BadInput(f"it has format {stored['format']} and this script reads {FORMAT}; use a newer script")
    if read_field(stored, "script", str) != script.name:
        raise BadInput(f"it was written by {stored['script']}.py; use that script")
    config = read_field(stored, "config", dict)
    config = as_made(config) | config
    if "spaces" not in stored and "keep_checkpoint" not in config:
        raise BadInput("it was written by the short edition, which saves no model and no checkpoint")
    if env is not None and read_field(stored, "spaces", str) != describe_spaces(env):
        raise BadInput(f"it was trained for {stored['spaces']}, but the environment has {describe_spaces(env)}")
    flags, hints = default_flags(script) | dict(vars(given) if given else {}), get_type_hints(script["Args"])
    for name in (field.name for field in fields(script["Args"]) if field.init):
        if name not in config and name in flags and not is_stock(script):
            warn(f"the run was made without {as_flag(name)}, which is now {flags[name]}")
        elif name not in flags or name not in config or to_json(flags[name]) != config[name]:
            flags[name] = read_field(config, name, hints[name])
    return script["Args"](**{field.name: flags[field.name] for field in fields(script["Args"]) if field.init})


def model_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / MODEL if path.is_dir() else path


def read_model(script: Script, path: str | Path, env: Any = None, given: Flags = None) -> tuple[Flags, Arrays]:
    path = model_path(path)
    problem = f"cannot use {path} as a model of {script.name}.py"
    with explaining(problem), safetensors.safe_open(path, "numpy") as file:
        stored = {key: json.loads(text) for key, text in file.metadata().items()}
        return stored_args(script, stored, env, given), {name: file.get_tensor(name) for name in file.offset_keys()}


def read_record(script: Script, folder: str, env: Any = None, given: Flags = None) -> tuple[Flags, dict[str, Any]]:
    with explaining(f"cannot use {folder} as a run folder of {script.name}.py: see its {RECORD}"):
        record = json.loads(Path(folder, RECORD).read_bytes())
        if not isinstance(record, dict):
            raise BadInput("it is not a JSON object")
        args = stored_args(script, record, env, given)
        return args, record | {name: read_field(record, name, kind) for name, kind in RECORD_FIELDS.items()}


def changed_flags(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    def comparable(value: Any) -> Any:
        return value if isinstance(value, set | frozenset) else to_json(value)

    return {name for name in new if name not in old or comparable(old[name]) != comparable(new[name])}


def check_resumable(old: Flags, new: Flags) -> None:
    if changed := changed_flags(vars(old), vars(new)) - RESUME_FLAGS - {"resume"}:
        flags = [" ".join(map(as_flag, sorted(names))) for names in (changed, RESUME_FLAGS & vars(new).keys())]
        raise BadInput("{} cannot change on a resume; only {} can".format(*flags))


def with_stored_flags(script: Script, args: Flags, given: Collection[str]) -> Flags:
    """For --eval and --resume: the stored run's flags, overridden by those that the user gave."""
    if args.eval is None and args.resume is None:
        return args
    if args.eval is not None and args.resume is not None:
        raise BadInput("--eval and --resume exclude each other; give one")
    settable = {field.name for field in fields(args) if field.init} - set(given)
    untyped = {name: value for name, value in default_flags(script).items() if name in settable}
    implied = replace(args, **untyped)  # Args may work some flags out from others, and those are no overrides
    names = changed_flags(vars(implied), vars(args)) | (vars(args).keys() - untyped.keys())
    overrides = {field.name: getattr(args, field.name) for field in fields(args) if field.init and field.name in names}
    if args.eval is not None:
        stored = read_model(script, args.eval, given=args)[0]
        if args.eval_episodes == 0:
            raise BadInput("--eval needs --eval-episodes of 1 or more")
        stored = replace(stored, capture_video=False, eval_episodes=stored.eval_episodes or args.eval_episodes)
        return replace(stored, **overrides)
    stored = read_record(script, args.resume, given=args)[0]
    args = replace(stored, **overrides)
    check_resumable(stored, args)
    return args


# ---- folder: A run's folder: making it, locking it, and writing files in it that a kill cannot spoil.


def create_folder(args: Flags) -> Path:
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
    with explaining(f"cannot create a folder in {args.runs_dir}; check --runs-dir"):
        Path(args.runs_dir).mkdir(parents=True, exist_ok=True)
        for second in itertools.count(int(time.time())):  # a twin started in the same second takes the next
            with suppress(FileExistsError):
                (folder := Path(args.runs_dir, f"{name}__{second}")).mkdir()
                break
    return folder


def lock_folder(folder: Path, stack: ExitStack, wait_s: float = 0) -> None:
    with explaining(f"{folder} is locked; stop the run that is using it"):
        stack.enter_context(FileLock(folder / ".lock", timeout=wait_s))


def tags_of(args: Flags) -> list[str]:
    tags = (tag.strip() for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")))
    return list(dict.fromkeys(filter(None, tags)))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a kill or a full disk leaves the old file whole."""
    unfinished = path.with_name(path.name + ".partial")
    try:
        with open(unfinished, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        fail(f"cannot write {path} ({error}); make room, then --resume", 1)


def write_record(folder: Path, record: dict[str, Any]) -> None:
    with replacing(folder / RECORD) as file:
        file.write(json.dumps(record, indent=2).encode())


# ---- normalizing: --normalize-observations. The buffer keeps raw features, and they are standardised on their way to
# the agent.

CLIP = 10.0  # standard deviations
STATISTICS = "normalizer/"  # begins their names in a model file


@dataclass
class Normalizer:
    """The mean and variance of all observations so far. Features past those that it has, a mask's, stay as they are."""

    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def see(self, observations: np.ndarray) -> None:
        """Chan et al.'s update, which stays exact for a small spread around a large mean."""
        batch = observations[:, : len(self.mean)].astype(np.float64)
        shift, self.count = batch.mean(0) - self.mean, np.asarray(self.count + len(batch))
        share = len(batch) / self.count
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)

    def scale(self) -> np.ndarray:
        return np.sqrt(np.where(self.variance > 0, self.variance, 1))  # a constant feature is only centred

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        standard = np.array(observations, np.float32)
        features = standard[..., : len(self.mean)]
        features[:] = ((features - self.mean) / self.scale()).clip(-CLIP, CLIP)
        return standard

    def arrays(self) -> Arrays:
        return {STATISTICS + name: array for name, array in vars(self).items()}


def fresh_normalizer(features: int) -> Normalizer:
    return Normalizer(np.zeros(()), np.zeros(features), np.ones(features))


def split_model(arrays: Arrays) -> tuple[Arrays, Normalizer | None]:
    """A model file's weights, and its statistics if it has any."""
    statistics = {name.removeprefix(STATISTICS): arrays[name] for name in arrays if name.startswith(STATISTICS)}
    weights = {name: array for name, array in arrays.items() if not name.startswith(STATISTICS)}
    return weights, Normalizer(**statistics) if statistics else None


class NormalizedAgent:
    """What the loop gets in place of the agent. It standardises what `act` is given, the first argument of any other
    method that names it `observations`, and each field of `update`'s batch whose name ends in that.
    """

    def __init__(self, agent: Any, normalizer: Normalizer) -> None:
        vars(self).update(_agent=agent, _normalizer=normalizer)
        for name, function in getmembers(type(agent), isfunction):
            if name == "act" or list(signature(function).parameters)[1:2] == ["observations"]:
                vars(self)[name] = partial(self._call, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._agent, name, value)

    def _call(self, method: str, /, observations: np.ndarray, *others: Any, **named: Any) -> Any:
        return getattr(self._agent, method)(self._normalizer(observations), *others, **named)

    def update(self, batch: Any, *others: Any, **named: Any) -> Any:
        names = [name for name in getattr(batch, "_fields", ()) if name.endswith("observations")]
        if not names:
            raise TypeError("--normalize-observations needs Agent.update to take a NamedTuple with `observations`")
        batch = batch._replace(**{name: self._normalizer(getattr(batch, name)) for name in names})
        return self._agent.update(batch, *others, **named)


# ---- checkpoints: Writing a run's model and checkpoint, and loading the checkpoint.


def write_model(path: Path, header: dict[str, Any], weights: Arrays) -> None:
    with replacing(path) as file:
        file.write(safetensors.numpy.save(weights, {key: json.dumps(value) for key, value in header.items()}))


def check_fit(own: Arrays, stored: Arrays) -> None:
    for name in own | stored:
        ours, theirs = (f"shape {arrays[name].shape}" if name in arrays else "nothing" for arrays in (own, stored))
        if ours != theirs:
            problem = f"for {name} they have {theirs} and the network has {ours}"
            raise BadInput(f"the stored weights do not fit this script's network: {problem}")


class Learner:
    """The agent, the buffer and the statistics of observations, as far as files are concerned."""

    def __init__(self, script: Script, agent: Any, buffer: Any, normalizer: Normalizer | None) -> None:
        self.script, self.agent, self.buffer, self.normalizer = script, agent, buffer, normalizer
        start = self.snapshot()
        if start.unsaveable:
            advice = "keep it outside the agent and the buffer, or give it state_dict() and load_state_dict()"
            raise BadInput(f"a checkpoint cannot hold {', '.join(start.unsaveable)}; {advice}")
        self.unbounded = self.non_finite()  # such as a running minimum

    def snapshot(self) -> Snapshot:
        return Snapshot(self.script, {"agent": self.agent, "buffer": self.buffer, "normalizer": self.normalizer})

    def model(self) -> Arrays:
        return self.script.framework.weights(self.agent) | (self.normalizer.arrays() if self.normalizer else {})

    def non_finite(self) -> set[str]:
        arrays = Snapshot(self.script, {"agent": self.agent}).arrays
        return {name for name, array in arrays.items() if array.dtype.kind == "f" and not np.isfinite(array).all()}

    def has_diverged(self) -> bool:
        return bool(self.non_finite() - self.unbounded)

    def save(self, path: Path, state: dict[str, Any]) -> None:
        snapshot = self.snapshot()
        if snapshot.unsaveable:  # made during training; the rest is still worth saving
            warn(f"the checkpoint lacks {', '.join(snapshot.unsaveable)}, which cannot be saved")
        arrays: dict[str, Any] = self.script.framework.random_state()
        for name, array in snapshot.arrays.items():
            if name not in snapshot.blocks or not is_blank(array):
                arrays[name] = array
        with replacing(path) as file:
            np.savez(file, state=json.dumps(state | {"layout": snapshot.layout}).encode(), **arrays)

    def load(self, path: Path, args: Flags) -> dict[str, Any]:
        """Fill in the agent and the buffer, and return the rest of the stored state."""
        framework = self.script.framework
        with explaining(f"cannot load {path}; restore it, or delete it to start over"), np.load(path) as saved:
            state = json.loads(saved["state"].item())
            check_resumable(stored_args(self.script, state, given=args), args)
            layout, fresh = state.get("layout") or self.implied_layout(state, saved), framework.weights(self.agent)
            for name in ("agent", "buffer", "normalizer"):
                restore(self.script, getattr(self, name), layout[name], name, saved)
            check_fit(fresh, framework.weights(self.agent))
            framework.set_random_state(saved)
        return state

    def implied_layout(self, state: dict[str, Any], saved: Mapping[str, np.ndarray]) -> Layout:
        """For a checkpoint without a layout: a fresh agent's, with the optimizers' moments and the buffer's numbers."""
        fresh = self.snapshot()
        for name in saved:
            if name.startswith("agent/") and name not in fresh.arrays and not name.startswith("agent/rng/"):
                *path, leaf = name.split("/")[1:]
                node = fresh.layout["agent"]
                for part in path:
                    node = node["parts"].setdefault(part, {"kind": "dict", "class": "dict", "parts": {}})
                node["parts"][leaf] = {"kind": "tensor", "note": None}
        numbers = {name: {"kind": "plain", "value": value} for name, value in state["buffer"].items()}
        fresh.layout["buffer"]["parts"] |= numbers
        return fresh.layout


# ---- environments: Making one environment, and refusing one that the algorithm cannot use.


def is_image(space: Any) -> bool:
    return is_grid(space) and space.dtype == np.uint8


def is_grid(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) in (2, 3)


def unflattenable(space: Any) -> str:
    """Why Gymnasium cannot flatten a space, or nothing if it can."""
    if isinstance(space, gym.spaces.Dict):
        return ", ".join(
            f"the key {key!r} is {type(part).__name__}" for key, part in space.items() if unflattenable(part)
        )
    try:
        return "" if space.is_np_flattenable else str(space)
    except NotImplementedError:  # a package's own kind of space
        return type(space).__name__


def load_wrapper(name: str) -> Callable:
    module, colon, attribute = name.partition(":")
    if not (colon and all(part.isidentifier() for part in f"{module}.{attribute}".split("."))):
        raise BadInput(f"--wrappers takes names as MODULE:NAME, not {name!r}")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise BadInput(f"--wrappers {name}: {error}") from error
    with explaining(f"--wrappers {name} does not exist"):
        return attrgetter(attribute)(found)


def wrapped(env: gym.Env, names: Sequence[str]) -> gym.Env:
    for name in names:
        if not isinstance(env := load_wrapper(name)(env), gym.Env):
            raise BadInput(f"--wrappers {name} returned {type(env).__name__}, and not an environment")
    return env


def is_large_image(space: Any) -> bool:
    return is_image(space) and sorted(space.shape)[-2] >= 32


def is_atari_id(env_id: str) -> bool:
    """Whether ALE has such a game. Its package is searched and not imported, which would take a flat script time."""
    match = re.fullmatch(r"(?:ale_py:)?(ALE/)?([A-Za-z0-9]+?)(NoFrameskip|Deterministic)?-v[045]", env_id)
    if match is None or match[1] or match[3]:
        return match is not None
    spec = importlib.util.find_spec("ale_py")
    roms = os.listdir(os.path.join(os.path.dirname(spec.origin), "roms")) if spec and spec.origin else []
    return f"{match[2].lower()}.bin" in [rom.replace("_", "") for rom in roms]


def actions_taken_by(agent: type) -> Any:
    """The class of action space that the agent's annotation names; any space if it names none."""
    kind = list(signature(agent, eval_str=True).parameters.values())[2].annotation
    return kind if isinstance(kind, type) and issubclass(kind, gym.Space) else gym.Space


def with_settings(args: Flags, **settings: Any) -> Flags:
    return replace(args, env_kwargs=json.dumps(json.loads(args.env_kwargs) | settings))


@dataclass
class EnvMaker:
    """The algorithm's `make_env`, checked. It is small, since every worker of --async-envs is sent a copy."""

    make_plain: Callable[[Flags], gym.Env]
    view: View
    actions: Any  # the class of action space that the agent takes
    scripts: Mapping[tuple[str, str], str]  # which script to advise for a kind of observation and of action

    def __call__(self, args: Flags, render: bool = False) -> gym.Env:
        if (":" in args.env_id or args.wrappers) and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        env = self.make(args)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = self.make(with_settings(args, render_mode="rgb_array"))
        env = self.view.adapt(Guard(wrapped(with_api_guard(env), args.wrappers)))
        if problem := self.view.problem(env) or self.action_problem(env.action_space):
            env.close()
            raise BadInput(problem + self.advice(env))
        if getattr(args, "action_masks", False):  # the algorithm sizes the mask by the actions, so they are joined here
            env = JointActions(MaskInInfo(env)) if choices_of(env.action_space) else MaskInInfo(env)
        return env

    def make(self, args: Flags) -> gym.Env:
        """A wrong id, a missing package or an unknown argument is bad input. Any other error keeps its traceback."""
        try:
            return self.make_plain(args)
        except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
            module, settings = args.env_id.rpartition(":")[0], json.loads(args.env_kwargs)
            missing = getattr(error.__cause__ or error, "name", None)
            if isinstance(error, TypeError):
                if not any(f"keyword argument '{name}'" in str(error) for name in settings):
                    raise
                advice = "check --env-kwargs"
            elif isinstance(error, ModuleNotFoundError) and not f"{module}.".startswith(f"{missing}."):
                raise
            else:
                advice = "check --env-id"
            if self.view.kind != "images" and is_atari_id(args.env_id):
                advice += f"; for Atari use {self.scripts['images', 'Discrete']}, with an id such as Breakout-v5"
            raise BadInput(f"cannot make {args.env_id}; {advice} ({type(error).__name__}: {error})") from error

    def action_problem(self, space: Any) -> str | None:
        if self.actions is gym.spaces.Discrete and (choices := choices_of(space)):
            too_many = f"{space} makes {math.prod(choices):,} joint actions, and the limit is {JOINT_LIMIT:,}"
            return too_many if math.prod(choices) > JOINT_LIMIT else None
        if not isinstance(space, self.actions):
            return f"this script needs {self.actions.__name__} actions, not {space}"
        if self.actions is gym.spaces.Box and space.dtype.kind != "f":
            return f"this script needs Box actions of floats, not {space}"
        if self.actions is gym.spaces.Box and not space.is_bounded():
            return f"this script needs finite action bounds, not {space}; use finite bounds in the environment"
        return None

    def advice(self, env: gym.Env) -> str:
        """Another script, but only one that would take this environment."""
        observations, actions = env.observation_space, env.action_space
        kind = "images" if is_large_image(observations) else "vectors"
        choices = choices_of(actions) or []
        taken = "Discrete" if choices else type(actions).__name__
        if (kind, taken) == (self.view.kind, self.actions.__name__) or unflattenable(observations):
            return ""
        if isinstance(actions, gym.spaces.Box) and not (actions.is_bounded() and np.dtype(actions.dtype).kind == "f"):
            return ""
        script = self.scripts.get((kind, taken)) if math.prod(choices) <= JOINT_LIMIT else None
        return f"; use {script}" if script else f"; no script takes {kind} with such {type(actions).__name__} actions"


# ---- policies: From an agent or a model file to `action = policy(observation)`.


def agent_spaces(script: Script, args: Flags, env: Any) -> tuple[Any, Any]:
    observations, actions = spaces_of(env)
    observations = script.view.agent_space(observations)
    actions = joint_space(actions) if actions_taken_by(script["Agent"]) is gym.spaces.Discrete else actions
    if getattr(args, "action_masks", False):
        observations = gym.spaces.Box(-np.inf, np.inf, (observations.shape[0] + int(actions.n),))
    return observations, actions


def make_agent(script: Script, args: Flags, env: Any) -> Any:
    try:
        return script["Agent"](args, *agent_spaces(script, args, env))
    except RuntimeError as error:
        if "Kernel size can't be greater" not in str(error) or not hasattr(args, "screen_size"):
            raise
        raise BadInput(f"--screen-size {args.screen_size} is too small for the convolutions") from error


def action_converter(script: Script) -> Callable:
    """From a batch of the agent's actions, and the environment's space, to the environment's actions."""
    numbered = actions_taken_by(script["Agent"]) is gym.spaces.Discrete
    return script.names.get("to_env_actions", from_joint if numbered else lambda actions, space: actions)


def with_mask(observations: np.ndarray, mask: Any, space: Any) -> np.ndarray:
    if mask is None:
        raise ValueError(
            "this policy was trained with --action-masks; call it as policy(observation, action_mask=mask)"
        )
    if not (flags := joint_mask(mask, space)).any():
        raise ValueError("the action mask is all zeros")
    return np.concatenate([observations, flags[None]], 1, dtype=np.float32)


def policy_of(script: Script, args: Flags, agent: Any, env: Any, normalizer: Normalizer | None) -> Callable:
    """The agent without its exploration. Only `env`'s spaces are read."""
    observation_space, action_space = spaces_of(env)
    act = partial(agent.act, deterministic=True) if "deterministic" in signature(agent.act).parameters else agent.act
    first: Any = (0, ...) if isinstance(action_space, gym.spaces.Box) else 0  # a Box's action is always an array
    convert = action_converter(script)

    def policy(observation: Any, action_mask: Any = None) -> Any:
        observations, batched = script.view.to_batch(observation_space, observation)
        if getattr(args, "action_masks", False):
            mask = offered_mask(None, observation, {}) if action_mask is None else action_mask
            observations = with_mask(observations, mask, action_space)
        elif action_mask is not None:
            raise ValueError("this policy was trained without --action-masks, so it takes no action_mask")
        actions = convert(act(normalizer(observations) if normalizer else observations), action_space)
        return actions if batched else actions[first]

    return policy


def policy_with(script: Script, args: Flags, arrays: Arrays, env: Any) -> Callable:
    weights, normalizer = split_model(arrays)
    with script.framework.building():
        agent = make_agent(script, args, env)
    try:
        check_fit(script.framework.weights(agent), weights)
    except BadInput as error:
        raise BadInput(f"{error}; use the copy in the run's folder") from None
    script.framework.load_weights(agent, weights)
    return policy_of(script, args, agent, env, normalizer)


def read_policy(script: Script, path: str | Path, env: Any) -> Callable:
    args, arrays = read_model(script, path, env)
    script.view.check_playable(script, args, env)
    return policy_with(script, args, arrays, env)


# ---- periodic: --eval-frequency and --stop-at-return: evaluations during training, and the best model among them.


@contextmanager
def keeping_random_state(script: Script) -> Iterator[None]:
    """An environment may draw from the global generators, and training must not feel that."""
    states = random.getstate(), np.random.get_state(), script.framework.random_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        script.framework.set_random_state(states[2])


class PeriodicEvaluation:
    """Each plays episodes of its own, and none those of the final evaluation or of --eval."""

    def __init__(self, run: Any, stack: ExitStack) -> None:
        self.run, self.args = run, replace(run.args, capture_video=False)
        with keeping_random_state(run.script):
            self.env = stack.enter_context(closing(run.script["make_eval_env"](self.args)))
        self.policy = policy_of(run.script, self.args, run.learner.agent, self.env, run.learner.normalizer)
        if run.args.resume and (path := run.folder / BEST_MODEL).exists():  # it may be newer than the checkpoint
            with explaining(f"cannot read {path}; delete it"), safetensors.safe_open(path, "numpy") as file:
                run.record["best"] = json.loads(file.metadata()["best"])

    def __call__(self) -> bool:
        """Evaluate, and say whether the goal is reached."""
        run, step = self.run, self.run.global_step
        with keeping_random_state(run.script):
            returns = evaluate(self.args, self.env, self.policy, run.folder, run.poll_evaluation, stream=(4, step))
        run.signals.work()
        mean = float(np.mean(returns))
        run.log(step, {"eval/mean_return": mean})
        run.progress.show("eval", mean)
        if "best" not in run.record or mean >= run.record["best"]["mean_return"]:  # of equals, the longer trained
            run.check_agent()
            run.record["best"] = {"step": step, "mean_return": mean}
            write_model(run.folder / BEST_MODEL, run.header | {"best": run.record["best"]}, run.learner.model())
        if self.args.stop_at_return is None or mean < self.args.stop_at_return:
            return False
        run.record["stop_reason"] = f"a mean return of {mean:g} reached --stop-at-return {self.args.stop_at_return:g}"
        say(f"stopping at step {step}: {run.record['stop_reason']}")
        return True


# ---- ranges: The ranges of flags, and the check that holds each flag to its own.

# A rule is its wording, then a function that tells whether it holds.
Count = Annotated[int, "1 or more", lambda value: value >= 1]
Whole = Annotated[int, "from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32]
Amount = Annotated[float, "finite and 0 or more", lambda value: 0 <= value < math.inf]
Positive = Annotated[float, "finite and above 0", lambda value: 0 < value < math.inf]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]
Sizes = Annotated[tuple[int, ...], "1 or more each", lambda sizes: all(size >= 1 for size in sizes)]
Limit = Annotated[float | None, "above 0, or None", lambda value: value is None or value > 0]


def at_most(kind: Any, limit: int) -> Any:
    """A limit far above real use, past which a typing error would hang the machine."""

    def holds(value: Any) -> bool:
        return all(part <= limit for part in (value if isinstance(value, tuple | list) else [value]))

    return Annotated[kind, f"at most {limit:,}", holds]


def rules_of(kind: Any) -> list[tuple[str, Any]]:
    pairs = itertools.pairwise(getattr(kind, "__metadata__", ()))
    return [(wording, holds) for wording, holds in pairs if isinstance(wording, str) and isfunction(holds)]


def with_home(args: Flags) -> Flags:
    """A shell leaves the ~ in `--runs-dir=~/runs` alone."""
    paths = {name: getattr(args, name) for name in ("runs_dir", "eval", "resume", "init_from")}
    args = replace(args, **{name: os.path.expanduser(path) for name, path in paths.items() if path is not None})
    return replace(args, init_from=args.init_from and os.path.abspath(args.init_from))  # a resume may start elsewhere


def check_flags(args: Flags, ranges: Mapping[str, Any]) -> Flags:
    """The flags, with 1e6 for a count made an integer. Rules on a flag's own type come before those in `ranges`."""
    hints, whole = get_type_hints(type(args), include_extras=True), {}
    for field in fields(args):
        value, kind = getattr(args, field.name), hints[field.name]
        if isinstance(value, float) and int in (kind, getattr(kind, "__origin__", None)):
            if not value.is_integer():
                raise BadInput(f"{as_flag(field.name)} must be a whole number, not {value}")
            value = whole[field.name] = int(value)
        for wording, holds in rules_of(kind) or rules_of(ranges.get(field.name)):
            if not holds(value):
                raise BadInput(f"{as_flag(field.name)} must be {wording}, not {value}")
    with explaining("""--env-kwargs must be a JSON object, such as '{"name": 1}'"""):
        json.loads(args.env_kwargs).keys()
    if args.eval_frequency and not args.eval_episodes:
        raise BadInput("--eval-frequency needs --eval-episodes of 1 or more")
    if args.stop_at_return is not None and not (args.eval_frequency and math.isfinite(args.stop_at_return)):
        raise BadInput("--stop-at-return needs a finite number, and an --eval-frequency at which to check it")
    if args.eval_frequency > args.total_timesteps and not args.eval:
        warn("there will be no best model: --eval-frequency is above --total-timesteps")
    if getattr(args, "learning_starts", 0) >= args.total_timesteps and not args.eval:
        warn("nothing will be learned: --learning-starts is not below --total-timesteps")
    if args.num_envs * (getattr(args, "num_steps", 0) - 1) >= args.total_timesteps and not args.eval:
        warn("nothing will be learned: --total-timesteps is below one rollout, --num-steps times --num-envs")
    return replace(args, **whole)


# ---- logs: TensorBoard events, Weights & Biases and the progress bar. None of them can end a run by failing.

LOG_PERIOD = 1_000  # steps between logs of the losses
WANDB_PATIENCE_S = 10  # how long a stopped run waits for W&B, whose service may have been stopped with it


def scalars_event(step: int, values: dict[str, float]) -> Event:
    summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
    return Event(wall_time=time.time(), step=step, summary=summary)


class Logs:
    def __init__(self, stack: ExitStack) -> None:
        self.stack, self.failing = stack, set[str]()
        self.wandb: Any = None

    @contextmanager
    def surviving(self, logger: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if logger not in self.failing:
                warn(f"cannot log to {logger} ({type(error).__name__}: {error}); training goes on")
            self.failing.add(logger)

    def start_wandb(self, args: Flags, record: dict[str, Any]) -> None:
        """`record` is read again at the end, for the status and the runtime."""
        if tags := [tag for tag in os.environ.pop("WANDB_TAGS", "").split(",") if tag.strip()]:
            os.environ["WANDB_TAGS"] = ",".join(tags)  # W&B reads it too, and rejects an empty tag
        with explaining("--track needs `pip install wandb`, valid tags, and `wandb login` or WANDB_MODE=offline"):
            import wandb

            identity = {"id": record["wandb_id"], "resume": "allow", "tags": record["tags"]}
            self.wandb = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, **identity)
            self.stack.callback(self.finish_wandb, record)
            self.wandb.config.update(record["config"], allow_val_change=True)
            self.wandb.define_metric("*", step_metric="global_step")

    def finish_wandb(self, record: dict[str, Any]) -> None:
        finished = record.get("status") == "finished"

        def finish() -> None:
            with self.surviving("W&B"):
                self.wandb.summary["runtime_s"] = record.get("runtime_s", 0.0)  # W&B's own clock includes evaluation
                self.wandb.finish(int(not finished))

        thread = threading.Thread(target=finish, daemon=True)
        thread.start()
        thread.join(None if finished and "W&B" not in self.failing else WANDB_PATIENCE_S)

    def open(self, folder: Path, first_step: int) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self.events = RecordWriter(self.stack.enter_context(self.path.open("wb", buffering=0)))  # a kill loses nothing
        self.write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Readers drop what earlier files hold from this step on.
        self.write(Event(wall_time=time.time(), step=first_step, session_log={"status": "START"}))
        if self.wandb:
            with self.surviving("W&B"):
                self.wandb.name = folder.name

    def write(self, event: Event) -> None:
        if "TensorBoard" not in self.failing:  # readers stop at a torn record
            with self.surviving("TensorBoard"):
                self.events.write(event.SerializeToString())

    def log(self, step: int, values: dict[str, float]) -> None:
        self.write(scalars_event(step, values))
        if self.wandb and "W&B" not in self.failing:
            with self.surviving("W&B"):
                self.wandb.log(values | {"global_step": step})


class Progress:
    """A bar on a terminal, and elsewhere a line every 30 seconds."""

    def __init__(self, total: int, initial: int) -> None:
        line = "step {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"
        self.on_terminal = sys.stderr.isatty()
        output: Any = {} if self.on_terminal else {"file": StringIO(), "mininterval": 30, "bar_format": line}
        self.bar = tqdm(total=total, initial=initial, unit="step", miniters=1, **output)
        self.returns: deque[float] = deque(maxlen=100)
        self.notes: dict[str, float] = {}

    def show(self, name: str, value: float) -> None:
        self.notes[name] = value
        self.bar.set_postfix_str(", ".join(f"{key} {note:.1f}" for key, note in self.notes.items()), refresh=False)

    def add_episode(self, episode_return: float) -> None:
        self.returns.append(episode_return)
        self.show("return", sum(self.returns) / len(self.returns))

    def move_to(self, step: int) -> None:
        try:
            if self.bar.update(step - self.bar.n) and not self.on_terminal:
                say(self.bar)
        except OSError:
            self.bar.disable = True

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()


# ---- signals: Stopping on SIGINT, SIGTERM and SIGHUP, even while an environment hangs.

PATIENCE_S = 1.0  # how long an environment may take, after a signal, before it counts as hanging


class Signals:
    """A first signal stops the run at its next `poll`. A second gives up on an environment that does not return.

    Python runs a handler only once the main thread leaves compiled code, so a thread of ours hears signals too. If
    the handler does not get its turn, that thread calls `rescue` and ends the process.
    """

    def __init__(self, stack: ExitStack, rescue: Callable[[], None]) -> None:
        self.number, self.rescue = 0, rescue
        self.waiting_for = ""  # what the main thread has asked of an environment; the agent is at rest meanwhile
        self.announced = self.taken_over = False
        self.over = threading.Event()
        if threading.current_thread() is not threading.main_thread():  # no other may handle signals
            return
        self.numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            self.numbers.append(signal.SIGHUP)
        reader, writer = socket.socketpair()
        stack.enter_context(writer).setblocking(False)
        stack.callback(self.over.set)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        for number in self.numbers:
            stack.callback(signal.signal, number, signal.signal(number, self.note) or signal.SIG_DFL)
        threading.Thread(target=self.watch, args=[reader], daemon=True).start()

    def note(self, number: int, frame: object) -> None:
        self.number = number
        if self.announced and self.waiting_for:
            self.work()
            raise KeyboardInterrupt

    def poll(self, waiting_for: str) -> None:
        """Stop if there has been a signal; else note what the environment is about to be asked for."""
        if self.number:
            self.work()
            raise KeyboardInterrupt
        self.waiting_for = waiting_for

    def work(self) -> None:
        """The environment has returned, and the agent may change again."""
        self.waiting_for = ""
        while self.taken_over:  # the other thread is saving, and will end the process
            self.over.wait(0.1)

    def hangs(self, seconds: float) -> bool:
        return not self.over.wait(seconds) and bool(self.waiting_for)

    def watch(self, reader: socket.socket) -> None:
        with reader:
            while heard := reader.recv(1):
                if heard[0] not in self.numbers or not self.hangs(PATIENCE_S * (1 + self.announced)):
                    continue
                if not self.announced:
                    self.announced = True
                    say(
                        f"waiting for {self.waiting_for}; signal again (Ctrl-C) to save and stop without it", sys.stderr
                    )
                    continue
                self.taken_over = True
                if self.waiting_for:
                    self.number = heard[0]
                    try:
                        self.rescue()
                    finally:
                        os._exit(128 + heard[0])
                self.taken_over = False


# ---- run: The `run` that an algorithm's loop talks to: it counts steps, logs, checks numbers and saves.

COUNTERS = ("global_step", "visited", "horizon", "updates", "target_updates", "runtime_s")
FAR_FROM_ONE = 1_000


class Run:
    """After a resume it holds the old counters and generator. `stack` releases what it opens."""

    folder: Path
    progress: Progress
    signals: Signals

    def __init__(self, script: Script, args: Flags, header: dict[str, Any], learner: Learner, stack: ExitStack) -> None:
        self.script, self.args, self.header, self.learner = script, args, header, learner
        self.global_step = self.updates = self.target_updates = 0
        self.visited = 0  # the last step handed to the learner; global_step can overshoot the total, and this cannot
        self.horizon = args.total_timesteps  # schedules keep this length when a run is extended
        self.runtime_s, self.consistent = 0.0, True
        self.rng = np.random.default_rng(args.seed)
        self.losses: dict[str, Any] = {}  # logged under losses/
        self.charts: dict[str, float] = {}  # logged under their own names
        self.returns, self.lengths = np.zeros(args.num_envs), np.zeros(args.num_envs, int)
        self.watchers = [watcher(script, args) for watcher in script.watchers]
        self.record: dict[str, Any] = {}
        self.evaluation: Callable[[], bool] | None = None  # says whether the goal is reached
        self.evaluated = 0  # the step of the last one
        self.minds_scale = getattr(args, "normalize_observations", None) is False
        # After --init-from the loop is told that learning starts at 0, so that it acts with the policy from then on.
        self.first_update = getattr(args, "learning_starts", 0) + 1 if args.init_from else 0
        self.stored_rng: dict[str, Any] | None = None  # a checkpoint's, until the loop has started
        self.logs = Logs(stack)

    @cached_property
    def env_seed(self) -> int:
        """For a loop that does not draw its own. After a resume it is another, so that the episodes are new."""
        return int(self.rng.integers(2**30))

    def start(self) -> None:
        self.save_record("running")
        self.logs.open(self.folder, self.global_step + 1)
        self.progress = Progress(self.args.total_timesteps, self.visited)
        self.logged_step, self.saved_at = self.global_step, time.monotonic()
        self.clock_zero = time.monotonic() - self.runtime_s

    def log(self, step: int, values: dict[str, float]) -> None:
        self.logs.log(step, values)

    def advance(self, rewards: np.ndarray, ended: np.ndarray, *observations: np.ndarray) -> range:
        """Count one vector step and log its episodes. Returns the step numbers that the learner has to visit."""
        self.signals.work()
        self.consistent = False  # until the learner has caught up, nothing may be saved
        self.check_finite("observation", *observations)
        self.check_finite("reward", rewards)
        if self.learner.normalizer:
            self.learner.normalizer.see(observations[0])
        elif self.minds_scale and observations:
            self.check_scale(observations[0])
        self.returns += rewards
        self.lengths += 1
        for index in ended.nonzero()[0].tolist():
            episode = {"charts/episodic_return": self.returns[index], "charts/episodic_length": self.lengths[index]}
            self.log(self.global_step + index + 1, {tag: value.item() for tag, value in episode.items()})
            self.progress.add_episode(float(self.returns[index]))
            self.returns[index] = self.lengths[index] = 0
        for watcher in self.watchers:
            watcher(rewards, ended)
        self.global_step += len(rewards)
        first, self.visited = self.visited + 1, min(self.global_step, self.args.total_timesteps)
        self.progress.move_to(self.visited)
        return range(max(first, self.first_update), self.visited + 1)

    def continues(self) -> bool:
        """Between vector steps: log, save or stop if it is time to, and say whether steps remain."""
        self.signals.work()
        if self.stored_rng:
            self.rng.bit_generator.state, self.stored_rng = self.stored_rng, None
        self.consistent, self.runtime_s = True, time.monotonic() - self.clock_zero
        step, remain = self.global_step, self.global_step < self.args.total_timesteps
        if self.evaluation and step // self.args.eval_frequency > self.evaluated // self.args.eval_frequency:
            if self.evaluation():  # not counted as made, so that a resume finds the goal reached too
                remain = False
            else:
                self.evaluated = step
            self.clock_zero = time.monotonic() - self.runtime_s
        if step > self.logged_step and (step // LOG_PERIOD > self.logged_step // LOG_PERIOD or not remain):
            self.log(step, self.read_losses() | self.charts | {"charts/SPS": step / self.runtime_s})
            self.logged_step = step
        if 0 < self.args.checkpoint_seconds <= time.monotonic() - self.saved_at and not self.signals.number:
            self.save_checkpoint()
            self.save_record("running")
        self.signals.poll("the environment's step" if remain else "")
        return remain

    def poll_evaluation(self) -> None:
        self.signals.poll("the evaluation's step")

    def check_scale(self, observations: np.ndarray) -> None:
        largest = float(np.abs(observations).max())
        self.minds_scale = self.global_step < 100 * len(observations) and largest <= FAR_FROM_ONE
        if largest > FAR_FROM_ONE:
            warn(f"a feature is {largest:.3g} in size, and networks learn best near 1; try --normalize-observations")

    def read_losses(self) -> dict[str, float]:
        losses = {f"losses/{name}": float(value) for name, value in self.losses.items()}
        if not all(map(math.isfinite, losses.values())):
            fail(f"non-finite loss by step {self.global_step}: {losses}; lower the learning rate or the rewards", 1)
        return losses

    def check_finite(self, what: str, *arrays: np.ndarray) -> None:
        for array in arrays:
            if np.count_nonzero(np.isfinite(array)) < array.size:  # faster than all(), on a small array
                self.read_losses()  # a diverged agent can be the cause of the rest
                fail(f"non-finite {what} after step {self.global_step}", 1)

    def counters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTERS}

    def save_record(self, status: str) -> None:
        self.record |= {"status": status} | self.counters()
        write_record(self.folder, self.record)

    def check_agent(self) -> None:
        self.read_losses()
        if self.learner.has_diverged():
            fail(f"non-finite loss or gradient after step {self.global_step}", 1)

    def save_model(self) -> None:
        self.check_agent()
        if self.args.save_model:
            write_model(self.folder / MODEL, self.header, self.learner.model())

    def save_checkpoint(self) -> None:
        self.save_model()
        state = self.header | {
            "counters": self.counters(),
            "evaluated": self.evaluated,
            "rng": self.stored_rng or self.rng.bit_generator.state,
        }
        self.learner.save(self.folder / CHECKPOINT, state)
        self.saved_at = time.monotonic()

    def load_checkpoint(self) -> None:
        state = self.learner.load(self.folder / CHECKPOINT, self.args)
        vars(self).update({name: state["counters"][name] for name in COUNTERS})
        self.evaluated = state.get("evaluated", 0)
        # What the loop draws as it starts, such as the environments' seed, must not shift the run's own numbers.
        self.rng, self.stored_rng = np.random.default_rng([self.args.seed, 3, self.global_step]), state["rng"]


# ---- warm_start: --init-from: a new run that starts from another's weights.


def with_source_flags(script: Script, args: Flags, given: Collection[str]) -> Flags:
    """The source's weights fit only inputs like its own, and an epsilon that starts at 1 would not act with them."""
    source, changes = read_model(script, args.init_from, given=args)[0], {}
    if getattr(source, "normalize_observations", False):
        changes["normalize_observations"] = True
    elif getattr(args, "normalize_observations", False):
        raise BadInput(f"{args.init_from} was trained on raw observations; drop --normalize-observations")
    if hasattr(args, "end_e") and "start_e" not in given and "start_e" in (defaults := default_flags(script)):
        unset = replace(args, start_e=defaults["start_e"])  # Args may work it out from other flags
        changes |= {"start_e": args.end_e} if args.start_e == unset.start_e else {}
    return replace(args, **changes)


def shapes_of(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def start_from(script: Script, args: Flags, learner: Learner, env: Any) -> dict[str, Any]:
    """Load the policy, and the other networks if a checkpoint beside it has them. Returns what run.json notes."""
    framework, agent, path = script.framework, learner.agent, model_path(args.init_from)
    source, arrays = read_model(script, path, given=args)
    weights, normalizer = split_model(arrays)
    own = framework.weights(agent)
    with explaining(f"cannot start from {path}; give the flags that set its shapes"):
        check_fit(own, weights)
    with framework.building():  # what any fresh agent of the source has, like a support, comes from flags
        fresh = framework.weights(make_agent(script, replace(source, seed=(source.seed + 1) % 2**32, cuda=False), env))
    learned = {name: array for name, array in weights.items() if not np.array_equal(array, fresh.get(name, []))}
    framework.load_weights(agent, own | learned)
    if normalizer:
        vars(learner.normalizer).update(vars(normalizer))

    parts = framework.networks(agent)
    others, taken = [part for part in parts if part != "policy" and "target" not in part], []
    if others and path.name == MODEL and (checkpoint := path.with_name(CHECKPOINT)).exists():
        problem = f"cannot start from {checkpoint}; a copy of the model alone would start the rest afresh"
        with explaining(problem), np.load(checkpoint) as saved:
            for part in others:
                keys = {name: f"agent/{part}/{name}".rstrip("/") for name in framework.weights(agent, part)}
                stored = {name: saved[key] for name, key in keys.items() if key in saved}
                check_fit(framework.weights(agent, part), stored)
                framework.load_weights(agent, stored, part)
        taken = others
    elif others:
        say(f"starting afresh, since no checkpoint lies beside the model: {', '.join(others)}")
    for target in (part for part in parts if "target" in part):
        for online in (framework.weights(agent, part) for part in ("policy", *others)):
            if shapes_of(online) == shapes_of(framework.weights(agent, target)):
                framework.load_weights(agent, online, target)
                break
    return {"path": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "parts": ["policy", *taken]}


# ---- training: One training run from start to end: build it, train, evaluate, and save what can be saved if it is
# stopped.

COMPILING_S = 2.0  # a first update that takes longer says why


class Training:
    """`env` gives the spaces, and showed `observation`. Nothing is written to disk until all the rest is built."""

    def __init__(self, script: Script, args: Flags, device: str, env: Any, observation: Any, stack: ExitStack) -> None:
        self.script, self.args = script, args
        spaces = agent_spaces(script, args, env)
        self.buffer, size = make_buffer(script, args, spaces, observation)
        random.seed(args.seed)  # here, so that what the checks drew changes nothing
        np.random.seed(args.seed)
        self.envs = script["make_envs"](args)
        stack.callback(lambda: close_envs(self.envs, abandon=True))
        if self.envs.single_observation_space.shape != spaces[0].shape:
            raise BadInput("make_envs changes the shape of observations, unseen by evaluation; do that in make_env")
        self.agent = make_agent(script, args, env)
        header = make_header(script, args, env)
        features = gym.spaces.flatdim(env.observation_space) if getattr(args, "normalize_observations", False) else 0
        self.learner = Learner(script, self.agent, self.buffer, fresh_normalizer(features) if features else None)
        stack.callback(self.drop_buffer)
        self.run = run = Run(script, args, header, self.learner, stack)

        run.record = {"tags": tags_of(args), "wandb_id": os.urandom(8).hex()}
        if args.resume:
            self.reopen(Path(args.resume), env, stack)
        if args.init_from and run.global_step == 0:
            run.record["init_from"] = start_from(script, args, self.learner, env)
        if args.eval_frequency:
            run.evaluation = PeriodicEvaluation(run, stack)
        libraries = (*script.framework.libraries, "numpy", "gymnasium", *script.view.libraries)
        versions = {name: version(name) for name in libraries}
        began_with = {"algorithm": run.record.get("algorithm", header["algorithm"])}
        run.record |= (
            header | began_with | {"device": device, "versions": versions, "eval_returns": [], "stop_reason": None}
        )
        if args.track:
            run.logs.start_wandb(args, run.record)
        run.signals = Signals(stack, self.rescue)
        if not args.resume:
            run.folder = create_folder(args)
            lock_folder(run.folder, stack, wait_s=10)  # a sweep may be looking at it
            self.copy_script()
        say(f"device {device}, observations {spaces[0].shape}, buffer {size / 1e9:.3g} GB")

    def drop_buffer(self) -> None:
        """A run's objects refer to each other, so a program's next run would find these gigabytes still taken."""
        self.buffer = self.learner.buffer = None

    def copy_script(self) -> None:
        if source := source_of(self.script):
            name = Path(self.script.names.get("__file__", f"{self.script.name}.py")).name
            with explaining(f"cannot write to {self.run.folder}; check --runs-dir"):
                (self.run.folder / name).write_text(source, encoding="utf-8")

    def reopen(self, folder: Path, env: Any, stack: ExitStack) -> None:
        run, total = self.run, self.args.total_timesteps
        lock_folder(folder, stack)
        run.folder = folder
        old_args, run.record = read_record(self.script, str(folder), env, self.args)
        warn_of_another_algorithm(self.script, folder, run.record)
        for leftover in folder.glob("*.partial"):
            leftover.unlink()
        if (folder / CHECKPOINT).exists():
            run.load_checkpoint()
        elif run.record["status"] == "finished":
            raise BadInput(f"{folder} has finished; only a run with --keep-checkpoint can be extended")
        if total != old_args.total_timesteps and total <= run.global_step:
            raise BadInput(f"--total-timesteps must be above the {run.global_step} steps that the run has made")

    def tell_of_compiling(self, over: threading.Event) -> None:
        run, first_update, seen = self.run, self.run.updates, -1
        while not over.wait(COMPILING_S / 2) and run.updates <= first_update + 2:
            if seen == run.global_step and not run.consistent:
                say("compiling: the first updates take a while", sys.stderr)
                return
            seen = run.global_step

    def train(self, loop: Callable) -> None:
        run, over = self.run, threading.Event()
        run.start()
        with closing(run.progress), ExitStack() as stack:
            if self.script.framework.compiles(self.args):
                stack.callback(over.set)
                threading.Thread(target=self.tell_of_compiling, args=[over], daemon=True).start()
            run.signals.poll("the environment's reset")
            args = replace(self.args, learning_starts=0) if run.first_update > 1 else self.args
            agent = NormalizedAgent(self.agent, self.learner.normalizer) if self.learner.normalizer else self.agent
            loop(args, self.envs, agent, self.buffer, run)
        run.signals.work()
        if self.args.keep_checkpoint:
            run.save_checkpoint()
        else:
            run.save_model()
        run.signals.poll("the environments to close")
        close_envs(self.envs)  # some simulators allow only so many copies at a time

    def finish(self) -> None:
        run, args = self.run, self.args
        with closing(self.script["make_eval_env"](args)) as env:
            policy = policy_of(self.script, args, self.agent, env, self.learner.normalizer)
            returns = evaluate(args, env, policy, run.folder, run.poll_evaluation)
        run.signals.work()
        run.record["eval_returns"] = returns
        for index, value in enumerate(returns):
            run.log(run.global_step + index + 1, {"eval/episodic_return": value})
        run.save_record("finished")
        if not args.keep_checkpoint:
            (run.folder / CHECKPOINT).unlink(missing_ok=True)
        if returns:
            say(f"evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
        if best := run.record.get("best"):
            say(f"best model: {run.folder / BEST_MODEL}, from step {best['step']}; --eval scores it on fresh episodes")
        say(f"run folder: {run.folder}")

    def save_for_resume(self) -> None:
        self.run.save_checkpoint()
        folder, file = str(self.run.folder), self.script.names.get("__file__")
        command = shlex.join([sys.executable, file, "--resume", folder]) if file else f"main(Args(resume={folder!r}))"
        say(f"checkpoint saved at step {self.run.global_step}; resume with: {command}", sys.stderr)

    def rescue(self) -> None:
        """Called on another thread, while the main one hangs in an environment."""
        try:
            if self.run.record["status"] == "running":
                self.save_for_resume()
                self.run.save_record("interrupted")
        finally:
            kill_workers(self.envs)

    def execute(self, loop: Callable) -> None:
        run = self.run
        try:
            self.train(loop)
            self.finish()
        except BaseException as error:
            status, hung = "failed", run.signals.announced
            run.signals.work()
            try:
                if run.consistent and not isinstance(error, Exit):
                    self.save_for_resume()
                    if run.signals.number:  # also when it reached the workers, and their death came first
                        status = "interrupted"
                        raise Exit(128 + run.signals.number) from None
                    if isinstance(error, SystemExit):
                        raise RuntimeError("the environment called sys.exit") from error
                raise
            finally:
                run.save_record(status)
                run.signals.waiting_for = "the environments to close"
                with suppress(KeyboardInterrupt):
                    close_envs(self.envs, abandon=hung)
                run.signals.work()


# ---- trial: One reset and one step before a run has a folder: a broken environment shows, and so does a flag that it
# needs.


def try_env(args: Flags, env: Any) -> Any:
    """Returns the observation after that step."""
    observation, info = env.reset(seed=first_seed(args.seed, 1))
    space, masked = env.action_space, getattr(args, "action_masks", None)
    if masked is False and offered_mask(env, observation, info) is not None:
        warn("the environment offers an action mask; pass --action-masks to use it")
    if any(hasattr(layer, "obs_rms") for layer in layers_of(env)):
        advice = "; use --normalize-observations instead" * hasattr(args, "normalize_observations")
        warn(f"a wrapper normalises observations with statistics that the model and the evaluation will lack{advice}")
    if masked:
        action = from_joint(info["action_mask"].argmax(), space)
    elif isinstance(space, gym.spaces.Box):
        action = (space.low / 2 + space.high / 2).astype(space.dtype) if space.is_bounded() else space.sample()
    else:
        action = from_joint(np.int64(0), space) if choices_of(space) or hasattr(space, "start") else space.sample()
    return env.step(action)[0]


# ---- commands: What `main` does with its flags: train, resume or evaluate.


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """An algorithm refuses a flag with a ValueError that begins with it. A mistake in code keeps its traceback."""
    try:
        yield
    except ValueError as error:
        if not isinstance(error, BadInput) and not str(error).startswith(("--", BROKEN)):
            raise
        fail(error, 2)


def warn_of_an_idle_gpu(script: Script, args: Flags, device: str) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu"
    if args.cuda and device == "cpu" and not hidden and shutil.which("nvidia-smi"):
        warn(f"not using the GPU; install {script.framework.libraries[0]} for CUDA, or pass --no-cuda")


def has_finished(script: Script, args: Flags) -> bool:
    stored, record = read_record(script, args.resume, given=args)
    has_new_goal = record.get("stop_reason") and args.stop_at_return != stored.stop_at_return
    return record["status"] == "finished" and not has_new_goal and args.total_timesteps == stored.total_timesteps


def evaluate_model(script: Script, args: Flags, env: object) -> Path:
    folder = Path(args.eval) if Path(args.eval).is_dir() else Path(args.eval).parent
    policy = policy_with(script, args, read_model(script, args.eval, env, args)[1], env)
    if args.capture_video:
        with explaining(f"cannot write videos to {folder}"):
            (folder / "videos").mkdir(exist_ok=True)
    returns = evaluate(args, env, policy, folder)  # type: ignore[arg-type]
    say(json.dumps({"mean_return": float(np.mean(returns)), "returns": returns}))
    return folder


def run_script(script: Script, args: Flags, given: Collection[str], train: Callable | None = None) -> Path:
    """`train`, if given, runs in place of the script's own: that is how a benchmark gets inside a real run."""
    with ExitStack() as stack:
        with refusing_bad_input():
            args = check_flags(with_stored_flags(script, with_home(args), given), script.ranges)
            if args.resume and has_finished(script, args):
                say(f"{args.resume} has finished already; a larger --total-timesteps extends it")
                return Path(args.resume)
            seed_globals(args.seed)
            if not (args.resume or args.eval):
                args = script.view.fit_flags(script, args, given)
                args = with_source_flags(script, args, given) if args.init_from else args
            device = script.framework.set_up(args, script.names, stack)
            warn_of_an_idle_gpu(script, args, device)
            with keeping_random_state(script), closing(script["make_eval_env"](args)) as env:
                if args.capture_video:
                    try_video(env)
                if args.eval:
                    return evaluate_model(script, args, env)
                observation = try_env(args, env)
            training = Training(script, args, device, env, observation, stack)
        training.execute(train or script["train"])
        return training.run.folder


# ---- flags: The flags that the runtime adds to an algorithm's own, and the command line.


@dataclass
class ServiceFlags:
    async_envs: bool = False  # give each environment a process, for slow simulators (Atari has its own threads)
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one


@dataclass
class RunFlags:
    save_model: bool = True  # write model.safetensors
    eval_episodes: Whole = 10  # episodes of evaluation after training; 0 skips it
    capture_video: bool = False  # record the evaluation
    eval: str | None = None  # do not train: evaluate this model or run folder
    resume: str | None = None  # carry on with this run folder
    checkpoint_seconds: Amount = 1800.0  # time between checkpoints; 0 writes one only when the run is stopped
    keep_checkpoint: bool = False  # keep a final checkpoint, so that the run can be extended


@dataclass
class GoalFlags:
    eval_frequency: Whole = 0  # steps between evaluations, of which the best is kept as a model; 0 makes none
    stop_at_return: float | None = None  # finish once such an evaluation's mean return reaches this
    init_from: str | None = None  # start from the weights in this model or run folder


@dataclass
class WrapperFlags:
    wrappers: tuple[str, ...] = ()  # each MODULE:NAME takes an environment and returns one; applied in order


def with_flags(own: type, *groups: type) -> type:
    """A dataclass that inherits the algorithm's flags and those of `groups`.

    Programs may pass flags by position, so each keeps its place, and those that came later go last.
    """
    added = [field.name for group in groups for field in fields(group)]
    names = [field.name for field in fields(own) if field.name not in added] + added
    names.remove("async_envs")
    names.insert(names.index("num_envs") + 1, "async_envs")
    names.sort(key=lambda name: list(LATER_FLAGS).index(name) if name in LATER_FLAGS else -1)
    order = make_dataclass("Order", [(name, Any, None) for name in names])  # a field stays where a base first has it
    origin = {key: value for key, value in vars(own).items() if key in ("__module__", "__doc__", "__firstlineno__")}
    return dataclass(type("Args", (own, *groups, order), origin))  # by its origin, tyro finds the flags' comments


def whole_number(words: list[str]) -> int:
    """An integer, which may be typed as 1e6 or 2.5e5."""
    if not re.fullmatch(r"\s*[-+]?\d[\d_]*(\.\d*)?([eE][-+]?\d\d?)?\s*", words[0]):
        raise ValueError(f"{words[0]!r} is not a whole number; write one as 1000000, 1_000_000 or 1e6")
    if (number := Decimal(words[0])) != int(number):
        raise ValueError(f"{words[0]!r} is not a whole number")
    return int(number)


def plain_switches(words: list[str], switches: set[str]) -> list[str]:
    """Turn `--track True` and `--cuda=False`, as older CleanRL commands have them, into `--track` and `--no-cuda`."""
    truths = dict.fromkeys(["true", "yes", "on", "1"], "--") | dict.fromkeys(["false", "no", "off", "0"], "--no-")
    plain, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        value = value if equals else "".join(rest[:1])
        if flag.startswith("--") and flag[2:].replace("-", "_") in switches and value.lower() in truths:
            word, rest = truths[value.lower()] + flag[2:], rest if equals else rest[1:]
        plain.append(word)
    return plain


def parse_command_line(flags: Any, words: list[str] | None = None, default: Any = None) -> tuple[Any, list[str]]:
    """The flags, and the names of those that were typed."""
    switches = {field.name for field in fields(flags) if field.type in (bool, "bool")}
    words = plain_switches(sys.argv[1:] if words is None else words, switches)
    registry = tyro.constructors.ConstructorRegistry()
    integer = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=whole_number,
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry.primitive_rule(lambda info: integer if info.type is int else None)
    args = tyro.cli(flags, args=words, registry=registry, default=default or tyro.MISSING_NONPROP)
    typed = [re.split("[=.]", word[2:])[0].replace("-", "_") for word in words if word.startswith("--")]
    return args, typed + [name.removeprefix("no_") for name in typed]


# ---- on_jax: The runtime's side of JAX.


@dataclass
class JaxFlags:
    torch_deterministic: bool = True  # does nothing in JAX; accepted so that a torch script's command runs unchanged


def tune_for_cpu(args: Flags, stack: ExitStack) -> None:
    """Keep a small network on the calling thread. JAX reads these settings once, when it starts."""
    if is_small(args) and "PJRT_NPROC" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        os.environ["PJRT_NPROC"] = "1"
        stack.callback(os.environ.pop, "PJRT_NPROC")


class Jax:
    libraries: tuple[str, ...] = ("jax", "flax", "optax")

    def set_up(self, args: Flags, names: dict[str, Any], stack: ExitStack) -> str:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several runs can share a GPU
        if not (args.cuda and shutil.which("nvidia-smi")):
            tune_for_cpu(args, stack)
        if not args.cuda:
            jax.config.update("jax_platforms", "cpu")
        device = jax.devices(None if args.cuda else "cpu")[0]
        jax.config.update("jax_default_device", device)  # in case an earlier run in this process started the GPU
        return device.device_kind

    def compiles(self, args: Flags) -> bool:
        return True

    def building(self) -> AbstractContextManager:
        return nullcontext()

    def networks(self, agent: Any) -> list[str]:
        return [name for name in agent.state._fields if "optimizer" not in name and "key" not in name]

    def weights(self, agent: Any, part: str = "policy") -> Arrays:
        leaves = jax.tree.leaves_with_path(getattr(agent.state, part))
        return {jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf) for path, leaf in leaves}

    def load_weights(self, agent: Any, weights: Arrays, part: str = "policy") -> None:
        leaves = [jnp.array(weights[name]) for name in self.weights(agent, part)]
        tree = jax.tree.unflatten(jax.tree.structure(getattr(agent.state, part)), leaves)
        agent.state = agent.state._replace(**{part: tree})

    def random_state(self) -> Arrays:
        return {}  # its keys are part of the agent

    def set_random_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        pass

    def stored_name(self, path: str) -> str:
        """The parts of `agent.state` stand right under agent/, and the agent's other attributes under agent+/."""
        if path.startswith("agent/state/"):
            return path.replace("state/", "", 1)
        return path.replace("agent/", "agent+/", 1) if path.startswith("agent/") else path

    def is_constant(self, value: Any) -> bool:
        return isinstance(value, flax.linen.Module | jax.Device | jax.stages.Wrapped | jax.custom_jvp)

    def to_array(self, value: Any) -> tuple[np.ndarray, Any] | None:
        if not isinstance(value, jax.Array):
            return None
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return np.array(jax.random.key_data(value)), {"key": str(jax.random.key_impl(value))}
        return np.array(value, np.float32 if value.dtype == jnp.bfloat16 else None), {"dtype": value.dtype.name}

    def from_array(self, array: np.ndarray, note: Any, live: Any) -> jax.Array:
        if note and "key" in note:
            return jax.random.wrap_key_data(jnp.array(array), impl=note["key"])
        return jnp.array(array, note and note["dtype"])

    def get_state(self, value: Any) -> dict[str, Any] | None:
        return None  # its state is all in tuples, dictionaries and dataclasses

    def set_state(self, value: Any, state: dict[str, Any]) -> None:
        raise TypeError(f"JAX keeps no state of its own in a {type(value).__name__}")


# ---- vectors: Observations as flat vectors.


@dataclass
class VectorsFlags:
    normalize_observations: bool = False  # standardise features, with statistics that the model carries


class Vectors:
    kind = "vectors"
    libraries: tuple[str, ...] = ()

    def fit_flags(self, script: Script, args: Flags, given: Collection[str]) -> Flags:
        return args

    def adapt(self, env: Any) -> Any:
        return env

    def problem(self, env: Any) -> str | None:
        if is_large_image(env.observation_space):
            return f"the observations are images, {env.observation_space}"
        if reason := unflattenable(env.observation_space):
            return f"cannot flatten the observations, {reason}; give them a fixed size with --wrappers"
        return None

    def making_envs(self, script: Script, args: Flags) -> AbstractContextManager:
        return nullcontext()

    def make_eval_env(self, script: Script, args: Flags) -> gym.Env:
        env = script["make_env"](args, args.capture_video)
        return env.env if isinstance(env, JointActions) else env  # a policy gives the environment's own actions

    def check_playable(self, script: Script, args: Flags, env: Any) -> None:
        pass

    def agent_space(self, space: Any) -> gym.Space:
        return gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),))

    def to_batch(self, space: Any, observation: Any) -> tuple[np.ndarray, bool]:
        return np.array(gym.spaces.flatten(space, observation), np.float32)[None], False


# ---- main: The algorithm and the runtime, joined.

__all__ = ["Args", "load_policy", "main", "make_envs"]
Args = with_flags(Args, ServiceFlags, RunFlags, JaxFlags, WrapperFlags, GoalFlags, VectorsFlags)
RANGES = {
    "num_envs": at_most(Count, 16_384),
    "seed": Whole,
    "total_timesteps": Count,
    "hidden_sizes": at_most(Sizes, 16_384),
    "learning_rate": Amount,
    "max_grad_norm": Limit,
    "gamma": Share,
    "buffer_size": Count,
    "batch_size": at_most(Count, 1_048_576),
    "learning_starts": Whole,
    "train_frequency": Count,
    "gradient_steps": Count,
    "target_network_frequency": Count,
    "tau": Share,
    "start_e": Share,
    "end_e": Share,
    "exploration_fraction": Amount,
}
SCRIPT_FOR = {
    ("vectors", "Discrete"): "dqn_jax.py",
    ("images", "Discrete"): "dqn_atari_jax.py",
    ("vectors", "Box"): "sac_continuous_jax.py",
}
STOCK = ["8d1f4e2de6511ca7", "aa314faeceaed943"]
runtime = Script(globals(), Jax(), Vectors(), RANGES, STOCK, [])
make_checked_env = EnvMaker(make_env, runtime.view, actions_taken_by(Agent), SCRIPT_FOR)
make_joined_envs = make_envs


def make_env(args: Args, render: bool = False) -> Any:
    """The algorithm's `make_env`, checked."""
    return make_checked_env(args, render)


def make_envs(args: Args) -> Any:
    """The algorithm's `make_envs`, with --async-envs."""
    with runtime.view.making_envs(runtime, args):
        return make_joined_envs(args, partial(vectorize, args, make_checked_env.actions is gym.spaces.Discrete))


def make_eval_env(args: Args) -> Any:
    """The one environment on which a policy is evaluated."""
    return runtime.view.make_eval_env(runtime, args)


def load_policy(path: str | Path, env: Any) -> Callable:
    """The policy in a model file or run folder, as `action = policy(observation)`. Only `env`'s spaces are read."""
    return read_policy(runtime, path, env)


def main(args: Args, given: Collection[str] = ()) -> Path:
    """Train, resume or evaluate, and return the run's folder. Bad input exits with 2, and a failed run with 1.

    With `resume` or `eval`, a field left at its default takes the stored run's value, unless `given` names it.
    """
    return run_script(runtime, args, given)


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(*parse_command_line(Args))
