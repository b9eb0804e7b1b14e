"""Splits --command into its launcher, its script and its flags."""

import importlib.util
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from cleanrl_scripts.runtime.flags.secrets import without_secrets
from cleanrl_scripts.runtime.flags.spellings import hyphenated

from ..common import hardware
from ..common.cli import UsageError
from ..common.output_paths import user_path
from .secrets import hide


class WorkingDirectory(NamedTuple):
    """How to start a command in a copy of its code. None of this makes its runs other runs."""

    folder: Path
    launcher: list[str]
    variables: dict[str, str]


@dataclass(frozen=True)
class Command:
    start: list[str]  # up to and including the script, such as `uv run dqn.py`
    flags: list[str]  # without their secrets
    script: Path
    secrets: tuple[str, ...] = field(default=(), repr=False)  # the true text of each value that has some
    site: WorkingDirectory | None = None

    @classmethod
    def parse(cls, text: str, option: str = "--command") -> Self:
        """A command that opens with its script runs on this interpreter."""
        try:
            words = split_words(text)
        except ValueError as error:
            raise UsageError(f"cannot read {option} {without_secrets(text)!r}: {error}") from None
        if words and words[0].endswith(".py"):
            words.insert(0, sys.executable)
        if not (program := words and shutil.which(words[0])):
            shown = without_secrets(text)
            raise UsageError(f"{option} {shown!r} does not start with a program that exists, such as python")
        end, script = _find_script(words) or (1, Path(program))
        flags, secrets = hide(words[end:])
        command = cls(words[:end], flags, script.absolute(), secrets)
        for flag in ("--env-id", "--seed", "--resume", "--eval"):
            if command.values(flag):
                raise UsageError(f"remove {flag} from {option}: each run gets its own from --env-ids and the seeds")
        return command

    @property
    def folder(self) -> Path:
        """Where its runs start."""
        return self.site.folder if self.site else Path.cwd()

    @property
    def launcher(self) -> list[str]:
        return self.site.launcher if self.site else self.start

    @property
    def variables(self) -> dict[str, str]:
        return self.site.variables if self.site else {}

    def values(self, flag: str) -> list[str]:
        """What follows the flag's last use."""
        found: list[str] = []
        current = ""
        for word in map(hyphenated, self.flags):
            if word.startswith("--"):
                current, equals, value = word.partition("=")
                if current == flag:
                    found = [value] if equals else []
            elif current == flag:
                found.append(word)
        return found


def split_words(text: str) -> list[str]:
    """As a shell would, with `~/` as the home folder. On Windows a backslash is part of a path, and escapes nothing."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "" if hardware.WINDOWS else lexer.escape
    return [re.sub(r"^(--[\w-]+=)?(~[\w.-]*)(?=[/\\])", lambda m: (m[1] or "") + user_path(m[2]), w) for w in lexer]


def _find_script(words: list[str]) -> tuple[int, Path] | None:
    for position, word in enumerate(words[1:], 1):
        if word.endswith(".py") and not word.startswith("-"):
            return position + 1, Path(word)
        if words[position - 1] == "-m":
            return position + 1, _module_file(word)
    return None


def _module_file(name: str) -> Path:
    if (local := Path(*name.split(".")).with_suffix(".py")).is_file():
        return local
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None or spec.origin is None:
        raise UsageError(f"cannot find the module {name} of --command; give the script's path instead")
    return Path(spec.origin)
