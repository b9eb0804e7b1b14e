"""Two tasks that hide a part of the state: pqn_recurrent.py, beside pqn.py with and without a stack of 4 frames."""

import statistics
from collections.abc import Sequence

from ..common.table_formats import Table
from .study import Arm, Study, evaluation, run_recipe

TASKS = {
    f"{__package__}.memory_tasks:Cue-v0": "--total-timesteps 400000 --eval-episodes 256",
    f"{__package__}.memory_tasks:CartPoleNoVelocity-v0": (
        "--total-timesteps 1500000 --eval-episodes 128 --normalize-observations"
    ),
}
# The defaults of pqn_recurrent.py, and as many hidden layers as it has around its GRU.
ALIKE = (
    "--num-envs 128 --num-steps 32 --update-epochs 2 --learning-rate 0.01 --q-lambda 0.95 --end-e 0.2 "
    "--hidden-sizes 32 32"
)


def arm(name: str, script: str, flags: str = "") -> Arm:
    return Arm(name, f"cleanrl_scripts.{script}", {task: f"{budget} {flags}" for task, budget in TASKS.items()}, 5)


ARMS = [
    arm("pqn", "pqn", ALIKE),
    arm("pqn-stack-4", "pqn", f"{ALIKE} --frame-stack 4"),
    arm("pqn_recurrent", "pqn_recurrent"),
]


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    study.report("curves", arms, list(TASKS))
    rows = []
    for task in TASKS:
        for each in arms:
            results = study.results(each, task)
            training = statistics.fmean(result.score for result in results)
            returns = list(map(evaluation, results))
            summary = f"{statistics.fmean(returns):.2f} ± {statistics.pstdev(returns):.2f}"
            seeds = ", ".join(f"{value:.2f}" for value in returns)
            rows.append([task.partition(":")[2], each.name, f"{training:.2f}", summary, seeds])
    header = ["Task", "Run", "Training return", "Evaluation", "Each seed's evaluation"]
    return [Table("PQN with and without a memory", header, rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("recurrent", __doc__, {"both": ARMS}, tabulate, argv)


if __name__ == "__main__":
    main()
