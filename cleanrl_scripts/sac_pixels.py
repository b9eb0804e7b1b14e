# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.7", "gymnasium[box2d]>=1.4", "numpy>=2", "pillow>=10", "safetensors>=0.8",
#     "tensorboard>=2.21", "tyro>=1", "wandb>=0.28",
#     # for the runtime
#     "cloudpickle>=3", "filelock>=3.13", "google-crc32c>=1.6", "imageio[ffmpeg]>=2.34", "lz4>=4.3",
#     "psutil>=5.9", "pydantic>=2.11", "tqdm>=4.66",
# ]
# ///
"""Soft Actor-Critic for one or more cameras, with or without a vector, and Box actions.

SAC is that of sac_continuous.py. The encoder and the random shifts are DrQ-v2's: Yarats et al.,
2022, https://arxiv.org/abs/2107.09645. That paper puts them around DDPG with 3-step returns.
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
from typing import Any, Generic, NamedTuple, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from PIL import Image
from safetensors.numpy import save_file
from tensorboard.summary import Writer
from torch import Tensor, nn

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "sac_pixels.py"))  # a notebook has no file
BESIDE = FILE.parent / "runtime" / "beside.py"
if BESIDE.exists():
    runpy.run_path(str(BESIDE))  # a runtime beside this file goes before an installed one
try:
    from cleanrl_scripts.runtime.script import Declaration, Script
    from cleanrl_scripts.runtime.script import ReplayPixelTorchFlags as RuntimeFlags
except ModuleNotFoundError as error:
    if error.name != "cleanrl_scripts":
        raise
    RuntimeFlags = object  # type: ignore[assignment, misc]


@dataclass(kw_only=True)
class Args(RuntimeFlags):
    """Train SAC. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "CarRacing-v3"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments
    screen_size: tuple[int, int] = (84, 84)  # height and width, to which each camera is resized
    frame_stack: int = 3  # number of steps stacked in an observation, for images and vectors
    grayscale: bool = False  # convert images to grayscale

    # Learning
    total_timesteps: int = 1_000_000  # steps to train for
    channels: tuple[int, ...] = (32, 32, 32, 32)  # output channels of each convolutional layer
    image_features: int = 50  # size of the image embedding in the actor and in the critics
    scale_vector: bool = True  # divide each non-image input by its largest magnitude, if above 1
    random_shift: float = 0.05  # largest shift in image augmentation, as a fraction of image size
    hidden_sizes: tuple[int, ...] = (256, 256)  # units in each hidden layer of actor and critics
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 1e-3  # learning rate of the encoder, the critics and the entropy coefficient
    gamma: float = 0.99  # discount factor
    buffer_size: int = 100_000  # replay buffer size in frames, in total over all environments
    batch_size: int = 256  # transitions sampled for each gradient step
    learning_starts: int = 5_000  # steps of random actions before the first update
    train_frequency: int = 2  # train once every this many environment steps
    gradient_steps: int = 1  # gradient steps to take every --train-frequency steps
    policy_frequency: int = 2  # after every k-th critic update, make k actor updates
    target_network_frequency: int = 1  # critic updates between target network updates
    tau: float = 0.01  # soft update coefficient of the target critics; 1 is a hard update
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


def to_frame(args: Args, observation: np.ndarray) -> np.ndarray:
    """An HW, HWC or CHW image at --screen-size: (height, width) if grey, else channels last."""
    image = np.atleast_3d(np.asarray(observation, np.uint8))
    could_be_chw = image.shape[1:] == args.screen_size or image.shape[2] > max(image.shape[0], 4)
    if image.shape[:2] == args.screen_size or not could_be_chw:
        image = image.transpose(2, 0, 1)
    channels = [Image.fromarray(channel) for channel in image]
    if args.grayscale and len(channels) == 3:
        channels = [Image.merge("RGB", channels).convert("L")]
    size = args.screen_size[::-1]  # Pillow puts the width first
    resized = [np.array(channel.resize(size, Image.Resampling.BOX)) for channel in channels]
    return resized[0] if len(resized) == 1 else np.stack(resized, axis=-1)


def is_image(space: gym.Space) -> bool:
    """A small matrix of floats is none, and goes into the vector."""
    if not isinstance(space, Box) or len(space.shape) < 2:
        return False
    return space.dtype == np.uint8 or sorted(space.shape)[-2] >= 32


def parts_of(space: gym.Space, observation: Any) -> list[tuple[Any, Any]]:
    """Each innermost space of a Dict or a Tuple, with its value."""
    if not isinstance(space, Dict | Tuple):
        return [(space, observation)]
    keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
    return [part for key in keys for part in parts_of(space[key], observation[key])]


def to_view(args: Args, space: gym.Space, observation: Any) -> dict[str, np.ndarray]:
    """The channels of all cameras as one frame, and all else as one vector, which may be empty."""
    frames, vectors = [], [np.zeros(0)]
    for part, value in parts_of(space, observation):
        if is_image(part):
            frames.append(to_frame(args, value))
        else:
            vectors.append(np.asarray(gym.spaces.flatten(part, value)))
    return {"frames": np.dstack(frames), "vector": np.concatenate(vectors, dtype=np.float32)}


def with_frame_stacks(args: Args, env: gym.Env) -> gym.Env:
    """It shows the latest few views, oldest first, with zeros for those before the episode."""
    space = env.observation_space
    example = deepcopy(space).sample()  # a copy, since the environment may draw from its own
    images = [part for part, _ in parts_of(space, example) if is_image(part)]
    if not images or any(image.dtype != np.uint8 or len(image.shape) > 3 for image in images):
        raise ValueError(f"this script needs uint8 images (HW, HWC or CHW), not {space}")
    view = to_view(args, space, example)
    views = Dict(
        frames=Box(0, 255, view["frames"].shape, np.uint8),
        vector=Box(-np.inf, np.inf, view["vector"].shape),
    )
    env = gym.wrappers.TransformObservation(env, partial(to_view, args, space), views)
    return gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")


def join_envs(
    args: Args,
    make_one: Callable[[Args], gym.Env] = make_plain_env,
    vectorize: Callable[..., VectorEnv] = SyncVectorEnv,
) -> VectorEnv:
    """Environments that show stacks of views. Each resets in the step that ends its episode."""
    makers = [lambda: with_frame_stacks(args, make_one(args))] * args.num_envs
    envs = vectorize(makers, autoreset_mode=AutoresetMode.SAME_STEP)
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


Array = TypeVar("Array", np.ndarray, Tensor)


class Batch(NamedTuple, Generic[Array]):
    observations: Array  # (batch, features), from the encoder
    actions: Array  # (batch, action size), in [-1, 1]
    rewards: Array
    next_observations: Array
    terminated: Array  # false after a truncation, which still bootstraps


Views = dict[str, np.ndarray]  # a batch of stacks of "frames", and one of the "vector"


class Sample(NamedTuple):
    """A transition's two stacks overlap: the observation is [:, :-1], and the next is [:, 1:]."""

    frames: np.ndarray | Tensor  # (batch, stack + 1, height, width, channels), uint8
    vectors: np.ndarray  # (batch, stack + 1, size)
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray


class ReplayBuffer:
    """A ring of single views for each environment. Stacks are rebuilt when they are sampled.

    A slot holds an observation's newest view and the transition out of it. The next slot holds the
    view that followed. An episode's last view takes a slot with no transition, so the rings
    advance at different speeds.

        views   a0  a1  a2  b0  b1     a2 is the last view of episode a
        ages     0   1   2   0   1     the stack at b1 is (0, b0, b1)
        usable  yes yes no  yes no     a2 and b1 have no transition out of them

    `make_frames` may give an array that is compressed, or one that lies on a GPU. Indexing that one
    gives only the frames' numbers, which `load_frames` turns into frames without leaving the GPU.
    """

    def __init__(
        self,
        args: Args,
        observation_space: Any,
        action_space: Box,
        make_frames: Callable[..., np.ndarray] = np.zeros,
        load_frames: Callable[..., tuple] = lambda *stacks: stacks,
    ) -> None:
        least = (args.frame_stack + 2) * args.num_envs
        if args.buffer_size < least:
            limit = f"{least} or more with --num-envs {args.num_envs}"
            raise ValueError(f"--buffer-size must be {limit}")
        self.rows = args.buffer_size // args.num_envs
        self.stack = args.frame_stack
        shape = (self.rows, args.num_envs)
        self.frames = make_frames(shape + observation_space["frames"].shape[1:], np.uint8)
        self.load_frames = load_frames
        self.vectors = np.zeros(shape + observation_space["vector"].shape[1:], np.float32)
        self.ages = np.zeros(shape, np.int32)  # steps since the episode began
        self.actions = np.zeros((*shape, math.prod(action_space.shape)), np.float32)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.usable = np.zeros(shape, bool)  # it holds a transition whose views are all still here
        self.written = np.zeros(args.num_envs, np.int64)  # how many views each ring has taken

    def begin_episodes(self, envs: np.ndarray, observations: Views) -> None:
        """An episode that has taken no step, as before a reset step or a resume, gives up its slot."""
        newest = (self.written[envs] - 1) % self.rows
        self.written[envs] -= (self.written[envs] > 0) & (self.ages[newest, envs] == 0)
        self.append_views(envs, observations, ages=0)

    def add(
        self,
        envs: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observations: Views,
        terminated: np.ndarray,
    ) -> None:
        """Store one transition of each of `envs`. The other arguments cover all environments."""
        rows = (self.written[envs] - 1) % self.rows
        self.actions[rows, envs] = actions[envs]
        self.rewards[rows, envs] = rewards[envs]
        self.terminated[rows, envs] = terminated[envs]
        self.usable[rows, envs] = True
        self.append_views(envs, next_observations, ages=self.ages[rows, envs] + 1)

    def append_views(self, envs: np.ndarray, observations: Views, ages: np.ndarray | int) -> None:
        rows = self.written[envs] % self.rows
        self.frames[rows, envs] = observations["frames"][envs, -1]
        self.vectors[rows, envs] = observations["vector"][envs, -1]
        self.ages[rows, envs] = ages
        broken = (rows + self.stack - 1) % self.rows  # their stacks have just lost the oldest view
        self.usable[broken, envs] = False
        self.written[envs] += 1

    def stacks_of(self, ring: np.ndarray, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The stacks that end in these slots, each with the view that followed."""
        steps_back = self.stack - 1 - np.arange(self.stack + 1)
        stacks = ring[(rows[:, None] - steps_back) % self.rows, envs[:, None]]
        stacks[steps_back > self.ages[rows, envs, None]] = 0  # from before the episode
        return stacks

    def draw_slots(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Uniformly among the usable slots, numbered row by row."""
        usable = self.usable[: self.written.max()].ravel()
        slots = rng.integers(len(usable), size=batch_size)
        while not usable[slots].all():
            missed = ~usable[slots]
            slots[missed] = rng.integers(len(usable), size=missed.sum())
        return slots

    def sample(self, batch_size: int, rng: np.random.Generator) -> Sample:
        rows, envs = np.divmod(self.draw_slots(batch_size, rng), len(self.written))
        (frames,) = self.load_frames(self.stacks_of(self.frames, rows, envs))
        return Sample(
            frames,
            self.stacks_of(self.vectors, rows, envs),
            self.actions[rows, envs],
            self.rewards[rows, envs],
            self.terminated[rows, envs],
        )


def to_pixels(frames: Tensor) -> Tensor:
    """Stacks of frames as (batch, height, width, the channels of all their frames)."""
    return torch.stack(frames.unbind(1), -1).flatten(3)


def shifted(pixels: Tensor, share: float) -> Tensor:
    """Each image moved by a random number of whole pixels, with its edge repeated in the gap."""
    batch, height, width, _ = pixels.shape

    def sources(side: int) -> Tensor:
        most = round(share * side)
        shifts = torch.randint(-most, most + 1, (batch, 1), device=pixels.device)
        return (torch.arange(side, device=pixels.device) + shifts).clamp(0, side - 1)

    # For speed, pixels are numbered and taken whole: indexing three axes is five times slower.
    rows = torch.arange(batch, device=pixels.device)[:, None] * height + sources(height)
    numbers = rows[:, :, None] * width + sources(width)[:, None]
    return pixels.flatten(0, 2).index_select(0, numbers.flatten()).view_as(pixels)


class Encoder(nn.Module):
    """The convolutions' outputs, and after them the vector. Only the critics' loss trains it."""

    scales: Tensor | None  # (vector size,)

    def __init__(self, observation_space: Any, channels: tuple[int, ...], scale: bool = False) -> None:
        super().__init__()
        stack, height, width, colours = observation_space["frames"].shape
        padding = int(min(height, width) < 4 * len(channels))  # or nothing would be left of them
        self.layers = nn.Sequential()
        for inputs, outputs in itertools.pairwise((stack * colours, *channels)):
            convolution = nn.Conv2d(inputs, outputs, 3, 1 if self.layers else 2, padding)
            nn.init.orthogonal_(convolution.weight, nn.init.calculate_gain("relu"))
            nn.init.zeros_(cast(Tensor, convolution.bias))
            self.layers.extend([convolution, nn.ReLU(inplace=True)])
        self.image_size = self.layers(torch.zeros(1, stack * colours, height, width)).numel()
        self.vector_size = math.prod(observation_space["vector"].shape)
        size = observation_space["vector"].shape[-1]
        self.register_buffer("scales", torch.ones(size) if scale and size else None)

    def see(self, vectors: Tensor) -> None:
        if self.scales is not None:
            self.scales.clamp_(min=vectors.abs().amax((0, 1)))

    def forward(self, pixels: Tensor, vectors: Tensor) -> Tensor:
        # In memory the channels stay last, which makes convolutions faster.
        images = (pixels.permute(0, 3, 1, 2) / 255).sub_(0.5)
        maps = self.layers(images).permute(0, 2, 3, 1)
        if self.scales is not None:
            vectors = vectors / self.scales
        return torch.cat([maps.flatten(1), vectors.flatten(1)], 1)


class Trunk(nn.Module):
    """A few bounded features in place of the convolutions' many, which would drown the vector."""

    def __init__(self, encoder: Encoder, image_features: int) -> None:
        super().__init__()
        self.sizes = [encoder.image_size, encoder.vector_size]
        self.features = image_features + encoder.vector_size
        self.linear = nn.Linear(encoder.image_size, image_features)
        self.norm = nn.LayerNorm(image_features)

    def forward(self, observations: Tensor) -> Tensor:
        maps, vectors = observations.split(self.sizes, 1)
        return torch.cat([self.norm(self.linear(maps)).tanh(), vectors], 1)


class TwinLinear(nn.Module):
    """For speed, two independent linear layers in one product."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        """From (2, batch, inputs) to (2, batch, outputs)."""
        return torch.baddbmm(self.bias, features, self.weight)


def mlp(*sizes: int, linear: Callable[[int, int], nn.Module] = nn.Linear) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])  # no ReLU on the output


class Actor(nn.Module):
    """It holds the encoder, so that a model file does. `forward` takes what that has encoded."""

    def __init__(self, args: Args, encoder: Encoder, action_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.trunk = Trunk(encoder, args.image_features)
        self.layers = mlp(self.trunk.features, *args.hidden_sizes, 2 * action_size)

    def encode(self, observations: dict[str, Tensor]) -> Tensor:
        return self.encoder(to_pixels(observations["frames"]), observations["vector"])

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation of a Gaussian, before tanh."""
        mean, log_std = self.layers(self.trunk(observations)).chunk(2, dim=1)
        # Stable-Baselines3's bounds. CleanRL squashes it into [-5, 2].
        return mean, log_std.clamp(-20, 2)


class Critics(nn.Module):
    def __init__(self, args: Args, encoder: Encoder, action_size: int) -> None:
        super().__init__()
        self.trunk = Trunk(encoder, args.image_features)
        self.twins = mlp(self.trunk.features + action_size, *args.hidden_sizes, 1, linear=TwinLinear)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([self.trunk(observations), actions], 1)
        return self.twins(inputs.expand(2, -1, -1)).squeeze(2)  # (2, batch)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std * noise) and its log-probability."""
    unsquashed = mean + log_std.exp() * noise
    gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - nn.functional.softplus(-2 * unsquashed))
    return unsquashed.tanh(), (gaussian - log_slope).sum(1)


def critic_loss(agent: "Agent", batch: Batch[Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each critic's squared error, and its mean Q(s, a).

    The target is r + gamma * (min Q_target(s', a') - alpha * log pi(a'|s')).
    """
    with torch.no_grad():
        mean, log_std = agent.policy(batch.next_observations)
        next_actions, next_log_probs = squashed_gaussian(mean, log_std, noise)
        next_q_values = agent.targets(batch.next_observations, next_actions)
        next_values = next_q_values.amin(0) - agent.alpha() * next_log_probs
        targets = batch.rewards + agent.args.gamma * ~batch.terminated * next_values
    q_values = agent.critics(batch.observations, batch.actions)
    return ((q_values - targets) ** 2).mean(1), q_values.detach().mean(1)


def actor_loss(agent: "Agent", observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """alpha * log pi(a|s) - min Q(s, a), and the log-probabilities."""
    mean, log_std = agent.policy(observations)
    actions, log_probs = squashed_gaussian(mean, log_std, noise)
    q_values = agent.critics(observations, actions)
    return (agent.alpha() * log_probs - q_values.amin(0)).mean(), log_probs.detach()


def alpha_loss(log_alpha: Tensor, log_probs: Tensor, target_entropy: float) -> Tensor:
    """Raises alpha while the entropy, -log pi, is below its target."""
    return -log_alpha * (log_probs.mean() + target_entropy)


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
    def __init__(
        self,
        args: Args,
        observation_space: Dict,
        action_space: Box,
        compile_loss: Callable = lambda loss: loss,
    ) -> None:
        self.args = args
        self.action_size = math.prod(action_space.shape)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        encoder = Encoder(observation_space, args.channels, args.scale_vector)
        encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.policy = Actor(args, encoder, self.action_size).to(self.device)
        self.critics = Critics(args, encoder, self.action_size).to(self.device)
        self.targets = deepcopy(self.critics).requires_grad_(False).eval()
        self.temperature = nn.ParameterDict({"log_alpha": torch.zeros(())}).to(self.device)
        adam = partial(torch.optim.Adam, fused=True)
        actor_weights = [*self.policy.trunk.parameters(), *self.policy.layers.parameters()]
        self.actor_optimizer = adam(actor_weights, args.policy_lr)
        self.critic_optimizer = adam([*encoder.parameters(), *self.critics.parameters()], args.q_lr)
        self.alpha_optimizer = adam(self.temperature.parameters(), args.q_lr)
        self.critic_loss = compile_loss(critic_loss)
        self.actor_loss = compile_loss(actor_loss)
        self.alpha_loss = compile_loss(alpha_loss)

    def to_device(self, array: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def alpha(self) -> Tensor:
        if self.args.autotune:
            return self.temperature["log_alpha"].detach().exp()
        return torch.full((), self.args.alpha, device=self.device)

    def noise(self, rows: int) -> Tensor:
        """Drawn outside the losses, since a compiler may reorder the draws within one."""
        return torch.randn(rows, self.action_size, device=self.device)

    def play(self, observations: dict[str, Tensor]) -> Tensor:
        mean, _ = self.policy(self.policy.encode(observations))
        return mean.tanh()

    @torch.no_grad()
    def act(self, observations: Views) -> np.ndarray:
        tensors = {key: self.to_device(array) for key, array in observations.items()}
        mean, log_std = self.policy(self.policy.encode(tensors))
        unsquashed = mean + log_std.exp() * self.noise(len(mean))
        return unsquashed.tanh().cpu().numpy()

    def encode_shifted(self, frames: Tensor, vectors: Tensor) -> Tensor:
        return self.policy.encoder(shifted(to_pixels(frames), self.args.random_shift), vectors)

    def update(self, sample: Sample, actor_steps: int, sync: bool) -> dict[str, Tensor]:
        frames, vectors, actions, rewards, terminated = map(self.to_device, sample)
        self.policy.encoder.see(vectors)
        observations = self.encode_shifted(frames[:, :-1], vectors[:, :-1])
        with torch.no_grad():  # the targets have no encoder of their own
            next_observations = self.encode_shifted(frames[:, 1:], vectors[:, 1:])
        batch = Batch(observations, actions, rewards, next_observations, terminated)
        metrics = self.update_critics(batch)
        for _ in range(actor_steps):
            metrics |= self.update_actor(observations.detach())
        if sync:
            self.sync_target()
        return metrics  # left on the device: reading them would make the host wait

    def update_critics(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        losses, q_values = self.critic_loss(self, batch, self.noise(len(batch.rewards)))
        descend(self.critic_optimizer, losses.sum())
        losses = losses.detach()
        return {
            "qf_loss": losses.mean(),
            "qf1_loss": losses[0],
            "qf2_loss": losses[1],
            "qf1_values": q_values[0],
            "qf2_values": q_values[1],
        }

    def update_actor(self, observations: Tensor) -> dict[str, Tensor]:
        """One step for the actor and one for the temperature."""
        loss, log_probs = self.actor_loss(self, observations, self.noise(len(observations)))
        descend(self.actor_optimizer, loss)
        metrics = {"actor_loss": loss.detach(), "alpha": self.alpha()}
        if self.args.autotune:
            target_entropy = -self.action_size
            loss = self.alpha_loss(self.temperature["log_alpha"], log_probs, target_entropy)
            descend(self.alpha_optimizer, loss)
            metrics["alpha_loss"] = loss.detach()
        return metrics

    def sync_target(self) -> None:
        blend(self.targets, self.critics, self.args.tau)


def explore(args: Args, agent: Agent, observations: Views, run: "Run") -> np.ndarray:
    """Uniform actions until learning starts, and then samples from the policy."""
    shape = (args.num_envs, agent.action_size)
    if run.global_step < args.learning_starts:
        return run.rng.uniform(-1, 1, shape).astype(np.float32)
    return agent.act(observations)


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    action_space = cast(Box, envs.single_action_space)
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    buffer.begin_episodes(np.arange(args.num_envs), observations)
    while run.continues():
        actions = explore(args, agent, observations, run)
        env_actions = to_env_actions(actions, action_space)
        shown, rewards, terminated, truncated, info = envs.step(env_actions)
        ended = terminated | truncated
        next_observations = deepcopy(shown) if ended.any() else shown
        for index in ended.nonzero()[0]:  # these already show their next episode
            for key, stacks in next_observations.items():
                stacks[index] = info["final_obs"][index][key]
        steps = run.advance(rewards, ended, observations["vector"], next_observations["vector"])
        buffer.add(np.flatnonzero(~run.idle), actions, rewards, next_observations, terminated)
        starting = np.flatnonzero(ended | run.idle)
        if starting.size:
            buffer.begin_episodes(starting, shown)
        observations = shown

        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step <= args.learning_starts or step % args.train_frequency != 0:
                continue
            for _ in range(args.gradient_steps):
                run.updates += 1
                delayed = run.updates % args.policy_frequency == 0
                actor_steps = args.policy_frequency if delayed else 0
                sync = run.updates % args.target_network_frequency == 0
                sample = buffer.sample(args.batch_size, run.rng)
                run.losses |= agent.update(sample, actor_steps, sync)
                run.target_updates += sync


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "sac_pixels",
        "observations": "images",
        "images": {"stack": with_frame_stacks, "takes_parts": True},
        "actions": "continuous",
        "networks": {"policy": None, "critics": "targets", "temperature": None},
        "outputs": lambda agent, observations: agent.policy(agent.policy.encode(observations)),
        "ranges": {
            "channels": (1, 4096),
            "image_features": (2, 16_384),
            "random_shift": (0, 0.5),
            "policy_lr": (0, math.inf),
            "q_lr": (0, math.inf),
            "policy_frequency": (1, 1024),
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
