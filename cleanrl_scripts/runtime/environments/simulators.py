"""--vectorize: whether an id is played as a vectorized simulator, and making that with its --wrappers."""

import importlib
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.utils.env_checker import data_equivalence

from ..errors import BadInput
from ..flags.definitions import Flags
from ..flags.ranges import split_wrapper
from .autoreset import Simulator
from .pools import OUR_SETTINGS, make_pool, settings_of
from .seeding import seed_torch
from .wrappers import fitted, load_wrapper

CHANGING_OBSERVATIONS = (
    "--wrappers cannot change the observations of a simulator that resets in the step that ends an episode, since "
    "they would miss its final ones; do that in the simulator's vector_entry_point"
)


def spec_of(args: Flags) -> EnvSpec | None:
    """None where Gymnasium would refuse the id. A script may still know how to make it."""
    module, _, name = args.env_id.rpartition(":")
    if (module or args.wrappers) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    had_torch = "torch" in sys.modules
    try:
        if module:
            importlib.import_module(module)
        namespace, task, version = parse_env_id(name)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
    except gym.error.Error:
        return None
    if not had_torch:  # the module may have imported it
        seed_torch(args.seed)
    version = find_highest_version(namespace, task) if version is None else version
    return gym.registry.get(get_env_id(namespace, task, version))


def is_vectorized(args: Flags) -> bool:
    if args.vectorize in ("native", "envpool"):
        return True
    spec = spec_of(args)
    has_only_a_vector = spec is not None and spec.entry_point is None
    if has_only_a_vector and args.vectorize == "single":
        raise BadInput(f"{args.env_id} has no single environment; drop --vectorize single")
    return has_only_a_vector


def make_native(args: Flags) -> Simulator:
    spec, settings = spec_of(args), json.loads(args.env_kwargs)
    if spec is None:
        raise BadInput(f"cannot make {args.env_id}, which Gymnasium does not know; check --env-id")
    if spec.vector_entry_point is None:
        raise BadInput(f"{args.env_id} has no vector_entry_point; drop --vectorize native")
    if spec.additional_wrappers:
        problem = f"{args.env_id} is registered with wrappers, which --vectorize native would leave out"
        registration = f'gym.register("Vector{spec.name}-v0", vector_entry_point=make_envs)'
        advice = "where make_envs(num_envs, **kwargs) returns the simulator under any vector wrappers that it needs"
        raise BadInput(f"{problem}; give it an id of its own with {registration}, {advice}")
    if "num_envs" in settings:
        raise BadInput("--env-kwargs cannot set num_envs; use --num-envs")
    had_torch, entry_point = "torch" in sys.modules, spec.vector_entry_point
    make = entry_point if callable(entry_point) else load_env_creator(entry_point)
    if not had_torch:
        seed_torch(args.seed)
    limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    arguments = limit | spec.kwargs | settings | {"num_envs": args.num_envs}  # as gym.make_vec passes them
    try:
        envs = make(**arguments)
    except TypeError as error:
        if not any(f"keyword argument '{name}'" in str(error) for name in settings):
            raise
        raise BadInput(f"cannot make {args.env_id}; check --env-kwargs (TypeError: {error})") from error
    with ExitStack() as stack:
        stack.callback(envs.close)
        steps = max(arguments.get("max_episode_steps") or 0, 0)  # -1 switches Gymnasium's limit off
        simulator = Simulator(envs, args.num_envs, has_step_limit=bool(steps), step_limit=steps)
        stack.pop_all()
    return simulator


def with_wrappers(simulator: Simulator, texts: tuple[str, ...]) -> gym.vector.VectorEnv:
    envs: Any = simulator
    for text in texts:
        module, attribute, arguments = split_wrapper(text)
        name = f"{module}:{attribute}"
        wrapper: Any = load_wrapper(module, attribute)
        advice = "a vectorized simulator takes vector wrappers, such as those in gymnasium.wrappers.vector"
        kinds = getattr(wrapper, "__mro__", ())
        if gym.Wrapper in kinds:
            raise BadInput(f"--wrappers {name} is for a single environment; {advice}")
        if gym.vector.VectorObservationWrapper in kinds and not simulator.resets_late:
            raise BadInput(CHANGING_OBSERVATIONS)
        try:
            envs = wrapper(envs, **fitted(name, wrapper, arguments))
        except (AssertionError, TypeError) as error:
            if "gymnasium.Env" not in str(error):
                raise
            raise BadInput(f"--wrappers {name} is for a single environment; {advice}") from error
        if not isinstance(envs, gym.vector.VectorEnv):
            raise BadInput(f"--wrappers {name} returned {type(envs).__name__}; {advice}")
    return envs


@dataclass(frozen=True)
class Instance:
    """One simulator, which may be the only one that a process can have. Checks, training and evaluation share it."""

    simulator: Simulator
    wrapped: gym.vector.VectorEnv

    def check_wrappers(self, observations: Any) -> None:
        shown = self.simulator.shown
        if not self.simulator.resets_late and observations is not shown and not data_equivalence(observations, shown):
            raise BadInput(CHANGING_OBSERVATIONS)

    def is_independent(self) -> bool:
        """Whether a second one in this process is known to leave it alone."""
        return type(self.simulator.envs).__module__.startswith(("gymnasium.envs.", __package__))

    def close(self) -> None:
        self.wrapped.close()


def refuse_filming(args: Flags) -> None:
    if args.capture_video or args.render:
        flag = "--render" if args.render else "--capture-video"
        advice = f"where the id has one, add --vectorize auto to --eval RUN {flag}"
        raise BadInput(f"{flag} needs a single environment, not a vectorized simulator; {advice}")


def make_instance(args: Flags) -> Instance:
    refuse_filming(args)
    if args.async_envs:
        raise BadInput("--async-envs is for single environments, and this simulator is vectorized itself")
    is_pool = args.vectorize == "envpool"
    simulator = make_pool(args, args.env_id, settings_of(args, OUR_SETTINGS)) if is_pool else make_native(args)
    with ExitStack() as stack:
        stack.callback(simulator.close)
        instance = Instance(simulator, with_wrappers(simulator, args.wrappers))
        stack.pop_all()
    return instance
