"""The lower bounds of the dependencies are true, and the scripts' headers give the same ones."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from harness import ALL, ROOT, each, record, source
from packaging.requirements import Requirement

SHORT_RUN = "--total-timesteps 200 --learning-starts 160 --buffer-size 1000 --num-envs 4 --eval-max-steps 20 --track"


@each(ALL)
def test_a_scripts_header_has_the_projects_bounds(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = [text for group in (project["dependencies"], *project["optional-dependencies"].values()) for text in group]
    bounds = {need.name: need.specifier for need in map(Requirement, texts) if need.specifier}
    header = re.match(r"# /// script\n(.*?)# ///\n", source(name), re.DOTALL)[1]
    needs = list(map(Requirement, tomllib.loads(re.sub(r"(?m)^# ?", "", header))["dependencies"]))
    assert {need.name: need.specifier for need in needs} == {need.name: bounds[need.name] for need in needs}


@pytest.mark.on_request
def test_the_lowest_direct_versions_train_in_both_frameworks(cwd):
    """It downloads several GB. uv takes the lowest version of each package that pyproject.toml names."""
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "wandb", "build", "site", "*.egg-info"))
    python = cwd / "venv" / "bin" / "python"

    def run(*words):
        subprocess.run(words, check=True, env=os.environ | {"PYTHONPATH": ""})

    run(sys.executable, "-m", "venv", "venv")
    run(python, "-m", "pip", "install", "--quiet", "uv")
    extras = [word for extra in ("torch", "jax", "wandb", "reports") for word in ("--extra", extra)]
    install = [python, "-m", "uv", "pip", "install", "--python", python]
    run(*install, "--resolution", "lowest-direct", "--requirements", "source/pyproject.toml", *extras)
    run(*install, "--no-deps", "./source")

    for name in ("dqn", "dqn_jax", "dqn_atari", "dqn_atari_jax"):
        run(python, "-m", f"cleanrl_scripts.{name}", *SHORT_RUN.split())
        (folder,) = cwd.glob(f"runs/*__{name}__*")
        run(python, "-m", f"cleanrl_scripts.{name}", "--resume", folder, "--total-timesteps", "400")
        assert record(folder)["status"] == "finished" and record(folder)["updates"] > 0
    run(python.with_name("cleanrl-rlops"), "--runs-dir", "runs", "--filters", "dqn", "dqn_jax", "--report")
    run(python.with_name("tensorboard"), "--inspect", "--logdir", "runs")
