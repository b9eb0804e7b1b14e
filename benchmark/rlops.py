"""Compares tagged runs, and says whether the candidate learns worse or runs slower than its baseline.

    python -m benchmark.rlops --runs-dir runs --filters 'dqn?tag=main' 'dqn?tag=my-change' --report --check

It takes openrlbenchmark's filters and flags. Without --runs-dir it reads Weights & Biases.
"""

from collections.abc import Sequence

from .common.cli import Parser, exit_with
from .reports.flags import add_report_flags
from .reports.rlops import rlops


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_report_flags(parser)
    exit_with(rlops, parser.parse(argv))


if __name__ == "__main__":
    main()
