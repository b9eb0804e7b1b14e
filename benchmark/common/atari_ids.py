"""The three spellings of an Atari id. `Pong-v5` and `PongNoFrameskip-v4` are one task; `ALE/Pong-v5` is sticky.

EnvPool's games differ from ALE's, so reports call them `EnvPool/Pong-v5` and `EnvPool/ALE/Pong-v5`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

_ID = re.compile(r"(ALE/)?(\w+?)(?:-v5|NoFrameskip-v4)")
POOL = "EnvPool/"


def game(env_id: str) -> str | None:
    """`Pong` for any id of that game, with or without a `module:` in front, and None for an id that is not Atari's."""
    import ale_py  # noqa: F401  (registers the games)
    import gymnasium

    match = _ID.fullmatch(env_id.rpartition(":")[2])
    return match[2] if match and f"ALE/{match[2]}-v5" in gymnasium.registry else None


def from_folder_name(env_id: str, parent: str) -> str:
    """The slash of `ALE/Pong-v5` makes a subfolder in CleanRL, and is replaced in the names of our folders."""
    return f"ALE/{env_id}" if parent == "ALE" else re.sub(r"^ALE[_-]", "ALE/", env_id)


def task(env_id: str) -> str:
    """One name for the ids that mean the same task."""
    if is_envpools(env_id):
        return POOL + task(env_id.removeprefix(POOL))
    match = _ID.fullmatch(env_id)
    return f"{match[2]}-v5" if match and not match[1] else env_id


def spellings(env_id: str) -> list[str]:
    """Every id under which a run of this task may be stored, since `--env-kwargs` can switch stickiness."""
    env_id = env_id.removeprefix(POOL)
    match = _ID.fullmatch(env_id)
    return [f"{match[2]}-v5", f"{match[2]}NoFrameskip-v4", f"ALE/{match[2]}-v5"] if match else [env_id]


def is_sticky(env_id: str) -> bool:
    return env_id.removeprefix(POOL).rpartition(":")[2].startswith("ALE/")


def is_envpools(env_id: str) -> bool:
    return env_id.startswith(POOL)


def is_envpools_spelling(env_id: str) -> bool:
    """Gymnasium does not know `Pong-v5`. So a run of CleanRL's with that id played EnvPool's game."""
    return env_id == f"{game(env_id)}-v5"


def played(env_id: str, config: Mapping[str, Any]) -> str:
    """The id of what a run really played."""
    in_envpool = config.get("vectorize") == "envpool" and game(env_id) is not None
    return POOL * in_envpool + _with_stickiness(env_id, config)


def _with_stickiness(env_id: str, config: Mapping[str, Any]) -> str:
    """A run's own id, unless its `--env-kwargs` switched sticky actions on or off."""
    kwargs, match = config.get("env_kwargs", {}), _ID.fullmatch(env_id)
    try:
        sticky = (json.loads(kwargs) if isinstance(kwargs, str) else kwargs)["repeat_action_probability"] > 0
    except (ValueError, TypeError, KeyError):
        return env_id
    return f"{'ALE/' * sticky}{match[2]}-v5" if match and sticky != is_sticky(env_id) else env_id
