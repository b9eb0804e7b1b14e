"""Hashes the runtime and the user's own modules, so that run.json records which code made the run."""

import hashlib
import os
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

RUNTIME = Path(__file__).resolve().parent.parent


@cache
def runtime_digest() -> str:
    texts = [path.read_text(encoding="utf-8") for path in sorted(RUNTIME.rglob("*.py"))]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def local_modules(start: Path, script_module: str) -> dict[str, dict[str, str]]:
    """Each imported module that is not installed, with its path from `start` and a digest of its file."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = tuple(os.path.join(folder, "") for folder in (*libraries, *map(os.path.realpath, libraries)))
    modules = {}
    for name, module in sorted(sys.modules.copy().items()):
        file = vars(module).get("__file__") if isinstance(module, type(sys)) else None
        is_ours = name in (script_module, "__main__", "__mp_main__") or name.partition(".")[0] == "cleanrl_scripts"
        if is_ours or not isinstance(file, str) or file.startswith(installed) or "site-packages" in file:
            continue
        with suppress(OSError, ValueError):  # it has no real file, or lies on another of Windows's drives
            digest = hashlib.sha256((start / file).read_bytes()).hexdigest()
            modules[name] = {"path": Path(os.path.relpath(start / file, start)).as_posix(), "sha256": digest}
    return modules
