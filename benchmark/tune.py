"""Searches for a script's best flags with Optuna, and tests the winner against the defaults on fresh seeds.

    python -m benchmark.tune --command "python cleanrl_scripts/dqn_jax.py --total-timesteps 100000" \\
        --env-ids CartPole-v1 --space learning-rate=log:1e-4:1e-2 gamma=0.95:0.999 batch-size=64,128 --trials 30

If you run the same command again, it resumes the search. It needs the `tune` extra.
"""

from collections.abc import Sequence

from .common.cli import Parser, at_least, exit_with
from .launch.sweep import add_launch_flags
from .reports.flags import add_output_flags, add_verdict_flags
from .tuning.tune import tune


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_launch_flags(parser, ["CartPole-v1"], num_seeds=2, can_print=False)
    parser.add_argument(
        "--space",
        nargs="+",
        action="extend",
        required=True,
        metavar="FLAG=VALUES",
        help="the flags to search; VALUES is a range LOW:HIGH, a log-scale range log:LOW:HIGH, or choices A,B,C",
    )
    parser.add_argument("--trials", type=at_least(1), default=30, help="total trials, counting those already run (30)")
    parser.add_switch(
        "--prune",
        default=None,
        help="stop a trial early if its return is below the median (on without a --target)",
    )
    parser.add_argument(
        "--study", metavar="NAME", help="the name used for the study's file and tags (default: the runs' --exp-name)"
    )
    parser.add_argument(
        "--confirm-seeds",
        type=at_least(0),
        default=5,
        help="new seeds on which the best trial is tested against the baseline (5)",
    )
    parser.add_argument(
        "--baseline-command", help="the baseline that the best trial is tested against (default: --command)"
    )
    add_verdict_flags(parser, runtime=False)
    add_output_flags(parser, output="figures/tune")
    parser.set_defaults(paired=False, report=True, program="cleanrl-tune")
    exit_with(tune, parser.parse(argv))


if __name__ == "__main__":
    main()
