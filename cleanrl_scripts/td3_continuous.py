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
"""TD3 for flat observations and Box actions.

Fujimoto et al., 2018, https://arxiv.org/abs/1802.09477. Unlike the paper: CleanRL's sizes and
learning rate, and several environments that share one buffer.

With --no-twin-critics --policy-noise 0 --policy-frequency 1 it is DDPG.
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
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from safetensors.numpy import save_file
from tensorboard.summary import Writer
from torch import Tensor, nn

# The runtime adds resume, evaluation and their flags. Without it, this file still trains.
FILE = Path(globals().get("__file__", "td3_continuous.py"))  # a notebook has no file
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
    """Train TD3. All step counts are totals over the parallel environments (--num-envs)."""

    # Environment
    env_id: str = "Hopper-v5"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # number of parallel environments

    # Learning
    total_timesteps: int = 1_000_000  # steps to train for
    hidden_sizes: tuple[int, ...] = (256, 256)  # units in each hidden layer of actor and critics
    learning_rate: float = 3e-4  # Adam's learning rate
    gamma: float = 0.99  # discount factor
    buffer_size: int = 1_000_000  # replay buffer size, in total over all environments
    batch_size: int = 256  # transitions sampled for each gradient step
    learning_starts: int = 25_000  # steps of random actions before the first update
    train_frequency: int = 1  # train once every this many environment steps
    gradient_steps: int = 1  # gradient steps to take every --train-frequency steps
    policy_frequency: int = 2  # critic updates for each update of the actor and the targets
    tau: float = 0.005  # soft update coefficient of the target networks; 1 is a hard update
    exploration_noise: float = 0.1  # std of the exploration noise, for actions scaled to [-1, 1]
    policy_noise: float = 0.2  # std of the target policy smoothing noise, on the [-1, 1] scale
    noise_clip: float = 0.5  # clip the target policy smoothing noise to this magnitude
    twin_critics: bool = True  # bootstrap from the lower of two critics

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


class StackedLinear(nn.Module):
    """For speed, each critic's linear layer in one product."""

    def __init__(self, inputs: int, outputs: int, critics: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(critics, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(critics, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        """From (critics, batch, inputs) to (critics, batch, outputs)."""
        if len(features) < len(self.weight):  # only the first critic is asked
            return torch.baddbmm(self.bias[:1], features, self.weight[:1])
        return torch.baddbmm(self.bias, features, self.weight)


def mlp(*sizes: int, linear: Callable[[int, int], nn.Module] = nn.Linear) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])  # no ReLU on the output


def make_actor(args: Args, observation_space: gym.Space, action_space: Box) -> nn.Module:
    features = gym.spaces.flatdim(observation_space)
    return mlp(features, *args.hidden_sizes, math.prod(action_space.shape)).append(nn.Tanh())


def count_critics(args: Args) -> int:
    return 2 if args.twin_critics else 1


def make_critics(args: Args, observation_space: gym.Space, action_space: Box) -> nn.Module:
    inputs = gym.spaces.flatdim(observation_space) + math.prod(action_space.shape)
    stacked = partial(StackedLinear, critics=count_critics(args))
    return mlp(inputs, *args.hidden_sizes, 1, linear=stacked)


def values_of(critics: nn.Module, count: int, observations: Tensor, actions: Tensor) -> Tensor:
    """Q(s, a) by the first `count` critics."""
    inputs = torch.cat([observations, actions], 1)
    return critics(inputs.expand(count, -1, -1)).squeeze(2)  # (count, batch)


def critic_loss(agent: "Agent", batch: Batch[Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each critic's squared error, and its mean Q(s, a).

    The target is r + gamma * min Q_target(s', pi_target(s') + clipped noise).
    """
    args = agent.args
    count = count_critics(args)
    with torch.no_grad():
        smoothing = (args.policy_noise * noise).clamp(-args.noise_clip, args.noise_clip)
        next_actions = (agent.target_policy(batch.next_observations) + smoothing).clamp(-1, 1)
        next_values = values_of(agent.target_critics, count, batch.next_observations, next_actions)
        targets = batch.rewards + args.gamma * ~batch.terminated * next_values.amin(0)
    q_values = values_of(agent.critics, count, batch.observations, batch.actions)
    return ((q_values - targets) ** 2).mean(1), q_values.detach().mean(1)


def actor_loss(agent: "Agent", observations: Tensor) -> Tensor:
    """-Q(s, pi(s)), by the first critic."""
    return -values_of(agent.critics, 1, observations, agent.policy(observations)).mean()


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
        observation_space: Box,
        action_space: Box,
        compile_loss: Callable = lambda loss: loss,
    ) -> None:
        self.args = args
        self.action_size = math.prod(action_space.shape)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_actor(args, observation_space, action_space).to(self.device)
        self.critics = make_critics(args, observation_space, action_space).to(self.device)
        self.target_policy = deepcopy(self.policy).requires_grad_(False).eval()
        self.target_critics = deepcopy(self.critics).requires_grad_(False).eval()
        adam = partial(torch.optim.Adam, fused=True)
        self.actor_optimizer = adam(self.policy.parameters(), args.learning_rate)
        self.critic_optimizer = adam(self.critics.parameters(), args.learning_rate)
        self.critic_loss = compile_loss(critic_loss)
        self.actor_loss = compile_loss(actor_loss)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def noise(self, rows: int) -> Tensor:
        """Drawn outside the losses, since a compiler may reorder the draws within one."""
        return torch.randn(rows, self.action_size, device=self.device)

    def play(self, observations: Tensor) -> Tensor:
        return self.policy(observations)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.play(self.to_device(observations)).cpu().numpy()

    def update(self, batch: Batch[np.ndarray], delayed: bool) -> dict[str, Tensor]:
        """One step for the critics and, if `delayed`, one for the actor and the targets."""
        tensors = Batch(*map(self.to_device, batch))
        metrics = self.update_critics(tensors)
        if delayed:
            metrics |= self.update_actor(tensors.observations)
            self.sync_target()
        return metrics  # left on the device: reading them would make the host wait

    def update_critics(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        losses, q_values = self.critic_loss(self, batch, self.noise(len(batch.rewards)))
        descend(self.critic_optimizer, losses.sum())
        losses = losses.detach()
        metrics = {"qf_loss": losses.mean()}
        for index in range(len(losses)):
            metrics[f"qf{index + 1}_loss"] = losses[index]
            metrics[f"qf{index + 1}_values"] = q_values[index]
        return metrics

    def update_actor(self, observations: Tensor) -> dict[str, Tensor]:
        loss = self.actor_loss(self, observations)
        descend(self.actor_optimizer, loss)
        return {"actor_loss": loss.detach()}

    def sync_target(self) -> None:
        blend(self.target_policy, self.policy, self.args.tau)
        blend(self.target_critics, self.critics, self.args.tau)


def explore(args: Args, agent: Agent, observations: np.ndarray, run: "Run") -> np.ndarray:
    """Uniform actions until learning starts, and then the policy's with Gaussian noise."""
    shape = (len(observations), agent.action_size)
    if run.global_step < args.learning_starts:
        return run.rng.uniform(-1, 1, shape).astype(np.float32)
    noise = run.rng.normal(0, args.exploration_noise, shape)
    return (agent.act(observations) + noise).clip(-1, 1).astype(np.float32)


def train(args: Args, envs: VectorEnv, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    action_space = cast(Box, envs.single_action_space)
    # Environment i adds i to this seed. With --seed itself, runs would share environments.
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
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
        observations = shown

        for step in steps:  # one for each transition just made, so the schedule ignores --num-envs
            if step <= args.learning_starts or step % args.train_frequency != 0:
                continue
            for _ in range(args.gradient_steps):
                run.updates += 1
                delayed = run.updates % args.policy_frequency == 0
                run.losses |= agent.update(buffer.sample(args.batch_size, run.rng), delayed)
                run.target_updates += delayed


# ======== The algorithm ends here. Below, it is handed to the runtime or run alone. ========
def declare() -> "Declaration":
    """What is particular to this script. runtime/declaration.py has every key and its default."""
    return {
        "version": 2,
        "name": "td3_continuous",
        "actions": "continuous",
        "networks": {"policy": "target_policy", "critics": "target_critics"},
        "ranges": {
            "policy_frequency": (1, 1024),
            "exploration_noise": (0, math.inf),
            "policy_noise": (0, math.inf),
            "noise_clip": (0, math.inf),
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
