"""Sorts the runs that each filter selects into those that count and those that are only listed."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tqdm import tqdm

from ..common import atari
from ..common.cli import UsageError
from ..common.settings import BOOKKEEPING, spell
from ..common.tables import plain
from .filters import Experiment
from .runs import SAME_BUDGET, Result, Run, UnreadableRun, lookup


class Source(Protocol):
    @property
    def name(self) -> str:
        """What a message calls it."""

    def find(self, experiment: Experiment) -> list[Run]:
        """The runs that the filter selects."""

    def sample(self, experiment: Experiment) -> list[Run]:
        """Runs to show to someone whose filter selected none."""


class LeftOut(NamedTuple):
    run: Run
    reason: str
    replaced: bool  # A later run of its seed, or the longer runs, count in its place. So nothing is missing.


@dataclass
class Group:
    """One experiment's runs on one environment."""

    env_id: str
    results: list[Result] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def seeds(self) -> set[str]:
        """Every seed that was tried, with whatever outcome."""
        runs = [result.run for result in self.results] + [entry.run for entry in self.left_out if not entry.replaced]
        return {run.seed for run in runs if run.seed}


Groups = dict[Experiment, dict[str, Group]]  # The inner keys are the report's rows: the first experiment's ids.


def collect(source: Source, experiments: list[Experiment], allow_empty: bool, metric: int = 0) -> Groups:
    """`metric` is a position among each experiment's metrics."""
    found = {experiment: _by_task(experiment, source.find(experiment)) for experiment in experiments}
    present = {atari.task(e.env_id_of(runs[0])): e.env_id_of(runs[0]) for e in found for runs in found[e].values()}
    env_ids = {experiment: experiment.env_ids or sorted(present.values()) for experiment in experiments}
    for experiment in experiments:
        empty = [env_id for env_id in env_ids[experiment] if atari.task(env_id) not in found[experiment]]
        if len(empty) == len(env_ids[experiment]):
            raise UsageError(_no_match(source, experiment, experiment.env_ids))
        if empty and experiment.env_ids and not allow_empty:
            raise UsageError(f"{_no_match(source, experiment, empty)}\nTo report the rest, add --no-check-empty-runs.")
    groups: Groups = {experiment: {} for experiment in experiments}
    cells = [(e, *ids) for e in experiments for ids in zip(env_ids[experiments[0]], env_ids[e], strict=True)]
    for experiment, row, env_id in tqdm(cells, desc="Reading runs", unit="group", leave=False, disable=None):
        groups[experiment][row] = _group(experiment, env_id, found[experiment].get(atari.task(env_id), []), metric)
    return groups


def _by_task(experiment: Experiment, runs: list[Run]) -> dict[str, list[Run]]:
    tasks = defaultdict(list)
    for run in runs:
        tasks[atari.task(experiment.env_id_of(run))].append(run)
    return tasks


def _group(experiment: Experiment, env_id: str, runs: list[Run], metric: int) -> Group:
    """Only the runs of the largest budget count, so that a smoke test displaces nothing and lowers no mean.

    Among those a seed counts once, by its newest finished run: repeats of a seed are not independent evidence.
    """
    results, problems = {}, {}
    for run in runs:
        try:
            results[run] = Result.of(run, experiment.metrics[metric], experiment.xaxis)
        except UnreadableRun as error:
            problems[run] = str(error)
    group, longest = Group(env_id), max((result.budget for result in results.values()), default=0)
    for run in sorted(runs, key=lambda run: (int(run.started), not run.problem, run.name), reverse=True):
        newer = next((result.run for result in group.results if run.seed and result.run.seed == run.seed), None)
        if reason := _too_short(run, results.get(run), longest):
            group.left_out.append(LeftOut(run, reason, replaced=True))
        elif newer:
            group.left_out.append(LeftOut(run, _why_replaced(run, newer), replaced=True))
        elif run in problems:
            group.left_out.append(LeftOut(run, problems[run], replaced=False))
        else:
            group.results.append(results[run])
    group.results.sort(key=lambda result: (len(result.run.seed or ""), result.run.seed or ""))
    return group


def _too_short(run: Run, result: Result | None, longest: float) -> str:
    """A run that states no budget is known only by its last logged step, which varies much more."""
    if run.budget is not None and run.budget * SAME_BUDGET < longest:
        advice = "--group-by total_timesteps shows both"
        return f"its budget is {run.budget:,.0f} steps, and the runs of {longest:,.0f} count; {advice}"
    if run.budget is None and result and 2 * result.budget < longest:
        return f"it ends at step {result.budget:,.0f}, and the runs of {longest:,.0f} count"
    return ""


def _why_replaced(run: Run, newer: Run) -> str:
    reason = f"{run.problem or 'its seed is repeated'}; the newer {newer.name} counts"
    if not run.problem and (keys := " ".join(_differing_settings(run, newer))):
        reason += f", but they differ in {keys}: --group-by {keys} keeps them apart"
    return reason


def _differing_settings(run: Run, other: Run) -> list[str]:
    keys = sorted((run.config.keys() | other.config.keys()) - BOOKKEEPING)
    known = [key for key in keys if all(key in each.config or each.predates(key) for each in (run, other))]
    return [key for key in known if spell(run.setting(key)) != spell(other.setting(key))]


def _no_match(source: Source, experiment: Experiment, env_ids: list[str]) -> str:
    tags, envs = defaultdict(set), defaultdict(set)
    for run in source.sample(experiment):
        name = str(lookup(run.config, experiment.name_key) or f"({run.name}, which has no {experiment.name_key})")
        tags[name].update(run.tags or [])
        envs[name].add(experiment.env_id_of(run))
    lines = []
    for name in sorted(tags):
        lines += [f"  {name}", f"    tags: {', '.join(sorted(tags[name])) or 'none'}"]
        lines += [f"    environments: {', '.join(sorted(envs[name]))}"]
    where = f" on {', '.join(env_ids)}" if env_ids else ""
    heading = f"{experiment.text!r} matches no run{where} in {source.name}."
    return "\n".join([f"{heading} It has:", *map(plain, lines)]) if lines else f"{heading} It has no runs at all."
