"""A linear DQN that needs only NumPy, with dqn.py's schedule. It starts in a tenth of the time that torch or JAX takes.

Tests of signals, workers and other processes run it, since the runtime does the same there for any script.
"""

import json
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from unittest import mock

import gymnasium as gym
import numpy as np

from cleanrl_scripts.runtime import script
from cleanrl_scripts.runtime.script import ReplayFlatJaxFlags


@dataclass(kw_only=True)
class Args(ReplayFlatJaxFlags):
    """Train a linear DQN."""

    env_id: str = "CartPole-v1"
    env_kwargs: str = "{}"
    num_envs: int = 1
    total_timesteps: int = 1000
    learning_rate: float = 1e-6
    buffer_size: int = 1000
    batch_size: int = 8
    learning_starts: int = 100
    train_frequency: int = 10
    seed: int = 1
    exp_name: str = "numpy_dqn"
    tags: tuple[str, ...] = ()
    runs_dir: str = "runs"
    track: bool = False
    cuda: bool = False


def make_plain_env(args):
    return gym.make(args.env_id, **json.loads(args.env_kwargs))


def join_envs(args, make_one=make_plain_env, vectorize=gym.vector.SyncVectorEnv):
    def make_flat_env():
        env = gym.wrappers.FlattenObservation(make_one(args))
        vectors = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        return gym.wrappers.TransformObservation(env, np.float32, vectors)

    return vectorize([make_flat_env] * args.num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class Buffer:
    def __init__(self, args, observation_space, action_space):
        self.observations = np.zeros((args.buffer_size, *observation_space.shape), np.float32)
        self.actions, self.rewards = np.zeros(args.buffer_size, int), np.zeros(args.buffer_size)
        self.added = 0

    def add(self, observations, actions, rewards):
        rows = (self.added + np.arange(len(actions))) % len(self.actions)
        self.observations[rows], self.actions[rows], self.rewards[rows] = observations, actions, rewards
        self.added += len(actions)


class Agent:
    def __init__(self, args, observation_space, action_space):
        self.policy = np.random.default_rng(args.seed).normal(size=(*observation_space.shape, action_space.n))

    def q_values(self, observations):
        return observations @ self.policy

    def play(self, observations):
        return self.q_values(observations).argmax(1)


def train(args, envs, agent, buffer, run):
    observations, _ = envs.reset(seed=int(run.rng.integers(2**30)))
    while run.continues():
        actions = run.rng.integers(envs.single_action_space.n, size=args.num_envs)
        shown, rewards, terminated, truncated, _ = envs.step(actions + envs.single_action_space.start)
        steps = run.advance(rewards, terminated | truncated, observations)
        buffer.add(observations[~run.idle], actions[~run.idle], rewards[~run.idle])
        observations = shown
        for step in steps:
            if step > args.learning_starts and step % args.train_frequency == 0:
                row = run.rng.integers(min(buffer.added, args.buffer_size))
                error = buffer.rewards[row] - agent.q_values(buffer.observations[row])[buffer.actions[row]]
                agent.policy[:, buffer.actions[row]] += args.learning_rate * error * buffer.observations[row]
                run.losses["td_loss"] = error**2
                run.updates += 1


# ======== The algorithm ends here. ========
def declare():
    return {
        "version": 1,
        "name": "numpy_dqn",
        "flags": Args,
        "observations": "vectors",
        "actions": "discrete",
        "make_env": make_plain_env,
        "join_envs": join_envs,
        "agent": Agent,
        "buffer": Buffer,
        "learns_from": "replay",
        "train": train,
        "skips_idle": True,
        "play": Agent.play,
        "outputs": Agent.q_values,
        "networks": {"policy": None},
    }


def answering(value):
    return lambda *_: value


class NumPy:
    """The runtime's `Framework`."""

    libraries = ("numpy",)
    set_up, is_on_cpu, compiles, is_constant = map(answering, ["cpu", True, False, False])
    free_gpu_memory = set_random_state = to_array = get_state = answering(None)
    building, set_playing = answering(nullcontext()), answering(ExitStack())

    def random_state(self, *_):
        return {}

    agent_options = random_state

    def call(self, function, agent, *inputs):
        return [function(agent, *inputs)]

    def weights(self, agent, network="policy"):
        return {"weights": agent.policy}

    def load_weights(self, agent, weights, network="policy"):
        agent.policy = weights["weights"].copy()

    def stored_name(self, path):
        return path


with mock.patch.object(script, "load_framework", return_value=NumPy()):
    runtime = script.Script(declare, "numpy")
main, load_policy = runtime.main, runtime.load_policy

if __name__ == "__main__":
    runtime.run_command_line()
