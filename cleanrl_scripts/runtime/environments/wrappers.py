"""--wrappers: importing them, and putting them around an environment."""

import importlib
from collections.abc import Callable, Sequence
from inspect import signature
from operator import attrgetter

import gymnasium as gym

from ..errors import BadInput, explaining
from ..flags.ranges import split_wrapper
from .guard import Guard

# These cast observations to the type that the space declares, so a value that does not fit must be caught before them.
CASTING = (gym.wrappers.FlattenObservation, gym.wrappers.FrameStackObservation)


def load_wrapper(module: str, attribute: str) -> Callable:
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise BadInput(f"--wrappers {module}:{attribute}: {error}") from error
    with explaining(f"--wrappers {module}:{attribute} does not exist"):
        return attrgetter(attribute)(found)


def check_arguments(name: str, wrapper: Callable, arguments: dict) -> None:
    try:
        signature(wrapper).bind(None, **arguments)
    except TypeError as error:
        raise BadInput(f"""--wrappers {name}: {error}; give arguments as '{name}={{"name": 1}}'""") from None
    except ValueError:  # compiled code has no signature
        pass


def wrapped(env: gym.Env, texts: Sequence[str]) -> gym.Env:
    for text in texts:
        module, attribute, arguments = split_wrapper(text)
        name, wrapper = f"{module}:{attribute}", load_wrapper(module, attribute)
        check_arguments(name, wrapper, arguments)
        env = wrapper(Guard(env) if wrapper in CASTING else env, **arguments)
        if not isinstance(env, gym.Env):
            raise BadInput(f"--wrappers {name} returned {type(env).__name__}, and not an environment")
    return env
