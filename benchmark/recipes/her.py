"""Hindsight replay on FetchReach for 20,000 steps, beside Stable-Baselines3's and plain SAC, with the same flags."""

from collections.abc import Sequence

import numpy as np

from ..common.table_formats import Table
from ..reading.run_scores import Result
from ..reading.success_rates import EVALUATION_SUCCESS, TRAINING_SUCCESS
from .study import SB3, SB3_USES, Arm, Study, evaluation, mean_and_std, run_recipe

SCRIPT, ENV_ID = "cleanrl_scripts.sac_her", f"{__package__}.fetch:FetchReach-v4"
FLAGS = (
    "--num-envs 8 --total-timesteps 20000 --learning-starts 1000 --buffer-size 20000 --hidden-sizes 64 64 "
    "--batch-size 128 --train-frequency 4 --policy-lr 3e-3 --q-lr 3e-3 --tau 0.02 --gamma 0.95 "
    "--normalize-observations --eval-episodes 50"
)
PARTS = {
    "all": [
        Arm("sb3", SB3, {ENV_ID: f"--script sac_her --info-size 0 {FLAGS}"}, 3, uses=(*SB3_USES, SCRIPT)),
        Arm("sac_her", SCRIPT, {ENV_ID: FLAGS}, 3),
        Arm("sac_continuous", "cleanrl_scripts.sac_continuous", {ENV_ID: FLAGS}, 3),
    ]
}


def final_successes(result: Result) -> str:
    return f"{result.run.history(EVALUATION_SUCCESS, 'global_step').curve.values[-1]:.0%}"


def steps_to_success(result: Result) -> str:
    """Until 36 of the latest 40 training episodes have succeeded."""
    steps, _, successes = result.run.history(TRAINING_SUCCESS, "global_step").curve
    reached = np.flatnonzero(np.convolve(successes, np.ones(40))[: len(steps)] >= 36)
    return f"{steps[reached[0]]:,.0f}" if len(reached) else "never"


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    study.report("curves", arms, [ENV_ID], "--rolling", "8")
    rows = []
    for arm in arms:
        results = study.results(arm, ENV_ID)
        cells = ["; ".join(map(measure, results)) for measure in (final_successes, steps_to_success)]
        rows.append([arm.name, *cells, mean_and_std(list(map(evaluation, results)))])
    return [Table("FetchReach-v4", ["Run", "Each seed's successes", "Steps to 90%", "Evaluation"], rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("her", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
