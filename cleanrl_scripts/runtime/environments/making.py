"""An algorithm's environments, for training and for evaluation, and the spaces that its agent is made for."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import gymnasium as gym

from ..algorithm import Algorithm
from ..flags.groups import Flags
from .actions import joint_space
from .apart import EnvApart
from .atari import AtariGame, making_atari
from .guard import layers_of
from .joining import Joined, vectorize
from .scores import with_vector_tally
from .single import EnvMaker
from .spaces import describe_space
from .vectors import vector_space


@dataclass(frozen=True)
class Spaces:
    """Those of an environment as a policy plays it: its own, except that images are stacks of frames."""

    observations: Any
    actions: Any

    def __str__(self) -> str:
        return f"observations {describe_space(self.observations)} and actions {describe_space(self.actions)}"


@dataclass(frozen=True)
class Environments:
    algorithm: Algorithm

    @cached_property
    def maker(self) -> EnvMaker:
        algorithm = self.algorithm
        stack = algorithm.images["stack"] if algorithm.images else None
        return EnvMaker(algorithm.make_env, stack, algorithm.actions == "continuous", algorithm.relatives)

    def atari_game(self, args: Flags) -> str | None:
        images = self.algorithm.images
        return images["atari_game"](args.env_id) if images and "atari_game" in images else None

    def for_training(self, args: Flags) -> gym.vector.VectorEnv:
        join = partial(self.algorithm.join_envs, args, self.maker.for_training, partial(vectorize, args))
        if self.atari_game(args):
            with making_atari(args):
                return join()
        envs = join()
        if isinstance(envs.unwrapped, Joined) and not args.score_wrapped_rewards:
            return with_vector_tally(envs, envs.unwrapped.notes.own_returns)
        return envs

    def for_evaluation(self, args: Flags) -> gym.Env:
        game, images = self.atari_game(args), self.algorithm.images
        if game and images:
            return AtariGame(args, game, self.for_training, images["eval_epsilon"], args.capture_video)
        return self.maker.for_evaluation(args, args.capture_video)

    def beside_training(self, args: Flags, may_share: bool) -> gym.Env:
        """One for evaluations during training. If it `may_share` a simulator with those, it gets a process."""
        if may_share and not args.async_envs:
            return EnvApart(self.maker.for_evaluation, args)
        return self.for_evaluation(args)

    def spaces_of(self, env: Any) -> Spaces:
        if not isinstance(env, gym.vector.VectorEnv) and not hasattr(env, "single_action_space"):
            return Spaces(env.observation_space, env.action_space)
        if not is_ours(env):
            return Spaces(env.single_observation_space, env.single_action_space)
        own = env.unwrapped.own_spaces
        return Spaces(env.single_observation_space if self.algorithm.images else own.observations, own.actions)

    def agent_spaces(self, args: Flags, spaces: Spaces) -> tuple[Any, Any]:
        actions = joint_space(spaces.actions)
        if self.algorithm.images:
            return spaces.observations, actions
        return vector_space(spaces.observations, args.frame_stack, int(actions.n) if args.action_masks else 0), actions


def is_ours(env: Any) -> bool:
    """Whether this is a vector from `for_training`, which shows what the agent sees and takes its numbered actions."""
    return isinstance(env, gym.vector.VectorEnv) and isinstance(env.unwrapped, Joined)


def has_step_limit(env: gym.Env) -> bool:
    if isinstance(env, AtariGame):
        return env.has_limit
    return any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers_of(env))


def may_share_a_simulator(env: gym.Env) -> bool:
    """Instances of Gymnasium's own environments, and ALE's, are known to be independent."""
    return not (isinstance(env, AtariGame) or type(env.unwrapped).__module__.startswith("gymnasium.envs."))
