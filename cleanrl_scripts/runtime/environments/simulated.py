"""A vectorized simulator as a script's loop takes it, and as one environment."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from ..errors import BROKEN
from ..flags.definitions import Flags
from .actions import choices_of, from_joint, joint_space
from .arrays import each_part, to_numpy
from .autoreset import attribute_of
from .joining import Joined, make_watched
from .masks import GUESSING, IGNORING, NO_FINAL_MASK, PLACES, offered_mask
from .notes import SUCCESS_KEYS, Notes, successes_in
from .scores import OWN_RETURN
from .simulators import Instance, make_instance
from .single import EnvMaker, OwnSpaces
from .views import Frames, Vectors, View, joint_masks


def offered_masks(instance: Instance, observations: Any, info: Mapping[str, Any]) -> Any:
    masks = offered_mask(None, observations, dict(info))
    if masks is None and (method := attribute_of(instance.simulator.envs, "action_masks")) is not None:
        return to_numpy(method() if callable(method) else method)
    joined = instance.simulator.envs.unwrapped
    is_joined = isinstance(joined, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    if masks is None and is_joined and all(joined.call("has_wrapper_attr", "action_masks")):
        return np.array(joined.call("action_masks"))
    return masks


def check_final_masks(masks: Any, cut: np.ndarray) -> None:
    parts = masks if isinstance(masks, tuple) else [masks]
    if cut.any() and (masks is None or not all(np.reshape(part, (len(cut), -1))[cut].any(1).all() for part in parts)):
        place = 'as an action_mask key of the observations, or in info["final_info"]["action_mask"]'
        raise ValueError(f"{NO_FINAL_MASK}; give it {place}. {GUESSING}")


def has_final_info(info: Mapping[str, Any]) -> bool:
    return isinstance(info.get("final_info"), Mapping)


def step_of(instance: Instance, actions: np.ndarray, scores_own: bool) -> tuple:
    """The wrapped simulator's step, where an ending one has info["final_obs"] and info["final_info"] in any case."""
    simulator = instance.simulator
    observations, rewards, terminated, truncated, info = instance.wrapped.step(actions)
    if instance.wrapped is not simulator:
        rewards = np.where(simulator.idle, 0, rewards)
        info = info | ({OWN_RETURN: simulator.returns.copy()} if scores_own else {})
        if ((terminated | truncated) != simulator.ended).any():
            raise ValueError("--wrappers cannot end an episode of a vectorized simulator, or prolong one")
    if np.count_nonzero(simulator.ended):
        instance.check_wrappers(observations)
        finals = observations if simulator.resets_late else info["final_obs"]
        last = {key: value for key, value in info.items() if simulator.resets_late or key != "action_mask"}
        endings = {"final_obs": finals, "final_info": info["final_info"] if has_final_info(info) else last}
        info = info | endings | {"_final_obs": simulator.ended, "_final_info": simulator.ended}
    return observations, rewards, terminated, truncated, info


class Simulated(Joined):
    """It looks like the single environments that a script joins, except for the steps that `notes.idle` marks."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, maker: EnvMaker, args: Flags, shared: Instance | None = None, trains: bool = False) -> None:
        """It makes an instance of its own, and closes that, unless it is given one."""
        self.needs_finals = trains and not args.allow_missing_final_obs
        self.instance, self.owns_instance = shared or make_instance(args), shared is None
        wrapped, self.num_envs, self.notes = self.instance.wrapped, args.num_envs, Notes(args.num_envs)
        own = wrapped.single_observation_space, wrapped.single_action_space
        self.own_spaces, self.is_masked = OwnSpaces(*own, scaled_bytes=False), bool(args.action_masks)
        self.scores_own, self.has_parts = not args.score_wrapped_rewards, bool(choices_of(own[1]))
        self.view: View
        if maker.stack:
            self.view = Frames(*own, partial(watched_stacks, maker, args), args.num_envs)
        else:
            self.view = Vectors(*own, args.frame_stack, self.is_masked)
        self.single_observation_space, self.single_action_space = self.view.space, joint_space(own[1])
        self.observation_space = batch_space(self.single_observation_space, args.num_envs)
        self.action_space = batch_space(self.single_action_space, args.num_envs)

    def with_masks(self, features: np.ndarray, masks: Any, may_be_empty: np.ndarray) -> np.ndarray:
        if masks is None and not may_be_empty.all():
            raise ValueError(
                f"--action-masks needs the simulator to offer masks at every step, as {PLACES}; {IGNORING}"
            )
        if masks is None:
            flags = np.ones((self.num_envs, gym.spaces.flatdim(self.single_action_space)))
        else:
            flags = joint_masks(masks, self.own_spaces.actions, may_be_empty)
        return np.concatenate([features, flags], 1, dtype=np.float32)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        observations, info = self.instance.wrapped.reset(seed=seed, options=options)
        self.instance.check_wrappers(observations)
        self.notes.idle, shown = self.instance.simulator.idle, self.view.start(observations)
        if self.is_masked:
            shown = self.with_masks(shown, offered_masks(self.instance, observations, info), self.notes.idle)
        return shown, info

    def step(self, actions: Any) -> Any:
        simulator, notes = self.instance.simulator, self.notes
        actions = from_joint(actions, self.own_spaces.actions) if self.has_parts else actions
        observations, rewards, terminated, truncated, info = step_of(self.instance, actions, self.scores_own)
        notes.idle, ended, reached = simulator.idle, simulator.ended, info.get("final_obs", observations)
        shown, finals = self.view.step(reached, observations, ended, notes.idle if simulator.resets_late else ended)
        if self.is_masked:
            masks = offered_masks(self.instance, observations, info)
            shown = self.with_masks(shown, masks, ended & simulator.resets_late)
        if "final_obs" not in info:
            return shown, rewards, terminated, truncated, info

        if self.needs_finals and simulator.has_guessed:
            problem = 'an episode was truncated without info["final_obs"], whose value the target needs'
            raise ValueError(f"{BROKEN}{problem}; have the simulator give it. {GUESSING}")
        if self.is_masked:
            if not simulator.resets_late:  # there, those at hand are the next episode's
                masks = offered_mask(None, reached, info["final_info"])
            if self.needs_finals:
                check_final_masks(masks, truncated & ~terminated)
            finals = self.with_masks(finals, masks, np.ones(self.num_envs, bool))
        if any(key in info["final_info"] for key in SUCCESS_KEYS):
            notes.successes[ended] = successes_in(info["final_info"], self.num_envs)[ended]
        if OWN_RETURN in info:
            notes.own_returns[ended] = info[OWN_RETURN][ended]
        return shown, rewards, terminated, truncated, info | {"final_obs": finals}

    def call_first(self, name: str, *arguments: Any) -> Any:
        """A method of the simulator's, on arrays of its own kind."""
        simulator = self.instance.simulator
        if (method := attribute_of(simulator.envs, name)) is None:
            raise AttributeError(f"the simulator has no {name}")

        def as_own(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: as_own(part) for key, part in value.items()}
            return simulator.to_own(value) if isinstance(value, np.ndarray) and value.dtype != object else value

        return to_numpy(method(*map(as_own, arguments)))

    def close_extras(self, **kwargs: Any) -> None:
        if self.owns_instance:
            self.instance.close()


def watched_stacks(maker: EnvMaker, args: Flags, env: gym.Env) -> gym.Env:
    return make_watched(lambda: maker.for_playing(args, maker.as_bytes(args, env)))


class AsOne(gym.Env):
    """A vector whose batches pass for one environment's observations and actions, which is what `EnvApart` carries."""

    def __init__(self, maker: EnvMaker, args: Flags) -> None:
        self.envs = Simulated(maker, args)
        self.observation_space, self.action_space = self.envs.single_observation_space, self.envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.envs.reset(seed=seed)

    def step(self, action: Any) -> Any:
        return self.envs.step(action)

    def close(self) -> None:
        self.envs.close()


def first_row(info: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in info.items() if not key.startswith(("_", "final_"))}
    return {key: first_row(value) if isinstance(value, Mapping) else value[0] for key, value in kept.items()}


class OneOfOne(gym.Env):
    """A simulator that was made with one environment, as a plain environment."""

    def __init__(self, instance: Instance, args: Flags) -> None:
        self.instance, self.args = instance, args
        self.observation_space = instance.wrapped.single_observation_space
        self.action_space = instance.wrapped.single_action_space

    def shown(self, observations: Any, info: dict[str, Any], is_current: bool = True) -> tuple[Any, dict[str, Any]]:
        if self.args.action_masks and is_current:
            info = info | {"action_mask": offered_masks(self.instance, observations, info)}
        info = {key: value for key, value in info.items() if value is not None}
        return each_part(self.observation_space, lambda _, rows: rows[0], observations), first_row(info)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.shown(*self.instance.wrapped.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        outcome = step_of(self.instance, np.asarray(action)[None], not self.args.score_wrapped_rewards)
        observations, rewards, terminated, truncated, info = outcome
        if "final_obs" in info:
            own_return = {OWN_RETURN: info.get(OWN_RETURN)}
            observation, info = self.shown(info["final_obs"], info["final_info"] | own_return, is_current=False)
        else:
            observation, info = self.shown(observations, info)
        return observation, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def close(self) -> None:
        self.instance.close()
