"""Turns flags into the stored `config`, and finds those that the user has set or changed."""

import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any

from pydantic_core import to_jsonable_python

from .definitions import Flags
from .secrets import without_secrets

ONE_CALL_ONLY = {"resume": None, "allow_changed_script": False}  # stored as their defaults


def to_json(value: Any) -> Any:
    """Any flag's value as JSON's own types."""
    return to_jsonable_python(value, fallback=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def shown(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Some flags, without their secrets."""
    public = dict(flags)
    if "env_kwargs" in flags:
        public["env_kwargs"] = without_secrets(flags["env_kwargs"])
    if "wrappers" in flags:
        public["wrappers"] = tuple(map(without_secrets, flags["wrappers"]))
    return public


def config_of(args: Flags) -> dict[str, Any]:
    flags = shown({field.name: getattr(args, field.name) for field in fields(args)})
    return {name: to_json(value) for name, value in flags.items()} | ONE_CALL_ONLY


def default_flags(kind: Any) -> dict[str, Any]:
    defaults = {field.name: field.default for field in fields(kind) if field.default is not MISSING}
    makers = {field.name: field.default_factory for field in fields(kind)}
    return defaults | {name: make() for name, make in makers.items() if make is not MISSING}


def changed_flags(old: Flags, new: Flags) -> set[str]:
    """Secrets do not count, and neither does the spacing of --env-kwargs."""

    def comparable(args: Flags) -> dict[str, Any]:
        flags = shown(vars(args))
        values = {
            name: value if isinstance(value, set | frozenset) else to_json(value) for name, value in flags.items()
        }
        return values | {"env_kwargs": json.loads(flags["env_kwargs"])}

    before, after = comparable(old), comparable(new)
    return {name for name in after if name not in before or before[name] != after[name]}


def chosen_flags(args: Flags, given: Collection[str]) -> dict[str, Any]:
    """Those that `given` names or that differ from their defaults. One that `Args` works out from others is not."""
    settable = [field.name for field in fields(args) if field.init]
    defaults = default_flags(args)
    untyped = {name: defaults[name] for name in settable if name in defaults and name not in given}
    implied = replace(args, **untyped)
    changed = changed_flags(implied, args) | {name for name in ("env_kwargs",) if args.env_kwargs != implied.env_kwargs}
    return {name: getattr(args, name) for name in settable if name in changed or name not in untyped}


def is_implied(args: Flags, name: str) -> bool:
    """Whether a flag has the value that it would have if it alone had been left out."""
    defaults = default_flags(args)
    return name in defaults and name not in changed_flags(replace(args, **{name: defaults[name]}), args)


def with_settings(args: Flags, **settings: Any) -> Flags:
    return replace(args, env_kwargs=json.dumps(json.loads(args.env_kwargs) | settings))
