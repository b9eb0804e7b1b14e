"""Error types, exit codes, and printing that survives a closed terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

BROKEN = "broken environment: "  # begins a plain ValueError, which survives the way back from a worker process


class BadInput(ValueError):
    """Something that the user can mend without reading code. `main` reports it in a line, with no traceback."""


class Exit(SystemExit):
    """This script's own exits, as opposed to an environment that calls sys.exit."""


class Failure(Exit, Exception):
    """Bad input (code 2) or a failed run (code 1). `except Exception` catches it too; a stop by signal it does not."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return self.args[0]


def say(message: object, file: TextIO | None = None) -> None:
    """Print, and carry on if the reader has gone: Ctrl-C ends the `tee` in a pipe first, and terminals get closed."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    try:
        print(str(message).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


def warn(message: object) -> None:
    say(f"warning: {message}", sys.stderr)


def fail(message: object, code: int) -> NoReturn:
    """`main` prints the message, once it has taken any secrets out of it."""
    raise Failure(str(message), code)


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    """Report any failure as bad input. Not for an algorithm's or an environment's code, which keeps its traceback."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
        raise BadInput(f"{problem} ({cause})") from error


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """An algorithm refuses a flag with a ValueError that begins with it. A mistake in code keeps its traceback."""
    try:
        yield
    except ValueError as error:
        if not isinstance(error, BadInput) and not str(error).startswith(("--", BROKEN)):
            raise
        fail(error, 2)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
