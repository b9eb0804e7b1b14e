# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "flax>=0.12.7", "jax>=0.10", "optax>=0.2.6", "gymnasium[mujoco]>=1.4", "numpy>=2",
#     "safetensors>=0.8", "tensorboard>=2.21", "tyro>=1", "wandb>=0.28",
#     # for the runtime
#     "cloudpickle>=3", "filelock>=3.13", "google-crc32c>=1.6", "imageio[ffmpeg]>=2.34",
#     "psutil>=5.9", "pydantic>=2.11", "tqdm>=4.66",
# ]
# ///
"""Soft Actor-Critic for flat observations and Box actions.

Haarnoja et al., 2018, https://arxiv.org/abs/1812.05905. Unlike the paper: delayed actor updates, a
higher learning rate for the critics, a temperature loss in log(alpha), and several environments
that share one buffer.
"""

import hashlib
import json
import linecache
import math
import os
import random
import re
import runpy
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax.traverse_util import flatten_dict
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from safetensors.numpy import save_file
from tensorboard.summary import Writer

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "sac_continuous_jax.py"))  # a notebook has no file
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
    """Train SAC. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "Hopper-v5"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments

    # Learning
    total_timesteps: int = 1_000_000  # steps to train for
    hidden_sizes: tuple[int, ...] = (256, 256)  # units in each hidden layer of actor and critics
    rms_norm: bool = False  # normalise the hidden layers, for high learning rates
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the critics and the entropy coefficient
    gamma: float = 0.99  # discount factor
    n_step: int = 1  # number of steps in an n-step return
    reward_scale: float = 1.0  # the critics learn rewards multiplied by this
    buffer_size: int = 1_000_000  # replay buffer size, in total over all environments
    batch_size: int = 256  # transitions sampled for each gradient step
    learning_starts: int = 5_000  # steps of random actions before the first update
    train_frequency: int = 1  # train once every this many environment steps
    gradient_steps: int = 1  # gradient steps to take every --train-frequency steps
    policy_frequency: int = 2  # after every k-th critic update, make k actor updates
    policy_steps: int | None = None  # make this many actor updates instead of k
    target_network_frequency: int = 1  # critic updates between target network updates
    tau: float = 0.005  # soft update coefficient of the target critics; 1 is a hard update
    alpha: float = 0.2  # the entropy coefficient (temperature), used with --no-autotune
    autotune: bool = True  # learn the entropy coefficient, starting from 1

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
    check_actions(envs.single_action_space)
    return envs


def check_actions(space: gym.Space) -> None:
    if not isinstance(space, Box) or not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"this script needs a Box of floats for its actions, not {space}")
    bounds = np.array([space.low, space.high], np.float64)
    if (np.abs(bounds) >= 1e30).any():  # the largest float32 often stands for infinity
        raise ValueError(f"this script needs actions with finite bounds, not {space}")


def to_env_actions(actions: np.ndarray, space: Box) -> np.ndarray:
    """From the agent's range, [-1, 1], to the environment's bounds, shape and dtype."""
    actions = np.nan_to_num(actions.astype(np.float64))  # legal even if the network overflows
    shares = (actions.reshape(-1, *space.shape) + 1) / 2
    scaled = (1 - shares) * space.low + shares * space.high
    return scaled.astype(space.dtype).clip(space.low, space.high)  # rounding can land just outside


def n_step_return(
    rewards: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Discounted sums, bootstrap discounts and lengths of (batch, n) windows.

    rewards  r0  r1  r2 | r3  r4     with n = 3, and an episode that stops after r2:
    from r0  [----------]            r0 + gamma r1 + gamma^2 r2
    from r1      [------]            r1 + gamma r2, bootstrapped with gamma^2 unless it terminated
    """
    stops = terminated | ended
    earlier_stops = stops.cumsum(1) - stops
    inside = earlier_stops == 0
    lengths = inside.sum(1)
    returns = (inside * rewards) @ gamma ** np.arange(rewards.shape[1])
    discounts = gamma**lengths * ~(inside & terminated).any(1)
    return returns.astype(np.float32), discounts.astype(np.float32), lengths


Array = TypeVar("Array", np.ndarray, jax.Array)


class Batch(NamedTuple, Generic[Array]):
    observations: Array  # (batch, features)
    actions: Array  # (batch, action size), in [-1, 1]
    returns: Array  # of up to n rewards
    next_observations: Array  # after those rewards
    discounts: Array  # on the value of next_observations; 0 only after a termination


class ReplayBuffer:
    """A ring of transitions with one column for each environment, sampled as n-step windows."""

    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.args = args
        self.rows = args.buffer_size // args.num_envs
        self.added = 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros((*shape, math.prod(action_space.shape)), np.float32)
        self.rewards = np.zeros(shape, np.float32)
        self.next_observations = np.zeros(shape + observation_space.shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.ended = np.zeros(shape, bool)  # no window runs on into the next row
        self.idle = np.zeros(shape, bool)  # no transition: the simulator spent the step on a reset

    def add(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observations: np.ndarray,
        terminated: np.ndarray,
        ended: np.ndarray,
        idle: np.ndarray | bool = False,
    ) -> None:
        """Store one transition of each environment."""
        row = self.added % self.rows
        self.observations[row] = observations
        self.actions[row] = actions
        self.rewards[row] = rewards
        self.next_observations[row] = next_observations
        self.terminated[row] = terminated
        self.ended[row] = ended
        self.idle[row] = idle
        self.added += 1

    def truncate_episodes(self) -> None:
        """After a resume the simulators start afresh, so the episodes in flight are over."""
        self.ended[(self.added - 1) % self.rows] = True

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch[np.ndarray]:
        num_envs = self.rewards.shape[1]
        stored = min(self.added, self.rows) * num_envs
        slots = rng.integers(stored, size=batch_size)
        while np.count_nonzero(self.idle.take(slots)):
            missed = self.idle.take(slots)
            slots[missed] = rng.integers(stored, size=missed.sum())
        rows, envs = np.divmod(slots, num_envs)
        window_rows = (rows[:, None] + np.arange(self.args.n_step)) % self.rows  # (batch, n)
        window = (window_rows, envs[:, None])
        is_newest = window_rows == (self.added - 1) % self.rows  # the next row is the oldest
        returns, discounts, lengths = n_step_return(
            self.rewards[window],
            self.terminated[window],
            self.ended[window] | is_newest,
            self.args.gamma,
        )
        last_rows = (rows + lengths - 1) % self.rows
        return Batch(
            self.observations[rows, envs],
            self.actions[rows, envs],
            returns,
            self.next_observations[last_rows, envs],
            discounts,
        )


class MLP(nn.Module):
    sizes: tuple[int, ...]
    rms_norm: bool = False

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for size in self.sizes[:-1]:
            features = nn.Dense(size)(features)
            if self.rms_norm:
                features = nn.RMSNorm(use_scale=False)(features)
            features = nn.relu(features)
        return nn.Dense(self.sizes[-1])(features)


class Actor(nn.Module):
    hidden_sizes: tuple[int, ...]
    action_size: int
    rms_norm: bool = False

    @nn.compact
    def __call__(self, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and log standard deviation of a Gaussian, before tanh."""
        layers = MLP((*self.hidden_sizes, 2 * self.action_size), self.rms_norm)
        mean, log_std = jnp.split(layers(observations), 2, axis=1)
        # Stable-Baselines3's bounds. CleanRL squashes it into [-5, 2].
        return mean, log_std.clip(-20, 2)


class Critics(nn.Module):
    hidden_sizes: tuple[int, ...]
    rms_norm: bool = False

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array) -> jax.Array:
        twin_mlp = nn.vmap(  # for speed, two independent networks with one product for each layer
            MLP,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=None,
            axis_size=2,
        )
        inputs = jnp.concatenate([observations, actions], 1)
        return twin_mlp((*self.hidden_sizes, 1), self.rms_norm)(inputs)[..., 0]  # (2, batch)


def make_actor(args: Args, action_space: Box) -> Actor:
    return Actor(args.hidden_sizes, math.prod(action_space.shape), args.rms_norm)


Metrics = dict[str, jax.Array]
Schedule = Sequence[tuple[int, bool]]  # for each update, its actor steps and whether it syncs


class State(NamedTuple):
    policy: dict  # the actor's parameters
    critics: dict
    targets: dict
    log_alpha: jax.Array
    actor_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    alpha_optimizer: optax.OptState
    key: jax.Array


def squashed_gaussian(
    mean: jax.Array,
    log_std: jax.Array,
    noise: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The action tanh(mean + std * noise) and its log-probability."""
    unsquashed = mean + jnp.exp(log_std) * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))
    return jnp.tanh(unsquashed), (gaussian - log_slope).sum(1)


def critic_loss(
    critics: dict,
    agent: "Agent",
    state: State,
    batch: Batch[jax.Array],
    noise: jax.Array,
) -> tuple[jax.Array, Metrics]:
    """The sum of the critics' squared errors, and what to log.

    The target is r + gamma * (min Q_target(s', a') - alpha * log pi(a'|s')). With --n-step, r is
    the discounted sum of n rewards, s' comes after them, and gamma is raised to the power n.
    """
    mean, log_std = agent.gaussian(state.policy, batch.next_observations)
    next_actions, next_log_probs = squashed_gaussian(mean, log_std, noise)
    next_q_values = agent.q_values(state.targets, batch.next_observations, next_actions)
    next_values = next_q_values.min(0) - agent.alpha(state) * next_log_probs
    targets = agent.args.reward_scale * batch.returns + batch.discounts * next_values
    q_values = agent.q_values(critics, batch.observations, batch.actions)
    losses = ((q_values - targets) ** 2).mean(1)
    return losses.sum(), {
        "qf_loss": losses.mean(),
        "qf1_loss": losses[0],
        "qf2_loss": losses[1],
        "qf1_values": q_values[0].mean(),
        "qf2_values": q_values[1].mean(),
    }


def actor_loss(
    policy: dict,
    agent: "Agent",
    state: State,
    observations: jax.Array,
    noise: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """alpha * log pi(a|s) - min Q(s, a), and the log-probabilities."""
    mean, log_std = agent.gaussian(policy, observations)
    actions, log_probs = squashed_gaussian(mean, log_std, noise)
    q_values = agent.q_values(state.critics, observations, actions)
    return (agent.alpha(state) * log_probs - q_values.min(0)).mean(), log_probs


def alpha_loss(log_alpha: jax.Array, log_probs: jax.Array, target_entropy: float) -> jax.Array:
    """Raises alpha while the entropy, -log pi, is below its target."""
    return -log_alpha * (log_probs.mean() + target_entropy)


def descend(
    learning_rate: float,
    params: optax.Params,
    gradients: optax.Updates,
    optimizer: optax.OptState,
) -> tuple[optax.Params, optax.OptState]:
    changes, optimizer = optax.adam(learning_rate).update(gradients, optimizer)
    return optax.apply_updates(params, changes), optimizer


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.args = args
        self.action_size = math.prod(action_space.shape)
        self.actor = make_actor(args, action_space)
        self.critic_network = Critics(args.hidden_sizes, args.rms_norm)
        key, actor_key, critic_key = jax.random.split(jax.random.PRNGKey(args.seed), 3)
        observations = np.zeros((1, *observation_space.shape), np.float32)
        actions = np.zeros((1, self.action_size), np.float32)
        policy = jax.jit(self.actor.init)(actor_key, observations)
        critics = jax.jit(self.critic_network.init)(critic_key, observations, actions)
        log_alpha = jnp.zeros(())
        self.state = State(
            policy=policy,
            critics=critics,
            targets=jax.tree.map(jnp.copy, critics),
            log_alpha=log_alpha,
            actor_optimizer=optax.adam(args.policy_lr).init(policy),
            critic_optimizer=optax.adam(args.q_lr).init(critics),
            alpha_optimizer=optax.adam(args.q_lr).init(log_alpha),
            key=key,
        )
        self._gaussian = jax.jit(self.gaussian)
        self._play = jax.jit(self.mean_actions)
        self._act = jax.jit(self.sample_actions)
        # The state is donated, so that it is updated in place.
        self._update = jax.jit(self.update_networks, static_argnums=(2, 3), donate_argnums=0)
        self._update_many = jax.jit(self.repeat_updates, static_argnums=2, donate_argnums=0)

    def outputs(self, observations: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
        return self._gaussian(self.state.policy, observations)

    def play(self, observations: jax.Array | np.ndarray) -> jax.Array:
        return self._play(self.state.policy, observations)

    def act(self, observations: np.ndarray) -> np.ndarray:
        key, actions = self._act(self.state.policy, self.state.key, observations)
        self.state = self.state._replace(key=key)
        return np.asarray(actions)

    def update(self, batch: Batch[np.ndarray], actor_steps: int, sync: bool) -> Metrics:
        self.state, metrics = self._update(self.state, batch, actor_steps, sync)
        return metrics  # left on the device: reading them would make the host wait

    def update_many(self, batches: Batch[np.ndarray], pattern: Schedule) -> Metrics:
        """The same as `update` on each of several batches, which lie end to end."""
        self.state, metrics = self._update_many(self.state, batches, tuple(pattern))
        return metrics

    # The methods below are compiled, so all that changes must come in through their arguments.

    def gaussian(self, policy: dict, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        return cast(tuple[jax.Array, jax.Array], self.actor.apply(policy, observations))

    def q_values(self, critics: dict, observations: jax.Array, actions: jax.Array) -> jax.Array:
        return cast(jax.Array, self.critic_network.apply(critics, observations, actions))

    def alpha(self, state: State) -> jax.Array:
        if self.args.autotune:
            return jnp.exp(state.log_alpha)
        return jnp.float32(self.args.alpha)

    def noise(self, key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (rows * self.action_size,))
        noise = jax.lax.optimization_barrier(noise)  # or XLA computes it again for each use
        return key, noise.reshape(rows, self.action_size)

    def mean_actions(self, policy: dict, observations: jax.Array) -> jax.Array:
        mean, _ = self.gaussian(policy, observations)
        return jnp.tanh(mean)

    def sample_actions(
        self,
        policy: dict,
        key: jax.Array,
        observations: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        key, noise = self.noise(key, len(observations))
        mean, log_std = self.gaussian(policy, observations)
        return key, jnp.tanh(mean + jnp.exp(log_std) * noise)

    def update_critics(self, state: State, batch: Batch[jax.Array]) -> tuple[State, Metrics]:
        key, noise = self.noise(state.key, len(batch.returns))
        differentiate = jax.grad(critic_loss, has_aux=True)
        gradients, metrics = differentiate(state.critics, self, state, batch, noise)
        critics, adam = descend(self.args.q_lr, state.critics, gradients, state.critic_optimizer)
        return state._replace(critics=critics, critic_optimizer=adam, key=key), metrics

    def update_actor(self, state: State, observations: jax.Array) -> tuple[State, Metrics]:
        """One step for the actor and one for the temperature."""
        args = self.args
        key, noise = self.noise(state.key, len(observations))
        differentiate = jax.value_and_grad(actor_loss, has_aux=True)
        (loss, log_probs), gradients = differentiate(state.policy, self, state, observations, noise)
        policy, adam = descend(args.policy_lr, state.policy, gradients, state.actor_optimizer)
        state = state._replace(policy=policy, actor_optimizer=adam, key=key)
        metrics = {"actor_loss": loss, "alpha": self.alpha(state)}
        if args.autotune:
            target_entropy = -self.action_size
            differentiate = jax.value_and_grad(alpha_loss)
            loss, gradient = differentiate(state.log_alpha, log_probs, target_entropy)
            log_alpha, adam = descend(args.q_lr, state.log_alpha, gradient, state.alpha_optimizer)
            state = state._replace(log_alpha=log_alpha, alpha_optimizer=adam)
            metrics["alpha_loss"] = loss
        return state, metrics

    def update_networks(
        self,
        state: State,
        batch: Batch[jax.Array],
        actor_steps: int,
        sync: bool,
    ) -> tuple[State, Metrics]:
        state, metrics = self.update_critics(state, batch)
        for _ in range(actor_steps):
            state, actor_metrics = self.update_actor(state, batch.observations)
            metrics |= actor_metrics
        if sync:
            targets = optax.incremental_update(state.critics, state.targets, self.args.tau)
            state = state._replace(targets=targets)
        return state, metrics

    def repeat_updates(
        self,
        state: State,
        batches: Batch[jax.Array],
        pattern: Schedule,
    ) -> tuple[State, Metrics]:
        def follow_pattern(state: State, batches: Batch[jax.Array]) -> tuple[State, Metrics]:
            metrics: Metrics = {}
            for index, (actor_steps, sync) in enumerate(pattern):
                batch = Batch(*(array[index] for array in batches))
                state, latest = self.update_networks(state, batch, actor_steps, sync)
                metrics |= latest
                state = jax.lax.optimization_barrier(state)  # round as separate calls do
            return state, metrics

        shape = (-1, len(pattern), self.args.batch_size)  # (repeats, updates, batch)
        batches = Batch(*(array.reshape(*shape, *array.shape[1:]) for array in batches))
        state, metrics = jax.lax.scan(follow_pattern, state, batches)
        return state, {name: values[-1] for name, values in metrics.items()}


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Uniform actions until learning starts, and then samples from the policy."""
    shape = (len(observations), agent.action_size)
    if run.global_step < args.learning_starts:
        return run.rng.uniform(-1, 1, shape).astype(np.float32)
    return agent.act(observations)


def learn(args: Args, agent: Agent, buffer: ReplayBuffer, due: Schedule, run: "Run") -> None:
    """Make the updates that are due. For speed, one call makes several repeats of a pattern."""
    period = math.lcm(args.policy_frequency, args.target_network_frequency)
    count = 8 - 8 % period  # always the same, since each count is compiled anew
    while period <= 4 and len(due) >= count:
        batches = buffer.sample(count * args.batch_size, run.rng)
        run.losses |= agent.update_many(batches, due[:period])
        due = due[count:]
    for actor_steps, sync in due:
        batch = buffer.sample(args.batch_size, run.rng)
        run.losses |= agent.update(batch, actor_steps, sync)


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    action_space = cast(Box, envs.single_action_space)
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    buffer.truncate_episodes()
    policy_steps = args.policy_steps or args.policy_frequency
    while run.continues():
        actions = explore(args, agent, observations, run)
        env_actions = to_env_actions(actions, action_space)
        shown, rewards, terminated, truncated, info = envs.step(env_actions)
        ended = terminated | truncated
        next_observations = shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(observations, actions, rewards, next_observations, terminated, ended, run.idle)
        observations = shown

        due = []
        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step <= args.learning_starts or step % args.train_frequency != 0:
                continue
            for _ in range(args.gradient_steps):
                run.updates += 1
                delayed = run.updates % args.policy_frequency == 0
                actor_steps = policy_steps if delayed else 0
                sync = run.updates % args.target_network_frequency == 0
                due.append((actor_steps, sync))
                run.target_updates += sync
        learn(args, agent, buffer, due, run)


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "sac_continuous_jax",
        "actions": "continuous",
        "networks": {"policy": None, "critics": "targets", "log_alpha": None},
        "outputs": Agent.outputs,
        "normalized": [
            "act",
            "update.observations",
            "update.next_observations",
            "update_many.observations",
            "update_many.next_observations",
        ],
        "demonstrate": lambda buffer, step: buffer.add(*step[:6]),
        "ranges": {
            "n_step": (1, 10_000),
            "reward_scale": (1e-30, math.inf),
            "policy_lr": (0, math.inf),
            "q_lr": (0, math.inf),
            "policy_frequency": (1, 1024),
            "policy_steps": (1, 1024),
            "alpha": (0, math.inf),
        },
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
