"""Parses a script's command line."""

import re
import sys
from collections.abc import Collection
from typing import Any, get_type_hints

import tyro

from .definitions import Flags
from .help import show_help
from .spellings import plain_switches, whole_number


def with_truths(words: list[str], optional: Collection[str]) -> list[str]:
    """A switch that may be left undecided takes a value in tyro: `--no-action-masks` is `--action-masks False`."""
    spelt = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name = word[2:].replace("-", "_") if word.startswith("--") else ""
        if name in optional and following != "None":
            spelt += [word, "True"]
        elif name.startswith("no_") and name[3:] in optional:
            spelt += [f"--{word[5:]}", "False"]
        else:
            spelt.append(word)
    return spelt


def parse_command_line(flags: Any, words: list[str] | None = None, default: Flags = None) -> tuple[Flags, list[str]]:
    """The flags, and the names of those that were typed."""
    hints = get_type_hints(flags)
    optional = {name for name, kind in hints.items() if kind == bool | None}
    switches = {name for name, kind in hints.items() if kind is bool} | optional
    words = with_truths(plain_switches(sys.argv[1:] if words is None else words, switches), optional)
    registry = tyro.constructors.ConstructorRegistry()
    integer = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda texts: whole_number(texts[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry.primitive_rule(lambda info: integer if info.type is int else None)
    if "--help" in words or "-h" in words:
        show_help(flags, registry)
    args = tyro.cli(flags, args=words, registry=registry, default=default or tyro.MISSING_NONPROP)
    typed = [re.split("[=.]", word[2:])[0].replace("-", "_") for word in words if word.startswith("--")]
    return args, typed + [name.removeprefix("no_") for name in typed]
