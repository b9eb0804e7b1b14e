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
from .study import Arm, Study, run_recipe

TASKS, MINUTES = ["Hopper-v5", "Walker2d-v5", "HalfCheetah-v5"], 15
OURS = "--agent sac_continuous_jax --preset fast --vectorize envpool"
# The best trial of an hour's search for each peer, with `benchmark.tune --score time-to-target` on all three tasks.
PEERS = {
    "sbx-sac": "--learning-rate 1.43e-3 --qf-learning-rate 3e-3 --tau 0.068 --initial-ent-coef 0.88 "
    "--entropy-per-action -0.75 --buffer-size 200000",
    "sbx-ppo": "--num-envs 32 --n-steps 128 --learning-rate 4.84e-4 --n-epochs 10 --gae-lambda 0.929 "
    "--log-std-init -0.315",
}
WITHOUT = {
    "one-step": "--n-step 1",
    "unscaled-rewards": "--reward-scale 1",
    "two-actor-steps": "--policy-steps 2",
    "no-rms-norm": "--no-rms-norm",
}


def timed(name: str, flags: str, env_ids: Iterable[str] = TASKS, seeds: int = 5, start_seed: int = 101) -> Arm:
    """Seeds up to 100 are left for tuning."""
    agents = ["sbx_agents"] if "sbx" in flags else ["our_agents"]
    uses = [f"{PACKAGE}.racing.{module}" for module in ["timed_run", "episode_monitor", *agents]]
    uses += ["cleanrl_scripts.sac_continuous_jax"] * ("sbx" not in flags)
    commands = dict.fromkeys(env_ids, f"{flags} --minutes {MINUTES}")
    return Arm(name, f"{PACKAGE}.race", commands, seeds, None, tuple(uses), start_seed, trial="--minutes 0.6")


PARTS = {
    "race": [timed("fast", OURS), *(timed(name, f"--agent {name} {flags}") for name, flags in PEERS.items())],
    "ablation": [
        timed(name, f"{OURS} {flags}", seeds=10, start_seed=201) for name, flags in ({"fast": ""} | WITHOUT).items()
    ],
    "others": [
        timed("fast", OURS, ["Ant-v5", "Humanoid-v5"], seeds=3),
        timed("fast-1024", f"{OURS} --num-envs 1024", ["Walker2d-v5"], seeds=3),
    ],
}


def seconds_of(result: Result, env_id: str) -> float:
    return Score("time-to-target", TARGETS).of(result, RETURN, env_id)


def as_seconds(seconds: float) -> str:
    return f"{seconds:.0f}" if math.isfinite(seconds) else f"over {MINUTES * 60}"


def outcome(result: Result, env_id: str) -> str:
    if math.isfinite(seconds := seconds_of(result, env_id)):
        return as_seconds(seconds)
    best = np.fmax.reduce(running_means(result, RETURN))
    return f"never (at best {best:.0f})" if np.isfinite(best) else "never"


def speed_ups(ours: dict[str, float], theirs: dict[str, float]) -> list[str]:
    """On each task, and as a geometric mean. A median that is past the time limit counts as the limit."""
    limit = MINUTES * 60
    ratios = [min(theirs[env_id], limit) / min(ours[env_id], limit) for env_id in TASKS]
    return [f"{ratio:.2f}x" for ratio in [*ratios, statistics.geometric_mean(ratios)]]


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    rows, medians = [], dict[str, dict[str, float]]()
    for arm in arms:
        for env_id in arm.flags:
            results = study.results(arm, env_id)
            median = statistics.median(seconds_of(result, env_id) for result in results)
            medians.setdefault(arm.name, {})[env_id] = median
            seeds = ", ".join(outcome(result, env_id) for result in results)
            rows.append([env_id, f"{TARGETS[env_id]:,}", arm.name, as_seconds(median), seeds])
    rows.sort(key=lambda row: list(TARGETS).index(row[0]))
    times = Table("Seconds to the target", ["Task", "Target", "Run", "Median", "Each seed"], rows)

    judged = [
        "--rolling",
        "100",
        "--score",
        "time-to-target",
        "--target",
        *map("{}={}".format, TARGETS, TARGETS.values()),
    ]
    if arms is PARTS["others"]:
        for arm in arms:
            study.report(arm.name, [arm], list(arm.flags), *judged)
        return [times]
    study.report("curves", arms, TASKS, *judged)
    ours = medians.pop("fast")
    if arms is PARTS["race"]:
        medians["the better peer"] = {env_id: min(peer[env_id] for peer in medians.values()) for env_id in TASKS}
    ratios = [[name, *speed_ups(ours, theirs)] for name, theirs in medians.items()]
    return [times, Table("How many times sooner the preset is", ["Than", *TASKS, "Geometric mean"], ratios)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("fast", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
