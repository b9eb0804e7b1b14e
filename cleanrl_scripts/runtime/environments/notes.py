"""What the runtime's vector environments tell the run of each step, past the script's loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np

SUCCESS_KEYS = ("is_success", "success")


class Notes:
    """Each array has an entry for each environment. The run reads those of an ended episode, and puts NaN back."""

    def __init__(self, num_envs: int) -> None:
        self.own_returns = np.full(num_envs, np.nan)  # where wrappers change the rewards
        self.successes = np.full(num_envs, np.nan)  # 1 or 0, where the environment says
        self.idle = np.zeros(num_envs, bool)  # the latest step only reset it


def success_in(info: Mapping[str, Any]) -> float:
    """1 or 0 from the `info` of an episode's last step, or NaN if that has no such number."""
    for key in SUCCESS_KEYS:
        value = np.asarray(info.get(key))
        if value.size == 1 and value.dtype.kind in "biuf" and np.isfinite(value).all():
            return float(value.item() > 0)
    return np.nan
