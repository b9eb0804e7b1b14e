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
from dataclasses import fields
from functools import partial, wraps
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
DQN = ["dqn", "dqn_jax", "dqn_atari", "dqn_atari_jax"]
RAINBOW = ["rainbow", "rainbow_atari"]
SAC = ["sac_continuous", "sac_continuous_jax"]
PQN, TD3 = ["pqn", "pqn_atari"], ["td3_continuous"]
RELEASED = DQN + RAINBOW + SAC
REPLAYING, CONTINUOUS = RELEASED + TD3, SAC + TD3
ALL = REPLAYING + PQN
KIN = ["sac_her", "sac_pixels", "xqc_continuous", "pqn_recurrent"]  # each has a file of tests for itself
EVERY = ALL + KIN
PIXEL = [name for name in ALL if "atari" in name]
REPLAYING_PIXELS = [name for name in PIXEL if name in REPLAYING]
FLAT = [name for name in ALL if name not in PIXEL]
TORCH = [name for name in ALL if "jax" not in name]
# The runtime is tested on `dqn`, and on these where the framework or the kind of observation matters.
FRAMEWORKS, VIEWS = ["dqn", "dqn_jax"], ["dqn", "dqn_atari"]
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
    return importlib.import_module(f"cleanrl_scripts.{name}")


def edited(name, *changes, to="mine"):
    """A copy of a script in the current folder, with each old text replaced by the new one after it."""
    text = Path(script(name).__file__).read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(f"{to}.py").write_text(text)
    linecache.checkcache()
    spec = importlib.util.spec_from_file_location(to, Path(f"{to}.py").resolve())
    sys.modules[to] = module = importlib.util.module_from_spec(spec)
    exec(compile(Path(spec.origin).read_text(), spec.origin, "exec"), vars(module))  # past any stale bytecode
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
        "observation": [36, 36] if name in [*PIXEL, "sac_pixels"] else "vector",
        "action": "box" if name.startswith(("sac", "td3", "xqc")) else "discrete",
    }
    defaults = {
        "env_id": "toy_envs:Toy-v0",
        "env_kwargs": "{}" if "env_id" in flags and not toy else json.dumps(spaces | (toy or {})),
        "num_envs": 4,
        "total_timesteps": 200,
        "learning_starts": 100,
        "train_frequency": 10,
        "target_network_frequency": 2 if name.startswith(("sac", "xqc")) else 30,
        "buffer_size": 1000,
        "batch_size": 8,
        "num_steps": 5,
        "update_epochs": 1,
        "num_minibatches": 1,
        "eval_episodes": 1,
        "hidden_sizes": (16, 16),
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
    for source in (ROOT / "cleanrl_scripts" / f"{name}.py", ROOT / "tests" / "toy_envs.py"):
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
    """Bit for bit, unless `name` is a Rainbow script on a GPU, where its scatter_add_ sums in any order."""
    rounded = name in RAINBOW and os.environ.get("TEST_ON_GPU") == "1"
    same = partial(np.allclose, atol=1e-5) if rounded else np.array_equal
    return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)


def checkpoint_state(folder):
    with np.load(folder / "checkpoint.npz") as saved:
        return json.loads(saved["state"].item())


def scalars(folder):
    """{tag: [(step, value), ...]}, as TensorBoard shows them."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def policy_env(name, args):
    """The environment that load_policy expects."""
    return script(name).make_envs(args) if name in PIXEL else gym.make(args.env_id, **json.loads(args.env_kwargs))


def spy(monkeypatch, owner, attribute):
    """Record the arguments of each call to a function or method."""
    calls, original = [], getattr(owner, attribute)

    @wraps(original)
    def recorded(*args, **named):
        calls.append(args)
        return original(*args, **named)

    monkeypatch.setattr(owner, attribute, recorded)
    return calls
