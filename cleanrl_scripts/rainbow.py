# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.7", "gymnasium>=1.4", "numpy>=2", "safetensors>=0.8", "tensorboard>=2.21",
#     "tyro>=1", "wandb>=0.28",
#     # for the runtime
#     "cloudpickle>=3", "filelock>=3.13", "google-crc32c>=1.6", "imageio[ffmpeg]>=2.34",
#     "psutil>=5.9", "pydantic>=2.11", "tqdm>=4.66",
# ]
# ///
"""Rainbow for flat observations and discrete actions.

Hessel et al., 2018, https://arxiv.org/abs/1710.02298. Unlike the paper: a small MLP with settings
for CartPole, priorities from the cross-entropy rather than the KL divergence, and several
environments that share one buffer, each with noise of its own.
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
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from safetensors.numpy import save_file
from tensorboard.summary import Writer
from torch import Tensor, nn

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "rainbow.py"))  # a notebook has no file
BESIDE = FILE.parent / "runtime" / "beside.py"
if BESIDE.exists():
    runpy.run_path(str(BESIDE))  # a runtime beside this file goes before an installed one
try:
    from cleanrl_scripts.runtime.script import Declaration, Script
    from cleanrl_scripts.runtime.script import FlatTorchFlags as RuntimeFlags
except ModuleNotFoundError as error:
    if error.name != "cleanrl_scripts":
        raise
    RuntimeFlags = object  # type: ignore[assignment, misc]


@dataclass(kw_only=True)
class Args(RuntimeFlags):
    """Train Rainbow. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments
    action_masks: bool | None = None  # take only legal actions; default: on if the env has a mask

    # Learning
    total_timesteps: int = 100_000  # steps to train for
    hidden_sizes: tuple[int, ...] = (128, 128)  # units in each hidden layer; the last is noisy
    learning_rate: float = 1e-3  # Adam's learning rate
    max_grad_norm: float | None = 10.0  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 100_000  # replay buffer size, in total over all environments
    batch_size: int = 128  # transitions sampled for each gradient step
    learning_starts: int = 2_000  # steps of random actions before the first update
    train_frequency: int = 8  # train once every this many environment steps
    gradient_steps: int = 1  # gradient steps to take every --train-frequency steps
    target_network_frequency: int = 200  # steps between target network updates
    tau: float = 1.0  # soft update coefficient of the target network; 1 is a hard update
    start_e: float = 1.0  # initial epsilon; the paper uses 0, but noisy layers can stop exploring
    end_e: float = 0.01  # epsilon after its decay
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon decays
    noisy_std: float = 0.5  # the noisy layers' initial noise scale (sigma_0)
    noisy: bool = True  # explore with noisy layers as well as epsilon-greedy
    double_q: bool = True  # Double DQN: the online network picks the next action
    dueling: bool = True  # use a dueling network, with value and advantage streams
    n_step: int = 3  # number of steps in an n-step return
    cut_returns: bool = True  # end each n-step return before the next random action
    n_atoms: int = 51  # number of atoms in the return distribution
    v_min: float | None = None  # the lowest atom's return; by default it adapts to the returns seen
    v_max: float | None = None  # the highest atom's return; by default it adapts too
    prioritized_replay_alpha: float = 0.5  # the exponent on priorities; 0 samples uniformly
    prioritized_replay_beta: float = 0.4  # the importance-sampling exponent, which rises to 1
    prioritized_replay_eps: float = 1e-6  # added to every priority, so that none is 0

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


class SumTree:
    """Priorities as the leaves of a binary tree, in which each node is the sum of its children.

    node          1            the total
    nodes      2     3         the children of node i are 2i and 2i + 1
    nodes     4 5   6 7        slots 0 to 3
    """

    def __init__(self, slots: int) -> None:
        self.depth = (slots - 1).bit_length()
        self.nodes = np.zeros(2 * 2**self.depth)

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        return self.nodes[2**self.depth + slots]

    def __setitem__(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        leaves = 2**self.depth + slots
        self.nodes[leaves] = priorities
        paths = leaves >> np.arange(self.depth + 1)[:, None]  # (levels, slots), up to the root
        sums = self.nodes[leaves]
        for siblings, parents in zip(paths[:-1] ^ 1, paths[1:], strict=True):
            sums += self.nodes[siblings]  # summed afresh, so that rounding errors never build up
            self.nodes[parents] = sums

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The slots at which the running sum of priorities passes these shares of the total."""
        left_children, right_children = self.nodes[0::2], self.nodes[1::2]
        masses = shares * self.nodes[1]
        path = np.ones(len(shares), np.int64)
        for _ in range(self.depth):
            left = left_children[path]
            # Rounding must not lead into an empty branch.
            go_right = np.logical_and(masses >= left, right_children[path])
            masses -= left * go_right
            path += path + go_right
        return path - 2**self.depth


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


Array = TypeVar("Array", np.ndarray, Tensor)


class Batch(NamedTuple, Generic[Array]):
    observations: Array  # (batch, features)
    actions: Array
    returns: Array  # of up to n rewards
    next_observations: Array  # after those rewards
    discounts: Array  # on the value of next_observations; 0 only after a termination
    weights: Array  # for importance sampling


class ReplayBuffer:
    """A ring of transitions with one column for each environment, sampled as n-step windows.

    A slot's priority is 0 until its window is complete: it has n steps, or the episode has ended.
    """

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        least = args.n_step * args.num_envs
        if args.buffer_size < least:
            limit = f"{least} or more with --num-envs {args.num_envs}"
            raise ValueError(f"--buffer-size must be {limit}")
        if args.learning_starts < least:
            limit = f"--n-step times --num-envs, which is {least}"
            raise ValueError(f"--learning-starts must be at least {limit}")
        self.args = args
        self.rows = args.buffer_size // args.num_envs
        self.added = 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.next_observations = np.zeros(shape + observation_space.shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.ended = np.zeros(shape, bool)  # no window runs on into the next row
        self.waiting = np.zeros(args.num_envs, np.int64)  # each column's incomplete windows
        self.tree = SumTree(math.prod(shape))  # of priority ** alpha
        self.max_priority = 1.0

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
        """Store one transition of each environment, unless the simulator spent it on a reset."""
        row = self.added % self.rows
        self.observations[row] = observations
        self.actions[row] = actions
        self.rewards[row] = rewards
        self.next_observations[row] = next_observations
        self.terminated[row] = terminated
        self.added += 1
        self.waiting += 1
        self.complete_windows(ended | idle)
        if np.any(idle):  # no window leads into their slots, and none starts there
            self.tree[row * self.args.num_envs + np.flatnonzero(idle)] = 0

    def truncate_episodes(self) -> None:
        """After a resume the simulators start afresh, so the episodes in flight are over."""
        self.complete_windows(np.ones(self.args.num_envs, bool))

    def cut_windows(self, explored: np.ndarray) -> None:
        """A random action says nothing of the policy, so returns bootstrap before it."""
        self.ended[(self.added - 1) % self.rows] |= explored

    def complete_windows(self, ended: np.ndarray) -> None:
        """Give the top priority to each waiting transition whose window is now complete.

        steps back   3      2   1   0     with n = 3, and 0 the newest row
        priority     kept   top 0   0     while the episode goes on
        priority     kept   top top top   if it has just ended
        """
        n_step = self.args.n_step
        newest = (self.added - 1) % self.rows
        self.ended[newest] = ended
        envs, steps_back = (np.arange(n_step) < self.waiting[:, None]).nonzero()
        complete = ended[envs] | (steps_back == n_step - 1)
        rows = (newest - steps_back) % self.rows
        top_priority = self.max_priority**self.args.prioritized_replay_alpha
        self.tree[rows * self.args.num_envs + envs] = complete * top_priority
        self.waiting[:] = ~ended * np.minimum(self.waiting, n_step - 1)

    def sample(
        self,
        batch_size: int,
        beta: float,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Batch[np.ndarray]]:
        """One slot from each of `batch_size` equal parts of the total priority, and its window."""
        slots = self.tree.find((np.arange(batch_size) + rng.random(batch_size)) / batch_size)
        priorities = self.tree[slots]
        weights = (priorities / priorities.min()) ** -beta  # the batch's largest is 1
        rows, envs = np.divmod(slots, self.args.num_envs)
        window_rows = (rows[:, None] + np.arange(self.args.n_step)) % self.rows  # (batch, n)
        window = (window_rows, envs[:, None])
        returns, discounts, lengths = n_step_return(
            self.rewards[window],
            self.terminated[window],
            self.ended[window],
            self.args.gamma,
        )
        last_rows = (rows + lengths - 1) % self.rows
        batch: Batch[np.ndarray] = Batch(
            self.observations[rows, envs],
            self.actions[rows, envs],
            returns,
            self.next_observations[last_rows, envs],
            discounts,
            weights.astype(np.float32),
        )
        return slots, batch

    def update_priorities(self, slots: np.ndarray, losses: np.ndarray) -> None:
        priorities = losses.astype(np.float64) + self.args.prioritized_replay_eps
        self.max_priority = max(self.max_priority, float(priorities.max()))
        self.tree[slots] = priorities**self.args.prioritized_replay_alpha

    def reset_priorities(self) -> None:
        """Give every complete window the top priority, as if it were new."""
        slots = self.tree[np.arange(self.rewards.size)].nonzero()[0]
        self.tree[slots] = self.max_priority**self.args.prioritized_replay_alpha


class NoisyLinear(nn.Module):
    """A linear layer with factorised noise on its weights (Fortunato et al., 2018)."""

    def __init__(self, inputs: int, outputs: int, std: float | None) -> None:
        super().__init__()
        self.mean = nn.Linear(inputs, outputs)
        self.scale: nn.Linear | None = None
        if std is not None:
            self.scale = nn.Linear(inputs, outputs)
            for parameter in self.scale.parameters():
                nn.init.constant_(parameter, std / math.sqrt(inputs))

    def draw_noise(self, rows: int) -> Tensor:
        outputs, inputs = self.mean.weight.shape
        return torch.randn(rows, inputs + outputs, device=self.mean.weight.device)

    def forward(self, features: Tensor, noise: Tensor | None) -> Tensor:
        if noise is None or self.scale is None:
            return self.mean(features)
        factors = noise.sign() * noise.abs().sqrt()
        noise_in, noise_out = factors.split([self.mean.in_features, self.mean.out_features], dim=1)
        # As if the weights were mean + scale * outer(noise_out, noise_in), which is never built.
        return self.mean(features) + self.scale(features * noise_in) * noise_out


Noise = Sequence[Tensor]  # a draw for each noisy layer in turn, or empty for no noise


class NoisyStream(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, std: float | None) -> None:
        super().__init__()
        self.hidden = NoisyLinear(inputs, hidden, std)
        self.output = NoisyLinear(hidden, outputs, std)

    def draw_noise(self, rows: int) -> list[Tensor]:
        if self.hidden.scale is None:
            return []
        return [self.hidden.draw_noise(rows), self.output.draw_noise(rows)]

    def forward(self, features: Tensor, noise: Noise) -> Tensor:
        hidden_noise, output_noise = noise or (None, None)
        return self.output(self.hidden(features, hidden_noise).relu(), output_noise)


class RainbowNetwork(nn.Module):
    """Dueling noisy streams that give each action a distribution of returns over the support."""

    support: Tensor  # (atoms,)

    def __init__(self, args: Args, observation_space: gym.Space, num_actions: int) -> None:
        super().__init__()
        if not args.hidden_sizes:
            raise ValueError("--hidden-sizes needs at least one size, for the dueling streams")
        self.masked = bool(args.action_masks)
        self.encoder = nn.Sequential()
        features = gym.spaces.flatdim(observation_space)
        for outputs in args.hidden_sizes[:-1]:
            self.encoder.extend([nn.Linear(features, outputs), nn.ReLU(inplace=True)])
            features = outputs
        hidden = args.hidden_sizes[-1]
        std = args.noisy_std if args.noisy else None
        self.value = NoisyStream(features, hidden, args.n_atoms, std) if args.dueling else None
        self.advantage = NoisyStream(features, hidden, num_actions * args.n_atoms, std)
        self.register_buffer("support", make_support(args))  # a buffer is stored with the model

    def draw_noise(self, rows: int) -> Noise:
        """Noise for one forward pass: a row for each observation, or one row that all share."""
        noise = self.advantage.draw_noise(rows)
        if self.value is not None:
            noise += self.value.draw_noise(rows)
        return noise

    def forward(self, observations: Tensor, noise: Noise = ()) -> Tensor:
        """Log-probabilities: (batch, actions, atoms)."""
        features = self.encoder(observations)
        logits = self.advantage(features, noise[:2]).unflatten(1, (-1, len(self.support)))
        if self.value is not None:
            values = self.value(features, noise[2:])
            logits = values[:, None] + logits - logits.mean(1, keepdim=True)
        return logits.log_softmax(2)

    def means(self, log_probabilities: Tensor, observations: Tensor) -> Tensor:
        """Q-values. Under --action-masks, each observation ends in one flag for each action."""
        q_values = log_probabilities.exp() @ self.support
        if not self.masked:
            return q_values
        legal = observations[:, -q_values.shape[1] :] > 0
        return q_values.where(legal, -1e30)  # no maximum picks this, in acting or in the target

    def q_values(self, observations: Tensor, noise: Noise = ()) -> Tensor:
        return self.means(self(observations, noise), observations)


def make_network(args: Args, observation_space: Box, action_space: Discrete) -> RainbowNetwork:
    return RainbowNetwork(args, observation_space, int(action_space.n))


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


class LossNoise(NamedTuple):
    """For each forward pass of the loss. It is drawn outside, where no compiler can reorder it."""

    choice: Noise  # the online network at s', for double Q-learning
    target: Noise  # the target network at s'
    online: Noise  # the online network at s


def categorical_loss(
    args: Args,
    network: RainbowNetwork,
    target_network: RainbowNetwork,
    batch: Batch[Tensor],
    noise: LossNoise,
) -> tuple[Tensor, Tensor]:
    """Each sample's cross-entropy with its projected n-step target, and the mean of Q(s, a)."""
    rows = torch.arange(len(batch.actions), device=batch.actions.device)
    with torch.no_grad():
        valuing = target_network(batch.next_observations, noise.target)
        choosing = network(batch.next_observations, noise.choice) if args.double_q else valuing
        next_actions = network.means(choosing, batch.next_observations).argmax(1)
        next_probabilities = valuing[rows, next_actions].exp()  # (batch, atoms)
        targets = project(next_probabilities, batch.returns, batch.discounts, network.support)
    log_probabilities = network(batch.observations, noise.online)[rows, batch.actions]
    q_values = log_probabilities.detach().exp() @ network.support
    return -(targets * log_probabilities).sum(1), q_values.mean()


class Agent:
    def __init__(
        self,
        args: Args,
        observation_space: Box,
        action_space: Discrete,
        compile_loss: Callable = lambda loss: loss,
    ) -> None:
        self.args = args
        self.num_actions = int(action_space.n)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_network(args, observation_space, action_space).to(self.device)
        self.target = deepcopy(self.policy).requires_grad_(False).eval()
        parameters = self.policy.parameters()
        self.optimizer = torch.optim.Adam(parameters, args.learning_rate, eps=1.5e-4, fused=True)
        self.categorical_loss = compile_loss(categorical_loss)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def play(self, observations: Tensor) -> Tensor:
        return self.policy.q_values(observations).argmax(1)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        """Greedy under fresh noise for each environment, so that they explore independently."""
        noise = self.policy.draw_noise(len(observations))
        return self.policy.q_values(self.to_device(observations), noise).argmax(1).cpu().numpy()

    def update(self, batch: Batch[np.ndarray]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each sample's loss, which becomes its priority, and the values to log."""
        tensors = Batch(*map(self.to_device, batch))
        noise = LossNoise(
            choice=self.policy.draw_noise(1) if self.args.double_q else (),
            target=self.target.draw_noise(1),
            online=self.policy.draw_noise(1),
        )
        networks = self.policy, self.target
        losses, q_values = self.categorical_loss(self.args, *networks, tensors, noise)
        loss = (tensors.weights * losses).mean()
        self.descend(loss)
        # Left on the device: reading them would make the host wait.
        return losses.detach(), {"td_loss": loss.detach(), "q_values": q_values}

    def to_inputs(self, observations: np.ndarray) -> Tensor:
        """Observations as the networks take them, for code outside the agent."""
        return self.to_device(observations)

    def descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            parameters = self.policy.parameters()
            nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm, foreach=True)
        self.optimizer.step()

    def sync_target(self) -> None:
        for target, online in zip(self.target.parameters(), self.policy.parameters(), strict=True):
            target.lerp_(online.detach(), self.args.tau)
        for statistic, source in zip(self.target.buffers(), self.policy.buffers(), strict=True):
            statistic.copy_(source)  # such as a batch norm's


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 until learning starts, then a line from --start-e at step 0 down to --end-e."""
    if step < args.learning_starts:
        return 1.0
    duration = args.exploration_fraction * horizon
    if step >= duration:
        return args.end_e
    return args.start_e + (args.end_e - args.start_e) * step / duration


def beta_at(args: Args, step: int, horizon: int) -> float:
    """A line from --prioritized-replay-beta at step 0 up to 1."""
    start = args.prioritized_replay_beta
    return start + (1 - start) * min(step / horizon, 1)


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> tuple:
    """Epsilon-greedy actions, with a separate draw for each environment, and which are random."""
    actions = run.rng.integers(agent.num_actions, size=len(observations))
    if args.action_masks:
        masks = observations[:, -agent.num_actions :]
        actions = np.array([run.rng.choice(np.flatnonzero(mask)) for mask in masks])
    epsilon = epsilon_at(args, run.global_step, run.horizon)
    greedy = run.rng.random(len(observations)) >= epsilon
    if greedy.any():
        actions = np.where(greedy, agent.act(observations), actions)
    return actions, ~greedy


def learn(args: Args, agent: Agent, buffer: ReplayBuffer, step: int, run: "Run") -> None:
    """One round of updates. Each samples by the priorities that the one before it left."""
    beta = beta_at(args, step, run.horizon)
    run.charts["charts/beta"] = beta
    for _ in range(args.gradient_steps):
        slots, batch = buffer.sample(args.batch_size, beta, run.rng)
        sample_losses, run.losses = agent.update(batch)
        buffer.update_priorities(slots, sample_losses.cpu().numpy())  # the host waits here
        run.updates += 1


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    first_action = cast(Discrete, envs.single_action_space).start
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    buffer.truncate_episodes()
    follower = SupportFollower(args, agent, buffer)  # not in the paper; see below
    while run.continues():
        actions, explored = explore(args, agent, observations, run)
        if args.cut_returns:
            buffer.cut_windows(explored)
        shown, rewards, terminated, truncated, info = envs.step(actions + first_action)
        ended = terminated | truncated
        next_observations = shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(observations, actions, rewards, next_observations, terminated, ended, run.idle)
        observations = shown

        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step >= args.learning_starts and follower.is_due(step, run):
                follower.look(run)
            if step <= args.learning_starts:
                continue
            if step % args.train_frequency == 0:
                learn(args, agent, buffer, step, run)
            if step % args.target_network_frequency == 0:
                agent.sync_target()
                run.target_updates += 1


# The paper's algorithm is above. Its support is fixed, which suits Atari's clipped rewards. For
# other rewards, the code below makes a support and widens it to hold the returns.


def make_support(args: Args, low: float = 0.0, high: float = 0.0) -> Tensor:
    """Evenly spaced atoms from `low` to `high`, but for the ends that the flags give."""
    if args.v_min is not None:
        low = args.v_min
    if args.v_max is not None:
        high = args.v_max
    if low >= high and args.v_max is None:  # an open end makes way, so that the atoms differ
        high = low + max(abs(low), 1e-9)
    elif low >= high and args.v_min is None:
        low = high - max(abs(high), 1e-9)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"--v-min must be below --v-max and both finite, not {low} and {high}")
    return torch.linspace(low, high, args.n_atoms)


def recent_returns(buffer: ReplayBuffer, num_rows: int) -> np.ndarray:
    """The discounted return so far from each transition in the newest rows: (rows, envs).

    It runs on past a truncation, since values bootstrap there.
    """
    num_rows = min(num_rows, buffer.added, buffer.rows)
    rows = np.arange(buffer.added - num_rows, buffer.added) % buffer.rows
    returns = buffer.rewards[rows].astype(np.float64)
    discounts = buffer.args.gamma * ~buffer.terminated[rows]
    for row in reversed(range(num_rows - 1)):
        returns[row] += discounts[row] * returns[row + 1]
    return returns


def ends_of(support: Tensor) -> list[float]:
    return support[[0, -1]].tolist()


def exceeds(value: float, end: float) -> bool:
    return value > end + 1e-5 * abs(end)  # by more than rounding


def raise_end(end: float, top_return: float, top_reward: float, gamma: float) -> float:
    """A support's upper end that holds `top_return`. Negate all three for the lower end."""
    if not exceeds(top_return, end):
        return end
    roomy = max(2 * top_return, 0)
    if gamma < 1:
        roomy = min(roomy, max(top_reward, 0) / (1 - gamma))  # no return can be higher
    return max(roomy, end + abs(end) / 4)  # never a small move, so that moves are rare


class SupportFollower:
    """Widens the support when a return falls outside it, or warns if a flag gives that end."""

    def __init__(self, args: Args, agent: Agent, buffer: ReplayBuffer) -> None:
        self.args = args
        self.agent = agent
        self.buffer = buffer
        self.interval = min(500, args.buffer_size)  # steps between looks at the returns
        self.reach = int(5 / max(1 - args.gamma, 5e-4))  # steps until a discount is below 1%
        self.refits = 200  # gradient steps after a move
        self.seen = 0  # rows that the buffer had taken at the last look
        self.warned = False

    def is_due(self, step: int, run: "Run") -> bool:
        """Once before the first update, and then at intervals."""
        return (run.updates == 0 and self.seen == 0) or step % self.interval == 0

    def look(self, run: "Run") -> None:
        args, buffer = self.args, self.buffer
        returns = recent_returns(buffer, buffer.added - self.seen + self.reach)
        self.seen = buffer.added
        lowest, highest = returns.min(), returns.max()
        if args.v_min is not None and exceeds(-lowest, -args.v_min):
            self.warn(lowest, "--v-min")
        if args.v_max is not None and exceeds(highest, args.v_max):
            self.warn(highest, "--v-max")

        low, high = ends_of(self.agent.policy.support)  # after --init-from, the source's
        new_low = -raise_end(-low, -lowest, -float(buffer.rewards.min()), args.gamma)
        new_high = raise_end(high, highest, float(buffer.rewards.max()), args.gamma)
        support = make_support(args, new_low, new_high)
        if ends_of(support) != [low, high]:
            self.move(support, run)

    def move(self, support: Tensor, run: "Run") -> None:
        """New atoms would stretch all that was learnt, so the network relearns it from its copy."""
        policy, target = self.agent.policy, self.agent.target
        target.load_state_dict(policy.state_dict())
        policy.support.copy_(support)
        self.buffer.reset_priorities()  # they are losses on the old atoms
        for _ in range(self.refits):  # the first move too, so that values start at 0
            _, batch = self.buffer.sample(self.args.batch_size, beta=0, rng=run.rng)
            self.refit(batch.observations)
        target.load_state_dict(policy.state_dict())
        print(f"step {run.global_step}: the support is now {support[0]:.4g} to {support[-1]:.4g}")

    def refit(self, observations: np.ndarray) -> None:
        """One step towards the target network's distributions, which lie on another support."""
        policy, target = self.agent.policy, self.agent.target
        inputs = self.agent.to_inputs(observations)
        noise = policy.draw_noise(1)
        old, new = target.support, policy.support
        one_hot = torch.eye(len(old), device=inputs.device)
        shares = project(one_hot, old, torch.zeros_like(old), new)  # (old atoms, new atoms)
        targets = target(inputs, noise).exp() @ shares
        self.agent.descend(-(targets * policy(inputs, noise)).sum(2).mean())

    def warn(self, value: float, flag: str) -> None:
        if not self.warned:
            problem = f"a discounted return of {value:.4g} does not fit the support"
            print(f"warning: {problem}; widen {flag}, or leave it out", file=sys.stderr)
        self.warned = True


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "rainbow",
        "actions": "masked",
        "networks": {"policy": "target"},
        "normalized": ["act", "to_inputs", "update.observations", "update.next_observations"],
        "ranges": {
            "noisy_std": (0, math.inf),
            "n_step": (1, 10_000),
            "n_atoms": (2, 10_000),
            "prioritized_replay_alpha": (0, 1),
            "prioritized_replay_beta": (0, 1),
            "prioritized_replay_eps": (math.ulp(0), math.inf),
        },
        "relatives": {"images": "rainbow_atari.py"},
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
