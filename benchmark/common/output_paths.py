"""Checks that an output path can be written before the work for it begins."""

import os
import tempfile
from pathlib import Path

from .cli import UsageError

EXTENSIONS = (".json", ".md", ".csv", ".tex", ".html", ".png", ".pdf", ".svg")  # of what a report writes
LONGEST_STEM = 180  # bytes; with any suffix that a report adds, a file's name stays within the usual 255


def user_path(text: str) -> str:
    """A shell leaves the `~` of `--flag=~/x` alone."""
    return os.path.expanduser(text)


def check_folder(flag: str, folder: str | Path) -> None:
    """Refuses a folder that could not be made or written in. Leaves nothing behind."""
    path = Path(folder).absolute()
    try:
        nearest = next(parent for parent in (path, *path.parents) if parent.is_symlink() or parent.exists())
        with tempfile.TemporaryDirectory(dir=nearest) as scratch:
            Path(scratch, *(part for part in path.relative_to(nearest).parts if part != "..")).mkdir(
                parents=True, exist_ok=True
            )
    except OSError as error:
        raise UsageError(f"{flag}: cannot write in {folder} ({error.strerror})") from None


def check_stem(flag: str, stem: str) -> None:
    """Refuses a path to which suffixes could not be added to name new files."""
    folder, name = os.path.split(stem)
    if name in ("", ".", ".."):
        raise UsageError(f"{flag} {stem!r} is a folder; add the files' name, as in {os.path.join(stem, 'compare')}")
    if len(os.fsencode(name)) > LONGEST_STEM:
        raise UsageError(f"{flag}: the files' name must have at most {LONGEST_STEM} bytes")
    check_folder(flag, folder or ".")
    for path in Path(folder).iterdir() if Path(folder).is_dir() else ():
        is_ours = path.name.startswith(name) and path.suffix in EXTENSIONS
        if is_ours and (path.is_dir() or not os.access(path, os.W_OK)):
            raise UsageError(f"{flag}: cannot replace {path}")
