"""DQN for a million steps and PQN for two on Breakout-v5, beside the published curves of DQN.

Both explore as in the first steps of a run of ten million. The part names the precision: take bfloat16 only on a
processor that has it.
"""

from collections.abc import Sequence

import numpy as np

from ..common.table_formats import Table
from ..reading.run_scores import Result
from .study import Arm, Study, evaluation, run_recipe

ENV_ID, WINDOW, WINDOWS = "Breakout-v5", 250_000, 8
DQN = "--num-envs 8 --compress-frames --total-timesteps 1000000 --exploration-fraction 1"
PQN = "--total-timesteps 2000000 --exploration-fraction 0.5"
PUBLISHED = {
    "Dopamine's DQN (sticky actions, 5 runs)": ["1.8", "6.5", "15.2", "18.9"],
    "Stable-Baselines3's DQN (1 run)": ["1.8", "5.3", "11.4", "29.9"],
}
PARTS = {
    part: [
        Arm("dqn_atari", "cleanrl_scripts.dqn_atari", {ENV_ID: DQN + flag}, 1),
        Arm("pqn_atari", "cleanrl_scripts.pqn_atari", {ENV_ID: PQN + flag}, 1),
    ]
    for part, flag in [("float32", ""), ("bfloat16", " --bfloat16")]
}


def window_means(result: Result) -> list[str]:
    """The mean score of the games that ended in each window."""
    windows = (result.curve.steps - 1) // WINDOW
    games = [result.curve.values[windows == window] for window in range(WINDOWS)]
    return [f"{np.mean(scores):.1f}" if len(scores) else "" for scores in games]


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    study.report("curves", arms, [ENV_ID], "--rolling", "100")
    rows = []
    for arm in arms:
        (result,) = study.results(arm, ENV_ID)
        rows.append([arm.name, *window_means(result), f"{evaluation(result):.1f}", f"{result.runtime_s / 60:.0f}"])
    rows += [[name, *means, *[""] * (WINDOWS + 2 - len(means))] for name, means in PUBLISHED.items()]
    ends = [f"{WINDOW * (window + 1) / 1e6:g}M" for window in range(WINDOWS)]
    return [
        Table(
            f"Mean scores on {ENV_ID}, by the step at which a window ends",
            ["Run", *ends, "Evaluation", "Minutes"],
            rows,
        )
    ]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("breakout", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
