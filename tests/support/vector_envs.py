"""Simulators that are vectorized themselves. Scripts reach them as `vector_envs:NAME-v0`; none has a single form.

The stand-ins for ManiSkill and Isaac Lab follow those libraries' sources in what `step` returns.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from toy_envs import make_space

MODES = {"next": AutoresetMode.NEXT_STEP, "same": AutoresetMode.SAME_STEP, "disabled": AutoresetMode.DISABLED}


class Counter(VectorEnv):
    """Shows each episode's age from 1, always in the same array, and pays 1 a step: for a reset step too.

    Environment i begins with the i-th of `lengths`, and uses them by turns. `blind` shows 1 at every age but the
    first, for which it shows `first`. `final` is how same-step autoreset gives the final observations.
    """

    made = []  # noqa: RUF012

    def __init__(self, num_envs, mode="next", final="dense", observation="vector", action="discrete", lengths=(5,),
                 truncate=False, blind=False, first=1, masks=False, declares=True, fault=None):  # fmt: skip
        self.num_envs, self.mode, self.final, self.lengths = num_envs, mode, final, np.array(lengths)
        self.truncate, self.blind, self.first, self.masks, self.fault = truncate, blind, first, masks, fault
        self.single_observation_space, self.single_action_space = make_space(observation), make_space(action)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {"autoreset_mode": MODES[mode]} if declares else {}
        self.array = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        self.ages, self.episodes, self.finished = np.zeros(num_envs, int), np.arange(num_envs), []
        Counter.made.append(self)

    def observe(self):
        shown = np.where(self.ages == 0, self.first, 1) if self.blind else self.ages % 99 + 1
        self.array.T[...] = shown * (9 if self.array.dtype == np.uint8 else 1)
        return self.array

    def info(self):
        """Only the action whose number is the age's parity is legal."""
        info = {"is_success": self.ages % 2 == 1}
        return info | ({"action_mask": np.arange(2) == self.ages[:, None] % 2} if self.masks else {})

    def reset(self, *, seed=None, options=None):
        if options:
            self.ages[options["reset_mask"]] = 0
        else:
            self.ages[:], self.episodes, self.waiting = 0, np.arange(self.num_envs), np.zeros(self.num_envs, bool)
        return self.observe(), self.info()

    def step(self, actions):
        assert self.action_space.contains(actions) and actions.dtype == self.action_space.dtype, actions
        assert not self.masks or (actions == self.ages % 2)[~self.waiting].all(), "illegal action"
        self.ages = np.where(self.waiting, 0, self.ages + 1)
        ended = self.ages == self.lengths[self.episodes % len(self.lengths)]
        self.episodes += ended
        self.finished += self.ages[ended].tolist()
        self.waiting = ended & (self.mode == "next")
        info = self.info()
        if self.mode == "same" and ended.any():
            finals, last = self.observe().copy(), info
            self.ages[ended] = 0
            info = self.info() | {"final_info": last}
            if self.final == "dense":
                finals[~ended] = 77
                info["final_obs"] = finals
            elif self.final == "objects":
                info["final_obs"] = np.full(self.num_envs, None)
                for index in ended.nonzero()[0]:
                    info["final_obs"][index] = finals[index]
        outcome = [self.observe(), np.ones(self.num_envs), ended & (not self.truncate), ended & self.truncate, info]
        match self.fault:
            case "transposed":
                outcome[0] = outcome[0].T
            case "one reward":
                outcome[1] = 1.0
            case "nan":
                outcome[1] = outcome[1] * np.nan
            case "final":
                info["final_obs"] = outcome[0]
        return tuple(outcome)


class OnlyOnce:
    """Like a simulator that takes over its process. It gives and takes torch's tensors, and reuses its own."""

    instances = 0

    def __init__(self, num_envs, action="box", **settings):
        import torch

        assert OnlyOnce.instances == 0, "there can be only one simulator in a process"
        OnlyOnce.instances += 1
        self.torch, self.num_envs, self.is_closed = torch, num_envs, False
        self.inner = Counter(num_envs, mode="same", action=action, **settings)
        self.single_action_space = self.inner.single_action_space
        self.tensors = [torch.zeros(num_envs, 2), torch.zeros(num_envs), *torch.zeros(2, num_envs, dtype=torch.bool)]

    def inner_step(self, actions):
        assert isinstance(actions, self.torch.Tensor) and not self.is_closed
        *outcome, info = self.inner.step(actions.numpy())
        for tensor, array in zip(self.tensors, outcome, strict=True):
            tensor.copy_(self.torch.from_numpy(array))
        return *self.tensors, info

    def inner_reset(self):
        return self.tensors[0].copy_(self.torch.from_numpy(self.inner.reset()[0]))

    def close(self):
        self.is_closed = True


class LikeManiSkill(OnlyOnce, VectorEnv):
    """It declares no autoreset mode."""

    def __init__(self, num_envs, **settings):
        super().__init__(num_envs, **settings)
        self.single_observation_space = self.inner.single_observation_space

    def reset(self, *, seed=None, options=None):
        return self.inner_reset(), {}

    def step(self, actions):
        *outcome, inner = self.inner_step(actions)
        info = {"success": self.torch.from_numpy(inner["is_success"])}
        if "final_obs" in inner:
            info["final_observation"] = self.torch.from_numpy(inner["final_obs"])
            info["final_info"] = {"success": self.torch.from_numpy(inner["final_info"]["is_success"])}
            info["_final_observation"] = outcome[2] | outcome[3]
        return *outcome, info


class LikeIsaacLab(OnlyOnce, gym.Env):
    """No VectorEnv. Its observations are groups, and its `extras` are one dictionary that keeps stale entries."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs, **settings):
        super().__init__(num_envs, **settings)
        self.single_observation_space = spaces.Dict(policy=self.inner.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space, self.extras = self.inner.action_space, {"log": {"speed": self.torch.zeros(())}}

    def reset(self, *, seed=None, options=None):
        return {"policy": self.inner_reset()}, self.extras

    def step(self, actions):
        observations, *outcome, inner = self.inner_step(actions)
        if "final_obs" in inner:
            self.extras["final_obs"] = {"policy": self.torch.from_numpy(inner["final_obs"])}
        return {"policy": observations}, *outcome, self.extras


gym.register("Counter-v0", vector_entry_point=Counter)
gym.register("LikeManiSkill-v0", vector_entry_point="vector_envs:LikeManiSkill")
gym.register("LikeIsaacLab-v0", vector_entry_point=lambda **kwargs: gym.wrappers.OrderEnforcing(LikeIsaacLab(**kwargs)))
