"""--normalize-observations. The buffer keeps raw features, and they are standardised on their way to the agent."""

from dataclasses import dataclass
from functools import partial
from inspect import getmembers, isfunction, signature
from typing import Any

import numpy as np

from .interface import Arrays

CLIP = 10.0  # standard deviations
STATISTICS = "normalizer/"  # begins their names in a model file


@dataclass
class Normalizer:
    """The mean and variance of all observations so far. Features past those that it has, a mask's, stay as they are."""

    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    def see(self, observations: np.ndarray) -> None:
        """Chan et al.'s update, which stays exact for a small spread around a large mean."""
        batch = observations[:, : len(self.mean)].astype(np.float64)
        shift, self.count = batch.mean(0) - self.mean, np.asarray(self.count + len(batch))
        share = len(batch) / self.count
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)

    def scale(self) -> np.ndarray:
        return np.sqrt(np.where(self.variance > 0, self.variance, 1))  # a constant feature is only centred

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        standard = np.array(observations, np.float32)
        features = standard[..., : len(self.mean)]
        features[:] = ((features - self.mean) / self.scale()).clip(-CLIP, CLIP)
        return standard

    def arrays(self) -> Arrays:
        return {STATISTICS + name: array for name, array in vars(self).items()}


def fresh_normalizer(features: int) -> Normalizer:
    return Normalizer(np.zeros(()), np.zeros(features), np.ones(features))


def split_model(arrays: Arrays) -> tuple[Arrays, Normalizer | None]:
    """A model file's weights, and its statistics if it has any."""
    statistics = {name.removeprefix(STATISTICS): arrays[name] for name in arrays if name.startswith(STATISTICS)}
    weights = {name: array for name, array in arrays.items() if not name.startswith(STATISTICS)}
    return weights, Normalizer(**statistics) if statistics else None


class NormalizedAgent:
    """What the loop gets in place of the agent. It standardises what `act` is given, the first argument of any other
    method that names it `observations`, and each field of `update`'s batch whose name ends in that.
    """

    def __init__(self, agent: Any, normalizer: Normalizer) -> None:
        vars(self).update(_agent=agent, _normalizer=normalizer)
        for name, function in getmembers(type(agent), isfunction):
            if name == "act" or list(signature(function).parameters)[1:2] == ["observations"]:
                vars(self)[name] = partial(self._call, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._agent, name, value)

    def _call(self, method: str, /, observations: np.ndarray, *others: Any, **named: Any) -> Any:
        return getattr(self._agent, method)(self._normalizer(observations), *others, **named)

    def update(self, batch: Any, *others: Any, **named: Any) -> Any:
        names = [name for name in getattr(batch, "_fields", ()) if name.endswith("observations")]
        if not names:
            raise TypeError("--normalize-observations needs Agent.update to take a NamedTuple with `observations`")
        batch = batch._replace(**{name: self._normalizer(getattr(batch, name)) for name in names})
        return self._agent.update(batch, *others, **named)
