"""--preset: flags from a TOML file, which is one of ours by its name, or the user's by its path."""

import difflib
import json
import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import redirect_stderr
from dataclasses import fields
from io import StringIO
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from ..errors import BadInput, as_flag, explaining
from .command_line import parse_command_line
from .config import chosen_flags
from .definitions import Flags

PRESETS = Path(__file__).with_name("presets")
NOT_IN_A_PRESET = {"preset", "resume", "eval"}


def is_path(preset: str) -> bool:
    return not re.fullmatch(r"[\w-]+", preset)


def folder_of(script: str) -> Path:
    """Twins share their presets."""
    return PRESETS / script.removesuffix("_jax")


def find_preset(preset: str, script: str, env_id: str) -> Path:
    if is_path(preset):
        return Path(preset).expanduser()
    folder = folder_of(script)
    ours = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    tuned = {path.stem: path for path in sorted(folder.glob("tuned/*.toml"))}
    if preset == "tuned" and tuned:
        if env_id not in tuned:
            raise BadInput(f"--preset tuned has no settings for {env_id}; it has them for {', '.join(tuned)}")
        return tuned[env_id]
    if preset not in ours:
        names = ", ".join([*ours, *["tuned"] * bool(tuned)]) or "none"
        raise BadInput(f"{script} has no preset {preset} (it has {names}); name a file of yours as {preset}.toml")
    return ours[preset]


def read_preset(path: Path) -> dict[str, Any]:
    """Its values, under their flags' names with underscores."""
    with explaining(f"cannot read --preset {path}, which must be TOML in UTF-8"):
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    values = {key.lstrip("-").replace("-", "_"): value for key, value in entries.items()}
    if len(values) < len(entries):
        raise BadInput(f"--preset {path} gives a flag twice, once with hyphens and once with underscores")
    return values


def as_words(name: str, value: Any, is_tuple: bool) -> list[str]:
    """What would be typed on the command line."""
    if is_tuple:
        parts = value.split() if isinstance(value, str) and "{" not in value else value
        return [as_flag(name), *map(str, parts if isinstance(parts, list) else [parts])]
    return [f"{as_flag(name)}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]


def parsed(kind: Any, words: list[str]) -> Flags | None:
    try:
        with redirect_stderr(StringIO()):
            return parse_command_line(kind, words)[0]
    except SystemExit:
        return None


def flags_in(values: Mapping[str, Any], kind: Any, path: Path) -> dict[str, Any]:
    """The values as the command line would have given them."""
    hints, words = get_type_hints(kind), {}
    known = {field.name for field in fields(kind) if field.init} - NOT_IN_A_PRESET
    for name, value in values.items():
        if name.removeprefix("no_") in known and name not in known and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in known:
            (near,) = difflib.get_close_matches(name, known, 1, cutoff=0)
            raise BadInput(f"--preset {path} has the unknown key {name}; the nearest flag is {as_flag(near)}")
        if isinstance(value, str) and re.search(r"[\b\t\n\f\r]", value) and not value.lstrip().startswith("{"):
            raise BadInput(f"--preset {path} has an escape in {name}; put a path with backslashes in single quotes")
        words[name] = as_words(name, value, get_origin(hints[name]) is tuple)
    if (args := parsed(kind, [word for each in words.values() for word in each])) is None:
        name = next((name for name, each in words.items() if parsed(kind, each) is None), "its flags")
        raise BadInput(f"--preset {path} has a value for {name} that the flag does not take; --help shows its type")
    return {name: getattr(args, name) for name in words}


def set_by_our_preset(args: Flags, given: Collection[str], script: str) -> Collection[str]:
    if args.preset is None or is_path(str(args.preset)):
        return ()
    return read_preset(find_preset(str(args.preset), script, args.env_id)).keys() - chosen_flags(args, given)


def with_preset(args: Flags, given: Collection[str], script: str) -> tuple[Flags, Collection[str]]:
    """The flags, and the names of those that count as given. What the user has chosen goes before the preset."""
    if args.preset is None:
        return args, given
    path = find_preset(str(args.preset), script, args.env_id)
    flags = flags_in(read_preset(path), type(args), path) | chosen_flags(args, given) | {"preset": str(args.preset)}
    return type(args)(**flags), flags.keys()
