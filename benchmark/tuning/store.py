"""A study's file: an SQLite database in Optuna's own layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock, Timeout

from ..common.cli import UsageError

STARTUP_TRIALS = 5  # finish before any is pruned


def url(path: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


class Store:
    def __init__(self, path: Path, name: str, seed: int, prune: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.storage = optuna.storages.RDBStorage(url(path))
        pruner = optuna.pruners.MedianPruner(STARTUP_TRIALS) if prune else optuna.pruners.NopPruner()
        self.study = optuna.create_study(
            storage=self.storage, pruner=pruner, study_name=name, direction="maximize", load_if_exists=True
        )
        # With one seed throughout, a resumed study would draw its first random trials again.
        self.study.sampler = optuna.samplers.TPESampler(seed=(seed + 1000 * len(self.study.trials)) % 2**32)

    def unfinished(self) -> list[optuna.Trial]:
        """The trials that an earlier call was stopped in."""
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        running = self.study.get_trials(states=[optuna.trial.TrialState.RUNNING])
        ids = [self.storage.get_trial_id_from_study_id_trial_number(study_id, trial.number) for trial in running]
        return [optuna.Trial(self.study, trial_id) for trial_id in ids]

    def hold_to(self, definition: dict[str, Any]) -> None:
        """Trials compare only if they answer the same question. Until there is one, the question may change."""
        stored = self.study.user_attrs.get("definition", {})
        if changed := [key for key, value in definition.items() if stored.get(key) != value]:
            if self.study.trials:
                name = self.study.study_name
                raise UsageError(f"the study {name} was made with another {changed[0]}; name a new one with --study")
            self.study.set_user_attr("scales", {})
            self.study.set_user_attr("definition", definition)


@contextmanager
def opened(path: Path, name: str, seed: int, prune: bool) -> Iterator[Store]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another search is using {path}; for more runs at a time, raise --workers") from None
    try:
        try:
            store = Store(path, name, seed, prune)
        except (sqlalchemy.exc.DatabaseError, optuna.exceptions.StorageInternalError) as error:
            raise UsageError(f"cannot open {path} as a study: {str(error).splitlines()[0]}") from None
        yield store
        store.storage.engine.dispose()
    finally:
        lock.release()
