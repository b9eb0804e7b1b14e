"""What version 0.1 had in benchmark/ is still there. released_names.txt lists each module's names and arguments."""

import functools
import importlib
import inspect
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import ROOT

from benchmark.common import atari

LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}
COMMANDS = [module for module, names in RELEASED.items() if "main(argv)" in names]


def check_names(package):
    for module, names in RELEASED.items():
        imported = importlib.import_module(f"{package}.{module}")
        for entry in names:
            name, is_called, arguments = entry.removesuffix(")").partition("(")
            found = functools.reduce(getattr, name.split("."), imported)
            if is_called:
                released = arguments.split(",") if arguments else []
                now = inspect.signature(found).parameters.values()
                now = [p for p in now if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
                assert [p.name for p in now[: len(released)]] == released, f"{module}.{entry}"
                assert all(p.default is not p.empty for p in now[len(released) :]), f"{module}.{entry}"


def test_every_name_imports_from_a_clone():
    check_names("benchmark")


@pytest.mark.slow
def test_every_name_imports_from_the_installed_package(tmp_path):
    """The package is laid out as pyproject.toml installs it, and there is no top-level `benchmark`."""
    package = tmp_path / "cleanrl_scripts"
    package.mkdir()
    for path in [*(ROOT / "cleanrl_scripts").iterdir(), ROOT / "benchmark"]:
        (package / path.name).symlink_to(path)
    code = f"import functools, importlib, inspect, sys\nRELEASED = {RELEASED}\n{inspect.getsource(check_names)}"
    code += "check_names('cleanrl_scripts.benchmark')\nprint('benchmark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False\n"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_runs_as_a_module(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"benchmark.{command}", run_name="__main__")
    assert capsys.readouterr().out.startswith("usage: ")


@pytest.mark.slow
def test_a_module_that_moved_whole_runs_under_its_old_name():
    result = subprocess.run([sys.executable, "-m", "benchmark.export_cache"], cwd=ROOT, capture_output=True, text=True)
    assert "fill_cache() missing 3 required" in result.stderr


def test_a_job_that_waits_in_slurms_queue_still_unpickles():
    assert pickle.loads(b"cbenchmark.slurm\nTask\n.") is importlib.import_module("benchmark.launch.slurm").Task


def test_a_name_that_never_existed_is_an_error():
    with pytest.raises(ImportError, match="nothing"):
        from benchmark.sweep import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="nothing"):
        importlib.import_module("benchmark.nothing")


@pytest.mark.parametrize(
    ("env_id", "game", "sticky"),
    [
        ("Pong-v5", "Pong", False),
        ("BeamRiderNoFrameskip-v4", "BeamRider", False),
        ("ale_py:ALE/Pong-v5", "Pong", True),
        ("Hopper-v5", None, False),
        ("CartPole-v1", None, False),
    ],
)
def test_atari_ids(env_id, game, sticky):
    assert (atari.game(env_id), atari.is_sticky(env_id)) == (game, sticky)
