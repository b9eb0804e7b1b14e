# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "ale-py>=0.12.1", "gymnasium>=1.4", "pillow>=10",
#                 "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""PQN (Gallici et al., 2024, https://arxiv.org/abs/2407.04811) for Atari and other image observations.

Q-learning on fresh rollouts: LayerNorm keeps it stable without a replay buffer or a target network.
"""

import json
import os
import random
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from ale_py import Action, AtariVectorEnv
from gymnasium.spaces import Box, Discrete
from PIL import Image
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2
from torch import Tensor, nn

SCRIPT = "pqn_atari"  # marks the files that this script writes, even if you rename it
EVAL_EPSILON = 0.01  # the full edition evaluates Atari with this share of random actions, lest a game wait for ever


@dataclass
class Args:
    """Train PQN. A rollout has --num-steps times --num-envs transitions, so --num-envs sets the size of a batch."""

    env_id: str = "Breakout-v5"  # an Atari game, or any Gymnasium id with images; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 8  # environments that step together; more make larger and rarer updates
    screen_size: tuple[int, int] = (84, 84)  # height and width
    frame_stack: int = 4  # frames in an observation
    grayscale: bool = True  # drop the colours
    auto_fire: bool = True  # on Atari, press FIRE for the agent at the start of each life
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 10_000_000  # steps to train for

    learning_rate: float = 2.5e-4  # RAdam's first step size
    anneal_lr: bool = True  # lower it to 0 over --total-timesteps
    max_grad_norm: float | None = 10.0  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    q_lambda: float = 0.65  # how much a return leans on the next return, and not on the next value
    num_steps: int = 128  # steps of each environment in a rollout
    update_epochs: int = 4  # passes over a rollout
    num_minibatches: int = 4  # updates in a pass
    start_e: float = 1.0  # epsilon at step 0
    end_e: float = 0.01  # epsilon after its decay
    exploration_fraction: float = 0.1  # the share of --total-timesteps over which epsilon decays

    exp_name: str = Path(globals().get("__file__", SCRIPT)).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    cuda: bool = True  # use a GPU if there is one
    bfloat16: bool = False  # run the networks in bfloat16 during updates; faster only if the processor has it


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


class Rollout:
    """The latest --num-steps transitions of each environment. They are learnt from once, and then overwritten."""

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        shape, self.added = (args.num_steps, args.num_envs), 0
        if args.num_minibatches > (size := args.num_steps * args.num_envs):
            raise ValueError(f"--num-minibatches must be at most --num-steps times --num-envs, which is {size}")
        self.observations = np.zeros(shape + observation_space.shape, np.uint8)
        self.actions = np.zeros(shape, np.int64)
        self.rewards, self.next_values = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.terminated, self.ended = np.zeros(shape, bool), np.zeros(shape, bool)

    def add(self, *transitions: np.ndarray) -> None:
        columns: Any = self.observations, self.actions, self.rewards, self.next_values, self.terminated, self.ended
        for column, values in zip(columns, transitions, strict=True):
            column[self.added % len(column)] = values
        self.added += 1


def q_lambda_returns(rollout: Rollout, gamma: float, q_lambda: float) -> np.ndarray:
    """G = r + gamma * ((1 - lambda) * max_a Q(s', a) + lambda * G'), or r alone where the episode terminated.

    After a truncation, and at the rollout's end, there is no G', and the value of s' stands in for it.
    """
    returns, following = np.zeros_like(rollout.rewards), rollout.next_values[-1]
    for row in reversed(range(len(returns))):
        values = rollout.next_values[row]
        mixed = np.where(rollout.ended[row], values, (1 - q_lambda) * values + q_lambda * following)
        returns[row] = following = rollout.rewards[row] + gamma * np.where(rollout.terminated[row], 0, mixed)
    return returns


class Batch(NamedTuple):
    observations: Any
    actions: Any
    returns: Any


def to_images(observations: Tensor) -> Tensor:
    """uint8 stacks as (batch, channels, height, width) in [0, 1], laid out channels-last for faster convolutions."""
    return torch.stack(observations.unbind(1), -1).flatten(3).permute(0, 3, 1, 2).float().div_(255)


class NormThenReLU(nn.LayerNorm):
    """Normalises over a whole feature map. For speed it works with channels last, as the maps lie in memory."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.permute(0, 2, 3, 1)).relu_().permute(0, 3, 1, 2)


class QNetwork(nn.Module):
    def __init__(self, observation_shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__()
        self.encoder, images = nn.Sequential(), to_images(torch.zeros(1, *observation_shape))
        convolutions, hidden = [(images.shape[1], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)], 512
        if min(images.shape[2:]) < 36:  # too small for those: MinAtar's network (Young and Tian, 2019)
            convolutions, hidden = [(images.shape[1], 16, 3, 1)], 128
        for inputs, outputs, size, stride in convolutions:
            height, width = self.encoder.append(nn.Conv2d(inputs, outputs, size, stride))(images).shape[2:]
            self.encoder.append(NormThenReLU([height, width, outputs]))
        features = self.encoder(images).numel()
        self.head = nn.Sequential(nn.Linear(features, hidden), nn.LayerNorm(hidden), nn.ReLU(inplace=True))
        self.head.append(nn.Linear(hidden, num_actions))

    def forward(self, observations: Tensor) -> Tensor:
        features = self.head[:-1](self.encoder(to_images(observations)).permute(0, 2, 3, 1).flatten(1))
        with torch.autocast(features.device.type, enabled=False):  # bfloat16 is too coarse for the values themselves
            return self.head[-1](features.float())


def initialized(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
    return network


def make_network(args: Args, observation_space: Box, action_space: Discrete) -> nn.Module:
    network = initialized(QNetwork(observation_space.shape, int(action_space.n)))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def td_loss(network: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    q_values = network(batch.observations).gather(1, batch.actions[:, None]).squeeze(1)
    return nn.functional.mse_loss(q_values, batch.returns), q_values.detach().mean()


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.args, self.num_actions = args, int(action_space.n)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_network(args, observation_space, action_space).to(self.device)  # the Q-network
        self.optimizer = torch.optim.RAdam(self.policy.parameters(), args.learning_rate, foreach=True)

    @torch.no_grad()
    def q_values(self, observations: np.ndarray) -> np.ndarray:
        return self.policy(torch.from_numpy(observations).to(self.device, non_blocking=True)).cpu().numpy()

    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.q_values(observations).argmax(1)

    def update(self, batch: Batch, learning_rate: float) -> dict[str, Tensor]:
        batch = Batch(*(torch.from_numpy(array).to(self.device, non_blocking=True) for array in batch))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.bfloat16):
            loss, q_values = td_loss(self.policy, batch)
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.args.max_grad_norm, foreach=True)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        return {"td_loss": loss.detach(), "q_values": q_values}  # left on the device: reading makes the host wait


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    duration = args.exploration_fraction * horizon
    return args.start_e + (args.end_e - args.start_e) * step / duration if step < duration else args.end_e


def learn(args: Args, agent: Agent, rollout: Rollout, run: "Run") -> None:
    returns = q_lambda_returns(rollout, args.gamma, args.q_lambda)
    progress = (run.global_step - returns.size) / args.total_timesteps  # as the rollout began
    for _ in range(args.update_epochs):
        for indices in np.array_split(run.rng.permutation(returns.size), args.num_minibatches):
            slots = np.unravel_index(indices, returns.shape)
            batch = Batch(rollout.observations[slots], rollout.actions[slots], returns[slots])
            run.losses |= agent.update(batch, args.learning_rate * (1 - args.anneal_lr * progress))
            run.updates += 1


def train(args: Args, envs: Any, agent: Agent, rollout: Rollout, run: "Run") -> None:
    observations, info = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
    rollout.ended[rollout.added % args.num_steps - 1] = True  # after a resume, the episodes in flight are over
    q_values, lives = agent.q_values(observations), info.get("lives")
    while run.continues():
        actions = run.rng.integers(agent.num_actions, size=args.num_envs)
        greedy = run.rng.random(args.num_envs) >= epsilon_at(args, run.global_step, run.horizon)
        actions = np.where(greedy, q_values.argmax(1), actions)
        shown, rewards, terminated, truncated, info = envs.step(actions + envs.single_action_space.start)
        ended = terminated | truncated
        run.advance(rewards, ended)
        if isinstance(envs.unwrapped, AtariVectorEnv):  # learning sees clipped rewards, and a lost life as an end
            life_lost = (info["lives"] < lives) & ~truncated  # after a truncation, these are a new game's lives
            rewards, terminated, lives = np.sign(rewards), terminated | life_lost, info["lives"]
        q_values = agent.q_values(shown)
        next_values = q_values.max(1)
        for index in truncated.nonzero()[0]:  # these already show their next episode
            next_values[index] = agent.q_values(info["final_obs"][index][None]).max()
        rollout.add(observations, actions, rewards, next_values, terminated, ended)
        observations = shown

        if rollout.added % args.num_steps == 0:
            learn(args, agent, rollout, run)
            q_values = agent.q_values(observations)


# ======== The algorithm ends here. Below: logs and `main`, which the full edition replaces with its runtime. ========
class Run:
    """Counts steps, and logs to a folder that TensorBoard, sweeps and reports read."""

    def __init__(self, args: Args) -> None:
        self.args, self.horizon, self.rng = args, args.total_timesteps, np.random.default_rng(args.seed)
        self.global_step = self.updates = 0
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
    np.empty(30_000_000, np.uint8)  # for speed: once glibc has freed a large block, it keeps smaller ones for reuse
    envs = make_envs(args)
    spaces: Any = envs.single_observation_space, envs.single_action_space
    agent, rollout, run = Agent(args, *spaces), Rollout(args, *spaces), Run(args)
    train(args, envs, agent, rollout, run)
    envs.close()
    run.events.close()
    return run.folder


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(tyro.cli(Args))
