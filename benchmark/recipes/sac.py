"""SAC on HalfCheetah-v5 for 100,000 steps on 8 environments, beside Stable-Baselines3 with the same flags."""

from collections.abc import Sequence

from ..common.tables import Table
from .study import SB3, SB3_USES, Arm, Study, describe, each_seed, evaluation, mean_and_std, run_recipe

ENV_ID, FLAGS = "HalfCheetah-v5", "--num-envs 8 --total-timesteps 100000"
SCRIPT = "cleanrl_scripts.sac_continuous"
PARTS = {
    "all": [
        Arm("sb3", SB3, {ENV_ID: f"--script sac_continuous {FLAGS}"}, 3, uses=(*SB3_USES, SCRIPT)),
        Arm("sac_continuous", SCRIPT, {ENV_ID: FLAGS}, 3),
    ]
}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    verdicts, rows = study.report("curves", arms, [ENV_ID], "--rolling", "8"), []
    for arm in arms:
        results = study.results(arm, ENV_ID)
        change = "baseline" if arm is arms[0] else describe(verdicts[arm.name, ENV_ID, "return"], "{:+.0f}")
        training, returns = mean_and_std([result.score for result in results]), list(map(evaluation, results))
        minutes = mean_and_std([result.runtime_s / 60 for result in results])
        rows.append([arm.name, training, change, mean_and_std(returns), each_seed(returns), minutes])
    header = ["Run", "Training return", "Change", "Evaluation", "Each seed's evaluation", "Minutes"]
    return [Table(f"SAC on {ENV_ID}", header, rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("sac", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
