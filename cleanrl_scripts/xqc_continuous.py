# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.7", "gymnasium[mujoco]>=1.4", "numpy>=2", "safetensors>=0.8", "tensorboard>=2.21",
#     "tyro>=1", "wandb>=0.28",
#     # for the runtime
#     "cloudpickle>=3", "filelock>=3.13", "google-crc32c>=1.6", "imageio[ffmpeg]>=2.34",
#     "psutil>=5.9", "pydantic>=2.11", "tqdm>=4.66",
# ]
# ///
"""XQC for flat observations and Box actions: fewer steps than SAC, for more computing in each.

Palenicek et al., 2026, https://arxiv.org/abs/2509.25174. It is SAC with batch norm, weights of unit
length, and critics that give a distribution of scaled returns. Unlike the authors' code: several
environments share one buffer and one scale of rewards.
"""

import hashlib
import itertools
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
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from safetensors.numpy import save_file
from tensorboard.summary import Writer
from torch import Tensor, nn

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "xqc_continuous.py"))  # a notebook has no file
BESIDE = FILE.parent / "runtime" / "beside.py"
if BESIDE.exists():
    runpy.run_path(str(BESIDE))  # a runtime beside this file goes before an installed one
try:
    from cleanrl_scripts.runtime.script import Declaration, Script
    from cleanrl_scripts.runtime.script import ReplayFlatTorchFlags as RuntimeFlags
except ModuleNotFoundError as error:
    if error.name != "cleanrl_scripts":
        raise
    RuntimeFlags = object  # type: ignore[assignment, misc]


@dataclass(kw_only=True)
class Args(RuntimeFlags):
    """Train XQC. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "Hopper-v5"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments

    # Learning
    total_timesteps: int = 1_000_000  # steps to train for
    hidden_sizes: tuple[int, ...] = (512, 512, 512, 512)  # units in each hidden layer of a critic
    actor_sizes: tuple[int, ...] = (256, 256, 256, 256)  # units in each hidden layer of the actor
    n_atoms: int = 101  # number of atoms in each critic's return distribution
    v_max: float = 5.0  # the atoms span -v_max to v_max, in standard deviations of the return
    fit_support: bool = True  # scale rewards down further if their returns would exceed --v-max
    policy_lr: float = 3e-4  # initial learning rate of the actor and the entropy coefficient
    q_lr: float = 3e-4  # initial learning rate of the critics
    lr_decay_steps: int = 1_000_000  # steps of learning rate decay, whatever --total-timesteps is
    lr_final_share: float = 0.1  # the final learning rate, as a fraction of the initial one
    gamma: float | None = None  # discount factor; by default set from the time limit, or else 0.99
    buffer_size: int = 1_000_000  # replay buffer size, in total over all environments
    batch_size: int = 256  # transitions sampled for each gradient step
    learning_starts: int = 5_000  # steps of random actions before the first update
    train_frequency: int = 1  # train once every this many environment steps
    gradient_steps: int = 2  # gradient steps to take every --train-frequency steps
    policy_frequency: int = 3  # critic updates for each update of the actor
    target_network_frequency: int = 1  # critic updates between target network updates
    tau: float = 0.005  # soft update coefficient of the target critics; 1 is a hard update
    alpha: float = 0.01  # the initial entropy coefficient (temperature)
    autotune: bool = True  # learn the entropy coefficient

    # Run
    seed: int = 1  # seeds the weights, the exploration and the environments
    exp_name: str = FILE.stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels to select runs by in reports; WANDB_TAGS adds more
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    bfloat16: bool = False  # run the critics in bfloat16; faster only on hardware that supports it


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


def choose_gamma(args: Args) -> float:
    """By default the horizon, 1 / (1 - gamma), is a fifth of the time limit: 20 to 200 steps."""
    if args.gamma is not None:
        return args.gamma
    namespace, name, version = parse_env_id(args.env_id.rpartition(":")[2])
    if version is None:
        version = find_highest_version(namespace, name)
    spec = gym.registry.get(get_env_id(namespace, name, version))
    registered = spec.max_episode_steps if spec else None
    limit = json.loads(args.env_kwargs).get("max_episode_steps") or registered
    if limit is None or limit < 0:  # -1 switches Gymnasium's limit off
        return 0.99
    return min(max(1 - 5 / limit, 0.95), 0.995)


def to_env_actions(actions: np.ndarray, space: Box) -> np.ndarray:
    """From the agent's range, [-1, 1], to the environment's bounds, shape and dtype."""
    actions = np.nan_to_num(actions.astype(np.float64))  # legal even if the network overflows
    shares = (actions.reshape(-1, *space.shape) + 1) / 2
    scaled = (1 - shares) * space.low + shares * space.high
    return scaled.astype(space.dtype).clip(space.low, space.high)  # rounding can land just outside


Array = TypeVar("Array", np.ndarray, Tensor)


class Batch(NamedTuple, Generic[Array]):
    observations: Array  # (batch, features)
    actions: Array  # (batch, action size), in [-1, 1]
    rewards: Array
    next_observations: Array
    terminated: Array  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of transitions with one column for each environment."""

    def __init__(self, args: Args, observation_space: Box, action_space: Box) -> None:
        self.rows = args.buffer_size // args.num_envs
        self.added = 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros((*shape, math.prod(action_space.shape)), np.float32)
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


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of all discounted returns so far.

    Returns that are large for their spread would then lie beyond the support, and so would a rare,
    large reward. Unlike the paper, the scale is never so small as that.
    """

    moments: Tensor  # the count, mean and variance

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.returns = np.zeros(num_envs)
        self.steps = self.terminations = 0
        self.reward_sum = self.largest_reward = 0.0
        self.least_scale = 0.0
        # A buffer, so that it goes wherever the critics go: their atoms are in its units.
        self.register_buffer("moments", torch.tensor([0, 0, 1], dtype=torch.float64))

    def see(self, rewards: np.ndarray, ended: np.ndarray, idle: np.ndarray, gamma: float) -> None:
        """As in the authors' code, an episode's last reward begins the next sum."""
        if idle.all():
            return
        self.returns = np.where(idle, self.returns, gamma * ~ended * self.returns + rewards)
        returns = self.returns[~idle]
        count, mean, variance = self.moments.tolist()
        share, shift = len(returns) / (count + len(returns)), returns.mean() - mean
        variance = (1 - share) * (variance + share * shift**2) + share * returns.var()
        self.moments.numpy()[:] = count + len(returns), mean + share * shift, variance

    def fit(self, rewards: np.ndarray, terminated: np.ndarray, gamma: float, v_max: float) -> None:
        """The mean value is the mean reward over the horizon, which terminations shorten."""
        self.steps += len(rewards)
        self.terminations += int(terminated.sum())
        self.reward_sum += float(rewards.sum())
        self.largest_reward = float(np.abs(rewards).max(initial=self.largest_reward))
        mean_value = self.reward_sum / max((1 - gamma) * self.steps + gamma * self.terminations, 1)
        self.least_scale = max(1.2 * abs(mean_value), self.largest_reward) / v_max

    def scale(self) -> float:
        return max(math.sqrt(self.moments[2]), self.least_scale) + 1e-8


@torch.no_grad()
def project_weights(network: nn.Module) -> None:
    """Scale each unit's incoming weights to length 1, so that a step size keeps its effect."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.weight /= layer.weight.norm(dim=1, keepdim=True)


class NormalizedMLP(nn.Module):
    """A batch norm, then blocks of a linear layer, a batch norm and a ReLU, then a linear head."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        batch_norm = partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)
        self.body = nn.Sequential(batch_norm(sizes[0]))
        # The next batch norm would cancel this bias, and Adam would move it by rounding errors.
        self.body[0].register_parameter("bias", None)
        for inputs, outputs in itertools.pairwise(sizes[:-1]):
            linear = nn.Linear(inputs, outputs, bias=False)
            self.body.extend([linear, batch_norm(outputs), nn.ReLU(inplace=True)])
        self.head = nn.Linear(sizes[-2], sizes[-1])
        nn.init.zeros_(self.head.bias)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
        project_weights(self)


class Actor(NormalizedMLP):
    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation of a Gaussian, before tanh."""
        mean, log_std = self.head(self.body(observations)).chunk(2, dim=1)
        return mean, log_std.clamp(-10, 2)


class Critic(NormalizedMLP):
    def forward(self, inputs: Tensor, rows: slice, bfloat16: bool) -> Tensor:
        """All inputs count in batch norm's statistics, and only `rows` need the head."""
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=bfloat16):
            features = self.body(inputs)
        return self.head(features[rows].float()).log_softmax(1)  # bfloat16 is too coarse for logits


class Critics(nn.Module):
    support: Tensor  # (atoms,)

    def __init__(self, args: Args, features: int, action_size: int) -> None:
        super().__init__()
        self.args = args
        sizes = features + action_size, *args.hidden_sizes, args.n_atoms
        self.twins = nn.ModuleList([Critic(*sizes), Critic(*sizes)])
        self.register_buffer("support", torch.linspace(-args.v_max, args.v_max, args.n_atoms))

    def forward(self, observations: Tensor, actions: Tensor, rows: slice = slice(None)) -> Tensor:
        """Log-probabilities: (2, rows, atoms)."""
        inputs = torch.cat([observations, actions], 1)
        return torch.stack([critic(inputs, rows, self.args.bfloat16) for critic in self.twins])


def make_actor(args: Args, observation_space: gym.Space, action_space: Box) -> Actor:
    features = gym.spaces.flatdim(observation_space)
    return Actor(features, *args.actor_sizes, 2 * math.prod(action_space.shape))


def make_critics(args: Args, observation_space: gym.Space, action_space: Box) -> Critics:
    features = gym.spaces.flatdim(observation_space)
    return Critics(args, features, math.prod(action_space.shape))


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std * noise) and its log-probability."""
    unsquashed = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - nn.functional.softplus(-2 * unsquashed))
    return unsquashed.tanh(), (gaussian - log_slope).sum(1)


def project(probabilities: Tensor, returns: Tensor, discounts: Tensor, support: Tensor) -> Tensor:
    """Move each atom to return + discount * atom, and share its mass between the nearest two."""
    last = len(support) - 1
    moved = returns[:, None] + discounts[:, None] * support  # (batch, atoms)
    atoms_per_unit = last / (support[-1] - support[0])
    positions = ((moved - support[0]) * atoms_per_unit).clamp(0, last)
    lower = positions.long().clamp(0, last - 1)  # so that even the last atom has two neighbours
    upper_mass = probabilities * (positions - lower)
    targets = torch.zeros_like(probabilities)
    targets.scatter_add_(1, lower, probabilities - upper_mass)
    targets.scatter_add_(1, lower + 1, upper_mass)
    return targets


def critic_loss(agent: "Agent", batch: Batch[Tensor], noise: Tensor) -> tuple[Tensor, ...]:
    """Each critic's cross-entropy and mean Q(s, a), and the target's mass on the outermost atoms.

    The target is r + gamma * (Z(s', a') - alpha * log pi(a'|s')), where Z is the distribution of
    the target critic with the lower mean.
    """
    size, support = len(batch.rewards), agent.critics.support
    with torch.no_grad():
        mean, log_std = agent.policy(batch.next_observations)
        next_actions, next_log_probs = squashed_gaussian(mean, log_std, noise)
        # One batch of (s, a) and (s', a'), so that batch norm treats the two alike.
        observations = torch.cat([batch.observations, batch.next_observations])
        actions = torch.cat([batch.actions, next_actions])
        first, second = agent.targets(observations, actions, slice(size, None)).exp()
        lower = torch.where((first @ support <= second @ support)[:, None], first, second)
        discounts = agent.gamma * ~batch.terminated
        returns = batch.rewards - discounts * agent.alpha() * next_log_probs
        targets = project(lower, returns, discounts, support)  # (batch, atoms)
    log_probabilities = agent.critics(observations, actions, slice(size))
    q_values = log_probabilities.detach().exp() @ support
    edge_mass = (targets[:, 0] + targets[:, -1]).mean()
    return -(targets * log_probabilities).sum(2).mean(1), q_values.mean(1), edge_mass


def actor_loss(agent: "Agent", observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """alpha * log pi(a|s) - min Q(s, a), and the log-probabilities."""
    mean, log_std = agent.policy(observations)
    actions, log_probs = squashed_gaussian(mean, log_std, noise)
    q_values = agent.critics(observations, actions).exp() @ agent.critics.support
    return (agent.alpha() * log_probs - q_values.amin(0)).mean(), log_probs.detach()


def alpha_loss(log_alpha: Tensor, log_probs: Tensor, target_entropy: float) -> Tensor:
    """Raises alpha while the entropy, -log pi, is below its target."""
    return -log_alpha.exp() * (log_probs.mean() + target_entropy)


def decayed(args: Args, learning_rate: float, updates: int) -> float:
    """An optimizer's step size after so many updates of its own: the actor's falls more slowly."""
    steps = updates * args.train_frequency / args.gradient_steps
    return learning_rate * (1 - (1 - args.lr_final_share) * min(steps / args.lr_decay_steps, 1))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)  # so that the actor's loss skips the critics' weights
    optimizer.step()


def blend(target_network: nn.Module, network: nn.Module, tau: float) -> None:
    for target, online in zip(target_network.parameters(), network.parameters(), strict=True):
        target.lerp_(online.detach(), tau)
    for statistic, source in zip(target_network.buffers(), network.buffers(), strict=True):
        statistic.copy_(source)  # such as a batch norm's


class Agent:
    """Each use sets a network's mode: train() for the batch's statistics, eval() for running ones."""

    def __init__(
        self,
        args: Args,
        observation_space: Box,
        action_space: Box,
        compile_loss: Callable = lambda loss: loss,
    ) -> None:
        self.args = args
        self.gamma = choose_gamma(args)
        self.action_size = math.prod(action_space.shape)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_actor(args, observation_space, action_space).to(self.device)
        self.critics = make_critics(args, observation_space, action_space).to(self.device)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        log_alpha = torch.tensor(math.log(args.alpha))
        self.temperature = nn.ParameterDict({"log_alpha": log_alpha}).to(self.device)
        self.reward_scaler = RewardScaler(args.num_envs)
        adam = partial(torch.optim.Adam, fused=True)
        self.actor_optimizer = adam(self.policy.parameters(), args.policy_lr)
        self.critic_optimizer = adam(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = adam(self.temperature.parameters(), args.policy_lr)
        self.critic_loss = compile_loss(critic_loss)
        self.actor_loss = compile_loss(actor_loss)
        self.alpha_loss = compile_loss(alpha_loss)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def alpha(self) -> Tensor:
        if self.args.autotune:
            return self.temperature["log_alpha"].detach().exp()
        return torch.full((), self.args.alpha, device=self.device)

    def noise(self, rows: int) -> Tensor:
        """Drawn outside the losses, since a compiler may reorder the draws within one."""
        return torch.randn(rows, self.action_size, device=self.device)

    def play(self, observations: Tensor) -> Tensor:
        mean, _ = self.policy(observations)
        return mean.tanh()

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        self.policy.eval()
        mean, log_std = self.policy(self.to_device(observations))
        unsquashed = mean + log_std.exp() * self.noise(len(observations))
        return unsquashed.tanh().cpu().numpy()

    def decay_learning_rates(self, updates: int) -> None:
        q_lr = decayed(self.args, self.args.q_lr, updates)
        policy_lr = decayed(self.args, self.args.policy_lr, updates // self.args.policy_frequency)
        self.critic_optimizer.param_groups[0]["lr"] = q_lr
        self.actor_optimizer.param_groups[0]["lr"] = policy_lr
        self.alpha_optimizer.param_groups[0]["lr"] = policy_lr

    def update(self, batch: Batch[np.ndarray], delayed: bool, sync: bool) -> dict[str, Tensor]:
        batch = batch._replace(rewards=batch.rewards / self.reward_scaler.scale())
        tensors = Batch(*map(self.to_device, batch))
        metrics = self.update_critics(tensors)
        if delayed:
            metrics |= self.update_actor(tensors.observations)
        else:
            with torch.no_grad():  # the actor's running statistics follow every batch
                self.policy.train()(tensors.observations)
        if sync:
            self.sync_target()
        return metrics  # left on the device: reading them would make the host wait

    def update_critics(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        self.policy.eval()
        self.critics.train()
        self.targets.train()
        losses, q_values, edge_mass = self.critic_loss(self, batch, self.noise(len(batch.rewards)))
        descend(self.critic_optimizer, losses.sum())
        project_weights(self.critics)
        losses = losses.detach()
        return {
            "qf_loss": losses.mean(),
            "qf1_loss": losses[0],
            "qf2_loss": losses[1],
            "qf1_values": q_values[0],
            "qf2_values": q_values[1],
            "edge_mass": edge_mass,
        }

    def update_actor(self, observations: Tensor) -> dict[str, Tensor]:
        """One step for the actor and one for the temperature."""
        self.policy.train()
        self.critics.eval()
        loss, log_probs = self.actor_loss(self, observations, self.noise(len(observations)))
        descend(self.actor_optimizer, loss)
        project_weights(self.policy)
        metrics = {"actor_loss": loss.detach(), "alpha": self.alpha()}
        if self.args.autotune:
            target_entropy = -self.action_size / 2
            loss = self.alpha_loss(self.temperature["log_alpha"], log_probs, target_entropy)
            descend(self.alpha_optimizer, loss)
            metrics["alpha_loss"] = loss.detach()
        return metrics

    def sync_target(self) -> None:
        blend(self.targets, self.critics, self.args.tau)


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Uniform actions until learning starts, and then samples from the policy."""
    shape = (len(observations), agent.action_size)
    if run.global_step < args.learning_starts:
        return run.rng.uniform(-1, 1, shape).astype(np.float32)
    return agent.act(observations)


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    action_space = cast(Box, envs.single_action_space)
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    run.charts["charts/gamma"] = agent.gamma
    if run.updates == 0:  # --init-from has brought its source's support
        for critics in (agent.critics, agent.targets):
            critics.support.copy_(torch.linspace(-args.v_max, args.v_max, args.n_atoms))
    while run.continues():
        actions = explore(args, agent, observations, run)
        env_actions = to_env_actions(actions, action_space)
        shown, rewards, terminated, truncated, info = envs.step(env_actions)
        ended = terminated | truncated
        next_observations = shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(Batch(observations, actions, rewards, next_observations, terminated), run.idle)
        agent.reward_scaler.see(rewards, ended, run.idle, agent.gamma)
        if args.fit_support:
            real = ~run.idle
            agent.reward_scaler.fit(rewards[real], terminated[real], agent.gamma, args.v_max)
        run.charts["charts/reward_scale"] = agent.reward_scaler.scale()
        observations = shown

        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step <= args.learning_starts or step % args.train_frequency != 0:
                continue
            for _ in range(args.gradient_steps):
                agent.decay_learning_rates(run.updates)
                run.updates += 1
                delayed = run.updates % args.policy_frequency == 0
                sync = run.updates % args.target_network_frequency == 0
                batch = buffer.sample(args.batch_size, run.rng)
                run.losses |= agent.update(batch, delayed, sync)
                run.target_updates += sync


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "xqc_continuous",
        "actions": "continuous",
        "networks": {"policy": None, "critics": "targets", "temperature": None, "reward_scaler": None},
        "ranges": {
            "actor_sizes": (1, 16_384),
            "n_atoms": (2, 10_000),
            "v_max": (1e-6, 1e6),
            "lr_decay_steps": (1, math.inf),
            "lr_final_share": (0, 1),
            "batch_size": (2, 1_048_576),  # batch norm needs two rows
            "policy_lr": (0, math.inf),
            "q_lr": (0, math.inf),
            "policy_frequency": (1, 1024),
            "alpha": (math.ulp(0), math.inf),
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
        self.losses: dict[str, Tensor] = {}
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

    def continues(self) -> bool:
        step = self.global_step
        if step > 0 and (step % 1000 < len(self.returns) or step >= self.horizon):
            self.log(step, {f"losses/{name}": float(loss) for name, loss in self.losses.items()})
            self.log(step, self.charts | {"charts/SPS": step / (time.time() - self.started)})
        return step < self.horizon

    def save(self, agent: Agent, status: str) -> None:
        state = agent.policy.state_dict()
        weights = {name: tensor.cpu().contiguous().numpy() for name, tensor in state.items()}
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
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # for speed: Adam's moments decay to where CPUs crawl
    envs = join_envs(args)
    spaces: tuple = (envs.single_observation_space, envs.single_action_space)
    agent, buffer = Agent(args, *spaces), ReplayBuffer(args, *spaces)
    name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
    run = Run(args, Path(args.runs_dir, name).expanduser().absolute(), make_header(args))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C
    try:
        train(args, envs, agent, buffer, run)
    except KeyboardInterrupt:
        run.save(agent, "interrupted")
        raise
    run.save(agent, "finished")
    envs.close()
    return run.folder


runtime = None if RuntimeFlags is object else Script(declare, "torch")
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
