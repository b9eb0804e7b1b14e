"""The paper's Rainbow against DQN, for 100,000 steps on 8 environments."""

from collections.abc import Sequence

from ..common.table_formats import Table
from .study import Arm, Study, describe, each_seed, evaluation, mean_and_std, run_recipe

SHARED = "--num-envs 8 --total-timesteps 100000"
PAPER = "--start-e 0 --end-e 0 --no-cut-returns"  # it explores by its noise alone
SUPPORTS = {"CartPole-v1": "--v-min 0 --v-max 100"}
SUPPORTS |= dict.fromkeys(["Acrobot-v1", "MountainCar-v0"], "--v-min -100 --v-max 0")
PARTS = {
    "all": [
        Arm("dqn", "cleanrl_scripts.dqn", dict.fromkeys(SUPPORTS, SHARED), 5),
        Arm(
            "rainbow",
            "cleanrl_scripts.rainbow",
            {env: f"{SHARED} {PAPER} {flags}" for env, flags in SUPPORTS.items()},
            5,
        ),
    ]
}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    verdicts, rows = study.report("curves", arms, list(SUPPORTS), "--rolling", "20"), []
    for env_id in SUPPORTS:
        for arm in arms:
            results = study.results(arm, env_id)
            change = "baseline" if arm is arms[0] else describe(verdicts[arm.name, env_id, "return"])
            training, returns = mean_and_std([result.score for result in results]), list(map(evaluation, results))
            rows.append([env_id, arm.name, training, change, mean_and_std(returns), each_seed(returns)])
    header = ["Task", "Script", "Training return", "Change", "Evaluation", "Each seed's evaluation"]
    return [Table("Rainbow against DQN", header, rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("rainbow", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
