# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "flax>=0.12.7", "jax>=0.10", "optax>=0.2.6", "gymnasium>=1.4", "numpy>=2", "safetensors>=0.8",
#     "tensorboard>=2.21", "tyro>=1", "wandb>=0.28",
#     # for the runtime
#     "cloudpickle>=3", "filelock>=3.13", "google-crc32c>=1.6", "imageio[ffmpeg]>=2.34",
#     "psutil>=5.9", "pydantic>=2.11", "tqdm>=4.66",
# ]
# ///
"""DQN for flat observations and discrete actions.

Mnih et al., 2015, https://doi.org/10.1038/nature14236. Unlike the paper: a small MLP, Adam, a
squared loss by default, and several environments that share one buffer.
"""

import hashlib
import json
import linecache
import os
import random
import re
import runpy
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar, cast

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax.traverse_util import flatten_dict
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from safetensors.numpy import save_file
from tensorboard.summary import Writer

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "dqn_jax.py"))  # a notebook has no file
BESIDE = FILE.parent / "runtime" / "beside.py"
if BESIDE.exists():
    runpy.run_path(str(BESIDE))  # a runtime beside this file goes before an installed one
try:
    from cleanrl_scripts.runtime.script import Declaration, Script
    from cleanrl_scripts.runtime.script import ReplayFlatJaxFlags as RuntimeFlags
except ModuleNotFoundError as error:
    if error.name != "cleanrl_scripts":
        raise
    RuntimeFlags = object  # type: ignore[assignment, misc]


@dataclass(kw_only=True)
class Args(RuntimeFlags):
    """Train DQN. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments
    action_masks: bool | None = None  # take only legal actions; default: on if the env has a mask

    # Learning
    total_timesteps: int = 500_000  # steps to train for
    hidden_sizes: tuple[int, ...] = (120, 84)  # units in each hidden layer
    learning_rate: float = 2.5e-4  # Adam's learning rate
    loss: Literal["mse", "huber"] = "mse"  # the loss function for the TD error
    max_grad_norm: float | None = None  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 10_000  # replay buffer size, in total over all environments
    batch_size: int = 128  # transitions sampled for each gradient step
    learning_starts: int = 10_000  # steps of random actions before the first update
    train_frequency: int = 10  # train once every this many environment steps
    gradient_steps: int = 1  # gradient steps to take every --train-frequency steps
    target_network_frequency: int = 500  # steps between target network updates
    tau: float = 1.0  # soft update coefficient of the target network; 1 is a hard update
    start_e: float = 1.0  # epsilon at step 0
    end_e: float = 0.05  # epsilon after its decay
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon decays

    # Run
    seed: int = 1  # seeds the weights, the exploration and the environments
    exp_name: str = FILE.stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels to select runs by in reports; WANDB_TAGS adds more
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one


def make_plain_env(args: Args) -> gym.Env:
    return gym.make(args.env_id, **json.loads(args.env_kwargs))


def join_envs(
    args: Args,
    make_one: Callable[[Args], gym.Env] = make_plain_env,
    vectorize: Callable[..., VectorEnv] = SyncVectorEnv,
) -> VectorEnv:
    """Environments that show float32 vectors. Each resets in the step that ends its episode."""

    def make_flat_env() -> gym.Env:
        env: gym.Env = gym.wrappers.FlattenObservation(make_one(args))
        vectors = Box(-np.inf, np.inf, env.observation_space.shape)
        return gym.wrappers.TransformObservation(env, np.float32, vectors)

    envs = vectorize([make_flat_env] * args.num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    if not isinstance(envs.single_action_space, Discrete):
        raise ValueError(f"this script needs Discrete actions, not {envs.single_action_space}")
    return envs


Array = TypeVar("Array", np.ndarray, jax.Array)


class Batch(NamedTuple, Generic[Array]):
    observations: Array  # (batch, features)
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Array  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of transitions with one column for each environment."""

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.rows = args.buffer_size // args.num_envs
        self.added = 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.next_observations = np.zeros(shape + observation_space.shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.idle = np.zeros(shape, bool)  # no transition: the simulator spent the step on a reset

    def add(self, transitions: Batch[np.ndarray], idle: np.ndarray | bool = False) -> None:
        """Store one transition of each environment."""
        row = self.added % self.rows
        self.observations[row] = transitions.observations
        self.actions[row] = transitions.actions
        self.rewards[row] = transitions.rewards
        self.next_observations[row] = transitions.next_observations
        self.terminated[row] = transitions.terminated
        self.idle[row] = idle
        self.added += 1

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch[np.ndarray]:
        num_envs = self.rewards.shape[1]
        stored = min(self.added, self.rows) * num_envs
        slots = rng.integers(stored, size=batch_size)
        while np.count_nonzero(self.idle.take(slots)):
            missed = self.idle.take(slots)
            slots[missed] = rng.integers(stored, size=missed.sum())
        rows, envs = np.divmod(slots, num_envs)
        return Batch(
            self.observations[rows, envs],
            self.actions[rows, envs],
            self.rewards[rows, envs],
            self.next_observations[rows, envs],
            self.terminated[rows, envs],
        )


class MLP(nn.Module):
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for size in self.sizes[:-1]:
            features = nn.relu(nn.Dense(size)(features))
        return nn.Dense(self.sizes[-1])(features)


class MaskedNetwork(MLP):
    """For --action-masks, under which each observation ends in one flag for each action."""

    def __call__(self, observations: jax.Array) -> jax.Array:
        q_values = super().__call__(observations)
        legal = observations[:, -q_values.shape[1] :] > 0
        return jnp.where(legal, q_values, -1e30)  # no maximum picks this, in acting or in the target


def make_network(args: Args, action_space: Discrete) -> nn.Module:
    sizes = (*args.hidden_sizes, int(action_space.n))
    return MaskedNetwork(sizes) if args.action_masks else MLP(sizes)


def td_target(
    next_q_values: jax.Array,
    rewards: jax.Array,
    terminated: jax.Array,
    gamma: float,
) -> jax.Array:
    """r + gamma * max_a Q_target(s', a), or r alone where the episode terminated."""
    return rewards + gamma * ~terminated * next_q_values.max(1)


def td_loss(
    args: Args,
    network: nn.Module,
    params: dict,
    target_params: dict,
    batch: Batch[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """The penalty on Q(s, a)'s distance from its target, and the mean of Q(s, a)."""
    q: Callable = network.apply
    next_q_values = q(target_params, batch.next_observations)
    targets = td_target(next_q_values, batch.rewards, batch.terminated, args.gamma)
    all_q_values = q(params, batch.observations)
    q_values = jnp.take_along_axis(all_q_values, batch.actions[:, None], 1)[:, 0]
    penalty = optax.huber_loss if args.loss == "huber" else optax.squared_error
    return penalty(q_values, targets).mean(), q_values.mean()


Losses = dict[str, jax.Array]


class State(NamedTuple):
    policy: dict  # the Q-network's parameters
    target: dict
    optimizer: optax.OptState


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.num_actions = int(action_space.n)
        network = make_network(args, action_space)
        example = np.zeros((1, *observation_space.shape), np.float32)
        params = jax.jit(network.init)(jax.random.key(args.seed), example)
        clip = optax.identity()
        if args.max_grad_norm:
            clip = optax.clip_by_global_norm(args.max_grad_norm)
        adam = optax.flatten(optax.adam(args.learning_rate))  # for speed: fewer arrays to pass
        optimizer = optax.chain(clip, adam)
        self.state = State(params, jax.tree.map(jnp.copy, params), optimizer.init(params))

        def play(params: dict, observations: jax.Array) -> jax.Array:
            return cast(jax.Array, network.apply(params, observations)).argmax(1)

        def update(state: State, batch: Batch[jax.Array]) -> tuple[State, Losses]:
            loss_and_gradients = jax.value_and_grad(partial(td_loss, args, network), has_aux=True)
            (loss, q_values), gradients = loss_and_gradients(state.policy, state.target, batch)
            changes, optimizer_state = optimizer.update(gradients, state.optimizer)
            policy = optax.apply_updates(state.policy, changes)
            state = state._replace(policy=policy, optimizer=optimizer_state)
            return state, {"td_loss": loss, "q_values": q_values}

        def update_many(state: State, batches: Batch, count: int) -> tuple[State, Losses]:
            if count == 1:
                return update(state, batches)
            batches = Batch(*(array.reshape(count, -1, *array.shape[1:]) for array in batches))
            state, losses = jax.lax.scan(update, state, batches)
            return state, {name: values[-1] for name, values in losses.items()}

        def sync(state: State) -> State:
            target = optax.incremental_update(state.policy, state.target, args.tau)
            return state._replace(target=target)

        self._q_values = jax.jit(network.apply)
        self._play = jax.jit(play)
        # The state is donated, so that it is updated in place.
        self._update = jax.jit(update_many, static_argnums=2, donate_argnums=0)
        self._sync = jax.jit(sync, donate_argnums=0)

    def q_values(self, observations: jax.Array | np.ndarray) -> jax.Array:
        return self._q_values(self.state.policy, observations)

    def play(self, observations: jax.Array | np.ndarray) -> jax.Array:
        return self._play(self.state.policy, observations)

    def act(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(self.play(observations))

    def update(self, batch: Batch[np.ndarray], count: int = 1) -> Losses:
        """One update, or `count` of them on as many batches that lie end to end."""
        self.state, losses = self._update(self.state, batch, count)
        return losses  # left on the device: reading them would make the host wait

    def sync_target(self) -> None:
        self.state = self._sync(self.state)


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 until learning starts, then a line from --start-e at step 0 down to --end-e."""
    if step < args.learning_starts:
        return 1.0
    duration = args.exploration_fraction * horizon
    if step >= duration:
        return args.end_e
    return args.start_e + (args.end_e - args.start_e) * step / duration


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Epsilon-greedy actions, with a separate draw for each environment."""
    actions = run.rng.integers(agent.num_actions, size=len(observations))
    if args.action_masks:
        masks = observations[:, -agent.num_actions :]
        actions = np.array([run.rng.choice(np.flatnonzero(mask)) for mask in masks])
    epsilon = epsilon_at(args, run.global_step, run.horizon)
    run.charts["charts/epsilon"] = epsilon
    greedy = run.rng.random(len(observations)) >= epsilon
    if greedy.any():
        actions = np.where(greedy, agent.act(observations), actions)
    return actions


def learn(args: Args, agent: Agent, buffer: ReplayBuffer, due: int, run: "Run") -> None:
    """Make the updates that are due. For speed, a small network makes several in one call."""
    is_small = args.batch_size * max(args.hidden_sizes, default=0) ** 2 < 4e6
    while due:
        count = min(due, 8) if is_small else 1  # each count is compiled anew
        batches = buffer.sample(count * args.batch_size, run.rng)
        run.losses |= agent.update(batches, count)
        run.updates += count
        due -= count


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    first_action = cast(Discrete, envs.single_action_space).start
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    while run.continues():
        actions = explore(args, agent, observations, run)
        shown, rewards, terminated, truncated, info = envs.step(actions + first_action)
        ended = terminated | truncated
        next_observations = shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(Batch(observations, actions, rewards, next_observations, terminated), run.idle)
        observations = shown

        due = 0  # updates
        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step <= args.learning_starts:
                continue
            if step % args.train_frequency == 0:
                due += args.gradient_steps
            if step % args.target_network_frequency == 0:
                learn(args, agent, buffer, due, run)
                due = 0
                agent.sync_target()
                run.target_updates += 1
        learn(args, agent, buffer, due, run)


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "dqn_jax",
        "actions": "masked",
        "networks": {"policy": "target"},
        "outputs": Agent.q_values,
    }


# -------- From here on, the scripts differ only in their framework and their buffer. --------
ALONE = "Running alone. For resume, evaluation, videos and masks, run `pip install .` in a clone."


class Run:
    """Counts steps, logs and saves, when the script runs alone. The runtime has its own."""

    def __init__(self, args: Args, folder: Path, header: dict) -> None:
        self.folder, self.header, self.horizon = folder, header, args.total_timesteps
        self.rng = np.random.default_rng(args.seed)
        self.global_step = self.updates = self.target_updates = 0
        self.losses: dict[str, jax.Array] = {}
        self.charts: dict[str, float] = {}
        self.returns, self.lengths = np.zeros((2, args.num_envs))
        self.idle = np.zeros(args.num_envs, bool)  # only --vectorize has steps that just reset
        self.writer = Writer(str(folder))
        self.wandb = None
        if args.track:
            import wandb

            private = wandb.Settings(x_disable_meta=True, console="off")  # or it stores secrets
            place, config = (args.wandb_entity, args.wandb_project_name), header["config"]
            self.wandb = wandb.init(*place, config=config, tags=header["tags"], settings=private)
        self.started = time.time()
        self.is_stopped = False
        (folder / "run.json").write_text(json.dumps(header | {"status": "running"}, default=str))

    def log(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            if not np.isfinite(value):
                sys.exit(f"error: non-finite {tag} at step {step}")
            self.writer.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log(values | {"global_step": step})

    def advance(self, rewards: np.ndarray, ended: np.ndarray, *observations: np.ndarray) -> range:
        """Log the episodes that a vector step ended, and return the numbers of its transitions."""
        first = self.global_step + 1
        if not all(np.isfinite(array).all() for array in (rewards, *observations)):
            sys.exit(f"error: non-finite reward or observation at step {first}")
        self.global_step += len(rewards)
        self.returns += rewards
        self.lengths += 1
        for index in ended.nonzero()[0].tolist():
            self.log(first + index, {"charts/episodic_return": self.returns[index]})
            self.log(first + index, {"charts/episodic_length": self.lengths[index]})
            print(f"step {first + index}: return {self.returns[index]:g}")
        self.returns[ended] = self.lengths[ended] = 0
        return range(first, min(self.global_step, self.horizon) + 1)

    def stop(self, number: int, frame: object) -> None:
        """A first signal waits for the step to end, since an update has donated the weights."""
        if self.is_stopped:
            raise KeyboardInterrupt
        self.is_stopped = True

    def continues(self) -> bool:
        if self.is_stopped:
            raise KeyboardInterrupt
        step = self.global_step
        if step > 0 and (step % 1000 < len(self.returns) or step >= self.horizon):
            self.log(step, {f"losses/{name}": float(loss) for name, loss in self.losses.items()})
            self.log(step, self.charts | {"charts/SPS": step / (time.time() - self.started)})
        return step < self.horizon

    def save(self, agent: Agent, status: str) -> None:
        self.is_stopped = True
        weights = jax.device_get(flatten_dict(agent.state.policy, sep="/"))
        metadata = {key: json.dumps(value, default=str) for key, value in self.header.items()}
        self.folder.mkdir(parents=True, exist_ok=True)  # it may have been moved away
        save_file(weights, self.folder / "model.safetensors", metadata)
        record = self.header | {"status": status, "global_step": self.global_step}
        record["runtime_s"] = time.time() - self.started
        (self.folder / "run.json").write_text(json.dumps(record, indent=2, default=str))
        self.writer.close()
        if self.wandb:
            self.wandb.finish(int(status != "finished"))


def make_header(args: Args) -> dict:
    settings = json.loads(args.env_kwargs)
    for key, value in settings.items():
        if not isinstance(value, int | float) or "pass" in key.lower():  # text may be a password
            settings[key] = "<secret>"
    config = vars(args) | {"env_kwargs": json.dumps(settings)}
    tags = [tag for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")) if tag]
    source = "".join(linecache.getlines(declare.__code__.co_filename))
    header = {"format": 2, "script": declare()["name"], "config": config, "tags": tags}
    return header | {"source_sha256": hashlib.sha256(source.encode()).hexdigest()}


def make_env_without_mask(args: Args) -> gym.Env:
    env = make_plain_env(args)
    observation, info = env.reset(seed=0)
    keys = info | observation if isinstance(observation, dict) else info
    has_mask = "action_mask" in keys or env.has_wrapper_attr("action_masks")
    if has_mask or vars(args).get("action_masks"):
        sys.exit(f"error: the environment's action mask would be ignored. {ALONE}")
    return env


def train_alone(args: Args) -> Path:
    print(ALONE)
    for flag in vars(args).keys() & {"learning_starts", "buffer_size"}:
        # With fewer than 20 steps of each environment in the buffer, Q-values can diverge.
        if getattr(args, flag) == getattr(Args, flag) < 20 * args.num_envs:
            args = replace(args, **{flag: 20 * args.num_envs})  # type: ignore[arg-type]
    sys.path.append(os.getcwd())  # for a module:Id
    if vars(args).get("action_masks") is not False:
        join_envs(args, make_env_without_mask).close()
    random.seed(args.seed)
    np.random.seed(args.seed)
    if not args.cuda:
        jax.config.update("jax_platforms", "cpu")
    envs = join_envs(args)
    spaces: tuple = (envs.single_observation_space, envs.single_action_space)
    agent, buffer = Agent(args, *spaces), ReplayBuffer(args, *spaces)
    name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
    run = Run(args, Path(args.runs_dir, name).expanduser().absolute(), make_header(args))
    signal.signal(signal.SIGINT, run.stop)
    signal.signal(signal.SIGTERM, run.stop)
    try:
        train(args, envs, agent, buffer, run)
    except KeyboardInterrupt:
        run.save(agent, "interrupted")
        raise
    run.save(agent, "finished")
    envs.close()
    return run.folder


runtime = None if RuntimeFlags is object else Script(declare, "jax")
main = runtime.main if runtime else train_alone
make_env = runtime.make_env if runtime else make_plain_env
make_envs = runtime.make_envs if runtime else join_envs
make_eval_env = runtime.make_eval_env if runtime else lambda args: sys.exit(ALONE)
load_policy = runtime.load_policy if runtime else lambda path, env: sys.exit(ALONE)

if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call main(Args(...))
    if runtime:
        runtime.run_command_line()
    else:  # tyro wants a value for a switch that may be None
        words = [word.replace("--no-action-masks", "--action-masks=False") for word in sys.argv[1:]]
        flags, unknown = tyro.cli(Args, args=words, return_unknown_args=True)
        if unknown:
            sys.exit(f"error: there is no {unknown[0].partition('=')[0]} here. {ALONE}")
        train_alone(flags)
