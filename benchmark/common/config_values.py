"""Parses a config value as people type it, and formats it for tables without its secrets."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from cleanrl_scripts.runtime.flags.secrets import hidden_value, without_secrets

# These tell runs apart, or only say where their output goes.
BOOKKEEPING = {"seed", "env_id", "exp_name", "tags", "runs_dir", "resume", "wandb_entity", "wandb_project_name"}
BOOKKEEPING |= {"allow_changed_script", "render", "upload_model", "hf_entity"}


def literal(text: str) -> Any:
    """`1e-4` as a number, `True` as a bool, and anything else as the text that it is."""
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text
    value = list(value) if isinstance(value, tuple) else value
    return value if isinstance(value, str | int | float | list | dict | None) else text


def typed(text: str) -> Any:
    """What a script stores for the text after a flag: `64 64` is a list, and JSON stays text."""
    if text.startswith(("{", "[")):
        return text
    return list(map(literal, words)) if len(words := text.split()) > 1 else literal(text)


def hidden(name: str, value: Any) -> Any:
    """A setting without its secrets. Runs of version 0.1 and of other programs stored theirs."""
    if isinstance(value, list | tuple):
        return [hidden(name, part) for part in value]
    if isinstance(value, str) and "{" in value:
        return without_secrets(value)
    if isinstance(value, str):
        return hidden_value({name: value}, [])[name]
    return hidden_value(value, [])


def hidden_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: hidden(name, value) for name, value in config.items()}


def spell(value: Any) -> str:
    """The value as it would follow its flag. Equal values get equal text."""
    if isinstance(value, list | tuple):
        return " ".join(map(spell, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, sort_keys=True, default=str) if isinstance(value, dict) else str(value)
