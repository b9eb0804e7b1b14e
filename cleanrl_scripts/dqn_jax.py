# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "flax>=0.12", "jax>=0.10", "optax>=0.2.6",
#   "gymnasium[classic-control]>=1.4",
#   "filelock", "imageio[ffmpeg]", "numpy>=2", "psutil", "safetensors", "tensorboard", "tqdm", "tyro>=1",
# ]
# ///
"""DQN (Mnih et al., 2015, https://doi.org/10.1038/nature14236) for flat observations and discrete actions.

Unlike the paper: a small MLP, Adam, a squared loss by default, and several environments that share one buffer.
    python dqn_jax.py --env-id CartPole-v1 --num-envs 8
"""

import itertools
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, NoReturn, get_type_hints

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import safetensors.numpy
import tyro
from filelock import FileLock
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

__all__ = ["Args", "load_policy", "main", "make_envs"]
SCRIPT = "dqn_jax"  # marks the files that this script writes, even if you rename it

# Flag types with a valid range, which check_flags enforces.
Count = Annotated[int, "1 or more", lambda value: value >= 1]
Whole = Annotated[int, "from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32]
Amount = Annotated[float, "finite and 0 or more", lambda value: 0 <= value < math.inf]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]
Sizes = Annotated[tuple[int, ...], "1 or more each", lambda sizes: all(size >= 1 for size in sizes)]
Limit = Annotated[float | None, "above 0, or None", lambda value: value is None or value > 0]


@dataclass
class Args:
    """Train DQN. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: Count = 1  # environments that step together
    async_envs: bool = False  # give each environment a process, for slow simulators
    seed: Whole = 1  # seeds the weights, the exploration and the environments
    total_timesteps: Count = 500_000  # steps to train for

    hidden_sizes: Sizes = (120, 84)  # units in each hidden layer
    learning_rate: Amount = 2.5e-4  # Adam's step size
    loss: Literal["mse", "huber"] = "mse"  # the penalty on the TD error
    max_grad_norm: Limit = None  # clip the gradient to this norm
    gamma: Share = 0.99  # discount factor
    buffer_size: Count = 10_000  # transitions kept, over all environments
    batch_size: Count = 128  # transitions in an update
    learning_starts: Whole = 10_000  # steps of random actions before the first update
    train_frequency: Count = 10  # steps between rounds of updates
    gradient_steps: Count = 1  # updates in a round
    target_network_frequency: Count = 500  # steps between target syncs
    tau: Share = 1.0  # how far a sync moves the target; 1 copies the network
    start_e: Share = 1.0  # epsilon at step 0
    end_e: Share = 0.05  # epsilon after its decay
    exploration_fraction: Amount = 0.5  # the share of --total-timesteps over which epsilon decays

    exp_name: str = Path(__file__).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    save_model: bool = True  # write model.safetensors
    eval_episodes: Whole = 10  # episodes of evaluation after training; 0 skips it
    capture_video: bool = False  # record the evaluation
    eval: str | None = None  # do not train: evaluate this model or run folder
    resume: str | None = None  # carry on with this run folder
    checkpoint_seconds: Amount = 1800.0  # time between checkpoints; 0 writes one only when the run is stopped
    keep_checkpoint: bool = False  # keep a final checkpoint, so that the run can be extended


def flatten(space: gym.Space, observation: Any) -> np.ndarray:
    """A float32 vector. It is a copy, so an environment that reuses its array cannot spoil a final observation."""
    return np.array(gym.spaces.flatten(space, observation), np.float32)


def make_envs(args: Args) -> VectorEnv:
    """--num-envs environments with flattened observations. Each resets within the step that ends its episode."""

    def make_flat_env() -> gym.Env:
        env = make_env(args)
        flat_space = Box(-np.inf, np.inf, (gym.spaces.flatdim(env.observation_space),))
        return gym.wrappers.TransformObservation(env, partial(flatten, env.observation_space), flat_space)

    return vectorize(args, make_flat_env)


def to_env_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    """The agent numbers its actions from 0; a Discrete space may start anywhere."""
    return (actions + space.start).astype(space.dtype)


def true_next_observations(observations: np.ndarray, ended: np.ndarray, info: dict[str, Any]) -> np.ndarray:
    """Where an episode ended, `observations` already shows the next one, and the final observation is in `info`."""
    next_observations = observations.copy() if ended.any() else observations
    for index in ended.nonzero()[0]:
        next_observations[index] = info["final_obs"][index]
    return next_observations


class Batch(NamedTuple):
    observations: Any  # (batch, features)
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of transitions with one column for each environment. Checkpoints save its arrays and numbers."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        self.rows, self.added = buffer_rows(args, at_least=1), 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.next_observations = np.zeros(shape + observation_space.shape, np.float32)
        self.terminated = np.zeros(shape, bool)

    def add(self, transitions: Batch) -> None:
        """Store one transition of each environment."""
        for name, values in zip(Batch._fields, transitions, strict=True):
            getattr(self, name)[self.added % self.rows] = values
        self.added += 1

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch:
        num_envs = self.rewards.shape[1]
        rows, envs = np.divmod(rng.integers(min(self.added, self.rows) * num_envs, size=batch_size), num_envs)
        return Batch(*(getattr(self, name)[rows, envs] for name in Batch._fields))


class MLP(nn.Module):
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for size in self.sizes[:-1]:
            features = nn.relu(nn.Dense(size)(features))
        return nn.Dense(self.sizes[-1])(features)


def make_network(args: Args, action_space: Any) -> nn.Module:
    return MLP((*args.hidden_sizes, int(action_space.n)))


def init_params(network: nn.Module, key: jax.Array, observation_space: Any) -> Any:
    return jax.jit(network.init)(key, np.zeros((1, gym.spaces.flatdim(observation_space)), np.float32))


def greedy_actions(network: nn.Module, params: Any, observations: jax.Array) -> jax.Array:
    return jnp.asarray(network.apply(params, observations)).argmax(1)


def td_target(next_q_values: jax.Array, rewards: jax.Array, terminated: jax.Array, gamma: float) -> jax.Array:
    """r + gamma * max_a Q_target(s', a), or r alone where the episode terminated."""
    return rewards + gamma * ~terminated * next_q_values.max(1)


def td_loss(args: Args, network: Any, params: Any, target_params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    next_q_values = network.apply(target_params, batch.next_observations)
    targets = td_target(next_q_values, batch.rewards, batch.terminated, args.gamma)
    q_values = jnp.take_along_axis(network.apply(params, batch.observations), batch.actions[:, None], 1)[:, 0]
    penalty = optax.huber_loss if args.loss == "huber" else optax.squared_error
    return penalty(q_values, targets).mean(), q_values.mean()


def pack(batch: Batch) -> np.ndarray:
    """One float32 array, since a small update spends much of its time taking in its arguments one by one."""
    return np.concatenate([array.reshape(len(array), -1) for array in batch], 1, dtype=np.float32)


def unpack(packed: jax.Array, features: int) -> Batch:
    actions, rewards, terminated = packed[:, features], packed[:, features + 1], packed[:, -1]
    return Batch(packed[:, :features], actions.astype(int), rewards, packed[:, features + 2 : -1], terminated > 0)


class State(NamedTuple):
    policy: Any  # the Q-network's parameters
    target: Any
    optimizer: Any


class Agent:
    """Checkpoints save `state`; models save `state.policy`."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        self.num_actions = int(action_space.n)
        network = make_network(args, action_space)
        params = init_params(network, jax.random.key(args.seed), observation_space)
        clip = optax.clip_by_global_norm(args.max_grad_norm) if args.max_grad_norm else optax.identity()
        adam = optax.flatten(optax.adam(args.learning_rate))  # one array for each moment, for the same reason as `pack`
        optimizer = optax.chain(clip, adam)
        self.state = State(params, jax.tree.map(jnp.copy, params), optimizer.init(params))

        def update(state: State, packed: jax.Array) -> tuple[State, dict[str, jax.Array]]:
            batch = unpack(packed, observation_space.shape[0])
            loss_and_gradients = jax.value_and_grad(partial(td_loss, args, network), has_aux=True)
            (loss, q_values), gradients = loss_and_gradients(state.policy, state.target, batch)
            changes, optimizer_state = optimizer.update(gradients, state.optimizer)
            state = state._replace(policy=optax.apply_updates(state.policy, changes), optimizer=optimizer_state)
            return state, {"td_loss": loss, "q_values": q_values}

        def sync_target(state: State) -> State:
            return state._replace(target=optax.incremental_update(state.policy, state.target, args.tau))

        self._act = jax.jit(partial(greedy_actions, network))
        self._update = jax.jit(update, donate_argnums=0)  # donated, so that the state is updated in place
        self._sync_target = jax.jit(sync_target, donate_argnums=0)

    def act(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(self._act(self.state.policy, observations))

    def update(self, batch: Batch) -> dict[str, jax.Array]:
        self.state, losses = self._update(self.state, pack(batch))
        return losses  # left on the device: reading them would make the host wait

    def sync_target(self) -> None:
        self.state = self._sync_target(self.state)


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 until learning starts, then a line from --start-e at step 0 down to --end-e. `horizon` is the first total."""
    if step < args.learning_starts:
        return 1.0
    duration = args.exploration_fraction * horizon
    return args.start_e + (args.end_e - args.start_e) * step / duration if step < duration else args.end_e


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Epsilon-greedy actions, with a separate draw for each environment."""
    actions = run.rng.integers(agent.num_actions, size=len(observations))
    greedy = run.rng.random(len(observations)) >= epsilon_at(args, run.global_step, run.horizon)
    return np.where(greedy, agent.act(observations), actions) if greedy.any() else actions


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    """`run` counts steps, logs and saves checkpoints; after a resume it holds the old counters and generator."""
    observations, _ = envs.reset(seed=run.env_seed)
    while run.continues():
        actions = explore(args, agent, observations, run)
        env_actions = to_env_actions(actions, envs.single_action_space)
        new_observations, rewards, terminated, truncated, info = envs.step(env_actions)
        ended = terminated | truncated
        next_observations = true_next_observations(new_observations, ended, info)
        buffer.add(Batch(observations, actions, rewards, next_observations, terminated))
        steps = run.advance(rewards, ended, observations, next_observations)
        observations = new_observations

        # `steps` has the number of each transition just made, up to the total, so the schedule ignores --num-envs.
        for step in steps:
            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng))
                    run.updates += 1
            if step > args.learning_starts and step % args.target_network_frequency == 0:
                agent.sync_target()
                run.target_updates += 1


def make_policy(args: Args, weights: dict[str, np.ndarray], observation_space: Any, action_space: Any) -> Callable:
    """The greedy policy, from a plain environment's observation to one of its actions."""
    network = make_network(args, action_space)
    params = load_weights(init_params(network, jax.random.key(0), observation_space), weights)
    act = jax.jit(partial(greedy_actions, network))

    def policy(observation: Any) -> Any:
        observations = flatten(observation_space, observation)[None]
        actions = np.asarray(act(params, observations))
        return to_env_actions(actions, action_space)[0]

    return policy


# ======================== The algorithm ends here. Below: checks, logs, files and evaluation. ========================

FORMAT = 1  # of run.json, the model and the checkpoint
RECORD, MODEL, CHECKPOINT = "run.json", "model.safetensors", "checkpoint.npz"
COUNTERS = ("global_step", "visited", "horizon", "updates", "target_updates", "runtime_s")
RESUME_FLAGS = {"total_timesteps", "cuda", "checkpoint_seconds", "keep_checkpoint"}
LOG_PERIOD, EVAL_STEP_LIMIT = 1_000, 27_000
LIBRARIES = ("jax", "flax", "optax", "numpy", "gymnasium")
PIXEL_ADVICE = "for Atari and other images use dqn_atari_jax.py"


class Exit(SystemExit):
    """This script's own exits, as opposed to an environment that calls sys.exit."""


def say(message: object, file: Any = None) -> None:
    """Print, and carry on if the reader has gone: Ctrl-C ends the `tee` in a pipe first."""
    try:
        print(message, file=file, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


def fail(message: object, code: int) -> NoReturn:
    say(f"error: {message}", sys.stderr)
    raise Exit(code)


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    """Turn any failure into a ValueError, which `main` reports as bad input."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{problem} ({type(error).__name__}: {error})") from error


def check_flags(args: Args) -> None:
    for name, hint in get_type_hints(Args, include_extras=True).items():
        rule, holds = getattr(hint, "__metadata__", (None, None))
        if holds and not holds(getattr(args, name)):
            raise ValueError(f"--{name.replace('_', '-')} must be {rule}, not {getattr(args, name)}")
    with explaining("""--env-kwargs must be a JSON object, such as '{"name": 1}'"""):
        json.loads(args.env_kwargs).keys()
    if args.learning_starts >= args.total_timesteps and not args.eval:
        say("warning: nothing will be learned: --learning-starts is not below --total-timesteps", sys.stderr)


def check_spaces(observations: Any, actions: Any) -> None:
    is_image = isinstance(observations, Box) and observations.dtype == np.uint8 and len(observations.shape) in (2, 3)
    if is_image and sorted(observations.shape)[-2] >= 32:
        raise ValueError(f"the observations are images, {observations}; {PIXEL_ADVICE}")
    if not observations.is_np_flattenable:
        raise ValueError(f"cannot flatten the observations, {observations}; wrap them to have a fixed size")
    if not isinstance(actions, Discrete):
        raise ValueError(f"{SCRIPT} needs Discrete actions, not {actions}; for Box actions use sac_continuous.py")


def buffer_rows(args: Args, at_least: int) -> int:
    if args.buffer_size < at_least * args.num_envs:
        raise ValueError(f"--buffer-size must be {at_least * args.num_envs} or more with --num-envs {args.num_envs}")
    return args.buffer_size // args.num_envs


def make_env(args: Args, render: bool = False) -> gym.Env:
    """One plain environment, with spaces that this script supports."""
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    settings = json.loads(args.env_kwargs)
    maybe_atari = re.search("ALE/|NoFrameskip|-v[45]$", args.env_id) and args.env_id not in gym.registry
    advice = f"; {PIXEL_ADVICE}" if maybe_atari else " and --capture-video" if render else ""
    with explaining(f"cannot make {args.env_id}; check --env-id{advice}"):
        env = gym.make(args.env_id, **settings | ({"render_mode": "rgb_array"} if render else {}))
    check_spaces(env.observation_space, env.action_space)
    return env


def seed_globals(*keys: int) -> None:
    """For environments that draw from the global generators instead of their own."""
    np.random.seed(keys)
    random.seed(str(keys))


def vectorize(args: Args, make_one: Callable[[], gym.Env]) -> VectorEnv:
    """Environments that reset in the step that ends an episode, so that every step is a transition."""
    if not args.async_envs:
        return SyncVectorEnv([make_one] * args.num_envs, autoreset_mode=AutoresetMode.SAME_STEP)

    def make_in_worker(parent: int, index: int) -> gym.Env:
        if os.getpid() != parent:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which stops its workers
            seed_globals(args.seed, 2, index)
        return make_one()

    makers = [partial(make_in_worker, os.getpid(), index) for index in range(args.num_envs)]
    # Workers are spawned because a fork can deadlock once JAX or torch has threads.
    return AsyncVectorEnv(makers, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)


def close_envs(envs: VectorEnv) -> None:
    workers = getattr(envs, "processes", [])
    if all(worker.is_alive() for worker in workers):
        with suppress(EOFError, ConnectionError):  # a worker may be dying right now
            envs.close()
    for worker in workers:  # Gymnasium's close() hangs or raises once a worker has died
        worker.kill()
        worker.join()
    envs.closed = True


def is_small(args: Args) -> bool:
    """Whether an update is so little work that handing parts of it to other threads costs more than it saves."""
    return args.batch_size * max(getattr(args, "hidden_sizes", ()), default=math.inf) ** 2 < 4e6


def tune_for_cpu(args: Args, stack: ExitStack) -> None:
    """Keep a small network on the calling thread. JAX reads these settings once, when it starts."""
    if is_small(args) and "PJRT_NPROC" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        os.environ["PJRT_NPROC"] = "1"
        stack.callback(os.environ.pop, "PJRT_NPROC")


def set_up_framework(args: Args, stack: ExitStack) -> str:
    """Configure JAX, and name the device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several runs can share a GPU
    if not (args.cuda and shutil.which("nvidia-smi")):
        tune_for_cpu(args, stack)
    if not args.cuda:
        jax.config.update("jax_platforms", "cpu")
    device = jax.devices(None if args.cuda else "cpu")[0]
    jax.config.update("jax_default_device", device)  # in case an earlier run in this process started the GPU
    return device.device_kind


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf) for path, leaf in leaves}


def policy_weights(agent: Agent) -> dict[str, np.ndarray]:
    return named_arrays(agent.state.policy)


def load_weights(tree: Any, weights: dict[str, np.ndarray]) -> Any:
    """`tree`, with its leaves replaced by the arrays of the same names."""
    shapes = {name: array.shape for name, array in named_arrays(tree).items()}
    if shapes != {name: array.shape for name, array in weights.items()}:
        raise ValueError("the stored weights do not fit this script's network; use the copy in the run's folder")
    return jax.tree.unflatten(jax.tree.structure(tree), [jnp.array(weights[name]) for name in shapes])


def agent_arrays(agent: Agent) -> dict[str, np.ndarray]:
    return named_arrays(agent.state)


def restore_agent(agent: Agent, arrays: dict[str, np.ndarray]) -> None:
    agent.state = load_weights(agent.state, arrays)


def under(prefix: str, arrays: Any) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def buffer_blocks(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Views of the buffer's arrays, in blocks, so that neither saving nor loading holds a second copy."""
    return {
        f"buffer/{name}/{index}": block
        for name, array in vars(buffer).items()
        if isinstance(array, np.ndarray)
        for index, block in enumerate(np.array_split(array, 16))
    }


def make_buffer(args: Args, envs: VectorEnv) -> tuple[ReplayBuffer, float]:
    """The buffer and its size in GB. Its pages are taken only as it fills, so the size is checked here."""
    memory, size = psutil.virtual_memory().total, math.inf
    with suppress(MemoryError):
        if args.buffer_size < memory:  # beyond that, NumPy cannot even describe the arrays
            buffer = ReplayBuffer(args, envs.single_observation_space, envs.single_action_space)
            size = sum(block.nbytes for block in buffer_blocks(buffer).values())
    if size > memory:
        raise ValueError(f"the buffer exceeds this machine's {memory / 1e9:.1f} GB of memory; lower --buffer-size")
    return buffer, size / 1e9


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


def describe_space(space: Any) -> str:
    """Like repr, but complete, and the same in every version of Gymnasium and NumPy."""
    if hasattr(space, "spaces"):
        parts = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
        return f"{type(space).__name__}({', '.join(f'{key}: {describe_space(part)}' for key, part in parts)})"
    fields = [f"shape={space.shape}", f"dtype={space.dtype}"]
    for name in ("n", "nvec", "start", "low", "high", "max_length"):
        if values := np.ravel(getattr(space, name, [])).tolist():
            fields.append(f"{name}={values[0] if len(set(values)) == 1 else values}")
    return f"{type(space).__name__}({', '.join(fields)})"


def spaces_of(env: Any) -> tuple[Any, Any]:
    return env.observation_space, env.action_space


def header(args: Args, env: Any) -> dict[str, Any]:
    """What every stored file says about its run."""
    spaces = "observations {} and actions {}".format(*map(describe_space, spaces_of(env)))
    return {"format": FORMAT, "script": SCRIPT, "config": asdict(replace(args, resume=None)), "spaces": spaces}


def stored_args(stored: dict[str, Any], env: Any = None) -> Args:
    """The flags in a file's header, which must be this script's and, if `env` is given, have its spaces."""
    if stored["format"] > FORMAT:
        raise ValueError(f"it has format {stored['format']} and this script reads {FORMAT}; use a newer script")
    if stored["script"] != SCRIPT:
        raise ValueError(f"it was written by {stored['script']}.py; use that script")
    flags: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in stored["config"].items()}
    args = Args(**flags)
    if env is not None and stored["spaces"] != (spaces := header(args, env)["spaces"]):
        raise ValueError(f"it was trained for {stored['spaces']}, but the environment has {spaces}")
    return args


def read_model(path: str | Path, env: Any = None) -> tuple[Args, dict[str, np.ndarray]]:
    path = Path(path, MODEL) if Path(path).is_dir() else Path(path)
    with explaining(f"cannot use {path} as a model of {SCRIPT}.py"), safetensors.safe_open(path, "numpy") as file:
        stored = {key: json.loads(text) for key, text in file.metadata().items()}
        return stored_args(stored, env), {name: file.get_tensor(name) for name in file.offset_keys()}


def read_record(folder: str, env: Any = None) -> tuple[Args, dict[str, Any]]:
    with explaining(f"cannot use {folder} as a run folder of {SCRIPT}.py"):
        record = json.loads(Path(folder, RECORD).read_bytes())
        return stored_args(record, env), record


def load_policy(path: str | Path, env: Any) -> Callable:
    """The policy in a model file or run folder, as `action = policy(observation)`. Only `env`'s spaces are read."""
    return make_policy(*read_model(path, env), *spaces_of(env))


def make_eval_env(args: Args) -> gym.Env:
    return make_env(args, args.capture_video)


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


def evaluate(args: Args, env: gym.Env, policy: Callable, folder: Path, poll: Callable = lambda: None) -> list[float]:
    """Episodes are played one after another, since the first to finish side by side would be the short ones."""
    seed_globals(args.seed, 1)
    returns, seed = [], int(np.random.default_rng([args.seed, 1]).integers(2**30))
    for episode in range(args.eval_episodes):
        observation, _ = env.reset(seed=seed + episode)
        total, path = 0.0, folder / "videos" / f"seed{args.seed}-{episode}.mp4"
        with open_video(env, path) if args.capture_video else nullcontext() as video:
            for _ in range(EVAL_STEP_LIMIT):
                poll()
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total += float(reward)
                features: Any = gym.spaces.flatten(env.observation_space, observation)
                if not math.isfinite(total) or not np.isfinite(features).all():
                    fail(f"non-finite {'observation' if math.isfinite(total) else 'reward'} in the evaluation", 1)
                if video is not None:
                    video.append_data(env.render())
                if terminated or truncated:
                    break
            else:
                say(f"warning: stopped an evaluation episode after {EVAL_STEP_LIMIT:,} steps", sys.stderr)
        returns.append(total)
    return returns


def create_folder(args: Args) -> Path:
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
    with explaining(f"cannot create a folder in {args.runs_dir}; check --runs-dir"):
        Path(args.runs_dir).mkdir(parents=True, exist_ok=True)
        for second in itertools.count(int(time.time())):  # a twin started in the same second takes the next
            with suppress(FileExistsError):
                (folder := Path(args.runs_dir, f"{name}__{second}")).mkdir()
                break
        shutil.copy(__file__, folder)
    return folder


def start_wandb(args: Args, record: dict[str, Any]) -> Any:
    if tags := [tag for tag in os.environ.pop("WANDB_TAGS", "").split(",") if tag.strip()]:
        os.environ["WANDB_TAGS"] = ",".join(tags)  # W&B reads it too, and rejects an empty tag
    with explaining("--track needs `pip install wandb`, valid tags, and `wandb login` or WANDB_MODE=offline"):
        import wandb

        identity = {"id": record["wandb_id"], "resume": "allow", "tags": record["tags"]}
        run = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, **identity)
        run.config.update(record["config"], allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        return run


class Run:
    """A training run's folder, counters, logs and checkpoints. `stack` releases what it opens."""

    def __init__(self, args: Args, device: str, env: gym.Env, stack: ExitStack) -> None:
        self.args, self.stack, self.header = args, stack, header(args, env)
        self.global_step = self.updates = self.target_updates = self.signal = 0
        self.visited = 0  # the last step handed to the learner; global_step can overshoot the total, and this cannot
        self.horizon = args.total_timesteps  # schedules keep this length when a run is extended
        self.runtime_s, self.consistent = 0.0, True
        self.losses: dict[str, Any] = {}
        self.returns, self.lengths = np.zeros(args.num_envs), np.zeros(args.num_envs, int)
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.rng = np.random.default_rng(args.seed)
        # Environments take consecutive seeds from this one, so with --seed itself runs 1 and 2 would share most.
        self.env_seed = int(self.rng.integers(2**30))

        self.envs = make_envs(args)
        stack.callback(close_envs, self.envs)
        self.buffer, gigabytes = make_buffer(args, self.envs)
        with explaining("cannot build the networks"):
            self.agent = Agent(args, self.envs.single_observation_space, self.envs.single_action_space)
        tags = dict.fromkeys(tag.strip() for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")))
        self.record: dict[str, Any] = {"tags": [tag for tag in tags if tag], "wandb_id": os.urandom(8).hex()}
        if args.resume:
            self.reopen(args.resume, env)
        versions = {name: version(name) for name in LIBRARIES}
        self.record |= self.header | {"device": device, "versions": versions, "eval_returns": []}
        self.wandb: Any = start_wandb(args, self.record) if args.track else None
        if self.wandb:
            stack.callback(lambda: self.wandb.finish(int(self.record.get("status") != "finished")))
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ValueError):  # only the main thread may handle signals
                previous = signal.signal(number, self.note_signal)
                stack.callback(signal.signal, number, previous)
        if not args.resume:
            self.folder = create_folder(args)
            stack.enter_context(FileLock(self.folder / ".lock"))
        if self.wandb:
            self.wandb.name = self.folder.name
        self.logged_step, self.saved_at = self.global_step, time.monotonic()
        self.clock_zero = time.monotonic() - self.runtime_s
        say(f"device {device}, observations {self.envs.single_observation_space.shape}, buffer {gigabytes:.3g} GB")

    def reopen(self, folder: str, env: gym.Env) -> None:
        self.folder = Path(folder)
        with explaining(f"{folder} is locked; stop the run that is using it"):
            self.stack.enter_context(FileLock(self.folder / ".lock", timeout=0))
        old_args, self.record = read_record(folder, env)
        for leftover in self.folder.glob("*.partial"):
            leftover.unlink()
        if (self.folder / CHECKPOINT).exists():
            self.load_checkpoint()
        elif self.record["status"] == "finished":
            raise ValueError(f"{folder} has finished; only a run with --keep-checkpoint can be extended")
        total = self.args.total_timesteps
        if total != old_args.total_timesteps and total <= self.global_step:
            raise ValueError(f"--total-timesteps must be above the {self.global_step} steps that the run has made")
        self.env_seed += self.global_step % 2**29  # new episodes, not the first ones again

    def write_event(self, **fields: Any) -> None:
        try:
            self.events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            fail(f"cannot write the logs in {self.folder} ({error}); make room, then --resume", 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        self.write_event(step=step, summary={"value": [{"tag": tag, "simple_value": values[tag]} for tag in values]})
        if self.wandb:
            self.wandb.log(values | {"global_step": step})

    def advance(self, rewards: np.ndarray, ended: np.ndarray, *observations: np.ndarray) -> range:
        """Count one vector step and log its episodes. Returns the step numbers that the learner has to visit."""
        self.consistent = False  # until the learner has caught up, nothing may be saved
        self.check_finite("observation", *observations)
        self.check_finite("reward", rewards)
        self.returns += rewards
        self.lengths += 1
        for index in ended.nonzero()[0].tolist():
            episode = {"charts/episodic_return": self.returns[index], "charts/episodic_length": self.lengths[index]}
            self.log(self.global_step + index + 1, {tag: value.item() for tag, value in episode.items()})
            self.recent_returns.append(float(self.returns[index]))
            self.bar.set_postfix_str(f"return {sum(self.recent_returns) / len(self.recent_returns):.1f}", refresh=False)
            self.returns[index] = self.lengths[index] = 0
        self.global_step += len(rewards)
        first, self.visited = self.visited + 1, min(self.global_step, self.args.total_timesteps)
        if self.bar.update(self.visited - self.bar.n) and not sys.stderr.isatty():
            say(self.bar)
        return range(first, self.visited + 1)

    def continues(self) -> bool:
        """Between vector steps: log, save or stop if it is time to, and say whether steps remain."""
        self.consistent, self.runtime_s = True, time.monotonic() - self.clock_zero
        step, remain = self.global_step, self.global_step < self.args.total_timesteps
        if step > self.logged_step and (step // LOG_PERIOD > self.logged_step // LOG_PERIOD or not remain):
            self.log(step, self.read_losses() | {"charts/SPS": step / self.runtime_s})
            self.logged_step = step
        self.stop_if_signalled()
        if 0 < self.args.checkpoint_seconds <= time.monotonic() - self.saved_at:
            self.save_checkpoint()
            self.save_record("running")
        return remain

    def note_signal(self, number: int, frame: object) -> None:
        self.signal = number

    def stop_if_signalled(self) -> None:
        if self.signal:
            raise KeyboardInterrupt

    def read_losses(self) -> dict[str, float]:
        losses = {f"losses/{name}": float(value) for name, value in self.losses.items()}
        if not all(map(math.isfinite, losses.values())):
            fail(f"non-finite loss by step {self.global_step}: {losses}; lower the learning rate or the rewards", 1)
        return losses

    def check_finite(self, what: str, *arrays: np.ndarray) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            self.read_losses()  # a diverged agent can be the cause of the rest
            fail(f"non-finite {what} after step {self.global_step}", 1)

    def save_record(self, status: str) -> None:
        self.record |= {"status": status} | {name: getattr(self, name) for name in COUNTERS}
        if self.wandb:
            self.wandb.summary["runtime_s"] = self.runtime_s  # W&B's own clock includes the evaluation
        with replacing(self.folder / RECORD) as file:
            file.write(json.dumps(self.record, indent=2, default=str).encode())

    def save_model(self) -> None:
        self.read_losses()
        self.check_finite("loss or gradient", *agent_arrays(self.agent).values())
        if self.args.save_model:
            metadata = {key: json.dumps(value, default=str) for key, value in self.header.items()}
            with replacing(self.folder / MODEL) as file:
                file.write(safetensors.numpy.save(policy_weights(self.agent), metadata))

    def save_checkpoint(self) -> None:
        self.save_model()
        state = self.header | {
            "counters": {name: getattr(self, name) for name in COUNTERS},
            "buffer": {name: value for name, value in vars(self.buffer).items() if isinstance(value, int | float)},
            "rng": self.rng.bit_generator.state,
        }
        arrays: dict[str, Any] = {f"agent/{name}": array for name, array in agent_arrays(self.agent).items()}
        # A block of zeros is left out: a new buffer has it already. As bools, the scan stops at the first set byte.
        arrays |= {name: block for name, block in buffer_blocks(self.buffer).items() if block.view(bool).any()}
        with replacing(self.folder / CHECKPOINT) as file:
            np.savez(file, state=json.dumps(state, default=str).encode(), **arrays)
        self.saved_at = time.monotonic()

    def load_checkpoint(self) -> None:
        path = self.folder / CHECKPOINT
        with explaining(f"cannot load {path}; restore it, or delete it to start over"), np.load(path) as saved:
            state = json.loads(saved["state"].item())
            check_resumable(stored_args(state), self.args)
            vars(self).update({name: state["counters"][name] for name in COUNTERS})
            vars(self.buffer).update(state["buffer"])
            self.rng.bit_generator.state = state["rng"]
            restore_agent(self.agent, under("agent/", saved))
            for name, block in buffer_blocks(self.buffer).items():
                if name in saved:
                    block[:] = saved[name]

    def train_and_evaluate(self) -> None:
        args = self.args
        self.save_record("running")
        # Unbuffered, so that a kill loses nothing. START tells readers to drop what was logged after the checkpoint.
        file = (self.folder / f"events.out.tfevents.{time.time():.6f}").open("wb", buffering=0)
        self.events = RecordWriter(self.stack.enter_context(file))
        self.write_event(file_version="brain.Event:2")
        self.write_event(step=self.global_step + 1, session_log={"status": "START"})

        line = "step {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"
        output: Any = {} if sys.stderr.isatty() else {"file": StringIO(), "mininterval": 30, "bar_format": line}
        with tqdm(total=args.total_timesteps, initial=self.visited, unit="step", miniters=1, **output) as self.bar:
            train(args, self.envs, self.agent, self.buffer, self)
        close_envs(self.envs)  # some simulators allow only so many copies at a time
        if args.keep_checkpoint:
            self.save_checkpoint()
        else:
            self.save_model()

        with closing(make_eval_env(args)) as env:
            policy = make_policy(args, policy_weights(self.agent), *spaces_of(env))
            returns = self.record["eval_returns"] = evaluate(args, env, policy, self.folder, self.stop_if_signalled)
        for index, value in enumerate(returns):
            self.log(self.global_step + index + 1, {"eval/episodic_return": value})
        self.save_record("finished")
        if not args.keep_checkpoint:
            (self.folder / CHECKPOINT).unlink(missing_ok=True)
        if returns:
            say(f"evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
        say(f"run folder: {self.folder}")

    def execute(self) -> None:
        """Train and evaluate; on a signal or a failure, save what can be saved and record what happened."""
        try:
            self.train_and_evaluate()
        except BaseException as error:
            status = "failed"
            try:
                if self.consistent and not isinstance(error, Exit):
                    self.save_checkpoint()
                    command = shlex.join([sys.executable, __file__, "--resume", str(self.folder)])
                    say(f"checkpoint saved at step {self.global_step}; resume with: {command}", sys.stderr)
                    if self.signal:  # also when it reached the workers, and their death came first
                        status = "interrupted"
                        raise Exit(128 + self.signal) from None
                    if isinstance(error, SystemExit):
                        raise RuntimeError("the environment called sys.exit") from error
                raise
            finally:
                self.save_record(status)


def changed_flags(old: Args, new: Args) -> set[str]:
    old_values, new_values = (json.loads(json.dumps(asdict(args), default=str)) for args in (old, new))
    return {name for name in old_values if old_values[name] != new_values[name]}


def check_resumable(old: Args, new: Args) -> None:
    if changed := changed_flags(old, new) - RESUME_FLAGS - {"resume"}:
        flags = [" ".join(f"--{name.replace('_', '-')}" for name in sorted(names)) for names in (changed, RESUME_FLAGS)]
        raise ValueError("{} cannot change on a resume; only {} can".format(*flags))


def with_stored_flags(args: Args, given: Collection[str]) -> Args:
    """For --eval and --resume: the stored run's flags, overridden by those that the user gave."""
    overrides = {name: getattr(args, name) for name in changed_flags(Args(), args) | (vars(args).keys() & given)}
    if args.eval is not None and args.resume is not None:
        raise ValueError("--eval and --resume exclude each other; give one")
    if args.eval is not None:
        stored = read_model(args.eval)[0]
        if args.eval_episodes == 0:
            raise ValueError("--eval needs --eval-episodes of 1 or more")
        stored = replace(stored, capture_video=False, eval_episodes=stored.eval_episodes or args.eval_episodes)
        return replace(stored, **overrides)
    if args.resume is not None:
        stored = read_record(args.resume)[0]
        args = replace(stored, **overrides)
        check_resumable(stored, args)
    return args


def main(args: Args, given: Collection[str] = ()) -> Path:
    """Train, resume or evaluate, and return the run's folder. Bad input exits with 2, and a failed run with 1.

    With `resume` or `eval`, a field left at its default takes the stored run's value, unless `given` names it.
    """
    with ExitStack() as stack, ExitStack() as env_stack:
        try:
            args = with_stored_flags(args, given)
            check_flags(args)
            if args.resume:
                stored, record = read_record(args.resume)
                if record["status"] == "finished" and args.total_timesteps == stored.total_timesteps:
                    say(f"{args.resume} has finished already; a larger --total-timesteps extends it")
                    return Path(args.resume)
            seed_globals(args.seed)
            device = set_up_framework(args, stack)
            if args.cuda and device == "cpu" and shutil.which("nvidia-smi"):
                say(f"warning: not using the GPU; install {LIBRARIES[0]} for CUDA, or pass --no-cuda", sys.stderr)
            env = env_stack.enter_context(closing(make_eval_env(args)))
            if args.capture_video:  # find out now, not after hours of training
                env.reset(seed=0)
                with TemporaryDirectory() as scratch:
                    open_video(env, Path(scratch, "trial.mp4")).close()
            if args.eval:
                folder = Path(args.eval) if Path(args.eval).is_dir() else Path(args.eval).parent
                policy = make_policy(args, read_model(args.eval, env)[1], *spaces_of(env))
                if args.capture_video:
                    (folder / "videos").mkdir(exist_ok=True)
            else:
                env_stack.close()  # the run needs only the spaces of `env`
                run = Run(args, device, env, stack)
        except (ValueError, OSError) as error:
            fail(error, 2)
        if args.eval:
            returns = evaluate(args, env, policy, folder)
            say(json.dumps({"mean_return": float(np.mean(returns)), "returns": returns}))
            return folder
        run.execute()
        return run.folder


if __name__ == "__main__":
    typed = [word[2:].split("=")[0].replace("-", "_").removeprefix("no_") for word in sys.argv if word.startswith("--")]
    main(tyro.cli(Args), typed)
