"""--normalize-observations: standardises the agent's inputs. The replay buffer keeps them raw."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..environments.arrays import converter_to, on_host
from ..frameworks.base import Arrays

CLIP = 10.0  # standard deviations
STATISTICS = "normalizer/"  # begins their names in a model file


@dataclass
class Normalizer:
    """The mean and variance of all observations so far. Features past those that it has, a mask's, stay as they are."""

    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    swapped: np.ndarray | None = None  # the features, with those that share their statistics in each other's places

    def see(self, observations: np.ndarray) -> None:
        """Chan et al.'s update, which stays exact for a small spread around a large mean."""
        batch = observations[:, : len(self.mean)].astype(np.float64)
        if self.swapped is not None:
            batch = np.concatenate([batch, batch[:, self.swapped]])
        shift, self.count = batch.mean(0) - self.mean, np.asarray(self.count + len(batch))
        share = len(batch) / self.count
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)

    def share_statistics(self, first: slice, second: slice) -> None:
        """From now on, unless they differ already, as in a run that kept them apart."""
        swapped = np.arange(len(self.mean))
        swapped[first], swapped[second] = swapped[second].copy(), swapped[first].copy()
        if all(np.allclose(values[swapped], values, rtol=1e-9, atol=1e-12) for values in (self.mean, self.variance)):
            self.swapped = swapped

    def scale(self) -> np.ndarray:
        return np.sqrt(np.where(self.variance > 0, self.variance, 1))  # a constant feature is only centred

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        standard = np.array(observations, np.float32)
        features = standard[..., : len(self.mean)]
        features[:] = ((features - self.mean) / self.scale()).clip(-CLIP, CLIP)
        return standard

    def arrays(self) -> Arrays:
        return {STATISTICS + name: getattr(self, name) for name in ("count", "mean", "variance")}


def fresh_normalizer(features: int) -> Normalizer:
    return Normalizer(np.zeros(()), np.zeros(features), np.ones(features))


def split_model(arrays: Arrays) -> tuple[Arrays, Normalizer | None]:
    """A model file's weights, and its statistics if it has any."""
    statistics = {name.removeprefix(STATISTICS): arrays[name] for name in arrays if name.startswith(STATISTICS)}
    weights = {name: array for name, array in arrays.items() if not name.startswith(STATISTICS)}
    return weights, Normalizer(**statistics) if statistics else None


class NormalizedAgent:
    """What the loop gets in place of the agent. It standardises the `inputs` that the script has declared."""

    def __init__(self, agent: Any, normalizer: Normalizer, inputs: Sequence[str]) -> None:
        vars(self).update(_agent=agent, _normalizer=normalizer)
        others = [name for name in ("play", "q_values") if hasattr(agent, name)]  # which an edited loop may call
        paths = [name.partition(".") for name in [*inputs, *others]]
        for method in {method for method, _, _ in paths}:
            if not callable(getattr(agent, method, None)):
                raise TypeError(f'the declaration\'s "normalized" names {method}, which the agent lacks')
            names = [field for name, _, field in paths if name == method and field]
            vars(self)[method] = partial(self._call, method, names)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._agent, name, value)

    def _standardized(self, value: Any, names: list[str]) -> Any:
        if isinstance(value, list):  # of batches
            return [self._standardized(part, names) for part in value]
        if not names:
            return converter_to(value)(self._normalizer(on_host(value)))
        return value._replace(**{name: self._normalizer(getattr(value, name)) for name in names})

    def _call(self, method: str, names: list[str], first: Any, /, *others: Any, **named: Any) -> Any:
        return getattr(self._agent, method)(self._standardized(first, names), *others, **named)
