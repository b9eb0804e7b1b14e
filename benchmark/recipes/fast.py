"""The seconds of one core until SAC with --preset fast reaches published MuJoCo scores, beside SBX's SAC and PPO.

The `ablation` part turns off each of the preset's changes to the algorithm. The `others` part has tasks and a number of
environments that the preset was not tuned on. It needs the `envpool` and `peers` extras.
"""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from .. import PACKAGE
from ..common.table_formats import Table
from ..racing.timed_run import TARGETS
from ..reading.filters import RETURN
from ..reading.run_scores import Result
from ..reading.score_kinds import Score, running_means
from ..stats.aggregates import bootstrap
from .study import Arm, Study, run_recipe

TASKS = ["Hopper-v5", "Walker2d-v5", "HalfCheetah-v5"]
MINUTES, ABLATION_MINUTES = 15, 4
OURS = "--agent sac_continuous_jax --preset fast --vectorize envpool"
# The best trial of an hour's search for each peer, with `benchmark.tune --score time-to-target` on all three tasks.
PEERS = {
    "sbx-sac": "--learning-rate 1.43e-3 --qf-learning-rate 3e-3 --tau 0.068 --initial-ent-coef 0.88 "
    "--entropy-per-action -0.75 --buffer-size 200000",
    "sbx-ppo": "--num-envs 32 --n-steps 128 --learning-rate 4.84e-4 --n-epochs 10 --gae-lambda 0.929 "
    "--log-std-init -0.315",
}
# Each change is turned off on one task, where tuning had suggested that it matters.
WITHOUT = {
    "one-step": ("--n-step 1", "Walker2d-v5"),
    "unscaled-rewards": ("--reward-scale 1", "Walker2d-v5"),
    "two-actor-steps": ("--policy-steps 2", "Walker2d-v5"),
    "no-rms-norm": ("--no-rms-norm", "HalfCheetah-v5"),
}


def timed(name: str, flags: str, env_ids: Iterable[str] = TASKS, seeds: int = 5, start_seed: int = 101) -> Arm:
    """Seeds up to 100 are left for tuning."""
    agents = ["sbx_agents"] if "sbx" in flags else ["our_agents"]
    uses = [f"{PACKAGE}.racing.{module}" for module in ["timed_run", "episode_monitor", *agents]]
    uses += ["cleanrl_scripts.sac_continuous_jax"] * ("sbx" not in flags)
    commands = dict.fromkeys(env_ids, flags)
    return Arm(name, f"{PACKAGE}.race", commands, seeds, None, tuple(uses), start_seed, trial="--minutes 0.6")


PARTS = {
    "race": [
        timed("fast", f"{OURS} --minutes {MINUTES}"),
        *(timed(name, f"--agent {name} {flags} --minutes {MINUTES}") for name, flags in PEERS.items()),
    ],
    "ablation": [
        timed(name, f"{OURS} {flags} --minutes {ABLATION_MINUTES}", env_ids, seeds=10, start_seed=301)
        for name, (flags, *env_ids) in ({"fast": ("", "Walker2d-v5", "HalfCheetah-v5")} | WITHOUT).items()
    ],
    "others": [
        timed("fast", f"{OURS} --minutes {MINUTES}", ["Ant-v5", "Humanoid-v5"], seeds=3),
        timed("fast-1024", f"{OURS} --num-envs 1024 --minutes {MINUTES}", ["Walker2d-v5"], seeds=3),
    ],
}
Times = dict[str, list[float]]  # for each task, the seconds of each seed; infinite if it never arrived


def seconds_of(result: Result, env_id: str) -> float:
    return Score("time-to-target", TARGETS).of(result, RETURN, env_id)


def outcome(result: Result, env_id: str) -> str:
    if math.isfinite(seconds := seconds_of(result, env_id)):
        return f"{seconds:.0f}"
    best = np.fmax.reduce(running_means(result, RETURN))
    return f"never (at best {best:.0f})" if np.isfinite(best) else "never"


def race_table(ours: Times, peers: dict[str, Times]) -> Table:
    """Compares medians. One that is past the time limit counts as the limit."""

    def medians(times: Times) -> np.ndarray:
        return np.median([times[env_id] for env_id in TASKS], axis=1).clip(max=MINUTES * 60)

    ratios = {name: medians(times) / medians(ours) for name, times in peers.items()}
    ratios["the better peer"] = np.min(list(ratios.values()), axis=0)
    rows = [[name, *map("{:.2f}x".format, [*each, statistics.geometric_mean(each)])] for name, each in ratios.items()]
    return Table("How many times sooner the preset is", ["Than", *TASKS, "Geometric mean"], rows)


def ablation_table(ours: Times, variants: dict[str, Times]) -> Table:
    """Compares geometric means, which are steadier than medians. A run that never arrives counts as the time limit."""

    def ratio(strata: list[np.ndarray]) -> np.ndarray:
        return np.exp([strata[0].mean(-1) - strata[1].mean(-1)])

    rows = []
    for name, times in variants.items():
        ((env_id, seconds),) = times.items()
        logs = list(np.log(np.minimum([seconds, ours[env_id]], ABLATION_MINUTES * 60)))
        ends = bootstrap(ratio, logs, 10_000)
        interval = "" if ends is None else "{:.2f} to {:.2f}".format(*ends[:, 0])
        rows.append([name, env_id, f"{ratio(logs)[0]:.2f}x", interval])
    return Table("How many times longer it takes", ["Run", "Task", "Ratio", "95% interval"], rows)


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    rows, times = [], dict[str, Times]()
    limit = 60 * (ABLATION_MINUTES if arms is PARTS["ablation"] else MINUTES)
    for arm in arms:
        for env_id in arm.flags:
            results = study.results(arm, env_id)
            times.setdefault(arm.name, {})[env_id] = seconds = [seconds_of(result, env_id) for result in results]
            median = f"{middle:.0f}" if math.isfinite(middle := statistics.median(seconds)) else f"over {limit}"
            seeds = ", ".join(outcome(result, env_id) for result in results)
            rows.append([env_id, f"{TARGETS[env_id]:,}", arm.name, median, seeds])
    rows.sort(key=lambda row: list(TARGETS).index(row[0]))
    table = Table("Seconds to the target", ["Task", "Target", "Run", "Median", "Each seed"], rows)

    targets = [f"{env_id}={target}" for env_id, target in TARGETS.items()]
    judged = ["--rolling", "100", "--time-unit", "m", "--score", "time-to-target", "--target", *targets]
    if arms is PARTS["race"]:
        study.report("curves", arms, TASKS, *judged)
        return [table, race_table(times.pop("fast"), times)]
    for env_id in {row[0] for row in rows}:
        study.report(env_id, [arm for arm in arms if env_id in arm.flags], [env_id], *judged)
    return [table, ablation_table(times.pop("fast"), times)] if arms is PARTS["ablation"] else [table]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("fast", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
