"""For a distributional agent, whose returns must lie between --v-min and --v-max."""

import math

import numpy as np

from .errors import BadInput, warn
from .interface import Flags, Script


class SupportWatch:
    """Warns once if an episode's discounted return is outside the support, where the network cannot express it."""

    def __init__(self, script: Script, args: Flags) -> None:
        if not -math.inf < args.v_min < args.v_max < math.inf:
            raise BadInput(f"--v-min must be below --v-max and both finite, not {args.v_min} and {args.v_max}")
        self.args, self.warned = args, False
        self.clipped = "atari_game" in script.names and script["atari_game"](args.env_id) is not None
        self.returns, self.discounts = np.zeros(args.num_envs), np.ones(args.num_envs)

    def __call__(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        self.returns += self.discounts * (np.sign(rewards) if self.clipped else rewards)
        self.discounts *= self.args.gamma
        for index in ended.nonzero()[0]:
            if not (self.warned or self.args.v_min - 1e-6 <= self.returns[index] <= self.args.v_max + 1e-6):
                problem = f"a discounted return of {self.returns[index]:.4g} does not fit the support"
                warn(f"{problem}; widen --v-min and --v-max")
                self.warned = True
            self.returns[index], self.discounts[index] = 0, 1
