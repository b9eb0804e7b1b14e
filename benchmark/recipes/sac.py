"""SAC on HalfCheetah-v5 for 100,000 steps on 8 environments, beside Stable-Baselines3 with the same flags."""

from collections.abc import Sequence

from ..common.table_formats import Table
from .study import SB3, SB3_USES, Arm, Study, beside_the_first, run_recipe

ENV_ID, FLAGS = "HalfCheetah-v5", "--num-envs 8 --total-timesteps 100000"
SCRIPT = "cleanrl_scripts.sac_continuous"
PARTS = {
    "all": [
        Arm("sb3", SB3, {ENV_ID: f"--script sac_continuous {FLAGS}"}, 3, uses=(*SB3_USES, SCRIPT)),
        Arm("sac_continuous", SCRIPT, {ENV_ID: FLAGS}, 3),
    ]
}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    return [beside_the_first(study, arms, f"SAC on {ENV_ID}")]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("sac", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
