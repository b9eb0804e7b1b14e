# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "ale-py>=0.12.1", "gymnasium>=1.4", "pillow>=10",
#                 "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""Rainbow (Hessel et al., 2018, https://arxiv.org/abs/1710.02298) for Atari and other image observations.

Unlike the paper: priorities from the cross-entropy rather than the KL divergence, and several environments that
share one buffer, each with noise of its own.
"""

import json
import math
import os
import random
import re
import time
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from ale_py import Action, AtariVectorEnv
from gymnasium.spaces import Box, Discrete
from PIL import Image
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2
from torch import Tensor, nn

SCRIPT = "rainbow_atari"  # marks the files that this script writes, even if you rename it
EVAL_EPSILON = 0.01  # the full edition evaluates Atari with this share of random actions, lest a game wait for ever


@dataclass
class Args:
    """Train Rainbow. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "Breakout-v5"  # an Atari game, or any Gymnasium id with images; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # environments that step together
    screen_size: tuple[int, int] = (84, 84)  # height and width
    frame_stack: int = 4  # frames in an observation
    grayscale: bool = True  # drop the colours
    auto_fire: bool = True  # on Atari, press FIRE for the agent at the start of each life
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 10_000_000  # steps to train for

    architecture: Literal["nature", "data-efficient"] = "nature"  # the paper's network, or a smaller one for 100k steps
    learning_rate: float = 6.25e-5  # Adam's step size
    max_grad_norm: float | None = 10.0  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 1_000_000  # frames kept, over all environments
    batch_size: int = 32  # transitions in an update
    learning_starts: int = 80_000  # steps of random actions before the first update
    train_frequency: int = 4  # steps between rounds of updates
    gradient_steps: int = 1  # updates in a round
    target_network_frequency: int = 8_000  # steps between target syncs
    tau: float = 1.0  # how far a sync moves the target; 1 copies the network
    start_e: float = 0.0  # epsilon at step 0; with --no-noisy, 0 means from 1 to --end-e or 0.01
    end_e: float = 0.0  # epsilon after its decay
    exploration_fraction: float = 0.1  # the share of --total-timesteps over which epsilon decays
    noisy_std: float = 0.5  # the noisy layers' initial noise scale (sigma_0)
    noisy: bool = True  # explore by noisy layers; without them, by epsilon
    double_q: bool = True  # the online network picks the next action, and not the target
    dueling: bool = True  # add a stream for the state's value
    n_step: int = 3  # rewards in a return before it bootstraps
    n_atoms: int = 51  # points in the support of the returns
    v_min: float = -10.0  # the lowest discounted return that the support holds
    v_max: float = 10.0  # the highest
    prioritized_replay_alpha: float = 0.5  # the exponent on priorities; 0 samples uniformly
    prioritized_replay_beta: float = 0.4  # the importance-sampling exponent at step 0; it rises to 1
    prioritized_replay_eps: float = 1e-6  # added to every priority, so that none is 0

    exp_name: str = Path(globals().get("__file__", SCRIPT)).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    cuda: bool = True  # use a GPU if there is one
    bfloat16: bool = False  # run the networks in bfloat16 during updates; faster only if the processor has it

    def __post_init__(self) -> None:
        if not (self.noisy or self.start_e):  # nothing else would explore
            self.start_e, self.end_e = 1.0, self.end_e or 0.01


def atari_game(env_id: str) -> str | None:
    """The ROM behind Breakout-v5, BreakoutNoFrameskip-v4 or ALE/Breakout-v5; None for an id of another form."""
    match = re.fullmatch(r"(?:ale_py:)?(?:ALE/)?(\w+)(?:-v5|NoFrameskip-v4)", env_id)
    spec = gym.registry.get(f"ALE/{match[1]}-v5") if match else None
    return spec.kwargs["game"] if spec else None


def make_env(args: Args) -> gym.Env:
    return gym.make(args.env_id, **json.loads(args.env_kwargs))


def to_frame(args: Args, observation: Any) -> np.ndarray:
    """An HW, HWC or CHW image at --screen-size: (height, width) if grey, else with channels last."""
    image = np.atleast_3d(np.asarray(observation, np.uint8))
    looks_chw = image.shape[1:] == args.screen_size or image.shape[2] > max(image.shape[0], 4)
    planes = image if looks_chw and image.shape[:2] != args.screen_size else image.transpose(2, 0, 1)
    pictures = [Image.fromarray(plane) for plane in planes]
    if args.grayscale and len(pictures) == 3:
        pictures = [Image.merge("RGB", pictures).convert("L")]
    resized = [np.array(picture.resize(args.screen_size[::-1], Image.Resampling.BOX)) for picture in pictures]
    return resized[0] if len(resized) == 1 else np.stack(resized, axis=-1)


def make_pixel_env(args: Args) -> gym.Env:
    env = make_env(args)
    frames = Box(0, 255, to_frame(args, env.observation_space.sample()).shape, np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda observation: to_frame(args, observation), frames)
    return gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")  # padded as ALE pads


class AutoFire(AtariVectorEnv):
    """Plays FIRE, if the game has it, in place of each life's first action. Breakout would wait for it for ever."""

    waiting: Any = True

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        observations, info = super().reset(seed=seed, options=options)
        self.lives, self.waiting = info["lives"], self.waiting | (options or {}).get("reset_mask", True)
        self.fire = [index for index, action in enumerate(self.ale.get_action_set()) if action == Action.FIRE]
        return observations, info

    def send(self, actions: np.ndarray) -> None:
        super().send(np.where(self.waiting, self.fire, actions) if self.fire else actions)

    def recv(self) -> Any:
        *_, terminated, truncated, info = outcome = super().recv()
        self.lives, self.waiting = info["lives"], terminated | truncated | (info["lives"] < self.lives)
        return outcome

    def step(self, actions: np.ndarray) -> Any:
        self.send(actions)
        return self.recv()


def make_envs(args: Args, vectorize: Any = gym.vector.SyncVectorEnv) -> gym.vector.VectorEnv:
    """Environments that show stacks of frames. Each resets in the step that ends its episode, so no step is idle."""
    same_step = gym.vector.AutoresetMode.SAME_STEP
    if (game := atari_game(args.env_id)) is None:
        return vectorize([lambda: make_pixel_env(args)] * args.num_envs, autoreset_mode=same_step)
    # ALE's defaults do the rest: 4 max-pooled frames a step, up to 30 no-ops at reset, 108,000 frames.
    settings: dict[str, Any] = {"repeat_action_probability": 0.25 if "ALE/" in args.env_id else 0.0}
    settings["use_fire_reset"] = not args.auto_fire  # ALE fires before its no-ops, so each game has the same serve
    return (AutoFire if args.auto_fire else AtariVectorEnv)(
        game,
        args.num_envs,
        img_height=args.screen_size[0],
        img_width=args.screen_size[1],
        stack_num=args.frame_stack,
        grayscale=args.grayscale,
        autoreset_mode=same_step,
        batch_size=args.num_envs,
        reward_clipping=False,  # rewards are clipped only for learning, so that logs show real scores
        **settings | json.loads(args.env_kwargs),
    )


class Step(NamedTuple):
    actions: np.ndarray
    observations: np.ndarray  # what to act on next
    next_observations: np.ndarray  # what the actions led to
    scores: np.ndarray  # the environment's own rewards, for the logs
    rewards: np.ndarray  # for learning: clipped on Atari
    terminated: np.ndarray  # for learning: on Atari also a lost life
    ended: np.ndarray  # the episode is over, by termination or truncation


class Stepper:
    """Steps the environments in two halves, so that Atari's emulator threads run while the learner works."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.is_atari = envs, isinstance(envs.unwrapped, AtariVectorEnv)
        self.emulator = envs if isinstance(envs, AtariVectorEnv) else None  # a wrapper has only `step`
        self.lives = np.zeros(envs.num_envs)

    def send(self, actions: np.ndarray) -> None:
        self.actions, self.env_actions = actions, actions + self.envs.single_action_space.start
        if self.emulator:
            self.emulator.send(self.env_actions)

    def receive(self) -> Step:
        outcome = self.emulator.recv() if self.emulator else self.envs.step(self.env_actions)
        observations, scores, terminated, truncated, info = outcome
        life_lost, rewards = False, scores
        if self.is_atari:
            life_lost = (info["lives"] < self.lives) & ~truncated  # after a truncation, these are a new game's lives
            self.lives, rewards = info["lives"], np.sign(scores)
        ended = terminated | truncated
        next_observations = observations.copy() if ended.any() else observations
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        return Step(self.actions, observations, next_observations, scores, rewards, terminated | life_lost, ended)


class SumTree:
    """Priorities as the leaves of a binary tree, whose root is node 1 and whose node i sums nodes 2i and 2i + 1."""

    def __init__(self, slots: int) -> None:
        self.depth = (slots - 1).bit_length()
        self.nodes = np.zeros(2 * 2**self.depth)

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        return self.nodes[2**self.depth + slots]

    def __setitem__(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        path, children = 2**self.depth + slots, self.nodes.reshape(-1, 2)
        self.nodes[path] = priorities
        for _ in range(self.depth):
            path //= 2
            left, right = children.take(path, 0).T
            self.nodes[path] = left + right  # summed afresh, so that rounding errors never build up

    def find(self, shares: np.ndarray) -> np.ndarray:
        """For each share from 0 to 1, the slot at which the running sum of priorities passes that much of the total."""
        masses, path, children = shares * self.nodes[1], np.ones(len(shares), np.int64), self.nodes.reshape(-1, 2)
        for _ in range(self.depth):
            left, right = children.take(path, 0).T
            go_right = (masses >= left) & (right > 0)  # rounding must not lead into an empty branch
            masses, path = masses - left * go_right, 2 * path + go_right
        return path - 2**self.depth


def n_step_return(rewards: np.ndarray, terminated: np.ndarray, ended: np.ndarray, gamma: float) -> tuple[Any, ...]:
    """Discounted sums, bootstrap discounts and lengths of (batch, n) windows, each cut where its episode stops.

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


class Batch(NamedTuple):
    observations: Any  # (batch, stack, height, width), uint8
    actions: Any
    returns: Any  # of up to n rewards
    next_observations: Any  # after those rewards
    discounts: Any  # on the value of next_observations; 0 after a termination, but not after a truncation
    weights: Any  # for importance sampling


class ReplayBuffer:
    """A ring of single frames for each environment, sampled by priority as n-step windows of frame stacks.

    A slot holds an observation's newest frame and the transition out of it; the next slot holds the frame that
    followed. An episode's final frame takes a slot with no transition, so the rings advance at different speeds.
    A slot's priority is 0 until its window is complete (n steps have followed, or the episode has ended), and
    again once its stack has lost a frame.

        frames  a0  a1  a2  b0  b1     a2 is the last frame of episode a
        ages     0   1   2   0   1     the stack at b1 is (0, 0, b0, b1)
        sampled yes yes no  no  no     a2 has no transition; b0 and b1 wait for their n steps
    """

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.args, self.rows, self.stack = args, args.buffer_size // args.num_envs, args.frame_stack
        if self.rows < (least := self.stack + 2 * args.n_step + 1):
            raise ValueError(f"--buffer-size must be {least * args.num_envs} or more with --num-envs {args.num_envs}")
        if args.learning_starts < (least := args.n_step * args.num_envs):
            raise ValueError(f"--learning-starts must be at least --n-step times --num-envs, which is {least}")
        shape = (self.rows, args.num_envs)
        self.frames = np.zeros(shape + observation_space.shape[1:], np.uint8)
        self.ages = np.zeros(shape, np.int32)  # steps since the episode began
        self.written = np.zeros(args.num_envs, np.int64)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.ended = np.zeros(shape, bool)
        self.waiting = np.zeros(args.num_envs, np.int64)  # each environment's newest transitions without a window
        self.tree = SumTree(math.prod(shape))  # of priority ** alpha
        self.max_priority = 1.0

    def begin_episodes(self, envs: np.ndarray, observations: np.ndarray) -> None:
        self.append_frames(envs, observations[envs, -1], 0)

    def add(self, step: Step) -> None:
        """Store one transition of each environment."""
        envs = np.arange(len(step.actions))
        slots = ((self.written - 1) % self.rows, envs)
        self.actions[slots], self.rewards[slots], self.terminated[slots] = step.actions, step.rewards, step.terminated
        self.append_frames(envs, step.next_observations[:, -1], self.ages[slots] + 1)
        self.waiting += 1
        self.complete_windows(step.ended)
        if step.ended.any():
            self.begin_episodes(envs[step.ended], step.observations)

    def truncate_episodes(self) -> None:
        """After a resume the simulators start afresh, so the episodes in flight are over."""
        self.complete_windows(np.ones(self.args.num_envs, bool))

    def complete_windows(self, ended: np.ndarray) -> None:
        """Give the top priority to each waiting transition that now has its n steps or its episode's end."""
        n_step, newest = self.args.n_step, (self.written - 2) % self.rows  # the last slot holds its next frame
        self.ended[newest, np.arange(len(ended))] = ended
        envs, steps_back = (np.arange(n_step) < self.waiting[:, None]).nonzero()
        complete = ended[envs] | (steps_back == n_step - 1)
        slots = (newest[envs] - steps_back) % self.rows * len(ended) + envs
        self.tree[slots] = complete * self.max_priority**self.args.prioritized_replay_alpha
        self.waiting[:] = ~ended * np.minimum(self.waiting, n_step - 1)

    def append_frames(self, envs: np.ndarray, frames: np.ndarray, ages: np.ndarray | int) -> None:
        rows = self.written[envs] % self.rows
        self.frames[rows, envs], self.ages[rows, envs] = frames, ages
        broken = (rows + self.stack - 1) % self.rows * self.args.num_envs + envs  # they lose their oldest frame
        self.tree[broken] = 0
        self.written[envs] += 1

    def stack_frames(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        steps_back = np.arange(self.stack)[::-1]
        stacks = self.frames[(rows[:, None] - steps_back) % self.rows, envs[:, None]]
        stacks[steps_back > self.ages[rows, envs, None]] = 0  # frames from before the episode
        return stacks

    def sample(self, batch_size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """One slot from each of `batch_size` equal parts of the total priority, and the windows that start there."""
        slots = self.tree.find((np.arange(batch_size) + rng.random(batch_size)) / batch_size)
        priorities = self.tree[slots]
        weights = ((priorities / priorities.min()) ** -beta).astype(np.float32)  # the batch's largest is 1
        rows, envs = np.divmod(slots, self.args.num_envs)
        window = ((rows[:, None] + np.arange(self.args.n_step)) % self.rows, envs[:, None])
        returns, discounts, lengths = n_step_return(
            self.rewards[window], self.terminated[window], self.ended[window], self.args.gamma
        )
        observations = self.stack_frames(rows, envs)
        next_observations = self.stack_frames((rows + lengths) % self.rows, envs)
        return slots, Batch(observations, self.actions[rows, envs], returns, next_observations, discounts, weights)

    def update_priorities(self, slots: np.ndarray, losses: np.ndarray) -> None:
        priorities = losses.astype(np.float64) + self.args.prioritized_replay_eps
        self.max_priority = max(self.max_priority, float(priorities.max()))
        self.tree[slots] = priorities**self.args.prioritized_replay_alpha


def to_images(observations: Tensor) -> Tensor:
    """uint8 stacks as (batch, channels, height, width) in [0, 1], laid out channels-last for faster convolutions."""
    return torch.stack(observations.unbind(1), -1).flatten(3).permute(0, 3, 1, 2).float().div_(255)


class WideLinear(nn.Linear):
    """For speed: with thousands of inputs and a small batch, a CPU multiplies faster with the weights first."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cuda:
            return super().forward(features)
        return torch.addmm(self.bias[:, None], self.weight, features.T).T


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise on its weights (Fortunato et al., 2018), if it has a `std`."""

    def __init__(self, inputs: int, outputs: int, std: float | None) -> None:
        super().__init__()
        self.mean, self.scale = WideLinear(inputs, outputs), None
        if std is not None:
            self.scale = WideLinear(inputs, outputs)
            for parameter in self.scale.parameters():
                nn.init.constant_(parameter, std / math.sqrt(inputs))

    def forward(self, features: Tensor, draws: int) -> Tensor:
        """`draws` is the number of noise samples: 0 for none, 1 for the whole batch, or one for each row."""
        if draws == 0 or self.scale is None:
            return self.mean(features)
        sizes = [self.mean.in_features, self.mean.out_features]
        noise = torch.randn(draws, sum(sizes), device=features.device)
        noise_in, noise_out = (noise.sign() * noise.abs().sqrt()).split(sizes, dim=1)
        # Equal to using the weights mean + scale * outer(noise_out, noise_in), without building them for each row.
        return self.mean(features) + self.scale(features * noise_in) * noise_out


class NoisyStream(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, std: float | None) -> None:
        super().__init__()
        self.hidden, self.output = NoisyLinear(inputs, hidden, std), NoisyLinear(hidden, outputs, std)

    def forward(self, features: Tensor, draws: int) -> Tensor:
        return self.output(self.hidden(features, draws).relu(), draws)


class RainbowNetwork(nn.Module):
    """Dueling noisy streams that give each action a distribution of returns over a fixed support."""

    support: Tensor

    def __init__(self, args: Args, observation_space: Any, num_actions: int) -> None:
        super().__init__()
        if args.architecture == "nature":
            convolutions, hidden = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
        else:  # van Hasselt et al., 2019
            convolutions, hidden = [(32, 5, 5), (64, 5, 5)], 256
        images = to_images(torch.zeros(1, *observation_space.shape))
        if min(images.shape[2:]) < {"nature": 36, "data-efficient": 25}[args.architecture]:  # too small for those
            convolutions, hidden = [(16, 3, 1)], 128  # MinAtar's network (Young and Tian, 2019)
        self.encoder, inputs = nn.Sequential(), images.shape[1]
        for channels, size, stride in convolutions:
            self.encoder.extend([nn.Conv2d(inputs, channels, size, stride), nn.ReLU(inplace=True)])
            inputs = channels
        features = self.encoder.append(nn.Flatten())(images).shape[1]
        std, self.double_q = args.noisy_std if args.noisy else None, args.double_q
        self.value = NoisyStream(features, hidden, args.n_atoms, std) if args.dueling else None
        self.advantage = NoisyStream(features, hidden, num_actions * args.n_atoms, std)
        self.register_buffer("support", torch.linspace(args.v_min, args.v_max, args.n_atoms))

    def forward(self, observations: Tensor, draws: int) -> Tensor:
        """Log-probabilities: (batch, actions, atoms)."""
        features = self.encoder(to_images(observations))
        logits = self.advantage(features, draws).float().unflatten(1, (-1, len(self.support)))
        if self.value is not None:
            logits = self.value(features, draws)[:, None] + logits - logits.mean(1, keepdim=True)
        return logits.log_softmax(2)

    def means(self, log_probabilities: Tensor) -> Tensor:
        return (log_probabilities.exp() * self.support).sum(-1)  # a matrix product would be rounded to bfloat16

    def q_values(self, observations: Tensor, draws: int) -> Tensor:
        return self.means(self(observations, draws))


def make_network(args: Args, observation_space: Box, action_space: Discrete) -> RainbowNetwork:
    network = RainbowNetwork(args, observation_space, int(action_space.n))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def project(probabilities: Tensor, returns: Tensor, discounts: Tensor, support: Tensor) -> Tensor:
    """Move each atom to return + discount * atom, and share its mass between the two atoms around that point."""
    last = len(support) - 1
    moved = returns[:, None] + discounts[:, None] * support  # (batch, atoms)
    positions = ((moved - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    lower = positions.long().clamp(0, last - 1)  # so that a point on an atom, even the last, has two neighbours
    upper_mass = probabilities * (positions - lower)
    targets = torch.zeros_like(probabilities).scatter_add_(1, lower, probabilities - upper_mass)
    return targets.scatter_add_(1, lower + 1, upper_mass)


def categorical_loss(network: RainbowNetwork, target_network: RainbowNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each sample's cross-entropy with its projected n-step target, and the mean Q-value."""
    rows = torch.arange(len(batch.actions), device=batch.actions.device)
    with torch.no_grad():
        choosing = (network if network.double_q else target_network)(batch.next_observations, draws=1)
        valuing = target_network(batch.next_observations, draws=1) if network.double_q else choosing
        next_actions = network.means(choosing).argmax(1)
        targets = project(valuing[rows, next_actions].exp(), batch.returns, batch.discounts, network.support)
    log_probabilities = network(batch.observations, draws=1)[rows, batch.actions]
    return -(targets * log_probabilities).sum(1), network.means(log_probabilities.detach()).mean()


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.args, self.num_actions = args, int(action_space.n)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_network(args, observation_space, action_space).to(self.device)
        self.target = deepcopy(self.policy).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.learning_rate, eps=1.5e-4, fused=True)

    @torch.no_grad()
    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        """Greedy under fresh noise for each environment, so that they explore independently."""
        inputs = torch.from_numpy(observations).to(self.device, non_blocking=True)
        return self.policy.q_values(inputs, draws=0 if deterministic else len(inputs)).argmax(1).cpu().numpy()

    def update(self, batch: Batch) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Returns each sample's loss, which the host needs for the priorities, and the values to log."""
        batch = Batch(*(torch.from_numpy(array).to(self.device, non_blocking=True) for array in batch))
        # Without the cache, or older releases of torch would reuse weights that they cast under no_grad.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.bfloat16, cache_enabled=False):
            losses, q_values = categorical_loss(self.policy, self.target, batch)
        loss = (batch.weights * losses).mean()
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        return losses.detach().cpu().numpy(), {"td_loss": loss.detach(), "q_values": q_values}

    def sync_target(self) -> None:
        for target, online in zip(self.target.parameters(), self.policy.parameters(), strict=True):
            target.lerp_(online.detach(), self.args.tau)


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 until learning starts, then a line from --start-e at step 0 down to --end-e."""
    if step < args.learning_starts:
        return 1.0
    duration = args.exploration_fraction * horizon
    return args.start_e + (args.end_e - args.start_e) * step / duration if step < duration else args.end_e


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Epsilon-greedy actions, with a separate draw for each environment."""
    actions = run.rng.integers(agent.num_actions, size=len(observations))
    greedy = run.rng.random(len(observations)) >= epsilon_at(args, run.global_step, run.horizon)
    return np.where(greedy, agent.act(observations), actions) if greedy.any() else actions


def beta_at(args: Args, step: int, horizon: int) -> float:
    return args.prioritized_replay_beta + (1 - args.prioritized_replay_beta) * min(step / horizon, 1)


def train(args: Args, envs: Any, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
    buffer.truncate_episodes()
    buffer.begin_episodes(np.arange(args.num_envs), observations)
    stepper = Stepper(envs)
    stepper.send(explore(args, agent, observations, run))
    while run.continues():
        outcome = stepper.receive()
        steps = run.advance(outcome.scores, outcome.ended)
        stepper.send(explore(args, agent, outcome.observations, run))  # played while we store and learn
        buffer.add(outcome)

        for step in steps:  # one number for each transition just made, so the schedule ignores --num-envs
            if step > args.learning_starts and step % args.train_frequency == 0:
                beta = run.charts["charts/beta"] = beta_at(args, step, run.horizon)
                for _ in range(args.gradient_steps):
                    slots, batch = buffer.sample(args.batch_size, beta, run.rng)
                    sample_losses, run.losses = agent.update(batch)
                    buffer.update_priorities(slots, sample_losses)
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
        self.charts: dict[str, float] = {}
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
            self.log(step, losses | self.charts | {"charts/SPS": step / runtime_s})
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
    np.empty(30_000_000, np.uint8)  # for speed: once glibc has freed a large block, it keeps smaller ones for reuse
    envs = make_envs(args)
    spaces: Any = envs.single_observation_space, envs.single_action_space
    agent, buffer, run = Agent(args, *spaces), ReplayBuffer(args, *spaces), Run(args)
    train(args, envs, agent, buffer, run)
    envs.close()
    run.events.close()
    return run.folder


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(tyro.cli(Args))
