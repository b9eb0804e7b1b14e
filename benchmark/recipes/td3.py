"""TD3 on 8 environments, beside Stable-Baselines3 with the same flags."""

from collections.abc import Sequence

from ..common.table_formats import Table
from .study import SB3, SB3_USES, Arm, Study, beside_the_first, run_recipe

SCRIPT = "cleanrl_scripts.td3_continuous"


def both(env_id: str, flags: str, seeds: int) -> list[Arm]:
    return [
        Arm("sb3", SB3, {env_id: f"--script td3_continuous --num-envs 8 {flags}"}, seeds, uses=(*SB3_USES, SCRIPT)),
        Arm("td3_continuous", SCRIPT, {env_id: f"--num-envs 8 {flags}"}, seeds),
    ]


PARTS = {
    "pendulum": both("Pendulum-v1", "--total-timesteps 20000 --learning-starts 5000 --learning-rate 1e-3", 5),
    "cheetah": both("HalfCheetah-v5", "--total-timesteps 100000", 3),
}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    return [beside_the_first(study, arms, f"TD3 on {', '.join(arms[0].flags)}")]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("td3", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
