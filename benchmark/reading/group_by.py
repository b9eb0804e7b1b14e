"""--group-by: splits each filter's runs into one experiment for each value of some flags."""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..common import atari_ids
from ..common.cli import UsageError
from ..common.config_values import spell, typed
from .filters import Experiment
from .run_scores import Run, lookup
from .select_runs import Source

Pairs = list[tuple[Experiment, Experiment]]  # each candidate with its baseline
ABSENT = "not recorded"


class CachedSource:
    """A source that asks another at most once for each experiment, and can be told an experiment's runs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.runs: dict[Experiment, list[Run]] = {}

    @property
    def name(self) -> str:
        return self.source.name

    def find(self, experiment: Experiment) -> list[Run]:
        if experiment not in self.runs:
            self.runs[experiment] = self.source.find(experiment)
        return self.runs[experiment]

    def sample(self, experiment: Experiment) -> list[Run]:
        return self.source.sample(experiment)


def group_by(
    selection: CachedSource, experiments: list[Experiment], pairs: Pairs, settings: Sequence[str]
) -> tuple[list[Experiment], Pairs]:
    """A column's baseline is that of the same values under its filter's baseline, or else the first column there."""
    keys = _known_keys(settings, [run for experiment in experiments for run in selection.find(experiment)])
    columns = {experiment: _split(selection, experiment, keys, len(experiments) > 1) for experiment in experiments}
    matched = []
    for candidate, baseline in pairs or [(experiment, experiment) for experiment in experiments]:
        first = next(iter(columns[baseline].values()))
        for values, column in columns[candidate].items():
            matched.append((column, first if candidate is baseline else columns[baseline].get(values, first)))
    everything = [column for split in columns.values() for column in split.values()]
    return everything, [(column, baseline) for column, baseline in matched if column is not baseline]


def _has(run: Run, key: str) -> bool:
    return key in run.config or run.predates(key) or lookup(run.config, key) is not None


def _known_keys(settings: Sequence[str], runs: list[Run]) -> list[str]:
    keys = [name if any(_has(run, name) for run in runs) else name.replace("-", "_") for name in settings]
    for key in keys:
        if runs and not any(_has(run, key) for run in runs):
            near = difflib.get_close_matches(key, {name for run in runs for name in run.config}, 1)
            advice = f"; did you mean {near[0]}?" if near else ""
            raise UsageError(f"--group-by {key}: no selected run has this setting{advice}")
    return list(dict.fromkeys(keys))


def _split(
    selection: CachedSource, experiment: Experiment, keys: list[str], is_one_of_many: bool
) -> dict[tuple[str, ...], Experiment]:
    tasks, runs, unplaced = set(map(atari_ids.task, experiment.env_ids)), defaultdict(list), []
    for run in selection.find(experiment):
        values = tuple(spell(run.setting(key)) if _has(run, key) else ABSENT for key in keys)
        task = atari_ids.task(experiment.env_id_of(run))
        if run.problem and ABSENT in values:  # It may belong to any column, so each lists it.
            unplaced.append(run)
        elif not tasks or task in tasks or task.removeprefix(atari_ids.POOL) in tasks:
            runs[values].append(run)
    columns = {}
    prefix = [experiment.label] if is_one_of_many or experiment.label != experiment.text else []
    for values in sorted(runs, key=lambda values: list(map(_order, values))):
        label = ", ".join(prefix + [f"{key}={value or 'none'}" for key, value in zip(keys, values, strict=True)])
        columns[values] = replace(experiment, label=label, text=label)
        selection.runs[columns[values]] = runs[values] + unplaced
    return columns or {(): experiment}


def _order(text: str) -> list[tuple[bool, Any]]:
    """Numbers by size, before words."""
    parts = value if isinstance(value := typed(text), list) else [value]
    return [(False, part) if isinstance(part, int | float) else (True, str(part)) for part in parts]
