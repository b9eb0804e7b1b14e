# /// script
# requires-python = ">=3.11"
# dependencies = ["flax>=0.12", "jax>=0.10", "optax>=0.2.6", "gymnasium[mujoco]>=1.4",
#                 "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, https://arxiv.org/abs/1812.05905) for flat observations and Box actions.

Unlike the paper: delayed actor updates, a higher learning rate for the critics, a temperature loss in log(alpha),
and several environments that share one buffer.
"""

import json
import math
import os
import random
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from gymnasium.spaces import Box
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2

SCRIPT = "sac_continuous_jax"  # marks the files that this script writes, even if you rename it


@dataclass
class Args:
    """Train SAC. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "Hopper-v5"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # environments that step together
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 1_000_000  # steps to train for

    hidden_sizes: tuple[int, ...] = (256, 256)  # units in each hidden layer of the actor and the critics
    policy_lr: float = 3e-4  # Adam's step size for the actor
    q_lr: float = 1e-3  # Adam's step size for the critics and the temperature
    gamma: float = 0.99  # discount factor
    buffer_size: int = 1_000_000  # transitions kept, over all environments
    batch_size: int = 256  # transitions in an update
    learning_starts: int = 5_000  # steps of random actions before the first update
    train_frequency: int = 1  # steps between rounds of updates
    gradient_steps: int = 1  # updates in a round
    policy_frequency: int = 2  # after every k-th critic update, make k actor updates
    target_network_frequency: int = 1  # critic updates between target syncs
    tau: float = 0.005  # how far a sync moves the targets; 1 copies the critics
    alpha: float = 0.2  # the temperature with --no-autotune
    autotune: bool = True  # learn the temperature, starting from 1

    exp_name: str = Path(globals().get("__file__", SCRIPT)).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases


def make_env(args: Args) -> gym.Env:
    return gym.make(args.env_id, **json.loads(args.env_kwargs))


def make_envs(args: Args, vectorize: Any = gym.vector.SyncVectorEnv) -> gym.vector.VectorEnv:
    """Environments that show float32 vectors. Each resets in the step that ends its episode, so no step is idle."""

    def make_flat_env() -> gym.Env:
        env: Any = gym.wrappers.FlattenObservation(make_env(args))
        return gym.wrappers.TransformObservation(env, np.float32, Box(-np.inf, np.inf, env.observation_space.shape))

    return vectorize([make_flat_env] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


def to_env_actions(actions: np.ndarray, space: Box) -> np.ndarray:
    """The agent acts in [-1, 1]. The clip comes last because rounding can land just outside the bounds."""
    actions = np.nan_to_num(actions.astype(np.float64))  # even a network that overflows must hand out legal actions
    shares = (actions.reshape(-1, *space.shape) + 1) / 2
    return ((1 - shares) * space.low + shares * space.high).astype(space.dtype).clip(space.low, space.high)


class Batch(NamedTuple):
    observations: Any  # (batch, features)
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of transitions with one column for each environment."""

    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.rows, self.added = args.buffer_size // args.num_envs, 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros((*shape, math.prod(action_space.shape)), np.float32)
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

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for size in self.sizes[:-1]:
            features = nn.relu(nn.Dense(size)(features))
        return nn.Dense(self.sizes[-1])(features)


class Actor(nn.Module):
    hidden_sizes: tuple[int, ...]
    action_size: int

    @nn.compact
    def __call__(self, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and log standard deviation of a Gaussian, before tanh."""
        mean, log_std = jnp.split(MLP((*self.hidden_sizes, 2 * self.action_size))(observations), 2, axis=1)
        return mean, log_std.clip(-20, 2)  # Stable-Baselines3's bounds; CleanRL squashes it into [-5, 2]


class Critics(nn.Module):
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array) -> jax.Array:
        twins = nn.vmap(MLP, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=2)
        return twins((*self.hidden_sizes, 1))(jnp.concatenate([observations, actions], 1))[..., 0]  # (2, batch)


def make_actor(args: Args, action_space: Box) -> Any:
    return Actor(args.hidden_sizes, math.prod(action_space.shape))


class State(NamedTuple):
    policy: Any  # the actor's parameters
    critics: Any
    targets: Any
    log_alpha: Any
    actor_optimizer: Any
    critic_optimizer: Any
    alpha_optimizer: Any
    key: Any


def squashed_gaussian(mean: jax.Array, log_std: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The action tanh(mean + std * noise) and its log-probability."""
    unsquashed = mean + jnp.exp(log_std) * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - unsquashed - nn.softplus(-2 * unsquashed))  # log(1 - tanh^2), finite when saturated
    return jnp.tanh(unsquashed), (gaussian - log_slope).sum(1)


def critic_loss(critics: Any, agent: "Agent", state: State, batch: Batch, noise: jax.Array) -> tuple[jax.Array, dict]:
    """The critics' squared errors to r + gamma * (min Q_target(s', a') - alpha * log pi(a'|s')), summed."""
    mean, log_std = agent.actor.apply(state.policy, batch.next_observations)
    next_actions, next_log_probs = squashed_gaussian(mean, log_std, noise)
    next_q_values = agent.critic_network.apply(state.targets, batch.next_observations, next_actions)
    next_values = next_q_values.min(0) - agent.alpha(state) * next_log_probs
    targets = batch.rewards + agent.args.gamma * ~batch.terminated * next_values
    q_values = agent.critic_network.apply(critics, batch.observations, batch.actions)
    losses = ((q_values - targets) ** 2).mean(1)
    metrics = {"qf1_loss": losses[0], "qf2_loss": losses[1], "qf_loss": losses.mean()}
    return losses.sum(), metrics | {"qf1_values": q_values[0].mean(), "qf2_values": q_values[1].mean()}


def actor_loss(policy: Any, agent: "Agent", state: State, observations: Any, noise: Any) -> tuple[jax.Array, jax.Array]:
    """alpha * log pi(a|s) - min Q(s, a), and the log-probabilities."""
    mean, log_std = agent.actor.apply(policy, observations)
    actions, log_probs = squashed_gaussian(mean, log_std, noise)
    q_values = agent.critic_network.apply(state.critics, observations, actions)
    return (agent.alpha(state) * log_probs - q_values.min(0)).mean(), log_probs


def alpha_loss(log_alpha: jax.Array, log_probs: jax.Array, target_entropy: float) -> jax.Array:
    """Raises alpha while the entropy, -log pi, is below its target."""
    return -log_alpha * (log_probs.mean() + target_entropy)


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.args, self.action_size = args, math.prod(action_space.shape)
        self.actor = make_actor(args, action_space)
        self.critic_network: Any = Critics(args.hidden_sizes)
        key, actor_key, critic_key = jax.random.split(jax.random.PRNGKey(args.seed), 3)
        inputs = np.zeros((1, *observation_space.shape), np.float32), np.zeros((1, self.action_size), np.float32)
        policy = jax.jit(self.actor.init)(actor_key, inputs[0])
        critics, log_alpha = jax.jit(self.critic_network.init)(critic_key, *inputs), jnp.zeros(())
        actor_adam, adam = optax.adam(args.policy_lr), optax.adam(args.q_lr)
        optimizers = actor_adam.init(policy), adam.init(critics), adam.init(log_alpha)
        self.state = State(policy, critics, jax.tree.map(jnp.copy, critics), log_alpha, *optimizers, key)

        def act(policy: Any, key: jax.Array, observations: jax.Array) -> tuple[jax.Array, jax.Array]:
            key, noise = self.noise(key, len(observations))
            mean, log_std = self.actor.apply(policy, observations)
            return key, jnp.tanh(mean + jnp.exp(log_std) * noise)

        def update_critics(state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
            key, noise = self.noise(state.key, len(batch.rewards))
            gradients, metrics = jax.grad(critic_loss, has_aux=True)(state.critics, self, state, batch, noise)
            critics, optimizer = descend(adam, state.critic_optimizer, state.critics, gradients)
            return state._replace(critics=critics, critic_optimizer=optimizer, key=key), metrics

        def update_actor(state: State, observations: jax.Array) -> tuple[State, dict[str, Any]]:
            """One step for the actor and one for the temperature."""
            key, noise = self.noise(state.key, len(observations))
            loss_and_gradients = jax.value_and_grad(actor_loss, has_aux=True)
            (loss, log_probs), gradients = loss_and_gradients(state.policy, self, state, observations, noise)
            policy, optimizer = descend(actor_adam, state.actor_optimizer, state.policy, gradients)
            state = state._replace(policy=policy, actor_optimizer=optimizer, key=key)
            metrics = {"actor_loss": loss, "alpha": self.alpha(state)}
            if args.autotune:
                loss_and_gradient = jax.value_and_grad(alpha_loss)
                metrics["alpha_loss"], gradient = loss_and_gradient(state.log_alpha, log_probs, -self.action_size)
                log_alpha, optimizer = descend(adam, state.alpha_optimizer, state.log_alpha, gradient)
                state = state._replace(log_alpha=log_alpha, alpha_optimizer=optimizer)
            return state, metrics

        def update(state: State, batch: Batch, actor_steps: int, sync: bool) -> tuple[State, dict[str, Any]]:
            state, metrics = update_critics(state, batch)
            for _ in range(actor_steps):
                state, actor_metrics = update_actor(state, batch.observations)
                metrics |= actor_metrics
            if sync:
                state = state._replace(targets=optax.incremental_update(state.critics, state.targets, args.tau))
            return state, metrics

        self._act = jax.jit(act)
        self._mean = jax.jit(lambda policy, observations: jnp.tanh(self.actor.apply(policy, observations)[0]))
        self._update = jax.jit(update, static_argnums=(2, 3), donate_argnums=0)  # donated, so updated in place

    def alpha(self, state: State) -> jax.Array | float:
        return jnp.exp(state.log_alpha) if self.args.autotune else self.args.alpha

    def noise(self, key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        key, noise_key = jax.random.split(key)
        return key, jax.random.normal(noise_key, (rows, self.action_size))

    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        if deterministic:
            return np.asarray(self._mean(self.state.policy, observations))
        key, actions = self._act(self.state.policy, self.state.key, observations)
        self.state = self.state._replace(key=key)
        return np.asarray(actions)

    def update(self, batch: Batch, actor_steps: int, sync: bool) -> dict[str, Any]:
        self.state, metrics = self._update(self.state, batch, actor_steps, sync)
        return metrics  # left on the device: reading them would make the host wait


def descend(optimizer: optax.GradientTransformation, state: Any, params: Any, gradients: Any) -> tuple[Any, Any]:
    changes, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, changes), state


def train(args: Args, envs: Any, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
    while run.continues():
        if run.global_step < args.learning_starts:
            actions = run.rng.uniform(-1, 1, (args.num_envs, agent.action_size)).astype(np.float32)
        else:
            actions = agent.act(observations)
        shown, rewards, terminated, truncated, info = envs.step(to_env_actions(actions, envs.single_action_space))
        ended, next_observations = terminated | truncated, shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(Batch(observations, actions, rewards, next_observations, terminated))
        observations = shown

        for step in steps:  # one number for each transition just made, so the schedule ignores --num-envs
            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.updates += 1
                    actor_steps = args.policy_frequency if run.updates % args.policy_frequency == 0 else 0
                    sync = run.updates % args.target_network_frequency == 0
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng), actor_steps, sync)
                    run.target_updates += sync


# ======== The algorithm ends here. Below: logs and `main`, which the full edition replaces with its runtime. ========
class Run:
    """Counts steps, and logs to a folder that TensorBoard, sweeps and reports read."""

    def __init__(self, args: Args) -> None:
        self.args, self.horizon, self.rng = args, args.total_timesteps, np.random.default_rng(args.seed)
        self.global_step = self.updates = self.target_updates = 0
        self.returns, self.losses, self.started = np.zeros(args.num_envs), dict[str, Any](), time.time()
        self.tags = [tag for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")) if tag]
        name = re.sub(r'[<>:"/\\|?*]', "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
        while (folder := Path(args.runs_dir, f"{name}__{int(time.time())}").expanduser()).exists():
            time.sleep(0.1)
        self.folder, self.events = folder, EventFileWriter(str(folder), flush_secs=5)
        if args.track:
            import wandb

            self.wandb = wandb.init(project="cleanRL", config=vars(args), tags=self.tags, reinit="finish_previous")

    def log(self, step: int, values: dict[str, float]) -> None:
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        self.events.add_event(event_pb2.Event(wall_time=time.time(), step=step, summary=summary))
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    def advance(self, rewards: np.ndarray, ended: np.ndarray, *observations: np.ndarray) -> range:
        """Log the episodes that a vector step ended, and return the numbers of its transitions."""
        first, self.global_step = self.global_step + 1, self.global_step + len(rewards)
        self.returns += rewards
        for index in ended.nonzero()[0].tolist():
            self.log(first + index, {"charts/episodic_return": self.returns[index]})
            print(f"step {first + index}: return {self.returns[index]:g}")
            self.returns[index] = 0
        return range(first, min(self.global_step, self.horizon) + 1)

    def continues(self) -> bool:
        step, runtime_s, remain = self.global_step, time.time() - self.started, self.global_step < self.horizon
        if step > 0 and (step % 1000 < self.args.num_envs or not remain):
            losses = {f"losses/{name}": float(value) for name, value in self.losses.items()}
            self.log(step, losses | {"charts/SPS": step / runtime_s})
        if step == 0 or not remain:
            record = {"format": 1, "script": SCRIPT, "config": vars(self.args), "tags": self.tags}
            record |= {"status": "running" if remain else "finished", "global_step": step, "runtime_s": runtime_s}
            (self.folder / "run.json").write_text(json.dumps(record, indent=2, default=str))
        return remain


def main(args: Args) -> Path:
    random.seed(args.seed)
    np.random.seed(args.seed)
    if args.batch_size * max(args.hidden_sizes, default=0) ** 2 < 4e6 and "PJRT_NPROC" not in os.environ:
        os.environ["PJRT_NPROC"] = "1"  # for speed: so small an update is not worth sharing out
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    envs = make_envs(args)
    spaces: Any = envs.single_observation_space, envs.single_action_space
    agent, buffer, run = Agent(args, *spaces), ReplayBuffer(args, *spaces), Run(args)
    train(args, envs, agent, buffer, run)
    envs.close()
    run.events.close()
    return run.folder


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(tyro.cli(Args))
