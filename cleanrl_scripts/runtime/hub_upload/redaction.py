"""Makes the metadata that is uploaded. The Hub is public, so of an environment's arguments only plain ones are sent."""

import json
import re
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Any

from ..flags.config import shown
from ..flags.secrets import HIDDEN, parse_text, without_secrets

PATH = re.compile(r"(?:\w+://)?(?:~[\w.-]*|(?:.*[/\\])?\.\.)?[/\\].*|[A-Za-z]:[/\\].*", re.DOTALL)
LOCAL_FLAGS = {"runs_dir": "runs", "upload_model": False, "hf_entity": None, "track": False, "wandb_entity": None}
# Such as rgb, robot0, PickCube, SFFG, 8x8 or 3d.
WORD = re.compile(r"(?:[a-z]{1,14}|(?:[A-Z][a-z]{2,13}){1,3})\d?|[A-Z]{1,8}|\d{1,4}(?:[xd.]\d{0,4}){0,2}|")


def is_plain(text: str, most_words: int) -> bool:
    words = re.split("[_-]", text)
    return len(words) <= most_words and all(map(WORD.fullmatch, words))


def public_value(value: Any, name: str, withheld: list[str]) -> Any:
    """Numbers, switches and short names stay. Any other text is hidden, and its `name` is added to `withheld`."""
    if isinstance(value, list):
        return [public_value(part, name, withheld) for part in value]
    if isinstance(value, dict):
        public = {key: public_value(value[key], name or key, withheld) for key in value if is_plain(key, 8)}
        if len(public) < len(value):
            withheld.append(name or "an argument with an unusual name")
            public[HIDDEN] = HIDDEN
        return public
    if isinstance(value, str) and not is_plain(value, 4):
        withheld.append(name)
        return HIDDEN
    return value


def public_text(text: str, withheld: list[str]) -> str:
    """For --env-kwargs, and for one word of --wrappers."""
    name, value = parse_text(without_secrets(text))
    public = public_value(value, "", withheld)
    return text if public == parse_text(text)[1] else name + json.dumps(public)


def withheld_arguments(texts: Iterable[str]) -> list[str]:
    withheld: list[str] = []
    for text in texts:
        public_text(text, withheld)
    return list(dict.fromkeys(withheld))


def without_paths(value: Any) -> Any:
    """Of a path that leads out of the current folder, only the last name is kept."""
    if isinstance(value, dict):
        return {key: without_paths(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(part) for part in value]
    is_path = isinstance(value, str) and PATH.fullmatch(value)
    return PureWindowsPath(value).name if is_path else value  # Windows's rules know both kinds of slash


def public_header(header: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = shown(header["config"]) | LOCAL_FLAGS
    config["env_kwargs"] = public_text(config["env_kwargs"], [])
    config["wrappers"] = [public_text(text, []) for text in config.get("wrappers", [])]
    return without_paths(header | {"config": config, "signature": None})
