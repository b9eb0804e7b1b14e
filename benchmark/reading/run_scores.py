"""A run's learning curve and its final score, whether it comes from a folder or from W&B."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from cleanrl_scripts.runtime.storage.formats import as_made

from ..common.run_files import as_number, is_number

FINAL_SHARE = 0.1  # A run's score is its mean over this last share of its steps.
EPISODIC = ("charts/episodic_return", "charts/episodic_length", "charts/success_rate")
SAME_BUDGET = 1.02  # A run's last step depends on its number of environments, and on when it last logged.


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @classmethod
    def sorted(cls, steps: np.ndarray, seconds: np.ndarray, values: np.ndarray) -> Self:
        order = np.argsort(steps, kind="stable")
        return cls(steps[order], seconds[order], values[order])

    def smoothed(self, window: int) -> np.ndarray:
        """Each value's mean with the `window - 1` before it."""
        sums = np.concatenate([[0], np.cumsum(self.values)])
        ends = np.arange(1, len(sums))
        starts = (ends - window).clip(min=0)
        return (sums[ends] - sums[starts]) / (ends - starts)


class History(NamedTuple):
    curve: Curve
    final_step: float
    runtime_s: float


class UnreadableRun(Exception):
    """The message says why the run's numbers cannot be used."""


@dataclass(eq=False)
class Run:
    """The cheap facts about a run. Its history is read only if a filter selects it."""

    name: str
    location: str  # a folder or a URL
    config: dict[str, Any]
    tags: list[str] | None  # None: lost with an unreadable run.json
    started: float  # or when a sweep last asked for it
    problem: str = ""  # why it cannot count, if that is known without its history
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    read: Callable[[str, str], History] | None = None  # takes the metric and the x axis
    ours: bool = False  # made by one of our scripts, so that a flag which it lacks is one that came later
    code: dict[str, str] = field(default_factory=dict)  # digests of its algorithm, its runtime and its local modules
    is_sampled: bool = False  # only some rows of a history were read

    @property
    def budget(self) -> float | None:
        """The steps that it was to take, if it says."""
        planned = as_number(self.config.get("total_timesteps"))
        return planned if is_number(planned) else None

    def history(self, metric: str, xaxis: str) -> History:
        if self.problem or self.read is None:
            raise UnreadableRun(self.problem)
        return self.read(metric, xaxis)

    def setting(self, key: str) -> Any:
        """The value that the run was made with, even if its script did not have that flag yet."""
        return as_made(self.config)[key] if self.predates(key) else lookup(self.config, key)

    def predates(self, key: str) -> bool:
        return self.ours and key in as_made(self.config)

    @property
    def seed(self) -> str | None:
        return None if self.config.get("seed") is None else str(self.config["seed"]).removesuffix(".0")


@dataclass(eq=False)
class Result:
    """A finished run and its numbers."""

    run: Run
    curve: Curve
    score: float
    runtime_s: float
    budget: float

    @classmethod
    def of(cls, run: Run, metric: str, xaxis: str) -> Self:
        return cls.from_history(run, metric, run.history(metric, xaxis))

    @classmethod
    def from_history(cls, run: Run, metric: str, history: History) -> Self:
        (steps, seconds, values), final_step, runtime_s = history
        if len(values) == 0:
            raise UnreadableRun(f"it logged no {metric}")
        final = values[steps > (1 - FINAL_SHARE) * final_step]
        num_envs = as_number(run.config.get("num_envs"))
        least = int(num_envs) if metric in EPISODIC and is_number(num_envs) and num_envs > 1 else 1
        if len(final) == 0:
            stand_in = "value stands" if least == 1 else f"{least} values stand"
            run.warnings.append(f"it logged no {metric} in its last tenth, so its last {stand_in} in")
        if len(final) < least:  # many environments may all end their episodes together
            final = values[-least:]
        if not np.isfinite(final).all():
            raise UnreadableRun(f"its final {metric} is not finite")
        finite = np.isfinite(values)
        curve = Curve(steps[finite], seconds[finite], values[finite])
        return cls(run, curve, float(final.mean()), runtime_s, run.budget or final_step)


def lookup(config: Mapping[str, Any], key: str) -> Any:
    """Follows a dotted key into nested settings, skipping the `.value` that W&B's raw form puts in."""
    if key in config:
        return config[key]
    found: Any = config
    for part in key.split("."):
        if isinstance(found, Mapping) and part in found:
            found = found[part]
        elif part != "value":
            return None
    return found
