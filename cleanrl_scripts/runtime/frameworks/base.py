"""The interface that the runtime needs from torch and from JAX."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import numpy as np

from ..flags.definitions import Flags

Arrays = dict[str, np.ndarray]


class FrameStore(Protocol):
    """Numbered uint8 frames on the device, all black at first."""

    def exchange(self, new_numbers: np.ndarray, new_frames: np.ndarray, wanted: Sequence[np.ndarray]) -> tuple:
        """Write the new frames, whose numbers all differ. Then give the frames for each array of `wanted` numbers.

        They stay on the device, and the host does not wait for them.
        """

    def to_numpy(self, frames: Any) -> np.ndarray: ...


class Framework(Protocol):
    libraries: tuple[str, ...]  # whose versions a run records

    def set_up(self, args: Flags, one_thread: bool, stack: ExitStack) -> str:
        """Seed and configure it until `stack` closes, and name the device."""

    def compiles(self, args: Flags) -> bool: ...

    def agent_options(self, args: Flags) -> dict[str, Any]:
        """Keyword arguments for an agent that is to be trained."""

    def building(self) -> AbstractContextManager:
        """A context in which making an agent leaves the global random state alone."""

    def set_playing(self, agent: Any, networks: Iterable[str]) -> ExitStack:
        """Take the networks out of training mode, until the result is closed."""

    def call(self, function: Callable, agent: Any, *inputs: np.ndarray | Arrays) -> list[np.ndarray]:
        """The arrays that `function(agent, *inputs)` gives, in NumPy on both sides and with no gradients."""

    def is_on_cpu(self, agent: Any) -> bool: ...

    def free_gpu_memory(self) -> float | None:
        """The bytes that this run could still take, beside other programs. None if it runs on the CPU."""

    def gpu_bytes_for(self, size: float) -> float:
        """What the framework's allocator takes from the GPU for one array of `size` bytes."""

    def make_frame_store(self, shape: tuple[int, ...]) -> FrameStore:
        """On the run's device. Raises MemoryError if there is no room."""

    def weights(self, agent: Any, network: str = "policy") -> Arrays:
        """As a model file holds them."""

    def load_weights(self, agent: Any, weights: Arrays, network: str = "policy") -> None: ...

    def random_state(self) -> Arrays: ...

    def set_random_state(self, arrays: Mapping[str, np.ndarray]) -> None: ...

    def stored_name(self, path: str) -> str:
        """The name in a checkpoint of the array at this path of attributes."""

    def is_constant(self, value: Any) -> bool:
        """Whether `value` only describes, like a device or a dtype, so that a checkpoint can leave it out."""

    def to_array(self, value: Any) -> tuple[np.ndarray, Any] | None:
        """A tensor's numbers and a note, in JSON, for `from_array`; None for anything else."""

    def from_array(self, array: np.ndarray, note: Any, live: Any) -> Any:
        """The tensor again. `live` is what a fresh agent has in its place."""

    def get_state(self, value: Any) -> dict[str, Any] | None:
        """The parts of one of the framework's own objects, such as an optimizer; None for anything else."""

    def set_state(self, value: Any, state: dict[str, Any]) -> None: ...
