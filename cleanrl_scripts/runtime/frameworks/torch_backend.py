"""torch for the runtime: choosing the device, calling the agent, and reading and writing its weights."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch

from ..errors import warn
from ..flags.definitions import Flags
from .base import Arrays, FrameStore
from .torch_gpu_frames import TorchFrameStore


def tune_for_cpu(one_thread: bool, stack: ExitStack) -> None:
    """Settings that make learning faster on a CPU, until `stack` closes."""
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay below 1e-38, where CPUs are very slow
    stack.callback(torch.set_flush_denormal, False)
    np.empty(30_000_000, np.uint8)  # once glibc has freed a large block, it keeps smaller ones for reuse
    if one_thread and "OMP_NUM_THREADS" not in os.environ:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)


def emulates_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return not torch.cuda.is_bf16_supported(including_emulation=False)
    abilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch do not tell
    return bool(abilities) and not any(present for name, present in abilities.items() if "bf16" in name)


def device_of(agent: Any) -> torch.device:
    return next(agent.policy.parameters()).device


def to_tensors(arrays: np.ndarray | Arrays, device: torch.device) -> Any:
    if isinstance(arrays, dict):
        return {key: to_tensors(array, device) for key, array in arrays.items()}
    return torch.from_numpy(arrays).to(device)


class Torch:
    libraries: tuple[str, ...] = ("torch",)
    device = torch.device("cpu")

    def set_up(self, args: Flags, one_thread: bool, stack: ExitStack) -> str:
        torch.manual_seed(args.seed)
        torch.backends.cudnn.deterministic = args.torch_deterministic
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        if vars(args).get("bfloat16") and not args.eval and emulates_bfloat16(self.device):
            warn("--bfloat16 will be slower here, since this processor has to emulate it; pass --no-bfloat16")
        if self.device.type == "cuda":
            return torch.cuda.get_device_name()
        tune_for_cpu(one_thread, stack)
        return "cpu"

    def compiles(self, args: Flags) -> bool:
        return args.compile

    def agent_options(self, args: Flags) -> dict[str, Any]:
        return {"compile_loss": torch.compile} if args.compile else {}

    def building(self) -> AbstractContextManager:
        return torch.random.fork_rng(devices=[])

    def set_playing(self, agent: Any, networks: Iterable[str]) -> ExitStack:
        stack = ExitStack()
        for network in (getattr(agent, name) for name in networks):
            for layer in network.modules():  # each goes back to its own mode: some may be frozen
                stack.callback(setattr, layer, "training", layer.training)
            network.eval()
        return stack

    def call(self, function: Callable, agent: Any, *inputs: np.ndarray | Arrays) -> list[np.ndarray]:
        with torch.no_grad():
            result = function(agent, *(to_tensors(arrays, device_of(agent)) for arrays in inputs))
        tensors = result if isinstance(result, tuple) else [result]
        return [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True) for tensor in tensors]

    def is_on_cpu(self, agent: Any) -> bool:
        return device_of(agent).type == "cpu"

    def free_gpu_memory(self) -> float | None:
        if self.device.type != "cuda":
            return None
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()  # left by an earlier run in this process
        return torch.cuda.mem_get_info()[0] + cached

    def gpu_bytes_for(self, size: float) -> float:
        return size

    def make_frame_store(self, shape: tuple[int, ...]) -> FrameStore:
        return TorchFrameStore(shape, self.device)

    def weights(self, agent: Any, network: str = "policy") -> Arrays:
        state = getattr(agent, network).state_dict()
        return {name: tensor.cpu().contiguous().numpy() for name, tensor in state.items()}

    def load_weights(self, agent: Any, weights: Arrays, network: str = "policy") -> None:
        getattr(agent, network).load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def random_state(self) -> Arrays:
        state = {"agent/rng/cpu": torch.get_rng_state().numpy()}
        return state | ({"agent/rng/cuda": torch.cuda.get_rng_state().numpy()} if self.device.type == "cuda" else {})

    def set_random_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        torch.set_rng_state(torch.tensor(arrays["agent/rng/cpu"]))
        if self.device.type == "cuda" and "agent/rng/cuda" in arrays:
            torch.cuda.set_rng_state(torch.tensor(arrays["agent/rng/cuda"]))

    def stored_name(self, path: str) -> str:
        return path

    def is_constant(self, value: Any) -> bool:
        return isinstance(value, torch.device | torch.dtype | torch.memory_format)

    def to_array(self, value: Any) -> tuple[np.ndarray, Any] | None:
        if not isinstance(value, torch.Tensor):
            return None
        array = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()  # NumPy has no such
        return array, {"bfloat16": value.dtype == torch.bfloat16, "on_cpu": value.is_cpu}

    def from_array(self, array: np.ndarray, note: Any, live: Any) -> torch.Tensor:
        tensor = torch.tensor(array, dtype=torch.bfloat16 if note and note["bfloat16"] else None)
        if not isinstance(live, torch.Tensor):
            return tensor if note and note["on_cpu"] else tensor.to(self.device)
        if (live.shape, live.dtype) != (tensor.shape, tensor.dtype):
            return tensor.to(live.device)
        live.detach().copy_(tensor)  # in place, since an optimizer may hold it
        return live

    def get_state(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, torch.nn.Module):
            return value.state_dict() | {key: getattr(*place) for key, place in loose_attributes(value).items()}
        if isinstance(value, torch.optim.Optimizer):
            settings = [{key: group[key] for key in group if key != "params"} for group in value.param_groups]
            return {str(index): state for index, state in value.state_dict()["state"].items()} | {"settings": settings}
        return {"state": value.get_state()} if isinstance(value, torch.Generator) else None

    def set_state(self, value: Any, state: dict[str, Any]) -> None:
        if isinstance(value, torch.Generator):
            value.set_state(state["state"])
        elif isinstance(value, torch.nn.Module):
            for key in [key for key in state if key.startswith("+")]:
                owner, _, name = key[1:].rpartition(".")
                setattr(value.get_submodule(owner), name, state.pop(key))
            value.load_state_dict(state)
        else:
            for group, settings in zip(value.param_groups, state["settings"], strict=True):
                group.update(settings)
            weights = [(weight, group) for group in value.param_groups for weight in group["params"]]
            for index, (weight, group) in enumerate(weights):
                counts_on_host = not (group.get("fused") or group.get("capturable"))
                for name, moment in state.get(str(index), {}).items():
                    # torch reads such a count at every step, and on a GPU each read would wait for the device.
                    is_count = name == "step" and counts_on_host and isinstance(moment, torch.Tensor)
                    value.state[weight][name] = moment.cpu() if is_count else beside(weight, moment)


def loose_attributes(network: torch.nn.Module) -> dict[str, tuple[Any, str]]:
    """What `state_dict` leaves out, such as a counter or a buffer that is not persistent. Their keys begin with +."""
    bare, places = vars(torch.nn.Module()).keys() - {"training"}, dict[str, tuple[Any, str]]()
    for prefix, module in network.named_modules():
        ours = not type(module).__module__.startswith("torch.")  # the attributes of torch's layers are settings
        names = [name for name in vars(module) if name not in bare and (ours or name == "training")]
        places |= {f"+{prefix}.{name}": (module, name) for name in (*names, *module._non_persistent_buffers_set)}
    return places


def beside(weight: torch.Tensor, moment: Any) -> Any:
    """Fused Adam walks raw memory, so a moment must be laid out exactly like its weight."""
    if not isinstance(moment, torch.Tensor):
        return moment
    return torch.empty_like(weight).copy_(moment) if moment.shape == weight.shape else moment.to(weight.device)
