"""A script's --help, under three headings."""

from dataclasses import field, fields, make_dataclass
from typing import Annotated, Any, get_type_hints

import tyro
from tyro._docstrings import get_field_docstring  # tyro has no public way to a flag's comment; a test pins this one

from .groups import EnvironmentFlags, FrameFlags, ImageFlags, RunFlags, TorchFlags, VectorFlags


def names_in(*groups: Any) -> set[str]:
    return {flag.name for group in groups for flag in fields(group)}


# Any flag that is under neither of these is listed under "learning".
ENVIRONMENT = names_in(EnvironmentFlags, VectorFlags, ImageFlags) | {"env_id", "env_kwargs", "num_envs"}
ENVIRONMENT |= {"screen_size", "grayscale", "auto_fire", "terminal_on_life_loss"}
RUN = names_in(RunFlags, TorchFlags, FrameFlags) | {"seed", "exp_name", "tags", "runs_dir", "track", "cuda", "bfloat16"}


def show_help(flags: Any, registry: tyro.constructors.ConstructorRegistry) -> None:
    """tyro gives a heading to each nested dataclass, so the flags are copied into three, the script's own first."""
    hints, own = get_type_hints(flags), list(flags.__annotations__)
    headings: dict[str, list[Any]] = {"environment": [], "learning": [], "run": []}
    for flag in sorted(fields(flags), key=lambda flag: own.index(flag.name) if flag.name in own else len(own)):
        heading = "environment" if flag.name in ENVIRONMENT else "run" if flag.name in RUN else "learning"
        comment = tyro.conf.arg(help=get_field_docstring(flags, flag.name, ()))
        default = field(default=flag.default, default_factory=flag.default_factory, init=flag.init)
        headings[heading].append((flag.name, Annotated[hints[flag.name], comment], default))
    groups = [(heading, make_dataclass(heading, members, kw_only=True)) for heading, members in headings.items()]
    style = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    tyro.cli(
        make_dataclass("Args", groups), args=["--help"], description=flags.__doc__, registry=registry, config=style
    )
