# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "torch>=2.6",
#   "ale-py>=0.12.1", "gymnasium>=1.4", "pillow>=10",
#   "filelock", "imageio[ffmpeg]", "numpy>=2", "psutil", "safetensors", "tensorboard", "tqdm", "tyro>=1",
# ]
# ///
"""Rainbow (Hessel et al., 2018, https://arxiv.org/abs/1710.02298) for Atari and other image observations.

Unlike the paper: priorities from the cross-entropy rather than the KL divergence, and several environments that
share one buffer, each with noise of its own.
    python rainbow_atari.py --env-id Breakout-v5 --num-envs 8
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
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, NoReturn, get_type_hints

import gymnasium as gym
import numpy as np
import psutil
import safetensors.numpy
import torch
import tyro
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv
from filelock import FileLock
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["Args", "load_policy", "main", "make_envs"]
SCRIPT = "rainbow_atari"  # marks the files that this script writes, even if you rename it

# Flag types with a valid range, which check_flags enforces.
Count = Annotated[int, "1 or more", lambda value: value >= 1]
Whole = Annotated[int, "from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32]
Amount = Annotated[float, "finite and 0 or more", lambda value: 0 <= value < math.inf]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]
Sizes = Annotated[tuple[int, ...], "1 or more each", lambda sizes: all(size >= 1 for size in sizes)]
Positive = Annotated[float, "finite and above 0", lambda value: 0 < value < math.inf]
Limit = Annotated[float | None, "above 0, or None", lambda value: value is None or value > 0]


@dataclass
class Args:
    """Train Rainbow. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "Breakout-v5"  # an Atari game, or any Gymnasium id with images; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: Count = 1  # environments that step together
    async_envs: bool = False  # give each environment a process, for slow simulators (Atari has its own threads)
    screen_size: Annotated[tuple[int, int], "1 or more", lambda size: min(size) >= 1] = (84, 84)  # height and width
    frame_stack: Count = 4  # frames in an observation
    grayscale: bool = True  # drop the colours
    seed: Whole = 1  # seeds the weights, the exploration and the environments
    total_timesteps: Count = 10_000_000  # steps to train for

    architecture: Literal["nature", "data-efficient"] = "nature"  # the paper's network, or a smaller one for 100k steps
    learning_rate: Amount = 6.25e-5  # Adam's step size
    max_grad_norm: Limit = 10.0  # clip the gradient to this norm
    gamma: Share = 0.99  # discount factor
    buffer_size: Count = 1_000_000  # frames kept, over all environments
    batch_size: Count = 32  # transitions in an update
    learning_starts: Whole = 80_000  # steps of random actions before the first update
    train_frequency: Count = 4  # steps between rounds of updates
    gradient_steps: Count = 1  # updates in a round
    target_network_frequency: Count = 8_000  # steps between target syncs
    tau: Share = 1.0  # how far a sync moves the target; 1 copies the network
    start_e: Share = 0.0  # epsilon at step 0; the noisy layers explore without it
    end_e: Share = 0.0  # epsilon after its decay
    exploration_fraction: Amount = 0.1  # the share of --total-timesteps over which epsilon decays
    noisy_std: Amount = 0.5  # the noisy layers' initial noise scale (sigma_0)
    n_step: Count = 3  # rewards in a return before it bootstraps
    n_atoms: Annotated[int, "2 or more", lambda value: value >= 2] = 51  # points in the support of the returns
    v_min: float = -10.0  # the lowest discounted return that the support holds
    v_max: float = 10.0  # the highest
    prioritized_replay_alpha: Share = 0.5  # the exponent on priorities; 0 samples uniformly
    prioritized_replay_beta: Share = 0.4  # the importance-sampling exponent at step 0; it rises to 1
    prioritized_replay_eps: Positive = 1e-6  # added to every priority, so that none is 0

    exp_name: str = Path(__file__).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    torch_deterministic: bool = True  # restrict cuDNN to deterministic kernels
    compile: bool = False  # pass the loss through torch.compile
    save_model: bool = True  # write model.safetensors
    eval_episodes: Whole = 10  # episodes of evaluation after training; 0 skips it
    capture_video: bool = False  # record the evaluation
    eval: str | None = None  # do not train: evaluate this model or run folder
    resume: str | None = None  # carry on with this run folder
    checkpoint_seconds: Amount = 1800.0  # time between checkpoints; 0 writes one only when the run is stopped
    keep_checkpoint: bool = False  # keep a final checkpoint, so that the run can be extended


def atari_game(env_id: str) -> str | None:
    """The ROM behind Breakout-v5, BreakoutNoFrameskip-v4 or ALE/Breakout-v5; None for an id of another form."""
    match = re.fullmatch(r"(?:ale_py:)?(?:ALE/)?(\w+)(?:-v5|NoFrameskip-v4)", env_id)
    spec = gym.registry.get(f"ALE/{match[1]}-v5") if match else None
    return spec.kwargs["game"] if spec else None


class Preprocess(gym.ObservationWrapper):
    """Turns HW, HWC and CHW images into frames of --screen-size: (height, width) if grey, else with channels last."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.observation_space = Box(0, 255, self.observation(env.observation_space.sample()).shape, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        image = np.atleast_3d(np.asarray(observation, np.uint8))
        if image.shape[2] > max(image.shape[0], 4):
            image = image.transpose(1, 2, 0)
        self.image = image  # for videos of an environment that cannot render
        if self.args.grayscale and image.shape[2] == 3:
            planes = [Image.fromarray(image).convert("L")]
        else:
            planes = [Image.fromarray(plane) for plane in image.transpose(2, 0, 1)]
        height, width = self.args.screen_size
        resized = [np.array(plane.resize((width, height), Image.Resampling.BOX)) for plane in planes]
        return resized[0] if len(resized) == 1 else np.stack(resized, axis=-1)

    def render(self) -> Any:
        return self.env.render() if self.render_mode else self.image[..., [0, 1, 2] if self.image.shape[2] > 2 else 0]


def make_pixel_env(args: Args, render: bool = False) -> gym.Env:
    env = Preprocess(make_env(args, render), args)
    return gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")  # padded as ALE pads


def make_envs(args: Args) -> VectorEnv:
    """--num-envs environments that show (stack, height, width) frames, or (stack, height, width, 3) in colour.

    Each resets within the step that ends its episode.
    """
    game = atari_game(args.env_id)
    if game is None:
        return vectorize(args, partial(make_pixel_env, args))
    # ALE's defaults do the rest: 4 max-pooled frames a step, FIRE and up to 30 no-ops at reset, 108,000 frames.
    settings: dict[str, Any] = {"repeat_action_probability": 0.25 if "ALE/" in args.env_id else 0.0}
    with explaining(f"cannot make {args.env_id}; check --env-kwargs"):
        return AtariVectorEnv(
            game,
            args.num_envs,
            img_height=args.screen_size[0],
            img_width=args.screen_size[1],
            stack_num=args.frame_stack,
            grayscale=args.grayscale,
            autoreset_mode=AutoresetMode.SAME_STEP,
            batch_size=args.num_envs,
            continuous=False,
            reward_clipping=False,  # Stepper clips rewards and counts lives, so that logs show real scores
            episodic_life=False,
            life_loss_info=False,
            **settings | json.loads(args.env_kwargs),
        )


def to_env_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    """The agent numbers its actions from 0; a Discrete space may start anywhere."""
    return (actions + space.start).astype(space.dtype)


def true_next_observations(observations: np.ndarray, ended: np.ndarray, info: dict[str, Any]) -> np.ndarray:
    """Where an episode ended, `observations` already shows the next one, and the final observation is in `info`."""
    next_observations = observations.copy() if ended.any() else observations
    for index in ended.nonzero()[0]:
        next_observations[index] = info["final_obs"][index]
    return next_observations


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

    def __init__(self, envs: VectorEnv) -> None:
        self.envs, self.is_atari = envs, isinstance(envs.unwrapped, AtariVectorEnv)
        self.emulator = envs if isinstance(envs, AtariVectorEnv) else None  # a wrapper has only `step`
        self.lives = np.zeros(envs.num_envs)

    def send(self, actions: np.ndarray) -> None:
        self.actions, self.env_actions = actions, to_env_actions(actions, self.envs.single_action_space)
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
        next_observations = true_next_observations(observations, ended, info)
        return Step(self.actions, observations, next_observations, scores, rewards, terminated | life_lost, ended)


def to_images(observations: Tensor) -> Tensor:
    """uint8 stacks as (batch, channels, height, width) in [0, 1], laid out channels-last for faster convolutions."""
    return torch.stack(observations.unbind(1), -1).flatten(3).permute(0, 3, 1, 2).float().div_(255)


def count_features(encoder: nn.Module, images: Tensor) -> int:
    with explaining(f"frames of {tuple(images.shape[2:])} do not fit the convolutions; raise --screen-size"):
        return encoder(images).shape[1]


def set_priorities(tree: np.ndarray, slots: np.ndarray, priorities: np.ndarray) -> None:
    """Write leaves of a sum tree, whose root is node 1 and whose node i has the children 2i and 2i + 1."""
    nodes = slots + len(tree) // 2
    tree[nodes] = priorities
    children = tree.reshape(-1, 2)
    for _ in range(len(children).bit_length() - 1):
        nodes //= 2
        left, right = children.take(nodes, 0).T
        tree[nodes] = left + right  # summed afresh, so that rounding errors never build up


def find_slots(tree: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """For each mass, the slot at which the running sum of priorities passes it."""
    nodes = np.ones(len(masses), np.int64)
    children = tree.reshape(-1, 2)
    for _ in range(len(children).bit_length() - 1):
        left, right = children.take(nodes, 0).T
        go_right = (masses >= left) & (right > 0)  # rounding must not lead into an empty branch
        masses, nodes = masses - left * go_right, 2 * nodes + go_right
    return nodes - len(children)


def n_step_return(
    rewards: np.ndarray, terminated: np.ndarray, ended: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Discounted sums, bootstrap discounts and lengths of (batch, n) windows, each cut where its episode stops."""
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
    """

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        self.args, self.stack = args, args.frame_stack
        self.rows = buffer_rows(args, at_least=args.frame_stack + 2 * args.n_step + 1)
        shape = (self.rows, args.num_envs)
        self.frames = np.zeros(shape + observation_space.shape[1:], np.uint8)
        self.ages = np.zeros(shape, np.int32)  # steps since the episode began
        self.written = np.zeros(args.num_envs, np.int64)
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.ended = np.zeros(shape, bool)
        self.waiting = np.zeros(args.num_envs, np.int64)  # each environment's newest transitions without a window
        self.tree = np.zeros(2 * 2 ** math.ceil(math.log2(math.prod(shape))))  # of priority ** alpha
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
        set_priorities(self.tree, slots, complete * self.max_priority**self.args.prioritized_replay_alpha)
        self.waiting[:] = ~ended * np.minimum(self.waiting, n_step - 1)

    def append_frames(self, envs: np.ndarray, frames: np.ndarray, ages: np.ndarray | int) -> None:
        rows = self.written[envs] % self.rows
        self.frames[rows, envs], self.ages[rows, envs] = frames, ages
        broken = (rows + self.stack - 1) % self.rows * self.args.num_envs + envs  # they lose their oldest frame
        set_priorities(self.tree, broken, np.zeros(len(envs)))
        self.written[envs] += 1

    def stack_frames(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        steps_back = np.arange(self.stack)[::-1]
        stacks = self.frames[(rows[:, None] - steps_back) % self.rows, envs[:, None]]
        stacks[steps_back > self.ages[rows, envs, None]] = 0  # frames from before the episode
        return stacks

    def sample(self, batch_size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """One slot from each of `batch_size` equal parts of the total priority, and the windows that start there."""
        slots = find_slots(self.tree, (np.arange(batch_size) + rng.random(batch_size)) / batch_size * self.tree[1])
        priorities = self.tree[slots + len(self.tree) // 2]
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
        set_priorities(self.tree, slots, priorities**self.args.prioritized_replay_alpha)


class WideLinear(nn.Linear):
    """nn.Linear for thousands of inputs and a small batch, which a CPU multiplies faster with the weights first."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cuda:
            return super().forward(features)
        return torch.addmm(self.bias[:, None], self.weight, features.T).T


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise on its weights (Fortunato et al., 2018)."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        self.mean, self.scale = WideLinear(inputs, outputs), WideLinear(inputs, outputs)
        for parameter in self.scale.parameters():
            nn.init.constant_(parameter, std / math.sqrt(inputs))

    def forward(self, features: Tensor, draws: int) -> Tensor:
        """`draws` is the number of noise samples: 0 for none, 1 for the whole batch, or one for each row."""
        if draws == 0:
            return self.mean(features)
        sizes = [self.mean.in_features, self.mean.out_features]
        noise = torch.randn(draws, sum(sizes), device=features.device)
        noise_in, noise_out = (noise.sign() * noise.abs().sqrt()).split(sizes, dim=1)
        # Equal to using the weights mean + scale * outer(noise_out, noise_in), without building them for each row.
        return self.mean(features) + self.scale(features * noise_in) * noise_out


class NoisyStream(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, std: float) -> None:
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
        self.encoder, inputs = nn.Sequential(), images.shape[1]
        for channels, size, stride in convolutions:
            self.encoder.extend([nn.Conv2d(inputs, channels, size, stride), nn.ReLU(inplace=True)])
            inputs = channels
        features = count_features(self.encoder.append(nn.Flatten()), images)
        self.value = NoisyStream(features, hidden, args.n_atoms, args.noisy_std)
        self.advantage = NoisyStream(features, hidden, num_actions * args.n_atoms, args.noisy_std)
        self.register_buffer("support", torch.linspace(args.v_min, args.v_max, args.n_atoms))

    def forward(self, observations: Tensor, draws: int) -> Tensor:
        """Log-probabilities: (batch, actions, atoms)."""
        features = self.encoder(to_images(observations))
        advantages = self.advantage(features, draws).unflatten(1, (-1, len(self.support)))
        logits = self.value(features, draws)[:, None] + advantages - advantages.mean(1, keepdim=True)
        return logits.log_softmax(2)

    def q_values(self, observations: Tensor, draws: int) -> Tensor:
        return self(observations, draws).exp() @ self.support


def make_network(args: Args, observation_space: Any, action_space: Any) -> RainbowNetwork:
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
        next_actions = network.q_values(batch.next_observations, draws=1).argmax(1)  # double Q-learning
        next_probabilities = target_network(batch.next_observations, draws=1)[rows, next_actions].exp()
        targets = project(next_probabilities, batch.returns, batch.discounts, network.support)
    log_probabilities = network(batch.observations, draws=1)[rows, batch.actions]
    return -(targets * log_probabilities).sum(1), (log_probabilities.detach().exp() @ network.support).mean()


class Agent:
    """Checkpoints save the modules and optimizers among its attributes; models save `policy`."""

    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        self.args, self.device, self.num_actions = args, choose_device(args), int(action_space.n)
        self.policy = make_network(args, observation_space, action_space).to(self.device)
        self.target = deepcopy(self.policy).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.learning_rate, eps=1.5e-4, fused=True)
        self.categorical_loss = torch.compile(categorical_loss) if args.compile else categorical_loss

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        """Greedy under fresh noise for each environment, so that they explore independently."""
        q_values = self.policy.q_values(to_device(observations, self.device), draws=len(observations))
        return q_values.argmax(1).cpu().numpy()

    def update(self, batch: Batch) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Returns each sample's loss, which the host needs for the priorities, and the values to log."""
        batch = Batch(*(to_device(array, self.device) for array in batch))
        losses, q_values = self.categorical_loss(self.policy, self.target, batch)
        loss = (batch.weights * losses).mean()
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        return losses.detach().cpu().numpy(), {"td_loss": loss.detach(), "q_values": q_values}

    @torch.no_grad()
    def sync_target(self) -> None:
        for target, online in zip(self.target.parameters(), self.policy.parameters(), strict=True):
            target.lerp_(online, self.args.tau)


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


def beta_at(args: Args, step: int, horizon: int) -> float:
    return args.prioritized_replay_beta + (1 - args.prioritized_replay_beta) * min(step / horizon, 1)


class SupportWatch:
    """Warns once if an episode's discounted return is outside the support, where the network cannot express it."""

    def __init__(self, args: Args) -> None:
        self.args, self.warned = args, False
        self.returns, self.discounts = np.zeros(args.num_envs), np.ones(args.num_envs)

    def observe(self, rewards: np.ndarray, stopped: np.ndarray) -> None:
        self.returns += self.discounts * rewards
        self.discounts *= self.args.gamma
        for index in stopped.nonzero()[0]:
            if not (self.warned or self.args.v_min - 1e-6 <= self.returns[index] <= self.args.v_max + 1e-6):
                problem = f"a discounted return of {self.returns[index]:.4g} does not fit the support"
                say(f"warning: {problem}; widen --v-min and --v-max", sys.stderr)
                self.warned = True
            self.returns[index], self.discounts[index] = 0, 1


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    """`run` counts steps, logs and saves checkpoints; after a resume it holds the old counters and generator."""
    observations, _ = envs.reset(seed=run.env_seed)
    buffer.truncate_episodes()
    buffer.begin_episodes(np.arange(args.num_envs), observations)
    stepper, watch = Stepper(envs), SupportWatch(args)
    stepper.send(explore(args, agent, observations, run))
    while run.continues():
        outcome = stepper.receive()
        steps = run.advance(outcome.scores, outcome.ended)
        watch.observe(outcome.rewards, outcome.terminated | outcome.ended)
        stepper.send(explore(args, agent, outcome.observations, run))  # played while we store and learn
        buffer.add(outcome)

        # `steps` has the number of each transition just made, up to the total, so the schedule ignores --num-envs.
        for step in steps:
            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    slots, batch = buffer.sample(args.batch_size, beta_at(args, step, run.horizon), run.rng)
                    sample_losses, run.losses = agent.update(batch)
                    buffer.update_priorities(slots, sample_losses)
                    run.updates += 1
            if step > args.learning_starts and step % args.target_network_frequency == 0:
                agent.sync_target()
                run.target_updates += 1


def make_policy(args: Args, weights: dict[str, np.ndarray], observation_space: Any, action_space: Any) -> Callable:
    """The greedy policy, without noise, for one frame stack or a batch of them."""
    device = choose_device(args)
    network = make_network(args, observation_space, action_space).to(device)
    load_weights(network, weights)

    @torch.no_grad()
    def policy(observation: Any) -> Any:
        batched = np.ndim(observation) > len(observation_space.shape)
        observations = np.asarray(observation if batched else observation[None])
        actions = network.q_values(torch.as_tensor(observations, device=device), draws=0).argmax(1).cpu().numpy()
        return to_env_actions(actions if batched else actions[0], action_space)

    return policy


# ======================== The algorithm ends here. Below: checks, logs, files and evaluation. ========================

FORMAT = 1  # of run.json, the model and the checkpoint
RECORD, MODEL, CHECKPOINT = "run.json", "model.safetensors", "checkpoint.npz"
COUNTERS = ("global_step", "visited", "horizon", "updates", "target_updates", "runtime_s")
RESUME_FLAGS = {"total_timesteps", "cuda", "checkpoint_seconds", "keep_checkpoint"}
LOG_PERIOD, EVAL_STEP_LIMIT = 1_000, 27_000
LIBRARIES = ("torch", "numpy", "gymnasium", "ale-py")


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
    if args.learning_starts < (least := args.n_step * args.num_envs):
        raise ValueError(f"--learning-starts must be at least --n-step times --num-envs, which is {least}")
    if not -math.inf < args.v_min < args.v_max < math.inf:
        raise ValueError(f"--v-min must be below --v-max and both finite, not {args.v_min} and {args.v_max}")
    if args.learning_starts >= args.total_timesteps and not args.eval:
        say("warning: nothing will be learned: --learning-starts is not below --total-timesteps", sys.stderr)


def check_spaces(observations: Any, actions: Any) -> None:
    is_image = isinstance(observations, Box) and observations.dtype == np.uint8 and len(observations.shape) in (2, 3)
    if not is_image:
        flat_script = SCRIPT.replace("_atari", "")
        raise ValueError(f"{SCRIPT} needs uint8 images (HW, HWC or CHW), not {observations}; use {flat_script}.py")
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
    with explaining(f"cannot make {args.env_id}; check --env-id"):
        env = gym.make(args.env_id, **settings)
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = gym.make(args.env_id, **settings | {"render_mode": "rgb_array"})
    if type(env.unwrapped).__module__ == "ale_py.env":
        raise ValueError(f"{args.env_id} is not supported; use Game-v5, GameNoFrameskip-v4 or ALE/Game-v5")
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


def choose_device(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def is_small(args: Args) -> bool:
    """Whether an update is so little work that handing parts of it to other threads costs more than it saves."""
    return args.batch_size * max(getattr(args, "hidden_sizes", ()), default=math.inf) ** 2 < 4e6


def tune_for_cpu(args: Args, stack: ExitStack) -> None:
    """Settings that make learning faster on a CPU, until `stack` closes."""
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay below 1e-38, where CPUs are very slow
    stack.callback(torch.set_flush_denormal, False)
    np.empty(30_000_000, np.uint8)  # once glibc has freed a large block, it keeps smaller ones for reuse
    if is_small(args) and "OMP_NUM_THREADS" not in os.environ:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)


def set_up_framework(args: Args, stack: ExitStack) -> str:
    """Seed and configure torch, and name the device."""
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    if choose_device(args).type == "cuda":
        return torch.cuda.get_device_name()
    tune_for_cpu(args, stack)
    return "cpu"


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def policy_weights(agent: Agent) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().contiguous().numpy() for name, tensor in agent.policy.state_dict().items()}


def load_weights(network: nn.Module, weights: dict[str, np.ndarray]) -> None:
    with explaining("the stored weights do not fit this script's network; use the copy in the run's folder"):
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def agent_arrays(agent: Agent) -> dict[str, np.ndarray]:
    """Every module and optimizer that is an attribute of the agent, and torch's random state."""
    tensors = {"rng/cpu": torch.get_rng_state()}
    if agent.device.type == "cuda":
        tensors["rng/cuda"] = torch.cuda.get_rng_state()
    for part, value in vars(agent).items():
        if isinstance(value, nn.Module):
            tensors |= value.state_dict(prefix=f"{part}/")
        elif isinstance(value, torch.optim.Optimizer):
            for index, state in value.state_dict()["state"].items():
                tensors |= {f"{part}/{index}/{name}": tensor for name, tensor in state.items()}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def restore_agent(agent: Agent, arrays: dict[str, np.ndarray]) -> None:
    torch.set_rng_state(torch.tensor(arrays["rng/cpu"]))
    if agent.device.type == "cuda" and "rng/cuda" in arrays:
        torch.cuda.set_rng_state(torch.tensor(arrays["rng/cuda"]))
    for part, value in vars(agent).items():
        if isinstance(value, nn.Module):
            load_weights(value, under(f"{part}/", arrays))
        elif isinstance(value, torch.optim.Optimizer):
            for index, weight in enumerate(weight for group in value.param_groups for weight in group["params"]):
                for name, array in under(f"{part}/{index}/", arrays).items():
                    # Fused Adam walks raw memory, so a moment must be laid out exactly like its weight.
                    tensor = torch.tensor(array, device=agent.device)
                    value.state[weight][name] = torch.empty_like(weight).copy_(tensor) if array.ndim else tensor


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
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space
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


class AtariGame(gym.Env):
    """One Atari environment for evaluation. ALE's vector environment cannot render, so a twin replays it in colour."""

    metadata = {"render_fps": 15}  # noqa: RUF012

    def __init__(self, args: Args, game: str) -> None:
        args = replace(args, num_envs=1)
        self.emulators = [make_envs(args)]
        self.observation_space, self.action_space = spaces_of(self.emulators[0])
        if args.capture_video:
            with closing(AtariEnv(game)) as plain:
                height, width = plain.ale.getScreenDims()
            unpooled = json.dumps(json.loads(args.env_kwargs) | {"maxpool": False})
            twin = replace(args, screen_size=(height, width), grayscale=False, frame_stack=1, env_kwargs=unpooled)
            self.emulators.append(make_envs(twin))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.outcomes: list[Any] = [emulator.reset(seed=seed) for emulator in self.emulators]
        return self.outcomes[0][0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.np_random.random() < 0.01:  # without this epsilon, a game can wait for FIRE for ever
            action = self.np_random.integers(gym.spaces.flatdim(self.action_space))
        self.outcomes = [emulator.step(np.array([action])) for emulator in self.emulators]
        observations, rewards, terminated, truncated, _ = self.outcomes[0]
        return observations[0], rewards[0], terminated[0], truncated[0], {}

    def render(self) -> Any:
        observations, *_, info = self.outcomes[1]
        return info.get("final_obs", observations)[0, 0]


def make_eval_env(args: Args) -> gym.Env:
    game = atari_game(args.env_id)
    return AtariGame(args, game) if game else make_pixel_env(args, args.capture_video)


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
