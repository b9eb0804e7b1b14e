"""Checks `compare` on real training: a copy of dqn.py as it is, with a slowdown, and with a learning bug."""

from collections.abc import Sequence

from .common.cli import Parser, at_least, exit_with
from .recipes.planted import planted


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--workers", type=at_least(1), default=2, help="runs at a time (2)")
    exit_with(planted, parser.parse(argv))


if __name__ == "__main__":
    main()
