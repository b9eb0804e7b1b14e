"""Signs a run's files, so that someone else's run cannot choose which modules are imported.

A header is signed with a key in its user's configuration folder. Any other header is trusted once the user has named
its modules on a command line.
"""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

KEY_BYTES = 32


def home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "cleanrl-scripts")


def own_key(create: bool) -> bytes | None:
    """None where there is none and none can be made, as in a home that is read-only."""
    with suppress(OSError, RuntimeError):
        path = home() / "key"
        if create and not path.exists():
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # the runs of a first sweep start together
                if not path.exists():
                    unfinished = path.with_suffix(".partial")
                    unfinished.touch(0o600)
                    unfinished.write_bytes(secrets.token_bytes(KEY_BYTES))
                    unfinished.replace(path)
        key = path.read_bytes()
        return key if len(key) >= KEY_BYTES else None
    return None


def vouched_for(header: Mapping[str, Any]) -> bytes:
    """All in a header that decides what code runs."""
    config = header["config"]
    named = [config.get("env_id"), config.get("env_kwargs"), list(config.get("wrappers") or [])]
    return json.dumps([*named, header.get("source_sha256")]).encode()


def signature(header: Mapping[str, Any], create: bool = True) -> str | None:
    key = own_key(create)
    return hmac.new(key, vouched_for(header), "sha256").hexdigest() if key else None


def approval(header: Mapping[str, Any]) -> Path:
    """A file that exists once the user has named this run's modules. The run's own files are left as they are."""
    run = json.dumps([header["script"], header["config"].get("exp_name"), header["config"].get("seed")]).encode()
    return home() / "trusted" / hashlib.sha256(vouched_for(header) + run).hexdigest()


def is_signed(header: Mapping[str, Any]) -> bool:
    own = signature(header, create=False)
    return own is not None and hmac.compare_digest(own.encode(), str(header.get("signature")).encode())


def is_trusted(header: Mapping[str, Any]) -> bool:
    with suppress(OSError, RuntimeError):
        return is_signed(header) or approval(header).exists()
    return False


def approve(header: Mapping[str, Any]) -> None:
    with suppress(OSError, RuntimeError):  # then the modules must be named next time too
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        approval(header).parent.mkdir(exist_ok=True)
        approval(header).touch()


def flags_with_code(env_id: str, wrappers: tuple[str, ...]) -> dict[str, Any]:
    """Those of the two flags that import something."""
    named: dict[str, Any] = {"env_id": env_id} if ":" in env_id else {}
    return named | ({"wrappers": wrappers} if wrappers else {})
