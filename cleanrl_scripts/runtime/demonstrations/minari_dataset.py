"""Reads a Minari data set from this machine. Nothing is downloaded, and nothing that it names is imported."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..errors import BadInput, explaining

METADATA = "metadata.json"


class Episode(NamedTuple):
    """Observations and `infos` have one row more than the rest, for the reset. Both may be nested."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    infos: dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    opened: Any  # a MinariDataset
    problem: str  # begins a refusal of it
    observation_space: gym.Space
    action_space: gym.Space
    steps: int
    env_spec: dict[str, Any] | None  # what it was recorded in, as plain values

    def episodes(self) -> list[Episode]:
        with explaining(self.problem):
            recorded = list(self.opened.iterate_episodes())  # to its end, or a refusal would leave the file open
            episodes = [checked(episode) for episode in recorded if len(episode.rewards)]
        if not episodes:
            raise BadInput(f"{self.problem} (it has no steps)")
        return episodes


def client() -> ModuleType:
    with explaining('--demonstrations needs the minari extra: `pip install "minari[hdf5]"`'):
        import minari

    return minari


def folder_of(source: str, start: Path) -> Path:
    """The one with the metadata. A path, from the folder `start`, goes before an id."""
    places = [start / Path(source).expanduser()]
    if not places[0].is_dir():
        places.append(client().storage.get_dataset_path(source))
    for folder in (places[-1] / "data", places[-1]):
        if (folder / METADATA).is_file():
            return folder
    where = " or ".join(dict.fromkeys(map(str, places)))
    raise BadInput(f"there is no Minari data set in {where}; `minari download ID` fetches a published one")


def open_dataset(source: str, start: Path) -> Dataset:
    minari, problem = client(), f"cannot use --demonstrations {source}"
    with explaining(problem):
        folder = folder_of(source, start)
        metadata = json.loads((folder / METADATA).read_bytes())
        for key in ("observation_space", "action_space"):
            if key not in metadata:  # Minari would import and make the environment that the file names, to find it
                advice = "write it again with minari.create_dataset_from_buffers, and give that both spaces"
                raise BadInput(f"its {METADATA} has no {key}; {advice}")
        opened = minari.MinariDataset(folder)
        env_spec = json.loads(metadata.get("env_spec") or "null")
        return Dataset(opened, problem, opened.observation_space, opened.action_space, opened.total_steps, env_spec)


def arrays_in(values: Any) -> Iterator[np.ndarray]:
    if isinstance(values, dict | tuple):
        for part in values.values() if isinstance(values, dict) else values:
            yield from arrays_in(part)
    else:
        yield np.asarray(values)


def check_rows(values: Any, count: int, what: str) -> None:
    for array in arrays_in(values):
        if len(array) != count:
            raise BadInput(f"{what} have {len(array)} rows, and need {count}")
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                faults = np.argwhere(~np.isfinite(array.astype(np.float32)))
            if len(faults):
                raise BadInput(f"{what} have the non-finite float32 {array[tuple(faults[0])]} in row {faults[0][0]}")


def checked(episode: Any) -> Episode:
    steps = len(episode.rewards)
    check_rows(episode.observations, steps + 1, f"episode {episode.id}'s observations")
    for name in ("actions", "rewards", "terminations", "truncations"):
        check_rows(getattr(episode, name), steps, f"episode {episode.id}'s {name}")
    if np.any(episode.terminations[:-1]) or np.any(episode.truncations[:-1]):
        raise BadInput(f"episode {episode.id} ends before its last step; split it there")
    terminated = bool(episode.terminations[-1])
    return Episode(episode.observations, episode.actions, episode.rewards, terminated, episode.infos or {})
