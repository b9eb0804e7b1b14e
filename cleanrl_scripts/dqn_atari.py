# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.7", "ale-py>=0.12.1", "gymnasium>=1.4", "numpy>=2", "pillow>=10",
#     "safetensors>=0.8", "tensorboard>=2.21", "tyro>=1", "wandb>=0.28",
#     # for the runtime
#     "cloudpickle>=3", "filelock>=3.13", "google-crc32c>=1.6", "imageio[ffmpeg]>=2.34", "lz4>=4.3",
#     "psutil>=5.9", "pydantic>=2.11", "tqdm>=4.66",
# ]
# ///
"""DQN for Atari and other image observations.

Mnih et al., 2015, https://doi.org/10.1038/nature14236. Unlike the paper: Adam, a squared loss by
default, a lower final epsilon, a more frequent target sync, and several environments that share one
buffer.

The algorithm is `QNetwork`, `td_loss`, `Agent` and `train`. The flags, the environments and the
replay buffer come before them.
"""

import hashlib
import json
import linecache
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
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from ale_py import Action, AtariVectorEnv
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from PIL import Image
from safetensors.numpy import save_file
from tensorboard.summary import Writer
from torch import Tensor, nn

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "dqn_atari.py"))  # a notebook has no file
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
    """Train DQN. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "Breakout-v5"  # an Atari game, or any Gymnasium id or module:Id with images
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments
    screen_size: tuple[int, int] = (84, 84)  # height and width to which images are resized
    frame_stack: int = 4  # number of frames stacked in an observation
    grayscale: bool = True  # convert images to grayscale
    auto_fire: bool = True  # on Atari, press FIRE for the agent at the start of each life
    terminal_on_life_loss: bool = True  # on Atari, treat a lost life as terminal in the TD target

    # Learning
    total_timesteps: int = 10_000_000  # steps to train for
    learning_rate: float = 1e-4  # Adam's learning rate
    loss: Literal["mse", "huber"] = "mse"  # the loss function for the TD error
    max_grad_norm: float | None = None  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 1_000_000  # replay buffer size in frames, in total over all environments
    batch_size: int = 32  # transitions sampled for each gradient step
    learning_starts: int = 80_000  # steps of random actions before the first update
    train_frequency: int = 4  # train once every this many environment steps
    gradient_steps: int = 1  # gradient steps to take every --train-frequency steps
    target_network_frequency: int = 1_000  # steps between target network updates
    tau: float = 1.0  # soft update coefficient of the target network; 1 is a hard update
    start_e: float = 1.0  # epsilon at step 0
    end_e: float = 0.01  # epsilon after its decay
    exploration_fraction: float = 0.1  # the share of --total-timesteps over which epsilon decays

    # Run
    seed: int = 1  # seeds the weights, the exploration and the environments
    exp_name: str = FILE.stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels to select runs by in reports; WANDB_TAGS adds more
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one
    bfloat16: bool = False  # train in bfloat16; faster only on hardware that supports it


def atari_game(env_id: str) -> str | None:
    """The ROM behind Breakout-v5, BreakoutNoFrameskip-v4 or ALE/Breakout-v5. None for other ids."""
    match = re.fullmatch(r"(?:ale_py:)?(?:ALE/)?(\w+)(?:-v5|NoFrameskip-v4)", env_id)
    if match is None:
        return None
    spec = gym.registry.get(f"ALE/{match[1]}-v5")
    return spec.kwargs["game"] if spec else None


class AutoFire(AtariVectorEnv):
    """Plays FIRE in place of each life's first action. Breakout would wait for it for ever."""

    waiting = np.array(True)  # for each environment, whether a life has just begun

    def reset(self, *, seed: int | np.ndarray | None = None, options: dict | None = None) -> tuple:
        observations, info = super().reset(seed=seed, options=options)
        self.lives = info["lives"]
        self.waiting = self.waiting | (options or {}).get("reset_mask", True)
        self.fire = np.flatnonzero([action == Action.FIRE for action in self.ale.get_action_set()])
        return observations, info

    def send(self, actions: np.ndarray) -> None:
        if self.fire.size:  # some games have no FIRE
            actions = np.where(self.waiting, self.fire, actions)
        self.played = actions
        super().send(actions)

    def recv(self) -> tuple:
        observations, rewards, terminated, truncated, info = super().recv()
        self.waiting = terminated | truncated | (info["lives"] < self.lives)
        self.lives = info["lives"]
        return observations, rewards, terminated, truncated, info | {"played_action": self.played}

    def step(self, actions: np.ndarray) -> tuple:
        self.send(actions)
        return self.recv()


def make_atari_envs(args: Args, game: str) -> AtariVectorEnv:
    """ALE's defaults add 4 max-pooled frames a step, no-ops at reset and a 108,000-frame limit."""
    settings = {
        "repeat_action_probability": 0.25 if "ALE/" in args.env_id else 0.0,
        "use_fire_reset": not args.auto_fire,  # it fires before the no-ops, so all games open alike
    }
    emulator = AutoFire if args.auto_fire else AtariVectorEnv
    return emulator(
        game,
        args.num_envs,
        img_height=args.screen_size[0],
        img_width=args.screen_size[1],
        stack_num=args.frame_stack,
        grayscale=args.grayscale,
        autoreset_mode=AutoresetMode.SAME_STEP,
        batch_size=args.num_envs,
        reward_clipping=False,  # rewards are clipped only for learning, so logs show real scores
        **(settings | json.loads(args.env_kwargs)),
    )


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


def with_frame_stacks(args: Args, env: gym.Env) -> gym.Env:
    """Any environment of images, made to look like ALE's: resized frames in zero-padded stacks."""
    images = env.observation_space
    if not isinstance(images, Box) or images.dtype != np.uint8 or len(images.shape) not in (2, 3):
        raise ValueError(f"this script needs uint8 images (HW, HWC or CHW), not {images}")
    frames = Box(0, 255, to_frame(args, images.low).shape, np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda image: to_frame(args, image), frames)
    return gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")


def join_envs(
    args: Args,
    make_one: Callable[[Args], gym.Env] = make_plain_env,
    vectorize: Callable[..., VectorEnv] = SyncVectorEnv,
    make_atari: Callable[[Args, str], VectorEnv] = make_atari_envs,
) -> VectorEnv:
    """Environments that show stacks of frames. Each resets in the step that ends its episode."""
    game = atari_game(args.env_id)
    if game:
        envs = make_atari(args, game)
    else:
        makers = [lambda: with_frame_stacks(args, make_one(args))] * args.num_envs
        envs = vectorize(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    if not isinstance(envs.single_action_space, Discrete):
        raise ValueError(f"this script needs Discrete actions, not {envs.single_action_space}")
    return envs


class Step(NamedTuple):
    actions: np.ndarray  # as they were played
    observations: np.ndarray  # what to act on next
    next_observations: np.ndarray  # what the actions led to; the same, unless an episode ended
    scores: np.ndarray  # the environment's own rewards, for the logs
    rewards: np.ndarray  # for learning: clipped on Atari
    terminated: np.ndarray  # for learning: on Atari, by default, also a lost life
    ended: np.ndarray  # the episode is over, by termination or truncation


class Stepper:
    """Steps the environments in two halves, so that the emulator runs while the learner works."""

    def __init__(self, envs: VectorEnv, terminal_on_life_loss: bool = True) -> None:
        self.envs = envs
        self.terminal_on_life_loss = terminal_on_life_loss
        self.is_atari = isinstance(envs.unwrapped, AtariVectorEnv) or "atari" in envs.metadata
        self.first_action = cast(Discrete, envs.single_action_space).start
        self.lives = np.zeros(envs.num_envs)

    def send(self, actions: np.ndarray) -> None:
        self.actions = actions
        if isinstance(self.envs, AtariVectorEnv):
            self.envs.send(actions)

    def receive(self) -> Step:
        if isinstance(self.envs, AtariVectorEnv):
            outcome = self.envs.recv()
        else:  # any other, even a wrapper around Atari, has only `step`
            outcome = self.envs.step(self.actions + self.first_action)
        observations, scores, terminated, truncated, info = outcome
        ended = terminated | truncated
        next_observations = observations.copy() if ended.any() else observations
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]

        actions, rewards = self.actions, scores
        if self.is_atari:
            actions = info.get("played_action", actions)  # AutoFire may have replaced ours
            rewards = np.sign(scores)
        if self.is_atari and self.terminal_on_life_loss:
            # After a truncation, the lives are those of a new game.
            life_lost = (info["lives"] < self.lives) & ~truncated
            self.lives = info["lives"]
            terminated = terminated | life_lost
        return Step(actions, observations, next_observations, scores, rewards, terminated, ended)


Array = TypeVar("Array", np.ndarray, Tensor)


class Batch(NamedTuple, Generic[Array]):
    observations: Array  # (batch, stack, height, width), uint8
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Array  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of single frames for each environment. Stacks are rebuilt when they are sampled.

    A slot holds an observation's newest frame and the transition out of it. The next slot holds the
    frame that followed. An episode's last frame takes a slot with no transition, so the rings
    advance at different speeds.

        frames  a0  a1  a2  b0  b1     a2 is the last frame of episode a
        ages     0   1   2   0   1     the stack at b1 is (0, 0, b0, b1)
        usable  yes yes no  yes no     a2 and b1 have no transition out of them

    `make_frames` may give an array that is compressed, or one that lies on a GPU. Indexing that one
    gives only the frames' numbers, which `load_frames` turns into frames without leaving the GPU.
    """

    def __init__(
        self,
        args: Args,
        observation_space: Box,
        action_space: Discrete,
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
        self.frames = make_frames(shape + observation_space.shape[1:], np.uint8)
        self.load_frames = load_frames
        self.ages = np.zeros(shape, np.int32)  # steps since the episode began
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.usable = np.zeros(shape, bool)  # it holds a transition whose frames are all still here
        self.written = np.zeros(args.num_envs, np.int64)  # how many frames each ring has taken

    def begin_episodes(self, envs: np.ndarray, observations: np.ndarray) -> None:
        self.append_frames(envs, observations[envs, -1], ages=0)

    def add(self, step: Step, idle: np.ndarray | bool = False) -> None:
        """Store one transition of each environment, unless the simulator spent it on a reset."""
        envs = np.flatnonzero(~np.full(len(step.actions), idle))
        rows = (self.written[envs] - 1) % self.rows
        self.actions[rows, envs] = step.actions[envs]
        self.rewards[rows, envs] = step.rewards[envs]
        self.terminated[rows, envs] = step.terminated[envs]
        self.usable[rows, envs] = True
        self.append_frames(envs, step.next_observations[envs, -1], ages=self.ages[rows, envs] + 1)
        starting = np.flatnonzero(step.ended | idle)
        if starting.size:
            self.begin_episodes(starting, step.observations)

    def append_frames(self, envs: np.ndarray, frames: np.ndarray, ages: np.ndarray | int) -> None:
        rows = self.written[envs] % self.rows
        self.frames[rows, envs] = frames
        self.ages[rows, envs] = ages
        broken = (rows + self.stack - 1) % self.rows  # their stacks have just lost the oldest frame
        self.usable[broken, envs] = False
        self.written[envs] += 1

    def stack_frames(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The stacks that end in these slots."""
        steps_back = np.arange(self.stack)[::-1]
        stacks = self.frames[(rows[:, None] - steps_back) % self.rows, envs[:, None]]
        stacks[steps_back > self.ages[rows, envs, None]] = 0  # frames from before the episode
        return stacks

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch[np.ndarray]:
        """Uniformly among the usable slots, which are numbered row by row."""
        usable = self.usable[: self.written.max()].ravel()
        slots = rng.integers(len(usable), size=batch_size)
        while not usable[slots].all():
            missed = ~usable[slots]
            slots[missed] = rng.integers(len(usable), size=missed.sum())
        rows, envs = np.divmod(slots, len(self.written))
        observations, next_observations = self.load_frames(
            self.stack_frames(rows, envs),
            self.stack_frames((rows + 1) % self.rows, envs),
        )
        return Batch(
            observations,
            self.actions[rows, envs],
            self.rewards[rows, envs],
            next_observations,
            self.terminated[rows, envs],
        )


def to_images(observations: Tensor) -> Tensor:
    """uint8 stacks as (batch, channels, height, width) in [0, 1]."""
    # In memory the channels come last, which makes convolutions faster.
    channels_last = torch.stack(observations.unbind(1), -1).flatten(3)
    return channels_last.permute(0, 3, 1, 2).float().div_(255)


class WideLinear(nn.Linear):
    """For speed: with many inputs and a small batch, a CPU is faster with the weights first."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cuda:
            return super().forward(features)
        return torch.addmm(self.bias[:, None], self.weight, features.T).T


def choose_layers(height: int, width: int) -> tuple[list[tuple[int, int, int]], int]:
    """Each convolution's channels, kernel size and stride, and the units of the hidden layer."""
    if min(height, width) >= 36:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512  # Mnih et al.'s network
    if min(height, width) >= 3:
        return [(16, 3, 1)], 128  # MinAtar's, for small grids (Young and Tian, 2019)
    raise ValueError(f"--screen-size {(height, width)} is too small for the convolutions")


class QNetwork(nn.Module):
    def __init__(self, observation_shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__()
        images = to_images(torch.zeros(1, *observation_shape))
        _, inputs, height, width = images.shape
        convolutions, hidden = choose_layers(height, width)
        self.encoder = nn.Sequential()
        for channels, size, stride in convolutions:
            self.encoder.extend([nn.Conv2d(inputs, channels, size, stride), nn.ReLU(inplace=True)])
            inputs = channels
        self.encoder.append(nn.Flatten())
        features = self.encoder(images).shape[1]
        self.head = nn.Sequential(
            WideLinear(features, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, num_actions),
        )

    def forward(self, observations: Tensor) -> Tensor:
        features = self.head[:-1](self.encoder(to_images(observations)))
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 is too coarse for Q
            return self.head[-1](features.float())


def make_network(args: Args, observation_space: Box, action_space: Discrete) -> nn.Module:
    network = QNetwork(observation_space.shape, int(action_space.n))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def td_target(next_q_values: Tensor, rewards: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """r + gamma * max_a Q_target(s', a), or r alone where the episode terminated."""
    return rewards + gamma * ~terminated * next_q_values.amax(1)


def td_loss(
    args: Args,
    network: nn.Module,
    target_network: nn.Module,
    batch: Batch[Tensor],
) -> tuple[Tensor, Tensor]:
    """The penalty on Q(s, a)'s distance from its target, and the mean of Q(s, a)."""
    with torch.no_grad():
        next_q_values = target_network(batch.next_observations)
        targets = td_target(next_q_values, batch.rewards, batch.terminated, args.gamma)
    q_values = network(batch.observations).gather(1, batch.actions[:, None]).squeeze(1)
    penalty = nn.functional.huber_loss if args.loss == "huber" else nn.functional.mse_loss
    return penalty(q_values, targets), q_values.detach().mean()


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
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.learning_rate, fused=True)
        self.td_loss = compile_loss(td_loss)

    def to_device(self, array: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def play(self, observations: Tensor) -> Tensor:
        return self.policy(observations).argmax(1)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.play(self.to_device(observations)).cpu().numpy()

    def update(self, batch: Batch[np.ndarray]) -> dict[str, Tensor]:
        tensors = Batch(*map(self.to_device, batch))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.bfloat16):
            loss, q_values = self.td_loss(self.args, self.policy, self.target, tensors)
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        # Left on the device: reading them would make the host wait.
        return {"td_loss": loss.detach(), "q_values": q_values}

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


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Epsilon-greedy actions, with a separate draw for each environment."""
    actions = run.rng.integers(agent.num_actions, size=len(observations))
    epsilon = epsilon_at(args, run.global_step, run.horizon)
    run.charts["charts/epsilon"] = epsilon
    greedy = run.rng.random(len(observations)) >= epsilon
    if greedy.any():
        actions = np.where(greedy, agent.act(observations), actions)
    return actions


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    buffer.begin_episodes(np.arange(args.num_envs), observations)
    stepper = Stepper(envs, args.terminal_on_life_loss)
    stepper.send(explore(args, agent, observations, run))
    while run.continues():  # which also logs run.losses and run.charts, now and then
        outcome = stepper.receive()  # of the actions that were sent last
        steps = run.advance(outcome.scores, outcome.ended)  # counts steps and logs episodes
        # The next actions go out first, so that the emulator plays them while we store and learn.
        stepper.send(explore(args, agent, outcome.observations, run))
        buffer.add(outcome, run.idle)

        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step <= args.learning_starts:
                continue
            if step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng))
                    run.updates += 1
            if step % args.target_network_frequency == 0:
                agent.sync_target()
                run.target_updates += 1


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "dqn_atari",
        "observations": "images",
        "actions": "discrete",
        "networks": {"policy": "target"},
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
