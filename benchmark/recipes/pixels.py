"""SAC on Pendulum's rendered frames for 12,000 steps, beside Stable-Baselines3's with the same frames and layers."""

from collections.abc import Sequence

from .. import PACKAGE
from ..common.table_formats import Table
from .study import SB3, SB3_USES, Arm, Study, beside_the_first, run_recipe

SCRIPT, TASKS = "cleanrl_scripts.sac_pixels", f"{PACKAGE}.recipes.pixel_tasks"
ENV_ID, PEER_USES = f"{TASKS}:PendulumFrames-v0", (*SB3_USES, f"{PACKAGE}.baselines.sb3_pixels", SCRIPT)
FLAGS = (
    "--screen-size 32 32 --grayscale --channels 16 16 16 --hidden-sizes 128 128 --batch-size 32 --learning-starts 500 "
    "--total-timesteps 12000 --buffer-size 20000 --train-frequency 1 --gamma 0.9 --policy-lr 1e-3 --eval-episodes 50"
)
PARTS = {
    "all": [
        Arm("sb3", SB3, {ENV_ID: f"--script sac_pixels {FLAGS}"}, 2, uses=PEER_USES),
        Arm("sac_pixels", SCRIPT, {ENV_ID: FLAGS}, 3),
    ]
}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    return [beside_the_first(study, arms, "SAC on Pendulum's frames")]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("pixels", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
