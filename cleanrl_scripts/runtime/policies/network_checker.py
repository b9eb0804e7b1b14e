"""Checks that a model file belongs to this network, by the outputs that the file stores as its `proof`.

So a reworded script or a new loss opens the model, and another activation does not.
"""

import hashlib
import math
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithm import Algorithm
from ..flags.definitions import Flags
from .predict import Predictor

SIZES = np.array([0.3, 1, 1, 3])  # of the features in each input, for vectors
STEPS = 3  # of an episode, for a policy with a memory: some of a cell's weights act only on one that is not blank
KEPT = 256  # at most so many numbers are kept of each output
EXACT, ROUNDED = 1e-3, 5e-2  # the tolerance, as a share of the outputs' spread: in float32 on a CPU, and elsewhere


def inputs_for(space: Any, mask_size: int, seed: str) -> Any:
    """They are spelt out by a hash of `seed`, so they take no room and are the same under any NumPy."""
    if isinstance(space, gym.spaces.Dict):
        return {key: inputs_for(part, mask_size, f"{seed}/{key}") for key, part in space.items()}
    shape = (len(SIZES), *space.shape)
    noise = np.frombuffer(hashlib.shake_256(seed.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)
    if space.dtype == np.uint8:
        return noise.copy()
    features = ((noise / 127.5 - 1) * SIZES.reshape(-1, *[1] * len(space.shape))).astype(np.float32)
    features[:, features.shape[1] - mask_size :] = 1  # every action is legal
    return features


class NetworkChecker:
    def __init__(self, algorithm: Algorithm, args: Flags, agent: Any, spaces: tuple[Any, Any]) -> None:
        self.algorithm, self.agent, (self.space, self.action_space) = algorithm, agent, spaces
        self.mask_size = int(spaces[1].n) if args.action_masks else 0
        self.is_exact = algorithm.framework.is_on_cpu(agent) and not vars(args).get("bfloat16")

    def answers(self, seed: str) -> tuple[list[np.ndarray], list[int]]:
        """Some of the network's outputs, with continuous actions among them; and discrete actions."""
        algorithm, framework = self.algorithm, self.algorithm.framework
        predictor, outputs, played = Predictor(algorithm, self.agent), [], []
        with framework.set_playing(self.agent, algorithm.networks):
            for step in range(STEPS if algorithm.memory else 1):
                inputs = inputs_for(self.space, self.mask_size, seed + "+" * step)
                outputs += framework.call(algorithm.outputs, self.agent, inputs, *predictor.memory(len(SIZES)))
                played.append(predictor(inputs, len(SIZES)))
        actions = np.concatenate(played)
        choices = [] if algorithm.actions == "continuous" else actions.tolist()
        if algorithm.to_env_actions:
            outputs += [actions, algorithm.to_env_actions(actions, self.action_space)]
        flat = [np.ravel(output).astype(np.float64) for output in outputs]
        return [output[np.linspace(0, len(output) - 1, min(len(output), KEPT)).astype(int)] for output in flat], choices

    def proof(self) -> dict[str, Any] | None:
        """None for a network that does not repeat itself, whose model is left with the script's fingerprint."""
        seed = "inputs"
        outputs, choices = self.answers(seed)
        proof = {
            "seed": seed,
            "exact": self.is_exact,
            "outputs": [part.tolist() for part in outputs],
            "actions": choices,
        }
        return proof if self.confirms(proof) else None

    def confirms(self, proof: dict[str, Any]) -> bool:
        theirs = [np.array(output, np.float64) for output in proof["outputs"]]
        ours, choices = self.answers(proof["seed"])
        if [output.shape for output in theirs] != [output.shape for output in ours]:
            return False
        share = EXACT if self.is_exact and proof["exact"] else ROUNDED
        # One choice can turn on a rounding, and on a GPU several can.
        if share == EXACT and sum(np.not_equal(choices, proof["actions"])) > len(choices) // 2:
            return False
        for expected, found in zip(theirs, ours, strict=True):
            finite = np.append(expected[np.isfinite(expected)], [] if np.isfinite(expected).any() else [0])
            tolerance = share * (np.ptp(finite) + np.abs(finite).max() / 5) + 1e-6
            if not np.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True):
                return False
        return True
