"""Hindsight replay on FetchReach for 20,000 steps, beside Stable-Baselines3's and plain SAC, with the same flags."""

from collections.abc import Sequence
from pathlib import Path

from ..common.layout import read_json
from ..common.tables import Table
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


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    study.report("curves", arms, [ENV_ID], "--rolling", "8")
    rows = []
    for arm in arms:
        results = study.results(arm, ENV_ID)
        rates = [read_json(Path(result.run.location, "run.json"))["eval_success_rate"] for result in results]
        returns = mean_and_std(list(map(evaluation, results)))
        rows.append([arm.name, ", ".join(f"{rate:.0%}" for rate in rates), returns])
    return [Table("FetchReach-v4", ["Run", "Each seed's successes", "Evaluation"], rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("her", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
