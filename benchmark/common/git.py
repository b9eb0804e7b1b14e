"""What sweeps and comparisons ask of git."""

import subprocess
from pathlib import Path

from .cli import UsageError


def git(folder: Path, *arguments: str) -> bytes:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        raise UsageError(f"git {' '.join(arguments)}: {error.stderr.decode(errors='replace').strip()}") from None
    except FileNotFoundError as error:
        raise UsageError(f"cannot run git in {folder}: {error}") from None


def commit(folder: Path, revision: str) -> str:
    try:
        return git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except UsageError as error:
        raise UsageError(f"{revision!r} is not a revision of the repository at {folder} ({error})") from None


def working_tree(folder: Path) -> tuple[str, str]:
    """The commit, and a short name for it such as `v1.0-3-g5db4db7`. Both are empty outside a repository.

    They end in `-dirty` if a tracked file has changed.
    """
    try:
        name = git(folder, "describe", "--tags", "--always", "--dirty").decode().strip()
        return commit(folder, "HEAD") + "-dirty" * name.endswith("-dirty"), name
    except UsageError:
        return "", ""
