# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium>=1.4", "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""PQN (Gallici et al., 2024, https://arxiv.org/abs/2407.04811) for flat observations and discrete actions.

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
from gymnasium.spaces import Box, Discrete
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2
from torch import Tensor, nn

SCRIPT = "pqn"  # marks the files that this script writes, even if you rename it


@dataclass
class Args:
    """Train PQN. A rollout has --num-steps times --num-envs transitions, so --num-envs sets the size of a batch."""

    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    action_masks: bool = False  # play and bootstrap from legal actions only, as info["action_mask"] has them
    num_envs: int = 4  # environments that step together; more make larger and rarer updates
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 500_000  # steps to train for

    hidden_sizes: tuple[int, ...] = (120, 84)  # units in each hidden layer
    learning_rate: float = 2.5e-4  # RAdam's first step size
    anneal_lr: bool = True  # lower it to 0 over --total-timesteps
    max_grad_norm: float | None = 10.0  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    q_lambda: float = 0.65  # how much a return leans on the next return, and not on the next value
    num_steps: int = 128  # steps of each environment in a rollout
    update_epochs: int = 4  # passes over a rollout
    num_minibatches: int = 4  # updates in a pass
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


class Rollout:
    """The latest --num-steps transitions of each environment. They are learnt from once, and then overwritten."""

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        shape, self.added = (args.num_steps, args.num_envs), 0
        if args.num_minibatches > (size := args.num_steps * args.num_envs):
            raise ValueError(f"--num-minibatches must be at most --num-steps times --num-envs, which is {size}")
        self.observations = np.zeros(shape + observation_space.shape, np.float32)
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


def initialized(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
    return network


def make_network(args: Args, observation_space: gym.Space, action_space: Discrete) -> nn.Module:
    network, inputs = nn.Sequential(), gym.spaces.flatdim(observation_space)
    for outputs in args.hidden_sizes:
        network.extend([nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU(inplace=True)])
        inputs = outputs
    if args.action_masks:  # an illegal action gets a value that no maximum picks, in acting and in the target
        network.register_forward_hook(lambda _, inputs, q: q.where(inputs[0][:, -q.shape[1] :] > 0, -1e30))
    return initialized(network.append(nn.Linear(inputs, int(action_space.n))))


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
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
    rollout.ended[rollout.added % args.num_steps - 1] = True  # after a resume, the episodes in flight are over
    q_values = agent.q_values(observations)
    while run.continues():
        actions = run.rng.integers(agent.num_actions, size=args.num_envs)
        if args.action_masks:
            actions = np.array([run.rng.choice(mask.nonzero()[0]) for mask in observations[:, -agent.num_actions :]])
        greedy = run.rng.random(args.num_envs) >= epsilon_at(args, run.global_step, run.horizon)
        actions = np.where(greedy, q_values.argmax(1), actions)
        shown, rewards, terminated, truncated, info = envs.step(actions + envs.single_action_space.start)
        ended = terminated | truncated
        run.advance(rewards, ended, observations, shown, *(info["final_obs"][index] for index in ended.nonzero()[0]))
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
    batch_size = args.num_steps * args.num_envs // args.num_minibatches
    if batch_size * max(args.hidden_sizes, default=0) ** 2 < 4e6 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # for speed: so small an update is not worth sharing out
    envs = make_envs(args)
    spaces: Any = envs.single_observation_space, envs.single_action_space
    agent, rollout, run = Agent(args, *spaces), Rollout(args, *spaces), Run(args)
    train(args, envs, agent, rollout, run)
    envs.close()
    run.events.close()
    return run.folder


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(tyro.cli(Args))
