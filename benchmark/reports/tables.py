"""Builds the tables of a report, with their columns."""

import math
from collections.abc import Callable

import numpy as np

from ..common.table_formats import Table
from ..reading.filters import Experiment
from ..reading.run_scores import Result
from ..reading.select_runs import Group, Groups
from ..reading.success_rates import SUCCESS_RATES
from ..stats.config_differences import KINDS, differences, mixed_settings
from ..stats.interquartile_mean import Aggregate
from ..stats.metrics import LAST_TENTH, span_of
from ..stats.ranking import Rank
from ..stats.verdicts import Comparison, Verdict
from .flags import TIME_UNITS

NOTHING = "n/a"
SPREAD = "mean ± standard deviation over seeds"
SIDES = "Each side is the mean over n seeds, of each run's mean over the last tenth of its steps or of its runtime."
CHANGES = " A change is a difference of means, or a ratio of geometric means, with its confidence interval."


def _grid(title: str, groups: Groups, cell: Callable[[Group], str]) -> Table:
    rows = [[row, *(cell(cells[row]) for cells in groups.values())] for row in next(iter(groups.values()))]
    return Table(title, ["Environment", *(experiment.label for experiment in groups)], rows)


def _spread(values: list[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values):.2f}" if values else NOTHING


def _fine_spread(values: list[float]) -> str:
    """With as many digits as a verdict shows, for numbers below 1."""
    size = max(abs(np.mean(values)), np.std(values)) if values else 0
    if not 0 < size < 1:
        return _spread(values)
    decimals = 3 - math.floor(math.log10(size))
    return f"{np.mean(values):.{decimals}f} ± {np.std(values):.{decimals}f}"


def _mean(values: list[float]) -> str:
    return np.format_float_positional(np.mean(values), 6, fractional=False, trim="-") if values else NOTHING


def _runtimes(group: Group, unit: str) -> list[float]:
    return [result.runtime_s / TIME_UNITS[unit] for result in group.results]


def score_table(groups: Groups, name: str, span: str) -> Table:
    """The figures that verdicts rest on."""
    part = "mean over the last tenth of its steps" if span == LAST_TENTH else span
    title = f"{name} (each run's {part}; {SPREAD})"
    return _grid(title, groups, lambda group: _fine_spread([result.score for result in group.results]))


def last_rows_table(groups: Groups, window: int) -> Table:
    """openrlbenchmark's definition, for its own files: each run's mean over its last rows, then mean ± std."""

    def cell(group: Group) -> str:
        return _spread([result.curve.values[-window:].mean() for result in group.results])

    return _grid("", groups, cell)


def runtime_table(groups: Groups, unit: str) -> Table:
    return _grid(f"Runtime ({unit}) ({SPREAD})", groups, lambda group: _fine_spread(_runtimes(group, unit)))


def runtime_means(groups: Groups, unit: str) -> Table:
    """Bare numbers, as in openrlbenchmark's file."""
    return _grid(f"Runtime ({unit})", groups, lambda group: _mean(_runtimes(group, unit)))


def average_runtime_table(groups: Groups, unit: str) -> Table:
    rows = []
    for experiment, cells in groups.items():
        means = [np.mean(_runtimes(group, unit)) for group in cells.values() if group.results]
        average = f"{np.mean(means):.2f}" if means else NOTHING
        rows.append([experiment.label, average, f"{len(means)} of {len(cells)}"])
    return Table(f"Runtime ({unit}) Average", ["Experiment", "Average Runtime", "Environments"], rows)


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.4g}"


def _change(verdict: Verdict) -> str:
    is_share = verdict.env_id is None and verdict.metric not in SUCCESS_RATES

    def show(value: float) -> str:
        if verdict.metric == "runtime":
            return f"{value:.2f}x" if value < 1000 else f"{value:.0e}x"
        return f"{value:+.1%}" if is_share else _number(value, "+")

    if verdict.estimate is None:
        return NOTHING
    return show(verdict.estimate) + (f" ({' to '.join(map(show, verdict.interval))})" if verdict.interval else "")


def verdict_table(comparison: Comparison, unit: str) -> Table:
    def side(verdict: Verdict, values: list[float]) -> str:
        if not values:
            return "" if verdict.env_id is None else NOTHING
        mean = float(np.mean(values))
        shown = f"{_number(mean / TIME_UNITS[unit])} {unit}" if verdict.metric == "runtime" else _number(mean)
        return f"{shown} (n={len(values)})"

    def heading(verdict: Verdict) -> str:
        details = span_of(verdict.metric) + ", lower is better" * verdict.lower_is_better
        return verdict.metric if verdict.metric == "runtime" else f"{verdict.metric} ({details})"

    order = [verdict.metric for verdict in comparison.pooled]
    rows = [
        [
            heading(v),
            v.env_id or "pooled",
            v.verdict,
            side(v, v.baseline_values),
            side(v, v.candidate_values),
            _change(v),
            "; ".join(v.notes),
        ]
        for v in sorted(comparison.pooled + comparison.verdicts, key=lambda verdict: order.index(verdict.metric))
    ]
    header = ["Metric", "Environment", "Verdict", "Baseline", "Candidate", "Change (interval)", "Notes"]
    title = f"{comparison.candidate.label} against the baseline {comparison.baseline.label}"
    others = "".join(f" For {name} it is the {span_of(name)}." for name in order if span_of(name) != LAST_TENTH)
    return Table(title, header, rows, SIDES + others + CHANGES)


def all_verdicts_table(comparisons: list[Comparison], unit: str) -> Table:
    """One table for a paper. It leaves out the notes, and names the sides only if there are several comparisons."""
    header, rows, note = [], [], ""
    for comparison in comparisons:
        table, is_one_of_many = verdict_table(comparison, unit), len(comparisons) > 1
        header, note = ["Experiment", "Against"] * is_one_of_many + table.header[:-1], table.note
        rows += [[comparison.candidate.label, comparison.baseline.label] * is_one_of_many + r[:-1] for r in table.rows]
    return Table(table.title if len(comparisons) == 1 else "Verdicts", header, rows, note)


def ranking_table(places: list[Rank], groups: Groups, name: str, span: str) -> Table:
    def runs(experiment: Experiment) -> str:
        usable = sum(len(group.results) for group in groups[experiment].values())
        lost = sum(not entry.replaced for group in groups[experiment].values() for entry in group.left_out)
        return f"{usable} of {usable + lost}"

    rows = []
    for number, (experiment, score, interval, behind) in enumerate(places, 1):
        span = "{:.3f} to {:.3f}".format(*interval) if interval else NOTHING
        standing = "leader" if number == 1 else "behind" if behind else "cannot be told apart"
        rows.append([str(number), experiment.label, f"{score:.3f}", span, runs(experiment), standing])
    ranked = [place.experiment for place in places]
    for experiment in groups if places else ():
        if experiment not in ranked:
            rows.append([NOTHING, experiment.label, NOTHING, NOTHING, runs(experiment), "lacks an environment"])
    leaders, note = [place.experiment.label for place in places if not place.behind], ""
    if len(leaders) > 1:
        note = f"These seeds cannot tell the leaders apart: {'; '.join(leaders)}."
    elif len(places) > 1:
        note = f"{leaders[0]} is ahead of all the others that are ranked."
    header = ["Rank", "Experiment", "Score", "95% interval", "Runs", "Against the leader"]
    return Table(f"Ranking by {name} (mean normalised score, {span} of each run)", header, rows, note)


def merged(tables: list[Table]) -> Table:
    """The rows of tables of one kind, each once."""
    rows = dict.fromkeys(tuple(row) for table in tables for row in table.rows)
    return Table(tables[0].title, tables[0].header, list(map(list, rows)))


def aggregate_table(aggregates: dict[Experiment, Aggregate], name: str, span: str) -> Table:
    rows = [
        [experiment.label, f"{iqm:.3f}", "{:.3f} to {:.3f}".format(*interval) if interval else NOTHING, str(count)]
        for experiment, (iqm, interval, count) in aggregates.items()
    ]
    header = ["Experiment", "IQM", "95% interval", "Environments"]
    return Table(f"Interquartile mean (IQM) of normalised {name} ({span} of each run)", header, rows)


def seed_table(groups: Groups, unit: str, name: str, span: str) -> Table:
    def describe(result: Result) -> list[str]:
        runtime = _number(result.runtime_s / TIME_UNITS[unit])
        return [result.run.seed or NOTHING, _number(result.score), runtime, result.run.name]

    rows = [
        [row, experiment.label, *describe(result)]
        for row in next(iter(groups.values()))
        for experiment, cells in groups.items()
        for result in cells[row].results
    ]
    header = ["Environment", "Experiment", "Seed", f"{name}, {span}", f"Runtime ({unit})", "Run"]
    return Table(f"Single seeds: {name}", header, rows)


def difference_table(groups: Groups) -> Table:
    """Looks at each environment alone, since tuned settings differ between them, and joins equal findings."""
    found: dict[tuple[str, ...], list[str]] = {}
    rows = list(next(iter(groups.values())))
    for kind in KINDS:
        for row in rows:
            results = [cells[row].results for cells in groups.values()]
            for _, key, values in differences([side for side in results if side], kind):
                recorded = iter(values)
                texts = [(", ".join(next(recorded)) or "not recorded") if side else NOTHING for side in results]
                found.setdefault((kind, key, *texts), []).append(row)
    table = [[*finding, "all" if where == rows else ", ".join(where)] for finding, where in found.items()]
    header = ["Kind", "Name", *(experiment.label for experiment in groups), "Environments"]
    return Table("Settings, code, versions and hardware that differ", header, table)


def left_out_table(groups: Groups) -> Table:
    rows = [
        [experiment.label, row, run.location, reason]
        for experiment, cells in groups.items()
        for row, group in cells.items()
        for run, reason, _ in group.left_out
    ]
    return Table("Runs left out", ["Experiment", "Environment", "Run", "Why"], rows)


def warning_table(groups: Groups) -> Table:
    rows = []
    for experiment, cells in groups.items():
        for row, group in cells.items():
            texts = [f"{r.run.name}: {warning}" for r in group.results for warning in dict.fromkeys(r.run.warnings)]
            if mixed := mixed_settings(group.results):
                texts.append(f"its runs differ in {', '.join(mixed)}")
            rows += [[experiment.label, row, text] for text in texts]
    return Table("Warnings", ["Experiment", "Environment", "Warning"], rows)
