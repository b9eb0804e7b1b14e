"""The host's time for a vector step of a pixel script, and the bytes that cross to the device.

The emulator's time is left out, and so is the device's: the networks compute nothing.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple

import numpy as np

from cleanrl_scripts.runtime.frame_storage.choose_storage import Place, frame_options

from .proxy import Proxy


class Cost(NamedTuple):
    """Of one vector step."""

    seconds: float
    bytes_to_act: float
    bytes_to_learn: float
    arrays_to_learn: float


class TransferCounter:
    """Moves arrays to the agent's device, and counts them."""

    def __init__(self, script: Any, agent: Any) -> None:
        self.agent = agent
        self.sizes: dict[str, list[int]] = {"act": [], "learn": []}
        # A JAX script hands its arrays to a jitted function, which takes them much faster than device_put does.
        self.move = script.jax.jit(lambda *_: 0, keep_unused=True) if hasattr(script, "jax") else self.move_in_torch

    def move_in_torch(self, *arrays: np.ndarray) -> None:
        for array in arrays:  # torch shares memory with NumPy on a CPU, so a copy stands in for the transfer
            self.agent.to_device(array.copy() if self.agent.device.type == "cpu" else array)

    def send(self, purpose: str, *arrays: Any) -> None:
        on_host = [array for array in arrays if isinstance(array, np.ndarray)]
        self.sizes[purpose] += [array.nbytes for array in on_host]
        self.move(*on_host)


def without_networks(script: Any, agent: Any, link: TransferCounter) -> Proxy:
    """The agent as on a GPU, but it only moves its inputs to the device, and computes nothing."""
    rng = np.random.default_rng(0)

    def act(observations: np.ndarray) -> np.ndarray:
        link.send("act", observations)
        return rng.integers(agent.num_actions, size=len(observations))

    def update(batch: Any) -> Any:
        link.send("learn", *batch)
        if hasattr(batch, "weights"):  # Prioritized replay wants each sample's loss back.
            return script.torch.from_numpy(rng.random(len(batch.weights))), {}
        return {}

    return Proxy(agent, act=act, update=update, sync_target=lambda: None)


def make_buffer(script: Any, args: Any, envs: Any, place: Place, link: TransferCounter) -> Any:
    """Without a GPU the frames go nowhere: gathering them on the CPU would count the device's work as the host's."""
    framework = script.runtime.framework
    has_gpu = framework.free_gpu_memory() is not None

    def make_frame_store(shape: tuple[int, ...]) -> Proxy:
        store = framework.make_frame_store(shape if has_gpu else (shape[0], 1))

        def exchange(new_numbers: np.ndarray, new_frames: np.ndarray, wanted: Sequence[np.ndarray]) -> tuple:
            link.sizes["learn"].append(sum(numbers.nbytes for numbers in (new_numbers, *wanted)))  # they cross as one
            if len(new_frames):
                link.sizes["learn"].append(new_frames.nbytes)
            if has_gpu:
                return store.exchange(new_numbers, new_frames, wanted)
            if hasattr(script, "jax"):  # one call, which is empty as the agent's are
                link.move(np.concatenate([new_numbers, *wanted], axis=None), new_frames)
                return (None,) * len(wanted)
            link.move(new_frames)  # In torch the host launches each operation, so they run on frames of one pixel.
            return store.exchange(new_numbers, np.zeros((len(new_frames), 1), np.uint8), wanted)

        return Proxy(store, exchange=exchange)

    spaces = envs.single_observation_space, envs.single_action_space
    options = frame_options(place, Proxy(framework, make_frame_store=make_frame_store), spaces[0].shape[1:])
    return script.ReplayBuffer(args, *spaces, **options)


def run_without_networks(script: Any, args: Any, place: Place, loop: Callable) -> None:
    """A real run, in which `loop(envs, run, link)` gives the environments and the run that `train` is to use."""

    def train(args: Any, envs: Any, agent: Any, _: Any, run: Any) -> None:
        link = TransferCounter(script, agent)
        buffer = make_buffer(script, args, envs, place, link)
        envs, run = loop(envs, run, link)
        script.train(args, envs, without_networks(script, agent, link), buffer, run)

    with redirect_stdout(StringIO()):
        script.main(args, train=train)


def replaying(envs: Any, steps: int = 100) -> Proxy:
    """Gives the outcomes of random play over and over. A running emulator would take the loop's core and its cache."""
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(envs.single_action_space.n, size=(steps, envs.num_envs))
    outcomes = itertools.cycle([envs.step(row) for row in actions])
    return Proxy(envs, send=lambda _: None, recv=lambda: next(outcomes))


def host_cost(script: Any, args: Any, place: Place) -> Cost:
    """The medians over the vector steps that follow the start of learning."""
    costs: list[Cost] = []
    started = 0.0

    def loop(envs: Any, run: Any, link: TransferCounter) -> tuple[Proxy, Proxy]:
        def continues() -> bool:
            nonlocal started
            remain = run.continues()
            seconds, to_act, to_learn = time.perf_counter() - started, link.sizes["act"], link.sizes["learn"]
            if run.global_step > args.learning_starts + args.num_envs:
                costs.append(Cost(seconds, sum(to_act), sum(to_learn), len(to_learn)))
            link.sizes = {"act": [], "learn": []}
            started = time.perf_counter()
            return remain

        return replaying(envs), Proxy(run, continues=continues)

    run_without_networks(script, args, place, loop)
    return Cost(*map(statistics.median, zip(*costs, strict=True)))
