"""Times everything but the networks in each pixel script, by turns with the bare Atari emulator.

This is the most that a fast GPU could give. A second table has the host's time for a vector step and the bytes that
cross to the device, with the frames on the host and on the device. Run nothing else meanwhile.
"""

from collections.abc import Sequence

from .common.cli import Parser, at_least, exit_with
from .timing.emulator_speed import emulator


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--num-envs", type=at_least(1), default=8, help="environments (8)")
    parser.add_argument("--block-size", type=at_least(2), default=50, help="vector steps in a turn (50)")
    parser.add_argument("--blocks", type=at_least(2), default=15, help="turns of each side (15)")
    parser.add_argument("--filled", type=at_least(0), default=50_000, help="steps before the host is timed (50,000)")
    exit_with(emulator, parser.parse(argv))


if __name__ == "__main__":
    main()
