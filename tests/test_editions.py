"""The short and the full edition of each script: their length, their likeness, and what the release promised."""

import ast
import itertools
import json
import re
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType

import pytest
from harness import (
    ALL,
    CONTINUOUS,
    FRAMEWORKS,
    PIXEL,
    RELEASED,
    REPLAYING_PIXELS,
    ROOT,
    each,
    record,
    scalars,
    script,
    short,
    tiny_flags,
    train,
)

from cleanrl_scripts import bundle
from cleanrl_scripts.runtime.source import MARK

LINES = {"dqn": 275, "dqn_jax": 300, "dqn_atari": 435, "dqn_atari_jax": 420, "rainbow": 460, "rainbow_atari": 600}
LINES |= {"sac_continuous": 340, "sac_continuous_jax": 360, "pqn": 280, "pqn_atari": 365, "td3_continuous": 300}
TRAITS = {
    "algorithm": lambda name: name.split("_")[0],
    "framework": lambda name: "jax" in name,
    "replay": lambda name: "pqn" not in name,
    "view": lambda name: name in PIXEL,
}
# A definition is the same in all short scripts that have it, except as far as these traits of theirs differ.
VARIES_BY = {
    "Args Agent make_network QNetwork td_loss": "algorithm framework view",
    "make_envs Batch ReplayBuffer train": "algorithm view",
    "main": "replay framework view",
    "NoisyLinear RainbowNetwork Rollout categorical_loss": "view",
    "Run State": "algorithm",
    "MLP": "algorithm",
    "td_target Actor Critics make_actor squashed_gaussian descend": "framework",
    "critic_loss actor_loss alpha_loss": "algorithm framework",
    "epsilon_at": "replay",
}


def source(module):
    return Path(module.__file__).read_text(encoding="utf-8")


def drift(sources):
    """Each definition that differs between two scripts which should share it."""
    traits = {name: text.split() for names, text in VARIES_BY.items() for name in names.split()}
    definitions = {
        name: {node.name: ast.get_source_segment(text, node) for node in ast.parse(text).body if hasattr(node, "name")}
        for name, text in sources.items()
    }
    return [
        f"{key}: {first} and {second}"
        for first, second in itertools.combinations(sources, 2)
        for key in definitions[first].keys() & definitions[second].keys()
        if definitions[first][key] != definitions[second][key]
        and all(TRAITS[trait](first) == TRAITS[trait](second) for trait in traits.get(key, []))
    ]


@each(ALL)
def test_a_short_script_is_short(name):
    assert len(source(short(name)).splitlines()) <= LINES[name]


def test_twins_have_not_drifted():
    assert drift({name: source(short(name)) for name in ALL}) == []


def test_drift_is_named():
    sources = {name: source(short(name)) for name in FRAMEWORKS}
    sources["dqn"] = sources["dqn"].replace("self.added += 1", "self.added += 2")
    assert drift(sources) == ["ReplayBuffer: dqn and dqn_jax"]


def test_the_full_scripts_are_not_stale():
    built = bundle.stock_scripts()
    assert {path.stem for path in built} == set(ALL)
    assert [path.name for path, text in built.items() if bundle.read(path) != text] == [], (
        "python -m cleanrl_scripts.bundle"
    )


@each(ALL)
def test_a_full_script_holds_the_algorithm_word_for_word_and_only_the_runtime_that_it_uses(name):
    algorithm, full = MARK.split(source(short(name)))[0], source(script(name))
    assert algorithm[algorithm.index("SCRIPT = ") :] in full
    modules = set(re.findall(r"(?m)^# ---- (\w+):", full))
    optional = {"on_jax": "jax" in name, "on_torch": "jax" not in name, "pixels": name in PIXEL}
    optional |= {"vectors": name not in PIXEL, "support": "rainbow" in name, "packing": name in REPLAYING_PIXELS}
    assert {module: module in modules for module in optional} == optional
    assert not re.search(r"\bexec\(|^\s*(from|import) (cleanrl_scripts|\.)", full, re.MULTILINE)


def test_the_runtime_names_no_algorithm():
    for path in (ROOT / "cleanrl_scripts" / "runtime").glob("*.py"):
        assert not re.findall(r"(?i)\b(?:dqn|rainbow|sac|pqn|td3)(?:\b|_)", path.read_text()), path


@pytest.mark.cpu
@pytest.mark.slow
@each(ALL)
def test_both_editions_log_the_same_losses_and_returns(name, cwd, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "b")
    monkeypatch.setenv("PJRT_NPROC", "1")  # or a short script would set it for good
    flags = tiny_flags(name, {"reward": "random", "lengths": [3, 7]}, tags=("a",))
    flags |= {} if name in CONTINUOUS else {"exploration_fraction": 0.9}
    del flags["eval_episodes"]
    brief, full = short(name).main(short(name).Args(**flags)), train(name, eval_episodes=0, **flags)
    logs, expected = scalars(brief), scalars(full)
    assert logs.keys() == expected.keys() - {"charts/episodic_length"}
    assert [tag for tag in logs if logs[tag] != expected[tag]] == ["charts/SPS"]
    for key in ("format", "script", "status", "tags", "global_step"):
        assert record(brief)[key] == record(full)[key]
    assert record(brief)["config"].items() < record(full)["config"].items()


@pytest.mark.slow
@each(FRAMEWORKS)
@pytest.mark.parametrize("edition", [short, script])
def test_a_script_pasted_into_a_notebook_waits_for_main(name, edition, cwd, monkeypatch):
    text, notebook = source(edition(name)), ModuleType("__main__")
    monkeypatch.setenv("PJRT_NPROC", "1")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec(text, vars(notebook))
    assert not Path("runs").exists()
    folder = notebook.main(notebook.Args(total_timesteps=60, learning_starts=40, batch_size=4))
    assert (record(folder)["status"], record(folder)["config"]["exp_name"]) == ("finished", name)


@each(RELEASED)
def test_the_released_flags_keep_their_places_and_defaults_and_the_documented_names_remain(name):
    released = json.loads((ROOT / "tests" / "samples" / "released-api.json").read_text())[name]
    flags = json.loads(json.dumps([(field.name, field.default) for field in fields(script(name).Args)]))
    assert flags[: len(released["flags"])] == list(map(list, released["flags"].items()))
    assert [key for key in released["names"] if not hasattr(script(name), key)] == []
