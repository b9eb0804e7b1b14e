# /// script
# requires-python = ">=3.11"
# dependencies = ["flax>=0.12", "jax>=0.10", "optax>=0.2.6", "gymnasium>=1.4",
#                 "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""DQN (Mnih et al., 2015, https://doi.org/10.1038/nature14236) for flat observations and discrete actions.

Unlike the paper: a small MLP, Adam, a squared loss by default, and several environments that share one buffer.
"""

import json
import os
import random
import re
import time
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
import tyro
from gymnasium.spaces import Box, Discrete
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2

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
