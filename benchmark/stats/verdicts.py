"""Compares a candidate's groups with its baseline's."""

import math
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from ..common import atari
from ..reading.filters import Experiment
from ..reading.groups import Group, Groups
from ..reading.runs import Result
from .differences import different_budgets, different_hardware
from .intervals import Change, Finding, Outcome, decide, return_change, runtime_change
from .tolerance import Tolerance

EXIT_CODES: dict[Outcome, int] = {"regression": 1, "inconclusive": 3, "improvement": 0, "no regression": 0}


@dataclass
class Verdict:
    """One entry of OUTPUT.json. Its `estimate`, `interval` and `tolerance` share a unit.

    That is a difference for a return, a share of the scores' size for pooled returns, and a ratio for a runtime.
    """

    experiment: str
    baseline: str
    env_id: str | None  # None: pooled over environments
    metric: str
    verdict: Outcome = "inconclusive"
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    confidence: float | None = None
    tolerance: float | None = None
    baseline_values: list[float] = field(default_factory=list)  # one a seed
    candidate_values: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take(self, finding: Finding) -> None:
        mean, margin = finding.change.mean, finding.change.margin
        self.verdict, self.confidence = finding.outcome, finding.confidence
        if self.metric == "return":
            self.estimate, self.interval, self.tolerance = mean, (finding.low, finding.high), margin
        else:
            self.estimate, self.tolerance = _ratio(mean), _ratio(-margin)
            self.interval = (_ratio(finding.high), _ratio(finding.low))
        self.notes += [finding.reason] if finding.reason else []


@dataclass
class Comparison:
    candidate: Experiment
    baseline: Experiment
    verdicts: list[Verdict]
    pooled: list[Verdict]
    gaps: list[str]  # the candidate's failed and missing runs

    def outcome(self, metric: str | None = None) -> Outcome:
        outcomes = [v.verdict for v in self.verdicts + self.pooled if metric in (None, v.metric)]
        return worst([*outcomes, "inconclusive"] if self.gaps and metric is None else outcomes)


def worst(outcomes: list[Outcome]) -> Outcome:
    return min(outcomes, key=get_args(Outcome).index)


def _ratio(log_speed_up: float) -> float:
    return math.exp(min(-log_speed_up, 700))  # Two noisy seeds can give a bound that no float holds.


def compare_groups(
    groups: Groups, candidate: Experiment, baseline: Experiment, tolerances: dict[str, Tolerance], paired: bool
) -> Comparison:
    comparison = Comparison(candidate, baseline, [], [], _gaps(groups[baseline], groups[candidate]))
    for metric, tolerance in tolerances.items():
        judged, changes = [], []
        for row in groups[candidate]:
            verdict = Verdict(candidate.label, baseline.label, row, metric)
            comparison.verdicts.append(verdict)
            if change := _measure(verdict, groups[baseline][row], groups[candidate][row], tolerance, paired):
                judged.append(verdict)
                changes.append(change)
        pooled = Verdict(candidate.label, baseline.label, None, metric)
        comparison.pooled.append(pooled)
        if changes:
            findings, pooled_finding = decide(changes)
            for verdict, finding in zip([*judged, pooled], [*findings, pooled_finding], strict=True):
                verdict.take(finding)
        if len(changes) < len(groups[candidate]):
            pooled.notes.append(f"{len(changes)} of {len(groups[candidate])} environments could be judged")
    return comparison


def _measure(verdict: Verdict, baseline: Group, candidate: Group, tolerance: Tolerance, paired: bool) -> Change | None:
    """Notes each seed's value in the verdict, and returns the change unless something rules out a judgement."""
    before, after = _same_seeds(baseline, candidate) if paired else (baseline.results, candidate.results)
    is_return = verdict.metric == "return"
    verdict.baseline_values, verdict.candidate_values = old, new = [
        [result.score for result in side] if is_return else [r.runtime_s for r in side if 0 < r.runtime_s < math.inf]
        for side in (before, after)
    ]
    if not old or not new:
        verdict.notes.append(f"the {'baseline' if new else 'candidate'} has no usable runs")
        return None
    verdict.estimate = float(
        np.mean(new) - np.mean(old) if is_return else np.exp(np.log(new).mean() - np.log(old).mean())
    )
    shared = {result.run.location for result in before} & {result.run.location for result in after}
    budgets = different_budgets(before, after)
    obstacles = [
        "one seed gives no interval" if min(len(old), len(new)) < 2 else "",
        "sticky against non-sticky actions"
        if atari.is_sticky(baseline.env_id) != atari.is_sticky(candidate.env_id)
        else "",
        f"both filters select the same {len(shared)} of the runs" if shared else "",
        *(() if is_return else (different_hardware(before, after), budgets)),
    ]
    verdict.notes += filter(None, [*obstacles, budgets if is_return else ""])
    if any(obstacles):
        return None
    paired = paired and len(old) == len(new) == len(before)
    return (return_change if is_return else runtime_change)(np.array(old), np.array(new), tolerance, paired)


def _same_seeds(baseline: Group, candidate: Group) -> tuple[list[Result], list[Result]]:
    partners = {result.run.seed: result for result in candidate.results if result.run.seed}
    before = [result for result in baseline.results if result.run.seed in partners]
    return before, [partners[result.run.seed or ""] for result in before]


def _gaps(baseline: dict[str, Group], candidate: dict[str, Group]) -> list[str]:
    """A seed is missing where the baseline has it, and the candidate has it on another environment."""
    tried = set().union(*(group.seeds for group in candidate.values()))
    gaps = []
    for row, group in candidate.items():
        gaps += [f"{row}: {run.name}: {reason}" for run, reason, replaced in group.left_out if not replaced]
        if not group.results and not group.left_out:
            gaps.append(f"{row}: no runs")
        elif missing := sorted(baseline[row].seeds & tried - group.seeds):
            gaps.append(f"{row}: no run of seed {', '.join(missing)}")
    return gaps
