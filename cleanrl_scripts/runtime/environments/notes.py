"""What the runtime's vector environments tell the run of each step, past the script's loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import to_numpy

SUCCESS_KEYS = ("is_success", "success")


class Notes:
    """Each array has an entry for each environment. The run reads those of an ended episode, and puts NaN back."""

    def __init__(self, num_envs: int) -> None:
        self.own_returns = np.full(num_envs, np.nan)  # where wrappers change the rewards
        self.successes = np.full(num_envs, np.nan)  # 1 or 0, where the environment says
        self.idle = np.zeros(num_envs, bool)  # the latest step only reset it


def successes_in(info: Mapping[str, Any], rows: int) -> np.ndarray:
    """For each environment, 1 or 0 from the `info` of an episode's last step, or NaN if that has no such number."""
    for key in SUCCESS_KEYS:
        values = to_numpy(info.get(key))
        if values.size == rows and values.dtype.kind in "biuf":
            return np.where(np.isnan(values), np.nan, values > 0).ravel()
    return np.full(rows, np.nan)


def success_in(info: Mapping[str, Any]) -> float:
    return float(successes_in(info, 1)[0]) if any(key in info for key in SUCCESS_KEYS) else np.nan
