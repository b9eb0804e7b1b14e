"""The runtime's folders, and the wheel."""

import ast
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter

import pytest
from harness import ROOT, command_line, only_run, record, tiny_flags
from packaging.requirements import Requirement

from cleanrl_scripts import runtime

RUNTIME = ROOT / "cleanrl_scripts" / "runtime"
PREFIX = "cleanrl_scripts.runtime."
# Runs `python -m` on each module with --help, then trains, all in one process.
FROM_THE_WHEEL = """
import runpy, sys
site, modules, words = sys.argv[1], sys.argv[2].split(), sys.argv[3:]
for module in modules:
    sys.argv[1:] = ["--help"]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        assert not stop.code, module
sys.argv[1:] = words
runpy.run_module("cleanrl_scripts.dqn", run_name="__main__", alter_sys=True)
ours = [module for name, module in sys.modules.items() if name.startswith("cleanrl_scripts")]
assert all(module.__file__.startswith(site) for module in ours)
"""


def imports_of(path):
    """The full names of all that a file of the runtime imports."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_runtimes_folders_import_one_way_in_the_order_that_it_gives():
    order = re.findall(r"(?m)^    (\w+)  ", runtime.__doc__)
    assert sorted(order) == sorted(path.parent.name for path in RUNTIME.glob("*/__init__.py"))
    uses = {}
    for path in RUNTIME.rglob("*.py"):
        part = path.relative_to(RUNTIME).parts[0].removesuffix(".py")
        ours = [name for name in imports_of(path) if name.startswith(("cleanrl_scripts", "benchmark"))]
        assert all(name.startswith(PREFIX) for name in ours), path
        uses.setdefault(part, set()).update({name.removeprefix(PREFIX).partition(".")[0] for name in ours} - {part})
    assert "flags" in uses["training"]
    for place, folder in enumerate(order):
        assert uses[folder] & set(order[place:]) == set(), folder
    TopologicalSorter(uses).prepare()  # raises for a cycle through the modules beside the folders


def test_the_runtime_names_no_algorithm():
    for path in set(RUNTIME.rglob("*.py")) - {RUNTIME / "declaration.py"}:  # whose defaults advise other scripts
        assert not re.findall(r"(?i)\b(?:dqn|rainbow|sac|pqn|td3)(?:\b|_)", path.read_text(encoding="utf-8")), path


def files_under(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder).as_posix() for path in paths}


@pytest.mark.slow
def test_the_wheel_installs_one_whole_package_from_which_a_script_trains(cwd):
    source, site = cwd / "source", cwd / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "wandb", "build", "site", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", cwd, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(cwd.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    (info,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"cleanrl_scripts", info.name}
    needed = files_under(source / "cleanrl_scripts")
    needed |= {f"benchmark/{name}" for name in files_under(source / "benchmark") if name.endswith(".py")}
    assert "runtime/storage/lineages.json" in needed
    assert needed - files_under(site / "cleanrl_scripts") == set()

    distribution = importlib.metadata.Distribution.at(info)
    for extra, unwanted in [("torch", {"jax", "flax", "optax"}), ("jax", {"torch"})]:
        needs = map(Requirement, distribution.requires)
        assert not {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": extra})} & unwanted

    modules = ["cleanrl_scripts.dqn_atari_jax", *(entry.module for entry in distribution.entry_points)]
    words = command_line(tiny_flags("dqn", env_id="CartPole-v1"))
    command = [sys.executable, "-c", FROM_THE_WHEEL, site, " ".join(modules), *words]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage") >= len(modules)
    assert record(only_run())["status"] == "finished"
