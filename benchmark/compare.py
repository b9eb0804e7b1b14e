"""Runs a script at two git revisions, interleaved on the same seeds, and reports whether the second is worse.

    python -m benchmark.compare main --command "python cleanrl_scripts/dqn.py" --check

Without HEAD, the second is the script as it stands in the working tree.
"""

from collections.abc import Sequence

from ._released import names_of
from .common.cli import Parser, exit_with
from .launch.sweep import add_launch_flags
from .reports.compare import WORKING_TREE, compare
from .reports.options import add_output_flags, add_verdict_flags

__getattr__ = names_of("compare")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("base", metavar="BASE", help="a git revision")
    parser.add_argument("head", metavar="HEAD", nargs="?", default=WORKING_TREE, help="one too, or . (the default)")
    add_launch_flags(parser, ["CartPole-v1"], num_seeds=5)
    add_verdict_flags(parser)
    add_output_flags(parser, output="figures/compare")
    parser.set_defaults(paired=True, report=True)
    exit_with(compare, parser.parse(argv))


if __name__ == "__main__":
    main()
