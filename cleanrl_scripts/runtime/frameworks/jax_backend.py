"""JAX for the runtime: choosing the device, calling the agent, and reading and writing its weights."""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

from ..flags.definitions import Flags
from . import gpu_memory
from .base import Arrays, FrameStore
from .jax_gpu_frames import JaxFrameStore


def use_one_thread(stack: ExitStack) -> None:
    """Keep a small network on the calling thread. JAX reads these settings once, when it starts."""
    if "PJRT_NPROC" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        os.environ["PJRT_NPROC"] = "1"
        stack.callback(os.environ.pop, "PJRT_NPROC")


class Jax:
    libraries: tuple[str, ...] = ("jax", "flax", "optax")
    device: Any = None  # the run's, once it is set up

    def __init__(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several programs can share a GPU
        os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")  # the loop goes on while a thread launches kernels

    def set_up(self, args: Flags, one_thread: bool, stack: ExitStack) -> str:
        if one_thread and not (args.cuda and shutil.which("nvidia-smi")):
            use_one_thread(stack)
        if not args.cuda:
            jax.config.update("jax_platforms", "cpu")
        self.device = device = jax.devices(None if args.cuda else "cpu")[0]
        jax.config.update("jax_default_device", device)  # in case an earlier run in this process started the GPU
        return device.device_kind

    def compiles(self, args: Flags) -> bool:
        return True

    def agent_options(self, args: Flags) -> dict[str, Any]:
        return {}

    def building(self) -> AbstractContextManager:
        return nullcontext()

    def set_playing(self, agent: Any, networks: Iterable[str]) -> ExitStack:
        return ExitStack()  # a flax network has no mode: `play` says how it is applied

    def call(self, function: Callable, agent: Any, *inputs: np.ndarray | Arrays) -> list[np.ndarray]:
        return [np.asarray(array) for array in jax.tree.leaves(function(agent, *inputs))]

    def is_on_cpu(self, agent: Any) -> bool:
        return all(device.platform == "cpu" for device in jax.tree.leaves(agent.state.policy)[0].devices())

    def free_gpu_memory(self) -> float | None:
        if self.device is None or self.device.platform == "cpu":
            return None
        stats = self.device.memory_stats() or {}
        in_use = stats.get("bytes_in_use", 0)
        allowed = stats.get("bytes_limit", 0) - in_use  # JAX keeps to a share of the whole GPU
        untaken = gpu_memory.free_memory(self.device.local_hardware_id)
        if untaken is None:
            return allowed
        return min(allowed, untaken + stats.get("pool_bytes", in_use) - in_use)

    def gpu_bytes_for(self, size: float) -> float:
        """Unless it has preallocated its memory, XLA doubles a region until the request fits."""
        preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")
        return size if preallocates else 2 ** math.ceil(math.log2(size))

    def make_frame_store(self, shape: tuple[int, ...]) -> FrameStore:
        return JaxFrameStore(shape)

    def weights(self, agent: Any, network: str = "policy") -> Arrays:
        leaves = jax.tree.leaves_with_path(getattr(agent.state, network))
        return {jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf) for path, leaf in leaves}

    def load_weights(self, agent: Any, weights: Arrays, network: str = "policy") -> None:
        leaves = [jnp.array(weights[name]) for name in self.weights(agent, network)]
        tree = jax.tree.unflatten(jax.tree.structure(getattr(agent.state, network)), leaves)
        agent.state = agent.state._replace(**{network: tree})

    def random_state(self) -> Arrays:
        return {}  # its keys are part of the agent

    def set_random_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        pass

    def stored_name(self, path: str) -> str:
        """The parts of `agent.state` stand right under agent/, and the agent's other attributes under agent+/."""
        if path.startswith("agent/state/"):
            return path.replace("state/", "", 1)
        return path.replace("agent/", "agent+/", 1) if path.startswith("agent/") else path

    def is_constant(self, value: Any) -> bool:
        return isinstance(value, flax.linen.Module | jax.Device | jax.stages.Wrapped | jax.custom_jvp)

    def to_array(self, value: Any) -> tuple[np.ndarray, Any] | None:
        if not isinstance(value, jax.Array):
            return None
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return np.array(jax.random.key_data(value)), {"key": str(jax.random.key_impl(value))}
        return np.array(value, np.float32 if value.dtype == jnp.bfloat16 else None), {"dtype": value.dtype.name}

    def from_array(self, array: np.ndarray, note: Any, live: Any) -> jax.Array:
        if note and "key" in note:
            return jax.random.wrap_key_data(jnp.array(array), impl=note["key"])
        return jnp.array(array, note and note["dtype"])

    def get_state(self, value: Any) -> dict[str, Any] | None:
        return None  # its state is all in tuples, dictionaries and dataclasses

    def set_state(self, value: Any, state: dict[str, Any]) -> None:
        raise TypeError(f"JAX keeps no state of its own in a {type(value).__name__}")
