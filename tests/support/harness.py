"""Small, fast runs of any script, in this process or another, and readers for what they leave."""

import builtins
import importlib
import importlib.util
import json
import linecache
import os
import shutil
import subprocess
import sys
import time
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from cleanrl_scripts.runtime.storage.script_fingerprints import LINEAGES

ROOT = Path(__file__).parents[2]
ALL = list(json.loads(LINEAGES.read_bytes()))  # every script; test_script_text.py holds this list to the files


def named(*parts):
    return [name for name in ALL if any(part in name for part in parts)]


DQN, RAINBOW, PQN, TD3 = named("dqn"), named("rainbow"), named("pqn"), named("td3")
SAC, XQC = named("sac_continuous"), named("xqc")
CONTINUOUS, ATARI, PIXEL = named("sac", "xqc", "td3"), named("atari"), named("atari", "pixels")
SOFT = named("sac", "xqc")  # those with a temperature
FEEDFORWARD_PQN = ["pqn", "pqn_atari"]
REPLAYING = [name for name in ALL if name not in PQN]
REPLAYING_PIXELS = [name for name in PIXEL if name in REPLAYING]
REPLAYING_ATARI = [name for name in ATARI if name in REPLAYING]
FLAT = [name for name in ALL if name not in PIXEL]
TORCH = [name for name in ALL if "jax" not in name]
# The runtime is tested on `dqn`, and on these where the framework or the kind of observation matters.
FRAMEWORKS, VIEWS = ["dqn", "dqn_jax"], ["dqn", "dqn_atari"]
NUMPY = "numpy_dqn"  # for tests that start a process, and need no framework in it
HIDER = """
import sys

class Hider:
    def find_spec(name, *_):
        if name in {}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Hider)
"""


def each(names):
    return pytest.mark.parametrize("name", names)


def script(name):
    return importlib.import_module(name if name == NUMPY else f"cleanrl_scripts.{name}")


def edited(name, *changes, to="mine"):
    """A copy of a script in the current folder, with each old text replaced by the new one after it."""
    text = Path(script(name).__file__).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(f"{to}.py").write_text(text)
    return loaded(Path(f"{to}.py"), to)


def loaded(path, module_name):
    linecache.checkcache()
    spec = importlib.util.spec_from_file_location(module_name, path.resolve())
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), spec.origin, "exec"), vars(module))  # past any stale bytecode
    return module


def source(name):
    return (ROOT / "cleanrl_scripts" / f"{name}.py").read_text(encoding="utf-8")


def without_package(module):
    """Make a module's own imports of cleanrl_scripts fail, as they do where it is not installed."""

    def hiding_import(name, *args, **kwargs):
        if name.partition(".")[0] == "cleanrl_scripts":
            raise ModuleNotFoundError("No module named 'cleanrl_scripts'", name="cleanrl_scripts")
        return builtins.__import__(name, *args, **kwargs)

    module.__builtins__ = vars(builtins) | {"__import__": hiding_import}
    return module


def alone(name, module_name="alone"):
    """A copy of a script in the current folder, loaded without the package. Needs the fixture `lone_run`."""
    path = Path(shutil.copy(ROOT / "cleanrl_scripts" / f"{name}.py", ".")).resolve()
    module = without_package(ModuleType(module_name))
    module.__file__ = str(path)
    sys.modules[module_name] = module
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


def tiny_flags(name, toy=None, **flags):
    """Flags for a run of about a second on the toy environment; `toy` holds that environment's settings."""
    spaces = {
        "observation": [36, 36] if name in PIXEL else "goals" if name == "sac_her" else "vector",
        "action": "box" if name in CONTINUOUS else "discrete",
    }
    defaults = {
        "env_id": "toy_envs:Toy-v0",
        "env_kwargs": "{}" if "env_id" in flags and not toy else json.dumps(spaces | (toy or {})),
        "num_envs": 4,
        "total_timesteps": 200,
        "learning_starts": 100,
        "train_frequency": 10,
        "target_network_frequency": 2 if name in SOFT else 30,
        "buffer_size": 1000,
        "batch_size": 8,
        "num_steps": 5,
        "update_epochs": 1,
        "num_minibatches": 1,
        "eval_episodes": 1,
        "hidden_sizes": (16, 16),
        "actor_sizes": (16, 16),
        "channels": (4, 4),
        "screen_size": (36, 36),
        "architecture": "data-efficient",
    }
    known = {field.name for field in fields(script(name).Args)}
    return {key: value for key, value in defaults.items() if key in known} | flags


def tiny_args(name, toy=None, **flags):
    return script(name).Args(**tiny_flags(name, toy, **flags))


def train(name, toy=None, **flags):
    """Run in this process, and return the run's folder."""
    return script(name).main(tiny_args(name, toy, **flags))


def resume(name, folder, **flags):
    return script(name).main(script(name).Args(resume=str(folder), **flags), given=flags)


def exits(code, capsys, function, *args, **kwargs):
    """Check the exit code, and return what was printed to stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        function(*args, **kwargs)
    assert stop.value.code == code
    return capsys.readouterr().err


def command_line(flags):
    words = []
    for key, value in flags.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def launch(name, *words, hide=(), **options):
    """Copy a script and the toy environment into the current folder, and start it without the `hide` packages."""
    for source in (script(name).__file__, ROOT / "tests" / "support" / "toy_envs.py"):
        shutil.copy(source, ".")
    Path("hidden").mkdir(exist_ok=True)
    Path("hidden/sitecustomize.py").write_text(HIDER.format(list(hide)))
    return subprocess.Popen(
        [sys.executable, f"{name}.py", *map(str, words)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, ["hidden", os.environ.get("PYTHONPATH")]))},
        text=True,
        start_new_session=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def only_run():
    (folder,) = Path("runs").iterdir()
    return folder


def record(folder):
    return json.loads((folder / "run.json").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def same_weights(first, second, name=None):
    """Bit for bit, where the libraries promise that.

    On a GPU, XLA may choose other kernels in each run, and torch's scatter_add_ and the backward passes of its
    indexing sum in any order. So there it holds only for torch's plain layers, as in SAC and TD3.
    """
    rounded = os.environ.get("TEST_ON_GPU") == "1" and name not in ("sac_continuous", "sac_her", "td3_continuous")
    same = (lambda a, b: np.mean(np.abs(a - b) < 1e-5) > 0.99) if rounded else np.array_equal  # Adam magnifies a few
    return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)


def checkpoint_state(folder):
    with np.load(folder / "checkpoint.npz") as saved:
        return json.loads(saved["state"].item())


def scalars(folder):
    """{tag: [(step, value), ...]}, as TensorBoard shows them. Its public writer stores each scalar as a tensor."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()
    found = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    for tag in events.Tags()["tensors"]:
        found[tag] = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
    return found


def policy_env(name, args):
    """The environment that load_policy expects."""
    return script(name).make_envs(args) if name in PIXEL else gym.make(args.env_id, **json.loads(args.env_kwargs))


def spy(monkeypatch, owner, attribute):
    """Record the arguments of each call to a function or method."""
    calls, original = [], getattr(owner, attribute)

    @wraps(original)
    def recorded(*args, **keywords):
        calls.append(args)
        return original(*args, **keywords)

    monkeypatch.setattr(owner, attribute, recorded)
    return calls


def trace_learner(name, monkeypatch):
    """Replace the learner's work by a list of what was asked of it, one update at a time."""
    calls, agent = [], script(name).Agent

    def update(agent, batch, *asked):
        calls.extend([("update",)] * asked[0] if name == "dqn_jax" else [("update", *asked)])
        return (script(name).torch.ones(8), {}) if name in RAINBOW else {}

    def update_many(agent, batches, pattern):
        repeats = len(batches.returns) // agent.args.batch_size // len(pattern)
        calls.extend([("update", *entry) for entry in pattern] * repeats)
        return {}

    monkeypatch.setattr(agent, "update", update)
    monkeypatch.setattr(agent, "update_many", update_many, raising=False)
    if name not in SAC:
        monkeypatch.setattr(agent, "sync_target", lambda _: calls.append("sync_target"))
    return calls


def declaring(monkeypatch, name, **keys):
    """Give a stock script's declaration these keys."""
    runtime = script(name).runtime
    monkeypatch.setattr(runtime, "algorithm", lambda stock=runtime.algorithm: replace(stock(), **keys))
