"""Flags that take several values, each in runs of its own."""

import difflib
import itertools
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import replace
from urllib.parse import quote

from .. import PACKAGE
from ..common.cli import UsageError, hyphenate
from .command import Command, split_words
from .jobs import Job, Point

Grid = dict[str, list[str]]  # each flag's name, without dashes in front, and its values as they were typed
RESERVED = ("env-id", "seed", "resume", "eval", "runs-dir", "tags", "exp-name")
HELP_S = 120  # how long a script may take to print its help


def parse_entries(option: str, entries: Iterable[str], example: str) -> dict[str, str]:
    """Takes `FLAG=TEXT` apart."""
    found: dict[str, str] = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        flag = name.lstrip("-").replace("_", "-")
        if not (re.fullmatch(r"[A-Za-z][\w.-]*", flag) and text):
            raise UsageError(f"{option} {entry!r} must be a flag's name and its values, as in {example}")
        if flag in RESERVED:
            raise UsageError(f"{option} cannot vary {flag}, which is set for each run or names it")
        if flag in found:
            raise UsageError(f"{option} has {flag} twice; give all its values at once")
        found[flag] = text
    return found


def split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets and quotes, so that JSON stays whole."""
    values, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    if depth or not all(map(str.strip, values)):
        raise UsageError(f"{text!r} has an empty value or an open bracket; write the values as A,B")
    return list(dict.fromkeys(map(str.strip, values)))


def parse_grid(entries: Iterable[str]) -> Grid:
    texts = parse_entries("--grid", entries, "learning-rate=1e-3,3e-4")
    return {flag: split_values(text) for flag, text in texts.items()}


def points(grid: Grid) -> list[Point]:
    """Every combination. An empty grid has one, which sets nothing."""
    return [tuple(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def flag_words(flag: str, value: str) -> list[str]:
    if value.lower() in ("true", "false"):
        return [f"--{flag}" if value.lower() == "true" else f"--no-{flag}"]
    try:
        words = [value] if value.startswith(("{", "[")) else split_words(value)
    except ValueError as error:
        raise UsageError(f"cannot read the value {value!r} of {flag}: {error}") from None
    return [f"--{flag}={words[0]}"] if len(words) == 1 and words[0].startswith("-") else [f"--{flag}", *words]


def at_point(command: Command, point: Point) -> Command:
    """The command with these values, in place of any that it had for their flags."""
    replaced = {f"--{no}{flag}" for flag, _ in point for no in ("", "no-")}
    kept, current = [], ""
    for word in command.flags:
        current = hyphenate(word).partition("=")[0] if word.startswith("--") else current
        if current not in replaced:
            kept.append(word)
    return replace(command, flags=kept + [word for flag, value in point for word in flag_words(flag, value)])


def check_flags(command: Command, varied: Iterable[str]) -> None:
    """Asks the script for its help once, so that a misspelt flag fails here and not in every run."""
    environment = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"}
    try:
        reply = subprocess.run(
            [*command.start, "--help"], env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=HELP_S
        )
    except subprocess.TimeoutExpired:
        return
    known = {name.replace("_", "-") for name in re.findall(r"--([\w.-]*\w)", reply.stdout.decode(errors="replace"))}
    if reply.returncode or "env-id" not in known:  # It has no such help, and its runs will say what is wrong.
        return
    given = [hyphenate(word)[2:].partition("=")[0] for word in command.flags if word.startswith("--")]
    source = command.read_script().decode(errors="replace")
    for flag in (*varied, *filter(None, given)):
        name = re.escape(flag.removeprefix("no-").replace("-", "_"))
        is_hidden = f'"--{flag}"' in source or re.search(rf"(?m)^    {name}: .+ = ", source)
        if flag not in known and not is_hidden:
            advice = "".join(f"; did you mean --{near}?" for near in difflib.get_close_matches(flag, known, 1))
            raise UsageError(f"{command.script.name} has no flag --{flag}{advice}")


def report_command(jobs: Sequence[Job], grid: Grid) -> str:
    """The report with a column for each point of this grid, and no other runs."""
    job, keys = jobs[0], [flag.replace("-", "_") for flag in grid]
    query = [("tag", tag) for tag in job.tags]
    query += [(key, value) for key, values in zip(keys, grid.values(), strict=True) for value in values]
    selection = "&".join(f"{key}={quote(value, safe=' ,:/', errors='surrogateescape')}" for key, value in query)
    runs_dir = job.runs_dir.relative_to(os.getcwd()) if job.runs_dir.is_relative_to(os.getcwd()) else job.runs_dir
    words = ["--runs-dir", str(runs_dir), "--filters", f"{job.config['exp_name']}?{selection}"]
    words += ["--env-ids", *dict.fromkeys(job.env_id for job in jobs), "--group-by", *keys, "--report"]
    return shlex.join(["python", "-m", f"{PACKAGE}.rlops", *words])
