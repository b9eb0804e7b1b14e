"""The ranges of flags, and the check that holds each flag to its own."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from inspect import isfunction
from typing import Annotated, Any, get_type_hints

from .errors import BadInput, as_flag, explaining, warn
from .interface import Flags

# A rule is its wording, then a function that tells whether it holds.
Count = Annotated[int, "1 or more", lambda value: value >= 1]
Whole = Annotated[int, "from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32]
Amount = Annotated[float, "finite and 0 or more", lambda value: 0 <= value < math.inf]
Positive = Annotated[float, "finite and above 0", lambda value: 0 < value < math.inf]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]
Sizes = Annotated[tuple[int, ...], "1 or more each", lambda sizes: all(size >= 1 for size in sizes)]
Limit = Annotated[float | None, "above 0, or None", lambda value: value is None or value > 0]


def at_most(kind: Any, limit: int) -> Any:
    """A limit far above real use, past which a typing error would hang the machine."""

    def holds(value: Any) -> bool:
        return all(part <= limit for part in (value if isinstance(value, tuple | list) else [value]))

    return Annotated[kind, f"at most {limit:,}", holds]


def rules_of(kind: Any) -> list[tuple[str, Any]]:
    pairs = itertools.pairwise(getattr(kind, "__metadata__", ()))
    return [(wording, holds) for wording, holds in pairs if isinstance(wording, str) and isfunction(holds)]


def with_home(args: Flags) -> Flags:
    """A shell leaves the ~ in `--runs-dir=~/runs` alone."""
    paths = {name: getattr(args, name) for name in ("runs_dir", "eval", "resume", "init_from")}
    args = replace(args, **{name: os.path.expanduser(path) for name, path in paths.items() if path is not None})
    return replace(args, init_from=args.init_from and os.path.abspath(args.init_from))  # a resume may start elsewhere


def check_flags(args: Flags, ranges: Mapping[str, Any]) -> Flags:
    """The flags, with 1e6 for a count made an integer. Rules on a flag's own type come before those in `ranges`."""
    hints, whole = get_type_hints(type(args), include_extras=True), {}
    for field in fields(args):
        value, kind = getattr(args, field.name), hints[field.name]
        if isinstance(value, float) and int in (kind, getattr(kind, "__origin__", None)):
            if not value.is_integer():
                raise BadInput(f"{as_flag(field.name)} must be a whole number, not {value}")
            value = whole[field.name] = int(value)
        for wording, holds in rules_of(kind) or rules_of(ranges.get(field.name)):
            if not holds(value):
                raise BadInput(f"{as_flag(field.name)} must be {wording}, not {value}")
    with explaining("""--env-kwargs must be a JSON object, such as '{"name": 1}'"""):
        json.loads(args.env_kwargs).keys()
    if args.eval_frequency and not args.eval_episodes:
        raise BadInput("--eval-frequency needs --eval-episodes of 1 or more")
    if args.stop_at_return is not None and not (args.eval_frequency and math.isfinite(args.stop_at_return)):
        raise BadInput("--stop-at-return needs a finite number, and an --eval-frequency at which to check it")
    if args.eval_frequency > args.total_timesteps and not args.eval:
        warn("there will be no best model: --eval-frequency is above --total-timesteps")
    if getattr(args, "learning_starts", 0) >= args.total_timesteps and not args.eval:
        warn("nothing will be learned: --learning-starts is not below --total-timesteps")
    if args.num_envs * (getattr(args, "num_steps", 0) - 1) >= args.total_timesteps and not args.eval:
        warn("nothing will be learned: --total-timesteps is below one rollout, --num-steps times --num-envs")
    return replace(args, **whole)
