"""The ranges of flags, and the check that holds each flag to its own."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from inspect import isfunction
from numbers import Real
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from ..errors import BadInput, as_flag, explaining
from .groups import Flags
from .secrets import without_secrets

Range = tuple[float, float]  # the least and the greatest value; a value must also be finite
Rule = tuple[str, Callable[[Any], bool]]  # its wording, and a function that tells whether it holds
ABOVE_ZERO = math.ulp(0)

# Flags that most scripts have. The upper limits are far above real use: past them, a typing error hangs the machine.
COMMON: dict[str, Range] = {
    **dict.fromkeys(["seed", "learning_starts", "eval_episodes", "eval_frequency"], (0, 2**32 - 1)),
    **dict.fromkeys(["total_timesteps", "buffer_size", "eval_max_steps"], (1, math.inf)),
    **dict.fromkeys(["train_frequency", "gradient_steps", "target_network_frequency"], (1, math.inf)),
    **dict.fromkeys(["num_envs", "hidden_sizes"], (1, 16_384)),
    **dict.fromkeys(["batch_size", "num_steps", "num_minibatches"], (1, 1_048_576)),
    **dict.fromkeys(["frame_stack", "update_epochs"], (1, 1_024)),
    **dict.fromkeys(["gamma", "tau", "start_e", "end_e"], (0, 1)),
    **dict.fromkeys(["learning_rate", "exploration_fraction", "checkpoint_seconds"], (0, math.inf)),
    "screen_size": (1, 4_096),
}
NO_LIMIT: Rule = ("above 0, or None", lambda value: value is None or value > 0)  # infinity is a way to say "none"


def rules_for(bounds: Range) -> list[Rule]:
    """A tuple is held to them part by part. What is no number, such as None, is left to the script."""
    low, high = bounds

    def each(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def all_hold(value: Any) -> bool:
            parts = value if isinstance(value, tuple | list) else [value]
            return all(holds(part) for part in parts if isinstance(part, Real))

        return all_hold

    least = "above 0" if low == ABOVE_ZERO else f"{low:,} or more"
    if low == 0 and high < math.inf:
        return [(f"from 0 to {high:,}", each(lambda number: low <= number <= high))]
    return [
        ("finite", each(lambda number: -math.inf < number < math.inf)),
        (least, each(lambda number: number >= low)),
        (f"at most {high:,}", each(lambda number: number <= high)),
    ]


def own_rules(kind: Any) -> list[Rule]:
    """Those that a script's author has put on a flag's type: Annotated[float, "below 1", lambda value: value < 1]."""
    pairs = itertools.pairwise(get_args(kind)[1:] if get_origin(kind) is Annotated else ())
    return [(wording, holds) for wording, holds in pairs if isinstance(wording, str) and isfunction(holds)]


def split_wrapper(text: str) -> tuple[str, str, dict[str, Any]]:
    """The module, the name and the keyword arguments in one word of --wrappers."""
    name, equals, arguments = text.partition("=")
    module, colon, attribute = name.strip().partition(":")
    problem = f'--wrappers takes MODULE:NAME or MODULE:NAME={{"size": 4}}, not {without_secrets(text)!r}'
    if not (colon and all(part.isidentifier() for part in f"{module}.{attribute}".split("."))):
        raise BadInput(problem)
    with explaining(problem):
        return module, attribute, dict(json.loads(arguments).items()) if equals else {}


def check_texts(args: Flags) -> None:
    with explaining("""--env-kwargs must be a JSON object, such as '{"name": 1}'"""):
        json.loads(args.env_kwargs).keys()
    if isinstance(args.wrappers, str):
        raise BadInput("--wrappers takes several names; in a program, give it a tuple")
    for text in args.wrappers:
        split_wrapper(text)


def check_flags(args: Flags, ranges: Mapping[str, Range]) -> Flags:
    """The flags, with 1e6 for a count made an integer. A flag's own rules go first, then `ranges`, then COMMON."""
    hints, whole = get_type_hints(type(args), include_extras=True), {}
    known = {name: rules_for(bounds) for name, bounds in COMMON.items()} | {"max_grad_norm": [NO_LIMIT]}
    known |= {name: rules_for(bounds) for name, bounds in ranges.items()}
    for field in fields(args):
        value, kind = getattr(args, field.name), hints[field.name]
        plain = get_args(kind)[0] if get_origin(kind) is Annotated else kind
        if isinstance(value, float) and plain in (int, int | None):
            if not value.is_integer():
                raise BadInput(f"{as_flag(field.name)} must be a whole number, not {value}")
            value = whole[field.name] = int(value)
        for wording, holds in own_rules(kind) or known.get(field.name, []):
            if not holds(value):
                raise BadInput(f"{as_flag(field.name)} must be {wording}, not {value}")
    check_texts(args)
    if args.eval_frequency and not args.eval_episodes:
        raise BadInput("--eval-frequency needs --eval-episodes of 1 or more")
    if args.stop_at_return is not None and not (args.eval_frequency and math.isfinite(args.stop_at_return)):
        raise BadInput("--stop-at-return needs a finite number, and an --eval-frequency at which to check it")
    return replace(args, **whole)
