"""A setting's value as people type it and as tables show it."""

import ast
import json
from typing import Any

# These tell runs apart, or only say where their output goes.
BOOKKEEPING = {"seed", "env_id", "exp_name", "tags", "runs_dir", "resume", "wandb_entity", "wandb_project_name"}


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


def spell(value: Any) -> str:
    """The value as it would follow its flag. Equal values get equal text."""
    if isinstance(value, list | tuple):
        return " ".join(map(spell, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, sort_keys=True, default=str) if isinstance(value, dict) else str(value)
