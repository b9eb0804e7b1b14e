"""Trains our SAC or TD3, or SBX's SAC or PPO, until the training return reaches a MuJoCo task's published score.

    python -m benchmark.race --agent sbx-sac --minutes 5

Any flag that is not listed here goes to the agent. The time includes imports and compiling, so a run cannot be resumed.
"""

import argparse
from collections.abc import Sequence

from .common.cli import Parser, at_least, exit_with
from .racing.timed_run import AGENTS, timed_run


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--agent", choices=AGENTS, default=AGENTS[0], help=f"what to train ({AGENTS[0]})")
    parser.add_argument("--minutes", type=at_least(0, float), default=15.0, help="the time limit (15)")
    # These are as in the scripts. If the help listed them, a sweep would take it for a list of all flags.
    for flag, default in {"--env-id": "Hopper-v5", "--seed": 1, "--exp-name": "race", "--runs-dir": "runs"}.items():
        parser.add_argument(flag, type=type(default), default=default, help=argparse.SUPPRESS)
    parser.add_argument("--tags", nargs="*", default=[], help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args(argv)
    options.flags = flags
    exit_with(timed_run, options)


if __name__ == "__main__":
    main()
