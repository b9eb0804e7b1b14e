"""An algorithm's environments, for training and for evaluation, and the spaces that its agent is made for."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import gymnasium as gym

from ..algorithm import Algorithm
from ..errors import BadInput
from ..flags.definitions import Flags
from .actions import joint_space
from .apart import EnvApart
from .atari import AtariGame, making_atari
from .guard import layers_of
from .joining import Joined, vectorize
from .pools import AtariPool
from .scores import with_vector_tally
from .simulated import AsOne, OneOfOne, Simulated
from .simulators import Instance, is_vectorized, make_instance, refuse_filming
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
    instance: Instance | None = None  # a vectorized simulator that the run has made already

    @cached_property
    def maker(self) -> EnvMaker:
        algorithm = self.algorithm
        stack = algorithm.images["stack"] if algorithm.images else None
        continuous = algorithm.actions == "continuous"
        return EnvMaker(algorithm.make_env, stack, continuous, algorithm.relatives, algorithm.takes_parts)

    def atari_game(self, args: Flags) -> str | None:
        images = self.algorithm.images
        return images["atari_game"](args.env_id) if images and "atari_game" in images else None

    def is_simulated(self, args: Flags) -> bool:
        """Whether the id is played as a vectorized simulator. Atari is not meant: a script makes that itself."""
        if not self.atari_game(args):
            return is_vectorized(args)
        if args.vectorize == "single":
            raise BadInput("Atari has no --vectorize single; leave the flag out for ALE's own vector environment")
        return False

    def check_idle_steps(self, args: Flags) -> None:
        if not self.algorithm.skips_idle and (args.vectorize == "envpool" or self.is_simulated(args)):
            problem = "a vectorized simulator may spend steps on resets, and this script would learn from them"
            raise BadInput(f'{problem}; have its loop skip those in run.idle, and declare "skips_idle"')

    def for_training(self, args: Flags) -> gym.vector.VectorEnv:
        join = partial(self.algorithm.join_envs, args, self.maker.for_training)
        if self.is_simulated(args):
            envs = join(lambda makers, **settings: Simulated(self.maker, args, self.instance, trains=True))
        elif self.atari_game(args):
            with making_atari(args):
                return join(partial(vectorize, args), *[AtariPool] * (args.vectorize == "envpool"))
        else:
            envs = join(partial(vectorize, args))
        if isinstance(envs.unwrapped, Joined) and not args.score_wrapped_rewards:
            return with_vector_tally(envs, envs.unwrapped.notes.own_returns)
        return envs

    def plain(self, args: Flags, render: bool = False) -> gym.Env:
        """One environment with its wrappers, held to its spaces, and with images as bytes."""
        if self.atari_game(args) or not is_vectorized(args):
            return self.maker.checked(args, render)
        env = OneOfOne(make_instance(replace(args, num_envs=1, capture_video=render)), args)
        return self.maker.as_bytes(args, env) if self.maker.stack else env

    def for_scoring(self, args: Flags) -> Any:
        """What an evaluation plays: all of a vectorized simulator, or else one environment."""
        return Simulated(self.maker, args, self.instance) if self.is_simulated(args) else self.for_evaluation(args)

    def for_evaluation(self, args: Flags) -> gym.Env:
        game, images = self.atari_game(args), self.algorithm.images
        if self.is_simulated(args):
            return self.maker.for_playing(args, self.plain(args, args.capture_video))
        if game and images:
            if args.vectorize == "envpool":
                refuse_filming(args)
            return AtariGame(args, game, self.for_training, images["eval_epsilon"], args.capture_video)
        return self.maker.for_evaluation(args, args.capture_video)

    def beside_training(self, args: Flags, may_share: bool) -> Any:
        """One for evaluations during training. If it `may_share` a simulator with those, it gets a process."""
        if self.instance:
            return EnvApart(partial(AsOne, self.maker), args) if may_share else Simulated(self.maker, args)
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


def has_step_limit(env: Any) -> bool:
    if isinstance(env, Simulated):
        return env.instance.simulator.has_step_limit
    if isinstance(env, AtariGame):
        return env.has_limit
    return any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers_of(env))


def may_share_a_simulator(env: gym.Env) -> bool:
    """Instances of Gymnasium's own environments, and ALE's, are known to be independent."""
    return not (isinstance(env, AtariGame) or type(env.unwrapped).__module__.startswith("gymnasium.envs."))
