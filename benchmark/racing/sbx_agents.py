"""Trains SBX's SAC or PPO on EnvPool, for as long as a monitor says."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import envpool
import flax.linen as nn
import gymnasium as gym
import numpy as np
import sbx
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.frameworks.jax_backend import use_one_thread

from .episode_monitor import EpisodeMonitor


@dataclass(kw_only=True)
class SharedFlags:
    env_id: str = "Hopper-v5"
    seed: int = 1
    num_envs: int = 64
    hidden_sizes: tuple[int, ...] = (128, 128)
    gamma: float = 0.99
    norm_reward: bool = False  # VecNormalize always normalises the observations


@dataclass(kw_only=True)
class SACFlags(SharedFlags):
    """SBX's own arguments, but for those that have a comment."""

    learning_rate: float = 1e-3
    qf_learning_rate: float = 1e-3
    buffer_size: int = 1_000_000
    learning_starts: int = 6_400
    batch_size: int = 256
    tau: float = 0.05
    gradient_steps: int = 4
    policy_delay: int = 2
    n_steps: int = 3
    layer_norm: bool = True
    initial_ent_coef: float = 0.01  # ent_coef="auto_0.01"
    entropy_per_action: float = -0.5  # target_entropy, over the number of action dimensions

    def make_agent(self, envs: VecEnv) -> Any:
        same_names = ["learning_rate", "qf_learning_rate", "buffer_size", "learning_starts", "batch_size", "tau"]
        same_names += ["gradient_steps", "policy_delay", "n_steps", "gamma", "seed"]
        return sbx.SAC(
            "MlpPolicy",
            envs,
            ent_coef=f"auto_{self.initial_ent_coef}",
            target_entropy=self.entropy_per_action * gym.spaces.flatdim(envs.action_space),
            policy_kwargs={"net_arch": list(self.hidden_sizes), "layer_norm": self.layer_norm},
            **{name: getattr(self, name) for name in same_names},
        )


@dataclass(kw_only=True)
class PPOFlags(SharedFlags):
    """SBX's own arguments."""

    norm_reward: bool = True
    learning_rate: float = 5e-4
    n_steps: int = 64
    batch_size: int = 512
    n_epochs: int = 5
    gae_lambda: float = 0.95
    ent_coef: float = 0.0
    log_std_init: float = -0.5

    def make_agent(self, envs: VecEnv) -> Any:
        same_names = ["learning_rate", "n_steps", "batch_size", "n_epochs", "gae_lambda", "ent_coef", "gamma", "seed"]
        policy = {"net_arch": list(self.hidden_sizes), "activation_fn": nn.elu, "log_std_init": self.log_std_init}
        return sbx.PPO("MlpPolicy", envs, policy_kwargs=policy, **{name: getattr(self, name) for name in same_names})


class EnvPoolVecEnv(VecEnv):
    """EnvPool with Stable-Baselines3's API, in which an environment resets in the step that ends its episode."""

    def __init__(self, args: SharedFlags, monitor: EpisodeMonitor) -> None:
        seed = int(np.random.default_rng(args.seed).integers(2**30))  # environment i adds i to it
        self.pool = envpool.make(args.env_id, "gymnasium", num_envs=args.num_envs, seed=seed)
        self.monitor = monitor
        observations = gym.spaces.Box(-np.inf, np.inf, self.pool.observation_space.shape)
        low, high = np.array([self.pool.action_space.low, self.pool.action_space.high], np.float32)
        super().__init__(args.num_envs, observations, gym.spaces.Box(low, high))

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self.pool.recv()
        ended = terminated | truncated
        self.monitor.see(rewards, ended, idle=np.zeros_like(ended))
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        indices = np.flatnonzero(ended).astype(np.int32)
        for index, final_observation in zip(indices, observations[indices], strict=True):
            infos[index] = {"terminal_observation": final_observation, "TimeLimit.truncated": not terminated[index]}
        if indices.size:
            observations[indices] = self.pool.reset(indices)[0]
        return observations, rewards, ended, infos

    def close(self) -> None:
        self.pool.close()

    def get_attr(self, *args: Any, **kwargs: Any) -> Any:
        return [None] * self.num_envs  # only `render_mode` is asked for

    def not_needed(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    set_attr = env_method = env_is_wrapped = not_needed


def parse(name: str, words: list[str]) -> Any:
    return parse_command_line({"sbx-sac": SACFlags, "sbx-ppo": PPOFlags}[name], words)[0]


def train(name: str, args: Any, monitor: EpisodeMonitor) -> None:
    with ExitStack() as stack:
        use_one_thread(stack)  # as our runtime does for a small network
        envs = stack.enter_context(closing(EnvPoolVecEnv(args, monitor)))
        agent = args.make_agent(VecNormalize(envs, norm_reward=args.norm_reward, gamma=args.gamma))
        agent.learn(10**9, callback=lambda *_: monitor.continues())
