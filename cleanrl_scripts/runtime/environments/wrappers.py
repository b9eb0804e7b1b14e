"""--wrappers: importing them, and putting them around an environment."""

import importlib
from collections.abc import Callable, Sequence
from inspect import signature
from operator import attrgetter
from typing import Any

import gymnasium as gym

from ..errors import BadInput, explaining
from ..flags.ranges import split_wrapper


def load_wrapper(module: str, attribute: str) -> Callable:
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise BadInput(f"--wrappers {module}:{attribute}: {error}") from error
    with explaining(f"--wrappers {module}:{attribute} does not exist"):
        wrapper = attrgetter(attribute)(found)
    if not callable(wrapper):
        raise BadInput(f"--wrappers {module}:{attribute} is a {type(wrapper).__name__}, and cannot be called")
    return wrapper


def fitted(name: str, wrapper: Callable, arguments: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuples, so a list becomes one where the wrapper asks for that, as ResizeObservation does."""
    try:
        parameters = signature(wrapper).parameters
        signature(wrapper).bind(None, **arguments)
    except TypeError as error:
        raise BadInput(f"""--wrappers {name}: {error}; give arguments as '{name}={{"name": 1}}'""") from None
    except ValueError:  # compiled code has no signature
        return arguments
    tuples = {key for key, parameter in parameters.items() if "tuple" in str(parameter.annotation).lower()}
    return {key: tuple(value) if key in tuples and type(value) is list else value for key, value in arguments.items()}


def wrapped(env: gym.Env, texts: Sequence[str]) -> gym.Env:
    for text in texts:
        module, attribute, arguments = split_wrapper(text)
        name, wrapper = f"{module}:{attribute}", load_wrapper(module, attribute)
        env = wrapper(env, **fitted(name, wrapper, arguments))
        if not isinstance(env, gym.Env):
            raise BadInput(f"--wrappers {name} returned {type(env).__name__}, and not an environment")
    return env
