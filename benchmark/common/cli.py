"""What the commands share: argument types, flag spellings and the way they refuse bad input."""

import argparse
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .output import sturdy_output

BAD_INPUT, CRASHED = 2, 4  # exit codes; Python's own 1 for a crash would read as a regression


class UsageError(Exception):
    """Bad input. The command prints the message without a traceback and exits 2."""


class Parser(argparse.ArgumentParser):
    """Takes flags in hyphen or underscore spelling, and no abbreviations: `--check` is not `--check-empty-runs`."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def add_switch(self, *names: str, default: bool | None = False, help: str, **options: Any) -> None:
        """Adds `--name`, `--name True|False` and `--no-name`."""
        switch = self.add_argument(
            *names, type=boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help, **options
        )
        negations = [f"{prefix or '-'}{dot or '-'}no-{name}" for prefix, dot, name in map(_split_flag, names)]
        self.add_argument(*negations, dest=switch.dest, action="store_false", default=default, help=argparse.SUPPRESS)

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words: list[str] = []
        for word in map(hyphenate, sys.argv[1:] if argv is None else argv):
            if not (words and word in ("True", "False") and self._takes_no_value(words[-1])):
                words.append(word)
            elif word == "False":
                words.pop()
        return self.parse_args(words)

    def _takes_no_value(self, flag: str) -> bool:
        """Such a flag is no switch because a positional may follow it. `--check True` still means what it says."""
        return isinstance(self._option_string_actions.get(flag), argparse._StoreTrueAction)


def _split_flag(flag: str) -> tuple[str, str, str]:
    return flag.rpartition(".") if "." in flag else ("", "", flag.removeprefix("--"))


def hyphenate(word: str) -> str:
    """Turns `--env_id=a_b` into `--env-id=a_b`, and leaves values alone."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else word


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither True nor False")
    return text.lower() in ("true", "yes", "1")


def at_least(minimum: float, kind: type = int) -> Callable[[str], Any]:
    """A count may be written `1e6`."""

    def number(text: str) -> Any:
        try:
            value = float(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number, such as 100000 or 1e5") from None
        if not minimum <= value < float("inf"):
            raise argparse.ArgumentTypeError(f"must be {minimum} or more, not {text}")
        if kind is int and not value.is_integer():
            raise argparse.ArgumentTypeError(f"must be a whole number, not {text}")
        return kind(text if text.isdecimal() else value)

    return number


def require(extra: str, *modules: str) -> None:
    """Refuses to go on without the packages of an optional extra."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(f'this needs {", ".join(missing)}: run pip install ".[{extra}]" in a clone of cleanrl-scripts')


def exit_with(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> NoReturn:
    with sturdy_output():
        try:
            code = command(args)
        except (UsageError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            code = BAD_INPUT
        except KeyboardInterrupt:
            code = 130
        except Exception:
            traceback.print_exc()
            code = CRASHED
    sys.exit(code)
