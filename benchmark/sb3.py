"""Trains Stable-Baselines3 with the flags of one of our scripts, into a run folder that reports read like ours.

    python -m benchmark.sb3 --script sac_continuous --env-id HalfCheetah-v5 --num-envs 8

It keeps no model and no checkpoint, so --resume starts the run over. It needs the `peers` extra.
Like the scripts, it stores no secrets, and takes a sweep's from CLEANRL_SECRETS.
"""

from collections.abc import Sequence
from pathlib import Path

from .baselines.sb3_flags import SCRIPTS
from .baselines.sb3_training import sb3
from .common.cli import Parser, exit_with


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--script", choices=SCRIPTS, help="whose flags and defaults to take")
    parser.add_argument("--resume", type=Path, metavar="RUN_DIR", help="start an unfinished run over")
    options, flags = parser.parse_known_args(argv)
    options.flags = flags
    exit_with(sb3, options)


if __name__ == "__main__":
    main()
