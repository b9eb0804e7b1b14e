"""Learns a script's flags from its --help, which works for any launcher and for CleanRL's scripts."""

import difflib
import functools
import os
import re
import subprocess
from collections.abc import Iterable

from cleanrl_scripts.runtime.flags.secrets import SECRETS_VARIABLE
from cleanrl_scripts.runtime.flags.spellings import hyphenated

from ..common.cli import UsageError
from .code_hashes import script_digest
from .command import Command

HELP_S = 120  # how long a script may take to print its help


def flags_of(command: Command) -> dict[str, str]:
    """Each flag's name, without dashes, and the word that follows it, such as FLOAT. Empty without such a help."""
    variables = tuple(command.variables.items())
    return _ask(tuple(command.launcher), str(command.folder), variables, script_digest(command.script))


@functools.cache  # A script takes seconds to start.
def _ask(launcher: tuple[str, ...], folder: str, variables: tuple[tuple[str, str], ...], code: str) -> dict[str, str]:
    environment = os.environ | dict(variables) | {"COLUMNS": "1000", "NO_COLOR": "1"}
    try:
        reply = subprocess.run(
            [*launcher, "--help"],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=HELP_S,
        )
    except subprocess.TimeoutExpired:
        return {}
    found: dict[str, str] = {}
    for name, following in re.findall(r"--([\w.-]*\w)(?: ([^\s-]\S*))?", reply.stdout.decode(errors="replace")):
        found.setdefault(name.replace("_", "-"), following)
    return found if reply.returncode == 0 and found.keys() >= {"env-id", "seed"} else {}


def check_flags(command: Command, varied: Iterable[str]) -> None:
    """So that a misspelt flag fails here, once, and not in every run."""
    known = flags_of(command)
    if not known:  # Its runs will say what is wrong.
        return
    given = [hyphenated(word)[2:].partition("=")[0] for word in command.flags if word.startswith("--")]
    source = command.script.read_text(encoding="utf-8", errors="replace")
    for flag in (*varied, *filter(None, given)):
        name = re.escape(flag.removeprefix("no-").replace("-", "_"))
        is_hidden = f'"--{flag}"' in source or re.search(rf"(?m)^    {name}: .+ = ", source)
        if flag not in known and not is_hidden:
            advice = "".join(f"; did you mean --{near}?" for near in difflib.get_close_matches(flag, known, 1))
            raise UsageError(f"{command.script.name} has no flag --{flag}{advice}")


def reads_secrets(command: Command) -> bool:
    """Whether the script takes secrets from their variable. Every runtime that has --allow-changed-script does."""
    return SECRETS_VARIABLE.encode() in command.script.read_bytes() or "allow-changed-script" in flags_of(command)
