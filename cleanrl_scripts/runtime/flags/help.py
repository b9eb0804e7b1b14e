"""Prints a script's --help, under three headings."""

import re
from contextlib import suppress
from dataclasses import Field, field, fields, make_dataclass
from functools import cache
from inspect import get_annotations, getsource
from typing import Annotated, Any, get_type_hints

import tyro

from . import definitions

# In a script's `Args`, each of these flags begins a section, and those after it share its heading.
FIRST_FLAGS = {"env_id": "environment", "total_timesteps": "learning", "seed": "run"}
GROUP_HEADINGS: dict[type, str] = {
    definitions.EnvironmentFlags: "environment",
    definitions.VectorFlags: "environment",
    definitions.ImageFlags: "environment",
    definitions.DemonstrationFlags: "learning",
}


def headings_of(flags: type) -> dict[str, str]:
    """Each flag's heading, with the script's own flags before the runtime's."""
    own: dict[str, str] = {}
    inherited: dict[str, str] = {}
    for owner in reversed(flags.__mro__):
        heading = "learning"
        for name in get_annotations(owner):
            if owner.__module__ == definitions.__name__:
                inherited[name] = GROUP_HEADINGS.get(owner, "run")
            else:
                heading = FIRST_FLAGS.get(name, heading)
                own.setdefault(name, heading)
    return own | {name: heading for name, heading in inherited.items() if name not in own}


source_of = cache(getsource)


def help_text(flags: type, name: str) -> str:
    """The comment after a flag, or the docstring below it, as CleanRL writes them, or else the comment above it."""
    owner = next(owner for owner in flags.__mro__ if name in get_annotations(owner))
    flag = rf"\n    {name}:.*(?:\n     +.*)*(?:\n    \).*)?"  # with any further lines of its default
    with suppress(OSError):  # a class that a program has made has no source
        for pattern in (flag + r"  # (.+)", flag + r'\n    """([\s\S]+?)"""', r"((?:\n    # .+)+)" + flag):
            if match := re.search(pattern, source_of(owner)):
                return " ".join(match[1].replace("\n    #", "").split())
    return ""


def copy_of(flag: Field, kind: Any, comment: str) -> tuple[str, Any, Any]:
    """A field for `make_dataclass`, with the name that it has on the command line."""
    if flag.default is None or kind == bool | None:  # None goes without saying, and a switch shows both its forms
        kind = Annotated[kind, tyro.conf.DisallowNone]
    kind = Annotated[kind, tyro.conf.arg(help=comment, prefix_name=False)]
    return flag.name, kind, field(default=flag.default, default_factory=flag.default_factory, init=flag.init)


def show_help(flags: Any, registry: tyro.constructors.ConstructorRegistry) -> None:
    """tyro gives a heading to each nested dataclass, so the flags are copied into three."""
    hints, by_name = get_type_hints(flags, include_extras=True), {flag.name: flag for flag in fields(flags)}
    sections: dict[str, list[Any]] = {heading: [] for heading in FIRST_FLAGS.values()}
    for name, heading in headings_of(flags).items():
        if name in by_name:
            sections[heading].append(copy_of(by_name[name], hints[name], help_text(flags, name)))
    nested = [(heading, make_dataclass(heading, members, kw_only=True)) for heading, members in sections.items()]
    tyro.cli(make_dataclass("Args", nested), args=["--help"], description=flags.__doc__, registry=registry)
