"""The logged metrics of a report: what each is called, and which way is better."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..reading.filters import RETURN
from ..reading.select_runs import Groups
from ..reading.success_rates import EVALUATION_SUCCESS, SUCCESS_RATES

LAST_TENTH, FINAL_EVALUATION = "last tenth", "final evaluation"


class Metric(NamedTuple):
    name: str  # `return`, or else the tag under which it is logged
    groups: Groups
    lower_is_better: bool = False

    @property
    def is_rate(self) -> bool:
        """It has a scale of its own, from 0 to 1, on every environment."""
        return self.name in SUCCESS_RATES

    def window(self, episodes: int) -> int:
        """The points to average. An evaluation's rate is a mean of episodes already."""
        return 1 if self.name == EVALUATION_SUCCESS else episodes


def span_of(name: str) -> str:
    """The part of a run that gives its score."""
    return FINAL_EVALUATION if name == EVALUATION_SUCCESS else LAST_TENTH


def name_metrics(all_groups: Sequence[Groups], lower_is_better: Collection[str]) -> list[Metric]:
    """Heads may log one metric under different tags, which go together by position."""
    metrics = []
    for index, groups in enumerate(all_groups):
        tags = [experiment.metrics[index] for experiment in groups]
        name = "return" if RETURN in tags else f"logged {tags[0]}" if tags[0] == "runtime" else tags[0]
        metrics.append(Metric(name, groups, any(tag in lower_is_better for tag in tags)))
    return metrics
