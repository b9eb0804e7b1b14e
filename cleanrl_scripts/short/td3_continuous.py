# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium[mujoco]>=1.4", "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""TD3 (Fujimoto et al., 2018, https://arxiv.org/abs/1802.09477) for flat observations and Box actions.

Unlike the paper: CleanRL's sizes and learning rate, and several environments that share one buffer.
With --no-twin-critics --policy-noise 0 --policy-frequency 1 it is DDPG.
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
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2
from torch import Tensor, nn

SCRIPT = "td3_continuous"  # marks the files that this script writes, even if you rename it


@dataclass
class Args:
    """Train TD3. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "Hopper-v5"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # environments that step together
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 1_000_000  # steps to train for

    hidden_sizes: tuple[int, ...] = (256, 256)  # units in each hidden layer of the actor and the critics
    learning_rate: float = 3e-4  # Adam's step size
    gamma: float = 0.99  # discount factor
    buffer_size: int = 1_000_000  # transitions kept, over all environments
    batch_size: int = 256  # transitions in an update
    learning_starts: int = 25_000  # steps of random actions before the first update
    train_frequency: int = 1  # steps between rounds of updates
    gradient_steps: int = 1  # updates in a round
    policy_frequency: int = 2  # critic updates for each update of the actor and the targets
    tau: float = 0.005  # how far such an update moves the targets; 1 copies the networks
    exploration_noise: float = 0.1  # the standard deviation of the noise on actions, in half-widths of their bounds
    policy_noise: float = 0.2  # that of the noise on the target's actions
    noise_clip: float = 0.5  # the limit on the target's noise, in the same unit
    twin_critics: bool = True  # bootstrap from the lower of two critics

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


class StackedLinear(nn.Module):
    """For speed, each critic's linear layer in one product: (critics, batch, inputs) to (critics, batch, outputs)."""

    def __init__(self, inputs: int, outputs: int, critics: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(critics, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(critics, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        if len(features) < len(self.weight):  # only the first critic is asked
            return torch.baddbmm(self.bias[:1], features, self.weight[:1])
        return torch.baddbmm(self.bias, features, self.weight)


def mlp(*sizes: int, linear: Any = nn.Linear) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def values_of(critics: nn.Module, count: int, observations: Tensor, actions: Tensor) -> Tensor:
    return critics(torch.cat([observations, actions], 1).expand(count, -1, -1)).squeeze(2)  # (count, batch)


def critic_loss(agent: "Agent", batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each critic's squared error to r + gamma * min Q_target(s', pi_target(s') + clipped noise), and its mean Q."""
    args, count = agent.args, 1 + agent.args.twin_critics
    with torch.no_grad():
        smoothing = (args.policy_noise * noise).clamp(-args.noise_clip, args.noise_clip)
        next_actions = (agent.target_policy(batch.next_observations) + smoothing).clamp(-1, 1)
        next_values = values_of(agent.target_critics, count, batch.next_observations, next_actions).amin(0)
        targets = batch.rewards + args.gamma * ~batch.terminated * next_values
    q_values = values_of(agent.critics, count, batch.observations, batch.actions)
    return ((q_values - targets) ** 2).mean(1), q_values.detach().mean(1)


def actor_loss(agent: "Agent", observations: Tensor) -> Tensor:
    """-Q(s, pi(s)), by the first critic."""
    return -values_of(agent.critics, 1, observations, agent.policy(observations)).mean()


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.args, self.action_size, features = args, math.prod(action_space.shape), observation_space.shape[0]
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = mlp(features, *args.hidden_sizes, self.action_size).append(nn.Tanh()).to(self.device)
        stacked = partial(StackedLinear, critics=1 + args.twin_critics)
        self.critics = mlp(features + self.action_size, *args.hidden_sizes, 1, linear=stacked).to(self.device)
        self.target_policy = deepcopy(self.policy).requires_grad_(False)
        self.target_critics = deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.policy.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.learning_rate, fused=True)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.policy(torch.from_numpy(observations).to(self.device, non_blocking=True)).cpu().numpy()

    def update(self, batch: Batch, delayed: bool) -> dict[str, Tensor]:
        """One step for the critics and, if `delayed`, one for the actor and the targets."""
        batch = Batch(*(torch.from_numpy(array).to(self.device, non_blocking=True) for array in batch))
        losses, q_values = critic_loss(self, batch, torch.randn_like(batch.actions))
        descend(self.critic_optimizer, losses.sum())
        metrics = {"qf_loss": losses.detach().mean()}
        for number, (loss, value) in enumerate(zip(losses.detach(), q_values, strict=True), 1):
            metrics |= {f"qf{number}_loss": loss, f"qf{number}_values": value}
        if delayed:
            descend(self.actor_optimizer, loss := actor_loss(self, batch.observations))
            metrics["actor_loss"] = loss.detach()
            self.sync_target()
        return metrics  # left on the device: reading them would make the host wait

    def sync_target(self) -> None:
        for targets, network in ((self.target_policy, self.policy), (self.target_critics, self.critics)):
            for target, online in zip(targets.parameters(), network.parameters(), strict=True):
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
            noise = run.rng.normal(0, args.exploration_noise, (args.num_envs, agent.action_size))
            actions = (agent.act(observations) + noise).clip(-1, 1).astype(np.float32)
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
                    delayed = run.updates % args.policy_frequency == 0
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng), delayed)
                    run.target_updates += delayed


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
