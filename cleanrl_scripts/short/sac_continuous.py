# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium[mujoco]>=1.4", "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""Soft Actor-Critic (Haarnoja et al., 2018, https://arxiv.org/abs/1812.05905) for flat observations and Box actions.

Unlike the paper: delayed actor updates, a higher learning rate for the critics, a temperature loss in log(alpha),
and several environments that share one buffer.
"""

import itertools
import json
import math
import os
import random
import re
import time
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2
from torch import Tensor, nn

SCRIPT = "sac_continuous"  # marks the files that this script writes, even if you rename it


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
    cuda: bool = True  # use a GPU if there is one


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


class TwinLinear(nn.Module):
    """For speed, two independent linear layers in one product: (2, batch, inputs) to (2, batch, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, features, self.weight)


def mlp(*sizes: int, linear: Any = nn.Linear) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Actor(nn.Module):
    def __init__(self, features: int, hidden_sizes: tuple[int, ...], action_size: int) -> None:
        super().__init__()
        self.layers = mlp(features, *hidden_sizes, 2 * action_size)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation of a Gaussian, before tanh."""
        mean, log_std = self.layers(observations).chunk(2, dim=1)
        return mean, log_std.clamp(-20, 2)  # Stable-Baselines3's bounds; CleanRL squashes it into [-5, 2]


class Critics(nn.Module):
    def __init__(self, features: int, hidden_sizes: tuple[int, ...], action_size: int) -> None:
        super().__init__()
        self.twins = mlp(features + action_size, *hidden_sizes, 1, linear=TwinLinear)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self.twins(torch.cat([observations, actions], 1).expand(2, -1, -1)).squeeze(2)  # (2, batch)


def make_actor(args: Args, observation_space: gym.Space, action_space: Box) -> Actor:
    return Actor(gym.spaces.flatdim(observation_space), args.hidden_sizes, math.prod(action_space.shape))


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std * noise) and its log-probability."""
    unsquashed = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - unsquashed - nn.functional.softplus(-2 * unsquashed))  # log(1 - tanh^2), stably
    return unsquashed.tanh(), (gaussian - log_slope).sum(1)


def critic_loss(agent: "Agent", batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each critic's squared error to r + gamma * (min Q_target(s', a') - alpha * log pi(a'|s')), and its mean Q."""
    with torch.no_grad():
        mean, log_std = agent.policy(batch.next_observations)
        next_actions, next_log_probs = squashed_gaussian(mean, log_std, noise)
        next_values = agent.targets(batch.next_observations, next_actions).amin(0) - agent.alpha() * next_log_probs
        targets = batch.rewards + agent.args.gamma * ~batch.terminated * next_values
    q_values = agent.critics(batch.observations, batch.actions)
    return ((q_values - targets) ** 2).mean(1), q_values.detach().mean(1)


def actor_loss(agent: "Agent", observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """alpha * log pi(a|s) - min Q(s, a), and the log-probabilities."""
    mean, log_std = agent.policy(observations)
    actions, log_probs = squashed_gaussian(mean, log_std, noise)
    return (agent.alpha() * log_probs - agent.critics(observations, actions).amin(0)).mean(), log_probs.detach()


def alpha_loss(log_alpha: Tensor, log_probs: Tensor, target_entropy: float) -> Tensor:
    """Raises alpha while the entropy, -log pi, is below its target."""
    return -log_alpha * (log_probs.mean() + target_entropy)


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.args, self.action_size = args, math.prod(action_space.shape)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_actor(args, observation_space, action_space).to(self.device)
        self.critics = Critics(observation_space.shape[0], args.hidden_sizes, self.action_size).to(self.device)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        self.temperature = nn.ParameterDict({"log_alpha": torch.zeros(())}).to(self.device)
        self.actor_optimizer = torch.optim.Adam(self.policy.parameters(), args.policy_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr, fused=True)
        self.alpha_optimizer = torch.optim.Adam(self.temperature.parameters(), args.q_lr, fused=True)

    def alpha(self) -> Tensor | float:
        return self.temperature["log_alpha"].detach().exp() if self.args.autotune else self.args.alpha

    def noise(self, rows: int) -> Tensor:
        return torch.randn(rows, self.action_size, device=self.device)

    @torch.no_grad()
    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        mean, log_std = self.policy(torch.from_numpy(observations).to(self.device, non_blocking=True))
        unsquashed = mean if deterministic else mean + log_std.exp() * self.noise(len(observations))
        return unsquashed.tanh().cpu().numpy()

    def update(self, batch: Batch, actor_steps: int, sync: bool) -> dict[str, Any]:
        batch = Batch(*(torch.from_numpy(array).to(self.device, non_blocking=True) for array in batch))
        losses, q_values = critic_loss(self, batch, self.noise(len(batch.rewards)))
        descend(self.critic_optimizer, losses.sum())
        metrics = {"qf1_loss": losses[0].detach(), "qf2_loss": losses[1].detach(), "qf_loss": losses.detach().mean()}
        metrics |= {"qf1_values": q_values[0], "qf2_values": q_values[1]}
        for _ in range(actor_steps):
            metrics |= self.update_actor(batch.observations)
        if sync:
            self.sync_target()
        return metrics  # left on the device: reading them would make the host wait

    def update_actor(self, observations: Tensor) -> dict[str, Any]:
        """One step for the actor and one for the temperature."""
        loss, log_probs = actor_loss(self, observations, self.noise(len(observations)))
        descend(self.actor_optimizer, loss)
        metrics = {"actor_loss": loss.detach(), "alpha": self.alpha()}
        if self.args.autotune:
            loss = alpha_loss(self.temperature["log_alpha"], log_probs, target_entropy=-self.action_size)
            descend(self.alpha_optimizer, loss)
            metrics["alpha_loss"] = loss.detach()
        return metrics

    def sync_target(self) -> None:
        for target, online in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            target.lerp_(online.detach(), self.args.tau)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)  # so that the actor's loss skips the critics' weights
    optimizer.step()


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
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # for speed: Adam's moments decay below 1e-38, where CPUs crawl
    if args.batch_size * max(args.hidden_sizes, default=0) ** 2 < 4e6 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # for speed: so small an update is not worth sharing out
    envs = make_envs(args)
    spaces: Any = envs.single_observation_space, envs.single_action_space
    agent, buffer, run = Agent(args, *spaces), ReplayBuffer(args, *spaces), Run(args)
    train(args, envs, agent, buffer, run)
    envs.close()
    run.events.close()
    return run.folder


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(tyro.cli(Args))
