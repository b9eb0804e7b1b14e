"""DQN on 8 CartPoles: Gymnasium's vectorized simulator and EnvPool's, each judged against single environments."""

from collections.abc import Sequence

from ..common.table_formats import Table
from .study import Arm, Study, describe, each_seed, mean_and_std, run_recipe
from .vectorizing import TOLERANCES

ENV_ID = "CartPole-v1"
ARMS = [
    Arm(kind, "cleanrl_scripts.dqn_jax", {ENV_ID: f"--num-envs 8 --vectorize {kind}"}, seeds=10)
    for kind in ("single", "native", "envpool")
]


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    verdicts, rows = study.report("curves", arms, [ENV_ID], "--return-tolerance", str(TOLERANCES[ENV_ID])), []
    for arm in arms:
        scores = [result.score for result in study.results(arm, ENV_ID)]
        change = "baseline" if arm is arms[0] else describe(verdicts[arm.name, ENV_ID, "return"])
        rows.append([arm.name, mean_and_std(scores), change, each_seed(scores)])
    return [Table(f"--vectorize on {ENV_ID}", ["--vectorize", "Return", "Change", "Each seed"], rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("simulators", __doc__, {"all": ARMS}, tabulate, argv)


if __name__ == "__main__":
    main()
