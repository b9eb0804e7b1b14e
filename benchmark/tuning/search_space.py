"""Parses --space into Optuna's distributions."""

import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from cleanrl_scripts.runtime.flags.secrets import without_secrets

from ..common.cli import UsageError
from ..common.config_values import literal
from ..launch.grid import hidden_values, split_values
from ..launch.jobs import Point

Space = dict[str, BaseDistribution]


def parse_space(texts: Mapping[str, str], kinds: Mapping[str, str]) -> Space:
    """`kinds` has what the script's help calls each flag's value. Choices lose their secrets."""
    return {flag: _distribution(flag, text, "FLOAT" in kinds.get(flag, "")) for flag, text in texts.items()}


def _distribution(flag: str, text: str, takes_fractions: bool) -> BaseDistribution:
    if len(choices := split_values(text)) > 1:
        return CategoricalDistribution(list(hidden_values(flag, choices)))
    log, ends = text.startswith("log:"), [literal(end) for end in text.removeprefix("log:").split(":")]
    if len(ends) != 2 or not all(type(end) in (int, float) and math.isfinite(end) for end in ends):
        raise UsageError(
            f"--space {flag}={without_secrets(text)} must be log:LOW:HIGH, LOW:HIGH, or choices such as A,B"
        )
    low, high = ends
    if low >= high or (log and low <= 0):
        raise UsageError(f"--space {flag}={text}: LOW must be below HIGH{', and above 0' if log else ''}")
    if isinstance(low, int) and isinstance(high, int) and not takes_fractions:
        return IntDistribution(low, high, log=log)
    return FloatDistribution(low, high, log=log)


def point_of(space: Space, params: Mapping[str, Any]) -> Point:
    """A trial's values as text. Six digits keep a command readable, and it is this text that is run."""
    return tuple((flag, f"{v:.6g}" if isinstance(v := params[flag], float) else str(v)) for flag in space)
