"""Checks a git revision out into a temporary folder, with links to the untracked data."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ..common.git import git
from .code_hashes import digest, sha256

SUBMODULE = "160000"  # its mode in git's index


class Checkout:
    def __init__(self, repository: Path, commit: str | None, folder: Path) -> None:
        """Without a commit, the tracked files are copied as they stand, so that the user can go on editing."""
        self.repository, self.folder = repository, folder
        self.tracked: set[Path] = set()  # the repository's own paths of the files that were copied or checked out
        self.untracked: list[Path] = []
        self._fill(repository, commit)
        self.files = set(_files(folder))
        self.digest = digest([(str(path.relative_to(folder)), sha256(path)) for path in sorted(self.files)])
        for path in self.untracked:
            self._share(path)

    def place(self, path: Path) -> Path:
        """Where a path of the repository lies in this tree."""
        return self.folder / path.relative_to(self.repository)

    def written(self) -> list[Path]:
        """The files that have appeared in the tree since it was made."""
        shared = set(map(self.place, self.untracked))
        return [path for path in _files(self.folder) if path not in self.files and path not in shared]

    def _fill(self, repository: Path, commit: str | None) -> None:
        target = self.place(repository)
        target.mkdir(parents=True, exist_ok=True)
        # An index of its own leaves the user's alone. Unlike `git archive`, this also writes export-ignored files.
        index = {"GIT_INDEX_FILE": f"{self.folder}.index"} if commit else {}
        if commit:
            git(repository, "read-tree", commit, variables=index)
            git(repository, "checkout-index", "--all", f"--prefix={target.as_posix()}/", variables=index)
        for entry in _entries(git(repository, "ls-files", "-z", "--stage", variables=index)):
            facts, _, name = entry.partition("\t")
            (mode, content, _), path = facts.split(), repository / name
            self.tracked.add(path)
            if mode == SUBMODULE and (path / ".git").exists():
                self._fill(path, content if commit else None)
            elif not commit and (path.is_file() or path.is_symlink()) and not os.path.lexists(self.place(path)):
                self.place(path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, self.place(path), follow_symlinks=False)
        self.untracked += [repository / name for name in _entries(git(repository, "ls-files", "-zo", "--directory"))]

    def _share(self, path: Path) -> None:
        """What git does not track, such as data, belongs to no revision. It is linked, unless it hides a module."""
        place = self.place(path)
        if path.name != "__pycache__" and not os.path.lexists(place) and not os.path.exists(f"{place}.py"):
            link(place, path)


def link(place: Path, target: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # where a symbolic link needs a privilege
        import _winapi

        if target.is_dir():
            _winapi.CreateJunction(str(target), str(place))
        else:
            shutil.copy(target, place)
    else:
        place.symlink_to(target)


def _entries(listing: bytes) -> list[str]:
    return [os.fsdecode(entry) for entry in listing.split(b"\0") if entry]


def _files(folder: Path) -> Iterator[Path]:
    """Those that really lie in the folder: no link is followed."""
    for path in folder.iterdir():
        if path.name != "__pycache__" and os.path.realpath(path) == str(path):
            yield from _files(path) if path.is_dir() else [path]
