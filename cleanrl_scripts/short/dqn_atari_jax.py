# /// script
# requires-python = ">=3.11"
# dependencies = ["flax>=0.12", "jax>=0.10", "optax>=0.2.6", "ale-py>=0.12.1", "gymnasium>=1.4", "pillow>=10",
#                 "tensorboard", "tyro>=1", "wandb>=0.22.1"]
# ///
"""DQN (Mnih et al., 2015, https://doi.org/10.1038/nature14236) for Atari and other image observations.

Unlike the paper: Adam, a squared loss by default, a lower final epsilon, a more frequent target sync, and several
environments that share one buffer.
"""

import json
import os
import random
import re
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from ale_py import Action, AtariVectorEnv
from gymnasium.spaces import Box, Discrete
from PIL import Image
from tensorboard.summary.writer.event_file_writer import EventFileWriter, event_pb2

SCRIPT = "dqn_atari_jax"  # marks the files that this script writes, even if you rename it
EVAL_EPSILON = 0.01  # the full edition evaluates Atari with this share of random actions, lest a game wait for ever


@dataclass
class Args:
    """Train DQN. A step is one transition of one environment, so --num-envs changes no schedule."""

    env_id: str = "Breakout-v5"  # an Atari game, or any Gymnasium id with images; module:Id imports module.py first
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    num_envs: int = 1  # environments that step together
    screen_size: tuple[int, int] = (84, 84)  # height and width
    frame_stack: int = 4  # frames in an observation
    grayscale: bool = True  # drop the colours
    auto_fire: bool = True  # on Atari, press FIRE for the agent at the start of each life
    seed: int = 1  # seeds the weights, the exploration and the environments
    total_timesteps: int = 10_000_000  # steps to train for

    learning_rate: float = 1e-4  # Adam's step size
    loss: Literal["mse", "huber"] = "mse"  # the penalty on the TD error
    max_grad_norm: float | None = None  # clip the gradient to this norm
    gamma: float = 0.99  # discount factor
    buffer_size: int = 1_000_000  # frames kept, over all environments
    batch_size: int = 32  # transitions in an update
    learning_starts: int = 80_000  # steps of random actions before the first update
    train_frequency: int = 4  # steps between rounds of updates
    gradient_steps: int = 1  # updates in a round
    target_network_frequency: int = 1_000  # steps between target syncs
    tau: float = 1.0  # how far a sync moves the target; 1 copies the network
    start_e: float = 1.0  # epsilon at step 0
    end_e: float = 0.01  # epsilon after its decay
    exploration_fraction: float = 0.1  # the share of --total-timesteps over which epsilon decays

    exp_name: str = Path(globals().get("__file__", SCRIPT)).stem  # the name under which reports group runs
    tags: tuple[str, ...] = ()  # labels for reports, joined with WANDB_TAGS
    runs_dir: str = "runs"  # where the run's folder goes
    track: bool = False  # also log to Weights & Biases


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


class Batch(NamedTuple):
    observations: Any  # (batch, stack, height, width), uint8
    actions: Any
    rewards: Any
    next_observations: Any  # for speed, perhaps only the newest frame: `update` takes the rest from `observations`
    terminated: Any  # false after a truncation, which still bootstraps


class ReplayBuffer:
    """A ring of single frames for each environment, from which stacks are rebuilt when they are sampled.

    A slot holds an observation's newest frame and the transition out of it; the next slot holds the frame that
    followed. An episode's final frame takes a slot with no transition, so the rings advance at different speeds.

        frames  a0  a1  a2  b0  b1     a2 is the last frame of episode a
        ages     0   1   2   0   1     the stack at b1 is (0, 0, b0, b1)
        usable  yes yes no  yes no     a2 and b1 have no transition out of them
    """

    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.rows, self.stack = args.buffer_size // args.num_envs, args.frame_stack
        if self.rows < (least := self.stack + 2):
            raise ValueError(f"--buffer-size must be {least * args.num_envs} or more with --num-envs {args.num_envs}")
        shape = (self.rows, args.num_envs)
        self.frames = np.zeros(shape + observation_space.shape[1:], np.uint8)
        self.ages = np.zeros(shape, np.int32)  # steps since the episode began
        self.actions = np.zeros(shape, np.int64)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.usable = np.zeros(shape, bool)  # the slot holds a transition, and all of its frames are still here
        self.written = np.zeros(args.num_envs, np.int64)

    def begin_episodes(self, envs: np.ndarray, observations: np.ndarray) -> None:
        self.append_frames(envs, observations[envs, -1], 0)

    def add(self, step: Step) -> None:
        """Store one transition of each environment."""
        envs = np.arange(len(step.actions))
        slots = ((self.written - 1) % self.rows, envs)
        self.actions[slots], self.rewards[slots], self.terminated[slots] = step.actions, step.rewards, step.terminated
        self.usable[slots] = True
        self.append_frames(envs, step.next_observations[:, -1], self.ages[slots] + 1)
        if step.ended.any():
            self.begin_episodes(envs[step.ended], step.observations)

    def append_frames(self, envs: np.ndarray, frames: np.ndarray, ages: np.ndarray | int) -> None:
        rows = self.written[envs] % self.rows
        self.frames[rows, envs], self.ages[rows, envs] = frames, ages
        self.usable[(rows + self.stack - 1) % self.rows, envs] = False  # its stack has just lost its oldest frame
        self.written[envs] += 1

    def stack_frames(self, rows: np.ndarray, envs: np.ndarray, count: int | None = None) -> np.ndarray:
        steps_back = np.arange(count or self.stack)[::-1]
        stacks = self.frames[(rows[:, None] - steps_back) % self.rows, envs[:, None]]
        stacks[steps_back > self.ages[rows, envs, None]] = 0  # frames from before the episode
        return stacks

    def sample(self, batch_size: int, rng: np.random.Generator, next_frames: int | None = None) -> Batch:
        filled = self.usable[: self.written.max()]
        draws = rng.integers(filled.size, size=batch_size)
        while (unusable := ~filled.flat[draws]).any():
            draws[unusable] = rng.integers(filled.size, size=unusable.sum())
        rows, envs = slots = np.unravel_index(draws, filled.shape)
        now, then = self.stack_frames(rows, envs), self.stack_frames((rows + 1) % self.rows, envs, next_frames)
        return Batch(now, self.actions[slots], self.rewards[slots], then, self.terminated[slots])


class QNetwork(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, observations: jax.Array) -> jax.Array:
        batch, _, height, width = observations.shape[:4]
        images = jnp.moveaxis(observations, 1, -1).reshape(batch, height, width, -1) / 255
        convolutions, hidden = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
        if min(height, width) < 36:  # too small for those: MinAtar's network (Young and Tian, 2019)
            convolutions, hidden = [(16, 3, 1)], 128
        for channels, size, stride in convolutions:
            if min(images.shape[1:3]) < size:
                raise ValueError(f"--screen-size {(height, width)} is too small for the convolutions")
            images = nn.relu(nn.Conv(channels, (size, size), stride, padding="VALID")(images))
        return nn.Dense(self.num_actions)(nn.relu(nn.Dense(hidden)(images.reshape(batch, -1))))


def make_network(args: Args, action_space: Discrete) -> Any:
    return QNetwork(int(action_space.n))


def td_target(next_q_values: jax.Array, rewards: jax.Array, terminated: jax.Array, gamma: float) -> jax.Array:
    """r + gamma * max_a Q_target(s', a), or r alone where the episode terminated."""
    return rewards + gamma * ~terminated * next_q_values.max(1)


def td_loss(args: Args, network: Any, params: Any, target_params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
    next_q_values = network.apply(target_params, batch.next_observations)
    targets = td_target(next_q_values, batch.rewards, batch.terminated, args.gamma)
    q_values = jnp.take_along_axis(network.apply(params, batch.observations), batch.actions[:, None], 1)[:, 0]
    penalty = optax.huber_loss if args.loss == "huber" else optax.squared_error
    return penalty(q_values, targets).mean(), q_values.mean()


class State(NamedTuple):
    policy: Any  # the Q-network's parameters
    target: Any
    optimizer: Any


class Agent:
    def __init__(self, args: Args, observation_space: Box, action_space: Discrete) -> None:
        self.num_actions, network = int(action_space.n), make_network(args, action_space)
        params = jax.jit(network.init)(jax.random.key(args.seed), np.zeros((1, *observation_space.shape), np.uint8))
        clip = optax.clip_by_global_norm(args.max_grad_norm) if args.max_grad_norm else optax.identity()
        optimizer = optax.chain(clip, optax.adam(args.learning_rate))
        self.state = State(params, jax.tree.map(jnp.copy, params), optimizer.init(params))

        def update(state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
            frames = jnp.concatenate([batch.observations, batch.next_observations], 1)
            batch = batch._replace(next_observations=frames[:, -batch.observations.shape[1] :])
            loss_and_gradients = jax.value_and_grad(partial(td_loss, args, network), has_aux=True)
            (loss, q_values), gradients = loss_and_gradients(state.policy, state.target, batch)
            changes, optimizer_state = optimizer.update(gradients, state.optimizer)
            state = state._replace(policy=optax.apply_updates(state.policy, changes), optimizer=optimizer_state)
            return state, {"td_loss": loss, "q_values": q_values}

        self._act = jax.jit(lambda params, observations: network.apply(params, observations).argmax(1))
        self._update = jax.jit(update, donate_argnums=0)  # donated, so that the state is updated in place
        self._blend = jax.jit(partial(optax.incremental_update, step_size=args.tau), donate_argnums=1)

    def act(self, observations: np.ndarray) -> np.ndarray:
        return np.asarray(self._act(self.state.policy, observations))

    def update(self, batch: Batch) -> dict[str, jax.Array]:
        self.state, losses = self._update(self.state, batch)
        return losses  # left on the device: reading them would make the host wait

    def sync_target(self) -> None:
        self.state = self.state._replace(target=self._blend(self.state.policy, self.state.target))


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


def train(args: Args, envs: Any, agent: Agent, buffer: ReplayBuffer, run: "Run") -> None:
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))  # environment i adds i, so --seed would overlap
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
                for _ in range(args.gradient_steps):
                    run.losses |= agent.update(buffer.sample(args.batch_size, run.rng, next_frames=1))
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
    envs = make_envs(args)
    spaces: Any = envs.single_observation_space, envs.single_action_space
    agent, buffer, run = Agent(args, *spaces), ReplayBuffer(args, *spaces), Run(args)
    train(args, envs, agent, buffer, run)
    envs.close()
    run.events.close()
    return run.folder


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(tyro.cli(Args))
