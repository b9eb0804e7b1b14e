# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium>=1.4", "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""DQN (Mnih et al., 2015, https://doi.org/10.1038/nature14236) for flat observations and discrete actions.

Unlike the paper: a small MLP, Adam, a squared loss by default, and several environments that share one buffer.
"""

import json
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
from gymnasium.spaces import Box, Discrete
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2
from torch import Tensor, nn

SCRIPT = "dqn"  # marks the files that this script writes, even if you rename it


@dataclass
class Args:
    """Train DQN. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    action_masks: bool = False  # play and bootstrap from legal actions only, as info["action_mask"] has them
    num_envs: int = 1  # environments that step together
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 500_000  # steps to train for

    hidden_sizes: tuple[int, ...] = (120, 84)  # units in each hidden layer
    learning_rate: float = 2.5e-4  # Adam's step size
    loss: Literal["mse", "huber"] = "mse"  # the penalty on the TD error
    max_grad_norm: float | None = None  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 10_000  # transitions kept, over all environments
    batch_size: int = 128  # transitions in an update
    learning_starts: int = 10_000  # steps of random actions before the first update
    train_frequency: int = 10  # steps between rounds of updates
    gradient_steps: int = 1  # updates in a round
    target_network_frequency: int = 500  # steps between target syncs
    tau: float = 1.0  # how far a sync moves the target; 1 copies the network
    start_e: float = 1.0  # epsilon at step 0
    end_e: float = 0.05  # epsilon after its decay
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon decays

    exp_name: str = Path(globals().get("__file__", SCRIPT)).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases
    cuda: bool = True  # use a GPU if there is one


def make_env(args: Args) -> gym.Env:
    return gym.make(args.env_id, **json.loads(args.env_kwargs))


class Masked(gym.Wrapper):
    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return np.append(observation, info["action_mask"]), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return np.append(observation, info["action_mask"]), *outcome, info


def make_envs(args: Args, vectorize: Any = gym.vector.SyncVectorEnv) -> gym.vector.VectorEnv:
    """Environments that show float32 vectors. Each resets in the step that ends its episode, so no step is idle."""

    def make_flat_env() -> gym.Env:
        env: Any = gym.wrappers.FlattenObservation(make_env(args))
        size = env.observation_space.shape[0]
        if args.action_masks:  # each observation ends in its mask, so that the buffer keeps both
            env, size = Masked(env), size + env.action_space.n
        return gym.wrappers.TransformObservation(env, np.float32, Box(-np.inf, np.inf, (size,)))

    return vectorize([make_flat_env] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class Batch(NamedTuple):
    observations: Any  # (batch, features)
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of transitions with one column for each environment."""

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.rows, self.added = args.buffer_size // args.num_envs, 0
        shape = (self.rows, args.num_envs)
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
        self.actions = np.zeros(shape, np.int64)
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


def make_network(args: Args, observation_space: gym.Space, action_space: Discrete) -> nn.Module:
    network, inputs = nn.Sequential(), gym.spaces.flatdim(observation_space)
    for outputs in args.hidden_sizes:
        network.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
        inputs = outputs
    if args.action_masks:  # an illegal action gets a value that no maximum picks, in acting and in the target
        network.register_forward_hook(lambda _, inputs, q: q.where(inputs[0][:, -q.shape[1] :] > 0, -1e30))
    return network.append(nn.Linear(inputs, int(action_space.n)))


def td_target(next_q_values: Tensor, rewards: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """r + gamma * max_a Q_target(s', a), or r alone where the episode terminated."""
    return rewards + gamma * ~terminated * next_q_values.amax(1)


def td_loss(args: Args, network: nn.Module, target_network: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        next_q_values = target_network(batch.next_observations)
        targets = td_target(next_q_values, batch.rewards, batch.terminated, args.gamma)
    q_values = network(batch.observations).gather(1, batch.actions[:, None]).squeeze(1)
    penalty = nn.functional.huber_loss if args.loss == "huber" else nn.functional.mse_loss
    return penalty(q_values, targets), q_values.detach().mean()


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.args, self.num_actions = args, int(action_space.n)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.policy = make_network(args, observation_space, action_space).to(self.device)  # the Q-network
        self.target = deepcopy(self.policy).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.learning_rate, fused=True)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.policy(torch.from_numpy(observations).to(self.device, non_blocking=True)).argmax(1).cpu().numpy()

    def update(self, batch: Batch) -> dict[str, Tensor]:
        batch = Batch(*(torch.from_numpy(array).to(self.device, non_blocking=True) for array in batch))
        loss, q_values = td_loss(self.args, self.policy, self.target, batch)
        self.optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        return {"td_loss": loss.detach(), "q_values": q_values}  # left on the device: reading makes the host wait

    def sync_target(self) -> None:
        for target, online in zip(self.target.parameters(), self.policy.parameters(), strict=True):
            target.lerp_(online.detach(), self.args.tau)


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 until learning starts, then a line from --start-e at step 0 down to --end-e."""
    if step < args.learning_starts:
        return 1.0
    duration = args.exploration_fraction * horizon
    return args.start_e + (args.end_e - args.start_e) * step / duration if step < duration else args.end_e


def train(args: Args, envs: Any, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
    while run.continues():
        actions = run.rng.integers(agent.num_actions, size=args.num_envs)
        if args.action_masks:
            actions = np.array([run.rng.choice(mask.nonzero()[0]) for mask in observations[:, -agent.num_actions :]])
        greedy = run.rng.random(args.num_envs) >= epsilon_at(args, run.global_step, run.horizon)
        if greedy.any():
            actions = np.where(greedy, agent.act(observations), actions)
        shown, rewards, terminated, truncated, info = envs.step(actions + envs.single_action_space.start)
        ended, next_observations = terminated | truncated, shown.copy()
        for index in ended.nonzero()[0]:  # these already show their next episode
            next_observations[index] = info["final_obs"][index]
        steps = run.advance(rewards, ended, observations, next_observations)
        buffer.add(Batch(observations, actions, rewards, next_observations, terminated))
        observations = shown

        for step in steps:  # one number for each transition just made, so the schedule ignores --num-envs
            if step > args.learning_starts and step % args.train_frequency == 0:
                for _ in range(args.gradient_steps):
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng))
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
