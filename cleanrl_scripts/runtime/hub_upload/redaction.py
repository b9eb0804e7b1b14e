"""Removes secrets, local paths and the signature from the metadata that is uploaded."""

import json
import re
from pathlib import PureWindowsPath
from typing import Any

from ..flags.config import shown

PATH = re.compile(r"(?:file://)?(?:~[\w.-]*|(?:.*[/\\])?\.\.)?[/\\].*|[A-Za-z]:[/\\].*", re.DOTALL)
LOCAL_FLAGS = {"runs_dir": "runs", "upload_model": False, "hf_entity": None, "track": False, "wandb_entity": None}


def without_paths(value: Any) -> Any:
    """Of a path that leads out of the current folder, only the last name is kept."""
    if isinstance(value, dict):
        return {key: without_paths(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(part) for part in value]
    is_path = isinstance(value, str) and PATH.fullmatch(value)
    return PureWindowsPath(value).name if is_path else value  # Windows's rules know both kinds of slash


def text_without_paths(text: str) -> str:
    """For --env-kwargs, and for one word of --wrappers."""
    name, brace, rest = text.partition("{")
    if not brace:
        return text
    value = json.loads(brace + rest)
    return text if without_paths(value) == value else name + json.dumps(without_paths(value))


def public_header(header: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = shown(header["config"]) | LOCAL_FLAGS
    config["env_kwargs"] = text_without_paths(config["env_kwargs"])
    config["wrappers"] = [text_without_paths(text) for text in config.get("wrappers", [])]
    return without_paths(header | {"config": config, "signature": None})
