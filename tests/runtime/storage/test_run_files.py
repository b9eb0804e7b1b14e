"""What a run leaves behind: its folder, run.json, TensorBoard events and W&B rows."""

import json
import os
import struct
from dataclasses import fields
from pathlib import Path

import pytest
from harness import (
    ALL,
    CONTINUOUS,
    DQN,
    PQN,
    RAINBOW,
    ROOT,
    SOFT,
    TD3,
    XQC,
    each,
    record,
    resume,
    scalars,
    script,
    train,
)
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.usefixtures("cwd")
SAC_LOSSES = ["qf1_values", "qf2_values", "qf1_loss", "qf2_loss", "qf_loss", "actor_loss", "alpha", "alpha_loss"]


def wandb_records():
    """The records of the newest offline W&B run. Its file is a LevelDB log in blocks of 32 KiB."""
    data = max(Path("wandb").glob("offline-*/*.wandb"), key=os.path.getmtime).read_bytes()
    position, pending, records = 7, b"", []
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending, position = pending + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            records.append(Record.FromString(pending))
            pending = b""
    return records


def wandb_rows():
    histories = [entry.history.item for entry in wandb_records() if entry.HasField("history")]
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]


@each(ALL)
def test_the_folder_holds_the_record_the_script_the_model_and_the_events(name, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_TAGS", "b, c,")
    folder = train(name, tags=("a", "b"), exp_name="my/exp", seed=3, eval_episodes=2)
    assert folder.parent == Path("runs")
    assert folder.name.rpartition("__")[0] == "toy_envs-Toy-v0__my-exp__3"
    files = {path.name for path in folder.iterdir() if not path.name.startswith(("events.", "."))}
    assert files == {"run.json", "model.safetensors", "learner.npz", f"{name}.py"}
    assert (folder / f"{name}.py").read_text() == (ROOT / "cleanrl_scripts" / f"{name}.py").read_text()

    result = record(folder)
    expected = {"format": 3, "script": name, "tags": ["a", "b", "c"], "status": "finished", "device": "cpu"}
    expected |= {"global_step": 200, "updates": 20 if name in XQC else 10, "eval_returns": [5, 5]}
    expected["target_updates"] = 10 if name in XQC else 5 if name in CONTINUOUS else 0 if name in PQN else 3
    assert {key: result[key] for key in expected} == expected
    assert result["config"].keys() == {field.name for field in fields(script(name).Args)}
    assert result["runtime_s"] > 0 and "gymnasium" in result["versions"]

    logged = SAC_LOSSES if name in SOFT else SAC_LOSSES[:-2] if name in TD3 else ["td_loss", "q_values"]
    losses = [f"losses/{loss}" for loss in logged]
    charts = ["charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/episodic_return"]
    charts += ["charts/epsilon"] * (name in DQN) + ["charts/beta"] * (name in RAINBOW)
    charts += ["charts/gamma", "charts/reward_scale", "losses/edge_mass"] * (name in XQC)
    assert scalars(folder).keys() == {*losses, *charts}
    assert capsys.readouterr().out.endswith(f"evaluation: 5.0 +- 0.0 over 2 episodes\nrun folder: {folder}\n")


@each(["dqn", "dqn_jax", "rainbow_atari"])
def test_every_episode_is_logged_once_at_its_own_step_in_tensorboard_and_wandb(name, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", {"dqn": "", "dqn_jax": ","}.get(name, "from-env,"))
    folder = train(name, {"reward": 3.0}, track=True, tags=("a",), wandb_project_name="tests")
    expected = [(20 * round + 17 + env, 15) for round in range(10) for env in range(4)]
    assert scalars(folder)["charts/episodic_return"] == expected
    rows = [row for row in wandb_rows() if "charts/episodic_return" in row and "_runtime" in row]
    assert [(row["global_step"], row["charts/episodic_return"]) for row in rows] == expected

    summary = {item.key: item.value_json for entry in wandb_records() for item in entry.summary.update}
    assert json.loads(summary["runtime_s"]) == record(folder)["runtime_s"]
    run = [entry.run for entry in wandb_records() if entry.HasField("run")][-1]
    assert (run.project, run.display_name, set(run.tags)) == ("tests", folder.name, set(record(folder)["tags"]))
    config = {item.key: item.value_json for entry in wandb_records() for item in entry.config.update}
    assert (config["env_id"], config["exp_name"]) == ('"toy_envs:Toy-v0"', f'"{name}"')


def test_a_resumed_run_carries_on_as_the_same_wandb_run():
    folder = resume("dqn", train("dqn", track=True, keep_checkpoint=True), total_timesteps=240)
    assert {path.stem for path in Path("wandb").glob("offline-*/*.wandb")} == {f"run-{record(folder)['wandb_id']}"}
    assert wandb_rows()[0]["global_step"] == 217


def test_tags_do_not_leak_into_the_next_run(monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "ci")
    train("dqn", track=True, tags=("a",))
    assert record(train("dqn", tags=("b",)))["tags"] == ["b", "ci"]


def test_the_model_and_the_evaluation_can_be_switched_off():
    folder = train("dqn", save_model=False)
    assert record(folder)["eval_returns"] == [5]
    assert not (folder / "model.safetensors").exists()
    assert record(train("dqn", eval_episodes=0))["eval_returns"] == []
