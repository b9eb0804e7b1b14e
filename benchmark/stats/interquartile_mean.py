"""The interquartile mean of normalised scores (Agarwal et al., 2021), with a bootstrap interval."""

from typing import NamedTuple

import numpy as np
from scipy.stats import trim_mean

from ..reading.filters import Experiment
from ..reading.select_runs import Groups


class Aggregate(NamedTuple):
    iqm: float
    interval: tuple[float, float] | None  # 95%; None where an environment has a single seed
    environments: int


def interquartile_means(
    groups: Groups, window: int, resamples: int, lower_is_better: bool = False, is_rate: bool = False
) -> dict[Experiment, Aggregate]:
    scores = normalised_scores(groups, window, lower_is_better, is_rate)
    return {experiment: bootstrap_iqm(strata, resamples) for experiment, strata in scores.items() if strata}


def normalised_scores(
    groups: Groups, window: int, lower_is_better: bool, is_rate: bool
) -> dict[Experiment, list[np.ndarray]]:
    """Each seed's, on the environments on which every experiment has runs.

    On each, 0 and 1 are the worst and best points of any run's smoothed curve or score. A rate keeps its scale.
    """
    rows = [row for row in next(iter(groups.values())) if all(cells[row].results for cells in groups.values())]
    scores: dict[Experiment, list[np.ndarray]] = {experiment: [] for experiment in groups}
    for row in rows:
        results = [result for cells in groups.values() for result in cells[row].results]
        # A curve's first points average fewer episodes, so one lucky episode would set the scale.
        curves = [result.curve.smoothed(window)[min(window, len(result.curve.values)) - 1 :] for result in results]
        reached = np.concatenate([[0, 1]] if is_rate else [*curves, [result.score for result in results]])
        for experiment, cells in groups.items():
            raw = np.array([result.score for result in cells[row].results])
            flat = np.isclose(reached.min(), reached.max(), rtol=1e-9, atol=0)
            gain = reached.max() - raw if lower_is_better else raw - reached.min()
            scores[experiment].append(np.ones(len(raw)) if flat else gain / np.ptp(reached))
    return scores


def bootstrap_iqm(strata: list[np.ndarray], resamples: int) -> Aggregate:
    """Resamples the seeds of each environment on their own."""
    iqm = float(trim_mean(np.concatenate(strata), 0.25))
    if min(map(len, strata)) < 2:
        return Aggregate(iqm, None, len(strata))
    rng = np.random.default_rng(0)
    draws = np.concatenate([rng.choice(scores, (resamples, len(scores))) for scores in strata], axis=1)
    low, high = np.percentile(trim_mean(draws, 0.25, axis=1), [2.5, 97.5])
    return Aggregate(iqm, (float(low), float(high)), len(strata))
