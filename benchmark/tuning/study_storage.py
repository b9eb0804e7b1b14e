"""Stores a search in an SQLite database, in Optuna's own layout."""

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock, Timeout

from ..common.cli import UsageError
from ..launch import secrets
from ..launch.code_hashes import Modules, changed_module
from .failed_trials import Pruner, without_crashes
from .search_space import Space

STARTUP_TRIALS = 5  # are complete before any is pruned


def url(path: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


class StudyStorage:
    def __init__(self, path: Path, name: str, seed: int, prune: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.storage = optuna.storages.RDBStorage(url(path))
        pruner = Pruner(STARTUP_TRIALS) if prune else optuna.pruners.NopPruner()
        self.study = optuna.create_study(
            storage=self.storage, pruner=pruner, study_name=name, direction="maximize", load_if_exists=True
        )
        # With one seed throughout, a resumed study would draw its first random trials again.
        seed = (seed + 1000 * len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        self.noting = threading.Lock()

    def ask(self, space: Space) -> optuna.Trial:
        """A new trial, whose values are drawn in the light of the trials that did not crash."""
        if not self.study.get_trials(states=[optuna.trial.TrialState.WAITING]):
            self.study.enqueue_trial(without_crashes(self.study).ask(space).params)
        return self.study.ask()

    def unfinished(self) -> list[optuna.Trial]:
        """The trials that an earlier call was stopped in."""
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        running = self.study.get_trials(states=[optuna.trial.TrialState.RUNNING])
        ids = [self.storage.get_trial_id_from_study_id_trial_number(study_id, trial.number) for trial in running]
        return [optuna.Trial(self.study, trial_id) for trial_id in ids]

    def hold_to(self, definition: dict[str, Any]) -> None:
        """Trials compare only if they answer the same question. Until there is one, the question may change."""
        stored = self.study.user_attrs.get("definition", {})
        if "--command" in stored:  # Version 0.1 stored its secrets.
            stored["--command"] = shlex.join(secrets.hide(shlex.split(stored["--command"]))[0])
        changed = [key for key, value in definition.items() if stored.get(key) != value]
        if module := self.changed_module():
            changed.append(f"text of {module}")
        if changed and self.study.trials:
            name = self.study.study_name
            raise UsageError(f"the study {name} was made with another {changed[0]}; name a new one with --study")
        if changed:
            self.study.set_user_attr("scales", {})
            self.study.set_user_attr("modules", {})
        self.study.set_user_attr("definition", definition)

    def note_modules(self, modules: Modules) -> None:
        """Keeps the text that each local module had when a run of the study first imported it."""
        with self.noting:
            known = self.study.user_attrs.get("modules", {})
            if modules.keys() - known.keys():
                self.study.set_user_attr("modules", modules | known)

    def changed_module(self) -> str | None:
        return changed_module(self.study.user_attrs.get("modules", {}), [Path.cwd()])


@contextmanager
def opened(path: Path, name: str, seed: int, prune: bool) -> Iterator[StudyStorage]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another search is using {path}; for more runs at a time, raise --workers") from None
    try:
        try:
            store = StudyStorage(path, name, seed, prune)
        except (sqlalchemy.exc.DatabaseError, optuna.exceptions.StorageInternalError) as error:
            raise UsageError(f"cannot open {path} as a study: {str(error).splitlines()[0]}") from None
        yield store
        store.storage.engine.dispose()
    finally:
        lock.release()
