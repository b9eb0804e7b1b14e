"""Chooses which of a filter's runs count in a report, and says why the others are left out."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from tqdm import tqdm

from ..common import atari_ids
from ..common.cli import UsageError
from ..common.config_values import BOOKKEEPING, spell
from ..common.table_formats import plain
from .filters import EVALUATION_RETURN, RETURN, Experiment
from .run_scores import SAME_BUDGET, Result, Run, UnreadableRun, lookup
from .success_rates import SUCCESS_RATES, success_result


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
    unfinished: list[Result] = field(default_factory=list)  # under --include-unfinished; they are left out too

    @property
    def seeds(self) -> set[str]:
        """Every seed that was tried, with whatever outcome."""
        runs = [result.run for result in self.results] + [entry.run for entry in self.left_out if not entry.replaced]
        return {run.seed for run in runs if run.seed}


Groups = dict[Experiment, dict[str, Group]]  # The inner keys are the report's rows: the first experiment's ids.
Tasks = dict[str, list[Run]]


def collect(source: Source, experiments: list[Experiment], allow_empty: bool, metric: int = 0) -> Groups:
    """`metric` is a position among each experiment's metrics."""
    found = {experiment: _by_task(experiment, source.find(experiment)) for experiment in experiments}
    present = {atari_ids.task(e.env_id_of(runs[0])): e.env_id_of(runs[0]) for e in found for runs in found[e].values()}
    for experiment in experiments:
        empty = [env_id for env_id in experiment.env_ids if not _as_played(env_id, found[experiment])]
        if not found[experiment] or (empty and len(empty) == len(experiment.env_ids)):
            raise UsageError(_no_match(source, experiment, experiment.env_ids))
        if empty and not allow_empty:
            raise UsageError(f"{_no_match(source, experiment, empty)}\nTo report the rest, add --no-check-empty-runs.")
    rows = _named_rows(found) or [[env_id] * len(found) for env_id in sorted(present.values())]
    groups: Groups = {experiment: {} for experiment in experiments}
    for env_ids in tqdm(rows, desc="Reading runs", unit="environment", leave=False, disable=None):
        for experiment, group in _row(found, env_ids, metric).items():
            groups[experiment][env_ids[0]] = group
    return groups


def collect_metrics(source: Source, experiments: list[Experiment], allow_empty: bool) -> list[Groups]:
    """For each metric. Where too few episodes have ended for the training return, the evaluation's is added."""
    found = [collect(source, experiments, allow_empty, index) for index in range(len(experiments[0].metrics))]
    cells = [group for experiment, cells in found[0].items() if experiment.metric == RETURN for group in cells.values()]
    is_short = any(result.is_too_short() for group in cells for result in group.results)
    has_none = any(f"logged no {RETURN}" in entry.reason for group in cells for entry in group.left_out)
    if (is_short or has_none) and EVALUATION_RETURN not in experiments[0].metrics:
        for experiment in experiments:
            experiment.more_metrics = [*experiment.more_metrics, EVALUATION_RETURN]
        evaluations = collect(source, experiments, allow_empty, len(found))
        found += [evaluations] * any(group.results for cells in evaluations.values() for group in cells.values())
    return found


def add_unfinished(groups: Groups, metric: int) -> None:
    for experiment, cells in groups.items():
        tag, xaxis = experiment.metrics[metric], experiment.xaxis
        for group in cells.values():
            for run, _, replaced in group.left_out:
                if run.read_so_far and not replaced:
                    with suppress(UnreadableRun):
                        group.unfinished.append(Result.from_history(run, tag, xaxis, run.read_so_far(tag, xaxis)))


def _by_task(experiment: Experiment, runs: list[Run]) -> Tasks:
    tasks = defaultdict(list)
    for run in runs:
        tasks[atari_ids.task(experiment.env_id_of(run))].append(run)
    for task in list(tasks):  # A job that left no settings does not say which emulator it was to use.
        if atari_ids.POOL + task in tasks and all(run.problem and "vectorize" not in run.config for run in tasks[task]):
            tasks[atari_ids.POOL + task] += tasks.pop(task)
    return tasks


def _as_played(env_id: str, tasks: Tasks) -> set[str]:
    """What stands before the id in the names of its runs' tasks: nothing, or for EnvPool's Atari its mark."""
    return {mark for mark in ("", atari_ids.POOL) if atari_ids.task(mark + env_id) in tasks}


def _named_rows(found: dict[Experiment, Tasks]) -> list[list[str]]:
    """Each experiment's id in each row. An Atari id gets a row for each emulator that has played it."""
    rows: dict[str, list[str]] = {}
    for env_ids in zip(*(experiment.env_ids for experiment in found), strict=True):
        marks = set().union(*map(_as_played, env_ids, found.values()))
        for mark in sorted(marks or {""}):
            row = [env_id if atari_ids.is_envpools(env_id) else mark + env_id for env_id in env_ids]
            rows.setdefault(atari_ids.task(row[0]), row)
    return list(rows.values())


def _row(found: dict[Experiment, Tasks], env_ids: list[str], metric: int) -> dict[Experiment, Group]:
    def read(others_have_it: bool) -> dict[Experiment, Group]:
        return {
            experiment: _group(experiment, env_id, tasks.get(atari_ids.task(env_id), []), metric, others_have_it)
            for (experiment, tasks), env_id in zip(found.items(), env_ids, strict=True)
        }

    row = read(others_have_it=False)
    is_rate = any(experiment.metrics[metric] in SUCCESS_RATES for experiment in found)
    if is_rate and any(group.results for group in row.values()) and any(group.left_out for group in row.values()):
        return read(others_have_it=True)  # or the seeds that never succeeded would drop out of the mean
    return row


def _group(experiment: Experiment, env_id: str, runs: list[Run], metric: int, others_have_it: bool) -> Group:
    """Only the runs of the largest budget count, so that a smoke test displaces nothing and lowers no mean.

    Among those a seed counts once, by its newest finished run: repeats of a seed are not independent evidence.
    """
    results, problems, tag = {}, {}, experiment.metrics[metric]
    result_of = partial(success_result, others_have_it=others_have_it) if tag in SUCCESS_RATES else Result.of
    for run in runs:
        try:
            results[run] = result_of(run, tag, experiment.xaxis)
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
        return f"its budget is {run.budget:,.0f} steps, and only runs of {longest:,.0f} steps are used; {advice}"
    stops_at_target = "minutes" in run.config  # as in benchmark.race, whose shortest runs are its best
    if run.budget is None and not stops_at_target and result and 2 * result.budget < longest:
        return f"it ends at step {result.budget:,.0f}, and only runs of {longest:,.0f} steps are used"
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
