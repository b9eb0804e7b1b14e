"""Flags, inline metadata and the wheel."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import fields

import pytest
import tyro
from harness import ALL, PIXEL, ROOT, each, script
from packaging.requirements import Requirement

COMMON = "--seed 1 --gamma 0.99 --no-track --wandb-project-name cleanRL --wandb-entity None --save-model"
COMMON += " --no-capture-video --cuda --runs-dir runs --eval-episodes 10 --checkpoint-seconds 1800"
ATARI = "--env-id Breakout-v5 --total-timesteps 10000000 --buffer-size 1000000 --batch-size 32 --learning-starts 80000"
ATARI += " --train-frequency 4 --tau 1 --exploration-fraction 0.1 --screen-size 84 84 --frame-stack 4 --grayscale"
PQN = "--learning-rate 2.5e-4 --num-steps 128 --num-minibatches 4 --update-epochs 4 --anneal-lr --max-grad-norm 10"
PQN += " --q-lambda 0.65 --start-e 1"
DEFAULTS = {
    "dqn": "--env-id CartPole-v1 --total-timesteps 500000 --learning-rate 2.5e-4 --buffer-size 10000 --batch-size 128"
    " --learning-starts 10000 --train-frequency 10 --target-network-frequency 500 --tau 1 --start-e 1 --end-e 0.05"
    " --exploration-fraction 0.5 --hidden-sizes 120 84 --loss mse --max-grad-norm None",
    "dqn_atari": f"{ATARI} --learning-rate 1e-4 --target-network-frequency 1000 --start-e 1 --end-e 0.01 --loss mse",
    "rainbow": "--env-id CartPole-v1 --n-step 3 --start-e 0 --end-e 0",
    "rainbow_atari": f"{ATARI} --learning-rate 6.25e-5 --target-network-frequency 8000 --start-e 0 --end-e 0 --n-step 3"
    " --n-atoms 51 --v-min -10 --v-max 10 --prioritized-replay-alpha 0.5 --prioritized-replay-beta 0.4"
    " --prioritized-replay-eps 1e-6 --torch-deterministic",
    "sac_continuous": "--env-id Hopper-v5 --total-timesteps 1000000 --policy-lr 3e-4 --q-lr 1e-3 --buffer-size 1000000"
    " --batch-size 256 --learning-starts 5000 --train-frequency 1 --target-network-frequency 1 --tau 0.005"
    " --hidden-sizes 256 256 --policy-frequency 2 --alpha 0.2 --autotune",
    "td3_continuous": "--env-id Hopper-v5 --total-timesteps 1000000 --learning-rate 3e-4 --buffer-size 1000000"
    " --batch-size 256 --learning-starts 25000 --tau 0.005 --policy-frequency 2 --exploration-noise 0.1"
    " --policy-noise 0.2 --noise-clip 0.5",
    "pqn": f"{PQN} --env-id CartPole-v1 --total-timesteps 500000 --num-envs 4 --end-e 0.05 --exploration-fraction 0.5",
    "pqn_atari": f"{PQN} --env-id Breakout-v5 --total-timesteps 10000000 --num-envs 8 --end-e 0.01"
    " --exploration-fraction 0.1",
}


@each(ALL)
@pytest.mark.parametrize("separator", ["-", "_"])
def test_flags_have_cleanrls_names_and_defaults(name, separator):
    words = f"{COMMON} {DEFAULTS[name.removesuffix('_jax')]} --exp-name {name}".split()
    words += [] if "pqn" in name else ["--num-envs", "1", "--gradient-steps", "1"]
    words = ["--" + word[2:].replace("-", separator) if word.startswith("--") else word for word in words]
    assert tyro.cli(script(name).Args, args=words) == script(name).Args()


@each(ALL)
@pytest.mark.parametrize("edition", [".", "short"])
def test_a_script_declares_all_that_it_imports(name, edition):
    source = (ROOT / "cleanrl_scripts" / edition / f"{name}.py").read_text()
    block = re.match(r"# /// script\n(.*?)# ///\n", source, re.DOTALL)[1]
    declared = {Requirement(text).name for text in tomllib.loads(re.sub(r"(?m)^# ", "", block))["dependencies"]}
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported.add((getattr(node, "module", None) or node.names[0].name).split(".")[0])
    packages = {
        {"PIL": "pillow", "ale_py": "ale-py", "pydantic_core": "pydantic"}.get(module, module)
        for module in imported - sys.stdlib_module_names
    }
    assert packages == declared | {"numpy"}  # which Gymnasium brings
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = project["dependencies"] + project["optional-dependencies"]["jax" if "jax" in name else "torch"]
    assert declared - {"imageio", "wandb"} <= {Requirement(text).name for text in installed}
    assert ("torch" in packages, "jax" in packages, "ale-py" in packages) == (
        "jax" not in name,
        "jax" in name,
        name in PIXEL,
    )
    assert sorted(script(name).__all__) == ["Args", "load_policy", "main", "make_envs"]
    assert source.count("The algorithm ends here") == 1


@each(["dqn_jax", "rainbow_atari"])
def test_help_shows_each_flags_comment(name, capsys):
    source = (ROOT / "cleanrl_scripts" / f"{name}.py").read_text()
    with pytest.raises(SystemExit):
        tyro.cli(script(name).Args, args=["--help"])
    shown = "".join(re.findall(r"\w", capsys.readouterr().out))
    for field in fields(script(name).Args):
        comment = re.search(rf"(?m)^    {field.name}: .*  # (.*)$", source)[1]
        assert "".join(re.findall(r"\w", comment)) in shown


@pytest.mark.slow
def test_the_wheel_installs_one_package_that_runs_anywhere(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "wandb", "build", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    (info,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"cleanrl_scripts", info.name}
    distribution = importlib.metadata.Distribution.at(info)
    for extra, unwanted in [("torch", {"jax", "flax", "optax"}), ("jax", {"torch"})]:
        needs = map(Requirement, distribution.requires)
        assert not {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": extra})} & unwanted
    assert {path.stem for path in (site / "cleanrl_scripts" / "short").glob("[a-z]*.py")} == set(ALL)
    bundle = [sys.executable, "-m", "cleanrl_scripts.bundle", "cleanrl_scripts/short/dqn.py", "--output", "full.py"]
    subprocess.run(bundle, cwd=site, check=True)
    assert (site / "full.py").read_text().endswith((site / "cleanrl_scripts" / "dqn.py").read_text()[2000:])
    for module in ["cleanrl_scripts.dqn_atari_jax", *(entry.module for entry in distribution.entry_points)]:
        result = subprocess.run([sys.executable, "-m", module, "--help"], cwd=site, capture_output=True, text=True)
        assert result.returncode == 0 and "usage" in result.stdout, result.stderr


@each(ALL)
def test_every_flag_has_a_comment_for_its_help(name):
    source = (ROOT / "cleanrl_scripts" / f"{name}.py").read_text()
    assert [f.name for f in fields(script(name).Args) if not re.search(rf"(?m)^    {f.name}: .*  # .", source)] == []
