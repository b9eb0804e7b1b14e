"""Decides whether a candidate is a regression, an improvement, no regression or inconclusive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from ..common import atari_ids
from ..reading.filters import Experiment
from ..reading.run_scores import Result
from ..reading.select_runs import Group, Groups
from ..reading.success_rates import SUCCESS_RATES
from .confidence_intervals import Change, Judgement, Outcome, decide, rate_change, return_change, runtime_change
from .config_differences import different_budgets, different_hardware
from .metrics import Metric
from .tolerance import Tolerance

EXIT_CODES: dict[Outcome, int] = {"regression": 1, "inconclusive": 3, "improvement": 0, "no regression": 0}


@dataclass
class Verdict:
    """One entry of OUTPUT.json. Its `estimate`, `interval` and `tolerance` share a unit.

    That is a difference for a logged metric, a share of the scores' size if it is pooled, and a ratio for a runtime.
    A success rate's is always a difference.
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
    lower_is_better: bool = False

    def take(self, finding: Judgement) -> None:
        mean, margin = finding.change.mean, finding.change.margin
        self.verdict, self.confidence = finding.outcome, finding.confidence
        if self.metric == "runtime":
            self.estimate, self.tolerance = _ratio(mean), _ratio(-margin)
            self.interval = (_ratio(finding.high), _ratio(finding.low))
        elif self.lower_is_better:
            self.estimate, self.interval, self.tolerance = 0 - mean, (0 - finding.high, 0 - finding.low), margin
        else:
            self.estimate, self.interval, self.tolerance = mean, (finding.low, finding.high), margin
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
    groups: Groups,
    candidate: Experiment,
    baseline: Experiment,
    tolerances: dict[str, Tolerance],
    paired: bool,
    metrics: Sequence[Metric] = (),
) -> Comparison:
    """Judges what has a tolerance: `runtime`, and the `metrics`. Without those, `groups` holds the return."""
    logged = {metric.name: metric for metric in metrics or [Metric("return", groups)]}
    gaps = [gap for metric in logged.values() for gap in _gaps(metric.groups[baseline], metric.groups[candidate])]
    comparison = Comparison(candidate, baseline, [], [], list(dict.fromkeys(gaps)))
    for name, tolerance in tolerances.items():
        metric = logged.get(name) or Metric(name, groups, lower_is_better=True)
        before, after, judged, changes = metric.groups[baseline], metric.groups[candidate], [], []
        for row in after:
            verdict = Verdict(candidate.label, baseline.label, row, name, lower_is_better=metric.lower_is_better)
            comparison.verdicts.append(verdict)
            if change := _measure(verdict, before[row], after[row], tolerance, paired):
                judged.append(verdict)
                changes.append(change)
        pooled = Verdict(candidate.label, baseline.label, None, name, lower_is_better=metric.lower_is_better)
        comparison.pooled.append(pooled)
        if changes:
            findings, pooled_finding = decide(changes, len(logged) if name in logged else 1)
            for verdict, finding in zip([*judged, pooled], [*findings, pooled_finding], strict=True):
                verdict.take(finding)
        if len(changes) < len(after):
            pooled.notes.append(f"{len(changes)} of {len(after)} environments could be judged")
    return comparison


def _measure(verdict: Verdict, baseline: Group, candidate: Group, tolerance: Tolerance, paired: bool) -> Change | None:
    """Notes each seed's value in the verdict, and returns the change unless something rules out a judgement."""
    before, after = _same_seeds(baseline, candidate) if paired else (baseline.results, candidate.results)
    is_logged = verdict.metric != "runtime"
    verdict.baseline_values, verdict.candidate_values = old, new = [
        [result.score for result in side] if is_logged else [r.runtime_s for r in side if 0 < r.runtime_s < math.inf]
        for side in (before, after)
    ]
    if not old or not new:
        verdict.notes.append(f"the {'baseline' if new else 'candidate'} has no usable runs")
        return None
    if len(before) + len(after) < len(baseline.results) + len(candidate.results):
        verdict.notes.append("only the seeds that both sides have")
    verdict.estimate = float(
        np.mean(new) - np.mean(old) if is_logged else np.exp(np.log(new).mean() - np.log(old).mean())
    )
    shared = {result.run.location for result in before} & {result.run.location for result in after}
    budgets = different_budgets(before, after)
    obstacles = [
        "one seed gives no interval" if min(len(old), len(new)) < 2 else "",
        "sticky against non-sticky actions"
        if atari_ids.is_sticky(baseline.env_id) != atari_ids.is_sticky(candidate.env_id)
        else "",
        "EnvPool's game against ALE's" if len(_in_envpool(baseline) | _in_envpool(candidate)) > 1 else "",
        f"both filters select the same {len(shared)} of the runs" if shared else "",
        *(() if is_logged else (different_hardware(before, after), budgets)),
    ]
    verdict.notes += filter(None, [*obstacles, budgets if is_logged else ""])
    if any(obstacles):
        return None
    paired = paired and len(old) == len(new) == len(before)
    if not is_logged:
        return runtime_change(np.array(old), np.array(new), tolerance, paired)
    sign = -1 if verdict.lower_is_better else 1
    change = rate_change if verdict.metric in SUCCESS_RATES else return_change
    return change(sign * np.array(old), sign * np.array(new), tolerance, paired)


def _in_envpool(group: Group) -> set[bool]:
    """For each run, whether it played EnvPool's Atari. W&B tells a lone script of ours only by its `runs_dir`."""
    return {
        atari_ids.is_envpools(group.env_id)
        if run.ours or "runs_dir" in run.config
        else atari_ids.is_envpools_spelling(str(run.config.get("env_id")))
        for run in (result.run for result in group.results)
    }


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
