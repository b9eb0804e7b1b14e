"""XQC beside SAC on Hopper-v5, for 50,000 steps on 8 environments."""

from collections.abc import Sequence

from ..common.table_formats import Table
from .study import Arm, Study, beside_the_first, run_recipe

ENV_ID, FLAGS = "Hopper-v5", "--num-envs 8 --total-timesteps 50000 --eval-frequency 10000"
SAC = Arm("sac_continuous", "cleanrl_scripts.sac_continuous", {ENV_ID: FLAGS}, 3)
PARTS = {
    part: [SAC, Arm("xqc_continuous", "cleanrl_scripts.xqc_continuous", {ENV_ID: flags}, 3)]
    for part, flags in [("float32", FLAGS), ("bfloat16", f"{FLAGS} --bfloat16")]
}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    return [beside_the_first(study, arms, f"XQC and SAC on {ENV_ID}")]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("xqc", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
