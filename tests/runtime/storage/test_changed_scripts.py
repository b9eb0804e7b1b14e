"""A stored run is played and carried on only by the network and the algorithm that made it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    ALL,
    ROOT,
    each,
    edited,
    exits,
    finish,
    launch,
    only_run,
    policy_env,
    record,
    resume,
    same_weights,
    script,
    spy,
    tiny_args,
    tiny_flags,
    train,
    weights,
)
from harness import command_line as words_for
from stored_runs import contents, returns_of

from cleanrl_scripts.runtime.storage.script_fingerprints import LINEAGES, fingerprint

pytestmark = pytest.mark.usefixtures("cwd")
RELU, TANH = "nn.ReLU(inplace=True)", "nn.Tanh()"
OWN_FLAG = ("    # Run\n", "    bonus: float = 0.0\n    # Run\n")
OTHER_LOSS = ("return penalty(q_values, targets),", "return 2 * penalty(q_values, targets),")


def train_with(module, name="dqn", toy=None, **flags):
    return module.main(module.Args(**tiny_flags(name, toy, **flags)))


def with_tanh(name):
    """Only the last of its activations, which is the hardest to tell."""
    lines = Path(script(name).__file__).read_text().splitlines(keepends=True)
    index = max(index for index, line in enumerate(lines) if RELU in line or "nn.relu(" in line)
    old = "".join(lines[index - 1 : index + 2])
    return edited(name, old, old.replace(RELU, TANH).replace("nn.relu(", "nn.tanh("))


@each(ALL)
def test_lineages_know_each_stock_script(name):
    current = fingerprint((ROOT / "cleanrl_scripts" / f"{name}.py").read_text(encoding="utf-8"))
    advice = f"{name}.py has changed, and would refuse its stored runs; run `python tools/lineages.py`"
    assert json.loads(LINEAGES.read_text())[name]["current"] == current, advice


@each(ALL)
def test_a_model_of_another_network_is_refused_by_naming_its_script(name, capsys):
    mine = with_tanh(name)
    folder = train_with(mine, name, total_timesteps=20)
    copy, stock, env = str(folder.absolute() / "mine.py"), script(name), policy_env(name, tiny_args(name))
    for flags in ({"eval": str(folder)}, {"eval": str(folder), "allow_changed_script": True}):
        assert f"use {copy}" in exits(2, capsys, stock.main, stock.Args(**flags))
    with pytest.raises(ValueError, match=re.escape(copy)):
        stock.load_policy(folder, env)
    assert returns_of(mine, folder, capsys) == record(folder)["eval_returns"]


def test_a_model_that_has_left_its_folder_names_its_script_too(capsys):
    model = (train_with(with_tanh("dqn")) / "model.safetensors").rename("sent.safetensors")
    Path("mine.py").unlink()
    assert "'mine'" in exits(2, capsys, train, "dqn", eval=str(model))


def test_another_network_starts_from_a_model_only_on_purpose(capsys):
    source = str(train_with(with_tanh("dqn")))
    assert "--allow-changed-script" in exits(2, capsys, train, "dqn", init_from=source)
    folder = train("dqn", init_from=source, allow_changed_script=True, learning_rate=0.0)
    assert same_weights(weights(folder), weights(Path(source)))


def test_a_model_that_differs_only_in_its_loss_and_its_flags_plays_as_it_was_trained(capsys):
    folder = train_with(edited("dqn", *OTHER_LOSS, *OWN_FLAG), env_id="CartPole-v1", eval_episodes=3, bonus=1.0)
    assert returns_of(script("dqn"), folder, capsys) == record(folder)["eval_returns"]


def test_a_network_that_an_imported_module_has_changed_is_refused(capsys, monkeypatch):
    folder = train("dqn")
    monkeypatch.setattr(torch.nn, "ReLU", lambda inplace: torch.nn.Tanh())
    assert "the modules that it imports" in exits(2, capsys, train, "dqn", eval=str(folder))
    assert "--allow-changed-script" in exits(2, capsys, resume, "dqn", folder, total_timesteps=400)


@pytest.mark.parametrize("change", [(RELU, TANH), OTHER_LOSS], ids=["network", "loss"])
def test_a_variant_is_not_resumed_by_the_stock_script(change, capsys):
    mine = edited("dqn", *change, *OWN_FLAG)
    exits(143, capsys, train_with, mine, toy={"fault": "SIGTERM", "fault_at": 30}, bonus=2.0)
    folder, before = only_run(), contents("runs")
    assert f"use {folder.absolute() / 'mine.py'}" in exits(2, capsys, resume, "dqn", folder)
    assert contents("runs") == before
    assert record(mine.main(mine.Args(resume=str(folder))))["config"]["bonus"] == 2


def test_a_change_that_is_allowed_leaves_both_scripts_in_the_folder_and_the_record(capsys):
    mine = edited("dqn", *OTHER_LOSS, *OWN_FLAG)
    folder = train_with(mine, bonus=2.0)
    resume("dqn", folder, total_timesteps=240, allow_changed_script=True)
    first, second = (fingerprint(Path(module.__file__).read_text()) for module in (mine, script("dqn")))
    result = record(folder)
    assert (result["algorithm"], result["resumed_with"], result["config"]["bonus"]) == (first, [second], 2)
    assert {path.name for path in folder.glob("*.py")} == {"mine.py", f"dqn_{second}.py"}
    assert record(resume("dqn", folder, total_timesteps=280))["global_step"] == 280
    assert f"dqn_{second}.py" in exits(2, capsys, mine.main, mine.Args(resume=str(folder), total_timesteps=320))


def test_a_reworded_script_is_the_same_script():
    folder = train("dqn")
    mine = edited("dqn", "# discount factor", "# how much the future counts", "import os\n", "import io\nimport os\n")
    assert "resumed_with" not in record(mine.main(mine.Args(resume=str(folder), total_timesteps=240)))


@pytest.mark.slow
def test_a_model_that_was_made_alone_is_played_by_the_same_script_only(capsys):
    flags = tiny_flags("dqn", env_id="CartPole-v1")
    del flags["eval_episodes"]
    finish(launch("dqn", *words_for(flags), hide=["cleanrl_scripts"]))
    folder, mine = only_run(), with_tanh("dqn")
    assert len(returns_of(script("dqn"), folder, capsys)) == 10
    assert "--allow-changed-script" in exits(2, capsys, mine.main, mine.Args(eval=str(folder)))
    assert "--init-from" in exits(2, capsys, resume, "dqn", folder)


def with_layer(name, layer):
    lines = Path(script(name).__file__).read_text().splitlines(keepends=True)
    (line,) = [line for line in lines if f"{RELU}]\n" in line]
    return edited(name, line, line.replace(f"{RELU}]", f"{RELU}, {layer}]"))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        *((name, "nn.Dropout(0.5)") for name in ("dqn", "pqn", "sac_continuous", "td3_continuous")),
        *((name, "nn.BatchNorm1d(outputs)") for name in ("dqn", "pqn")),
    ],
)
def test_a_policy_plays_out_of_training_mode_and_trains_in_it(name, layer, monkeypatch, capsys):
    mine, modes = with_layer(name, layer), []
    update = mine.Agent.update

    def noting_the_mode(agent, *args):
        modes.append(all(module.training for module in agent.policy.modules()))
        return update(agent, *args)

    monkeypatch.setattr(mine.Agent, "update", noting_the_mode)
    flags = {"eval_frequency": 60, "checkpoint_seconds": 1e-9, "total_timesteps": 140}
    folder = train_with(mine, name, {"bandit": True}, **flags)
    assert modes and all(modes)
    assert returns_of(mine, folder, capsys) == returns_of(mine, folder, capsys) == record(folder)["eval_returns"]
    policy = mine.load_policy(folder, policy_env(name, tiny_args(name)))
    for observation in np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32):
        assert len({np.asarray(policy(observation)).tobytes() for _ in range(10)}) == 1


@each(["dqn", "rainbow"])
def test_a_target_sync_carries_a_networks_statistics(name, monkeypatch):
    lines = Path(script(name).__file__).read_text().splitlines(keepends=True)
    (line,) = [line for line in lines if "nn.Linear" in line and RELU in line]
    mine = edited(name, line, line.replace(RELU, f"{RELU}, nn.BatchNorm1d(outputs)"))
    calls = spy(monkeypatch, mine, "train")
    train_with(mine, name, target_network_frequency=200)
    policy, target = (mine.runtime.framework.weights(calls[0][2], network) for network in ("policy", "target"))
    assert same_weights(policy, target)
    assert all(array.any() for key, array in target.items() if key.endswith("running_mean"))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("dqn", "self.policy(observations).argmax(1)", "self.policy(observations).argmin(1)"),
        (
            "sac_continuous",
            "(1 - shares) * space.low + shares * space.high",
            "shares * space.low + (1 - shares) * space.high",
        ),
    ],
)
def test_a_model_whose_outputs_become_other_actions_is_refused(name, old, new, capsys):
    module = edited(name, old, new)
    folder = module.main(module.Args(**tiny_flags(name)))
    assert "mine.py" in exits(2, capsys, script(name).main, script(name).Args(eval=str(folder)))
