"""A vectorized simulator in NumPy, held to its spaces, with one way for each of Gymnasium's two kinds of autoreset."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from ..errors import BROKEN, BadInput
from .arrays import as_observations, batches_in, converter_to, each_part, first_part, fitted, in_rows
from .guard import five_values

NEEDED = ("num_envs", "single_observation_space", "single_action_space")
DECLARING = 'set its metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.NEXT_STEP or SAME_STEP'


def attribute_of(envs: Any, name: str) -> Any:
    """Some simulators are a gym.Env under gym.make's wrappers, which hide their attributes."""
    return next((getattr(layer, name) for layer in (envs, envs.unwrapped) if hasattr(layer, name)), None)


def declared_mode(envs: Any) -> AutoresetMode | None:
    """An attribute goes first, since some classes share one `metadata` among their instances."""
    mode = attribute_of(envs, "autoreset_mode") or envs.metadata.get("autoreset_mode")
    if mode is not None and mode not in [*AutoresetMode, *(member.value for member in AutoresetMode)]:
        raise BadInput(f"the simulator's autoreset mode is {mode!r}; {DECLARING}")
    return mode and AutoresetMode(mode)


class Simulator(gym.vector.VectorEnv):
    """With next-step autoreset, an episode's last step shows its final observation, and the step after it is `idle`.

    Otherwise that step shows the next episode, and info["final_obs"] is the batch as it was before the resets.
    """

    def __init__(self, envs: Any, num_envs: int, has_step_limit: bool, step_limit: int | None = None) -> None:
        """`step_limit` is one that the simulator has been asked to keep."""
        if missing := [name for name in NEEDED if attribute_of(envs, name) is None]:
            raise BadInput(f"the simulator lacks {' and '.join(missing)}, which a gymnasium.vector.VectorEnv has")
        self.num_envs, self.single_observation_space, self.single_action_space = (
            attribute_of(envs, name) for name in NEEDED
        )
        if self.num_envs != num_envs:
            raise BadInput(f"--num-envs is {num_envs}, but the simulator has made {self.num_envs} environments")
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.envs, self.mode, self.has_step_limit = envs, declared_mode(envs), has_step_limit
        self.resets_late = self.mode == AutoresetMode.NEXT_STEP
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP if self.resets_late else AutoresetMode.SAME_STEP}
        self.nowhere, self.step_limit = np.zeros(num_envs, bool), step_limit
        self.has_guessed = False  # a final observation of the latest step, from which a value bootstraps

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if options and "reset_mask" in options:
            raise ValueError("a vectorized simulator resets all of its environments or none")
        outcome = self.envs.reset(seed=seed, **({"options": options} if options else {}))
        if not (isinstance(outcome, tuple | list) and len(outcome) == 2 and isinstance(outcome[1], dict | None)):
            raise ValueError(f"{BROKEN}reset() must return (observations, info)")
        self.shown = as_observations(self.single_observation_space, outcome[0], self.num_envs)
        self.to_own = converter_to(first_part(self.single_observation_space, outcome[0]))
        self.idle = self.ended = self.nowhere
        self.returns = np.zeros(self.num_envs)  # of each episode so far, in the simulator's own rewards
        self.steps, self.starts = 0, np.zeros(self.num_envs, int)  # the step at which each episode began
        return self.shown, batches_in(outcome[1], self.num_envs)

    def step(self, actions: Any) -> Any:
        rows, before = self.num_envs, self.shown
        outcome = five_values(self.envs.step(self.to_own(np.array(actions, self.single_action_space.dtype))))
        self.shown = as_observations(self.single_observation_space, outcome[0], rows)
        rewards = in_rows(outcome[1], rows, (), "rewards").astype(np.float64, copy=False)
        terminated = in_rows(outcome[2], rows, (), "terminations").astype(bool, copy=False)
        truncated = in_rows(outcome[3], rows, (), "truncations").astype(bool, copy=False)
        info = batches_in(outcome[4], rows)
        self.returns[self.ended] = 0
        if self.resets_late:
            self.idle = self.ended
            rewards[self.idle] = terminated[self.idle] = truncated[self.idle] = False
        self.returns += rewards
        self.ended = terminated | truncated
        self.steps, self.has_guessed = self.steps + 1, False
        if self.step_limit and self.steps % self.step_limit == 0:
            self.check_limit(self.step_limit)
        if np.count_nonzero(self.ended):
            self.starts[self.ended] = self.steps + self.resets_late
            info = self.with_endings(info, outcome[4] or {}, before, truncated & ~terminated)
        return self.shown, rewards, terminated, truncated, info

    def check_limit(self, limit: int) -> None:
        if self.steps - self.starts.min() > limit:
            problem = f"it was given max_episode_steps={limit}, and an episode has outlived that"
            raise ValueError(f"{BROKEN}{problem}; have its vector_entry_point truncate episodes there")

    def with_endings(self, info: dict[str, Any], own_info: Any, before: Any, cut: np.ndarray) -> dict[str, Any]:
        given = own_info.get("final_obs", own_info.get("final_observation"))
        if self.resets_late:
            if given is not None:
                problem = "it declares next-step autoreset, yet gives final observations in `info`, as same-step does"
                raise ValueError(f"{BROKEN}{problem}; {DECLARING}")
            return info
        if self.mode == AutoresetMode.DISABLED:
            return self.reset_ended(info)
        if given is not None:
            self.mode = AutoresetMode.SAME_STEP
            return info | {"final_obs": self.final_batch(given)}
        if self.mode is None:
            raise ValueError(f"{BROKEN}an episode has ended, and it does not say when it resets; {DECLARING}")
        self.has_guessed = bool(cut.any())
        return info | {"final_obs": self.replaced(self.shown, before)}

    def replaced(self, batch: Any, other: Any) -> Any:
        """With the other's rows for the episodes that have ended."""

        def replace(space: gym.Space, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[self.ended] = fitted(space, others[self.ended])
            return rows

        return each_part(self.single_observation_space, replace, batch, other)

    def final_batch(self, given: Any) -> Any:
        """From a whole batch, whose other rows may hold anything, or from a list with None for those."""
        space, rows = self.single_observation_space, self.num_envs
        if isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object):

            def spread(part: Any, *finals: Any) -> np.ndarray:
                arrays = np.array([in_rows(final, 1, part.shape, "final observations")[0] for final in finals])
                return arrays[np.cumsum(self.ended) - 1]

            return self.replaced(self.shown, each_part(space, spread, *(given[row] for row in self.ended.nonzero()[0])))
        batch = each_part(space, lambda part, value: in_rows(value, rows, part.shape, "final observations"), given)
        return self.replaced(self.shown, batch)

    def reset_ended(self, info: dict[str, Any]) -> dict[str, Any]:
        """For a simulator that leaves its resets to the caller."""
        firsts, news = self.envs.reset(options={"reset_mask": self.to_own(self.ended.copy())})
        finals, firsts = self.shown, as_observations(self.single_observation_space, firsts, self.num_envs)
        self.shown, shown_info = self.replaced(finals, firsts), dict(info)
        for key, new in batches_in(news, self.num_envs).items():
            if isinstance(new, np.ndarray) and np.shape(info.get(key, 0)) == new.shape:
                new[~self.ended] = info[key][~self.ended]
            shown_info[key] = new
        return shown_info | {"final_obs": finals, "final_info": info}

    def close_extras(self, **kwargs: Any) -> None:
        self.envs.close()
