"""Flags as people type them, and stored flags as people edit them."""

import json
from pathlib import Path

import pytest
from harness import FRAMEWORKS, VIEWS, each, edited, exits, record, resume, script, train

from cleanrl_scripts.runtime import memory_limit
from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.storage.formats import AS_MADE, as_made

pytestmark = pytest.mark.usefixtures("cwd")


def parse(words, name="dqn"):
    return parse_command_line(script(name).Args, words.split())[0]


def rewrite(folder, change):
    stored = record(folder)
    change(stored)
    (folder / "run.json").write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("--total-timesteps 1e6 --hidden-sizes 1e1 2.5E1", "--total-timesteps 1000000 --hidden-sizes 10 25"),
        ("--buffer_size=1_000 --seed 3.0", "--buffer-size 1000 --seed 3"),
        ("--track True --cuda False --seed 2", "--track --no-cuda --seed 2"),
        ("--capture_video=true --save-model 0", "--capture-video --no-save-model"),
    ],
)
def test_other_spellings_mean_the_same(typed, plain):
    assert parse(typed) == parse(plain) != parse("")


@each(VIEWS)
@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("", None),
        *((f"--action-masks{rest}", None) for rest in (" None", "=None")),
        *((f"--action-masks{rest}", True) for rest in ("", " True", "=true", " 1", " yes")),
        *((f"--action-masks{rest}", False) for rest in (" False", "=false", " 0", "=off")),
        ("--action_masks", True),
        ("--no-action-masks", False),
        ("--no_action_masks", False),
        ("--action-masks --no-action-masks", False),
    ],
)
def test_a_switch_that_may_be_left_undecided(name, typed, value):
    for words in (f"{typed} --seed 2", f"--seed 2 {typed}"):
        args, given = parse_command_line(script(name).Args, words.split())
        assert (args.action_masks, args.seed, "action_masks" in given) == (value, 2, bool(typed))


def test_a_switch_refuses_a_value_that_is_no_truth(capsys):
    assert "maybe" in exits(2, capsys, parse, "--action-masks maybe")


@pytest.mark.parametrize("count", ["1.5", "1,000", "1e999999999", "10M"])
def test_a_count_that_is_not_whole_is_refused(count, capsys):
    assert "not a whole number" in " ".join(
        exits(2, capsys, parse, f"--total-timesteps {count}").replace("│", "").split()
    )


@each(FRAMEWORKS)
def test_torch_deterministic_is_accepted_by_both_frameworks(name):
    assert not parse("--no-torch-deterministic", name).torch_deterministic


def test_a_program_may_write_a_count_as_a_float():
    stored = record(train("dqn", total_timesteps=2e2, buffer_size=1e3, hidden_sizes=[1e1, 8], eval_max_steps=1e2))
    assert (stored["global_step"], json.dumps(stored["config"]["hidden_sizes"])) == (200, "[10, 8]")


def test_a_tilde_is_the_home_folder(monkeypatch, cwd):
    monkeypatch.setenv("HOME", str(cwd / "home"))
    folder = train("dqn", runs_dir="~/x", keep_checkpoint=True)
    assert folder.parent == cwd / "home" / "x" and not Path("~").exists()
    assert resume("dqn", f"~/x/{folder.name}", total_timesteps=240) == folder


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda stored: stored.pop("status"), "status"),
        (lambda stored: stored.update(status="done"), "status"),
        (lambda stored: stored.update(format="one"), "format"),
        (lambda stored: stored.update(tags="a"), "tags"),
        (lambda stored: stored.update(config=[]), "config"),
        (lambda stored: stored.pop("spaces"), "spaces"),
        (lambda stored: stored["config"].update(batch_size=8.5), "batch_size"),
        (lambda stored: stored["config"].update(loss="l1"), "loss"),
        (lambda stored: stored["config"].pop("gamma"), "gamma"),
    ],
)
def test_a_bad_edit_of_run_json_is_named(change, field, capsys):
    rewrite(folder := train("dqn", keep_checkpoint=True), change)
    err = exits(2, capsys, resume, "dqn", folder, total_timesteps=300)
    assert "run.json" in err and f'"{field}"' in err


def test_an_edit_of_run_json_with_one_meaning_has_it():
    folder = train("dqn", keep_checkpoint=True, batch_size=128)
    config = record(folder)["config"]
    rewrite(folder, lambda stored: stored.update(format="1", config=config | {"seed": "1", "batch_size": 128.0}))
    (folder / "run.json").write_text((folder / "run.json").read_text(), encoding="utf-16", newline="\r\n")
    assert json.dumps(record(resume("dqn", folder, total_timesteps=300))["config"]) == json.dumps(
        config | {"total_timesteps": 300}
    )


def test_a_flag_that_came_later_takes_the_value_that_the_run_was_made_with(capsys, monkeypatch):
    folder = train("dqn", keep_checkpoint=True)
    mine = edited("dqn", "    track: bool", "    later: bool = True\n    own: int = 3\n    track: bool")
    monkeypatch.setitem(AS_MADE, "later", False)
    args = mine.Args(resume=str(folder), total_timesteps=300, allow_changed_script=True)
    config = record(mine.main(args))["config"]
    assert (config["later"], config["own"]) == (False, 3)
    assert "the run was made without --own, which is now 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/jobs/7/step", {"jobs/7/memory.max": "1000", "jobs/7/step/memory.max": "max", "memory.max": "2000"}),
        ("5:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_memory_limit_counts(groups, files, cwd):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cwd / name).write_text(text + "\n")
    assert memory_limit.memory_limit(cwd) == (1000, "this container's or job's")


@pytest.mark.parametrize(
    ("flags", "advice"), [({"buffer_size": 10**7}, "--buffer-size"), ({"async_envs": True}, "--async-envs")]
)
def test_a_slurm_jobs_memory_limit_counts(flags, advice, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "50")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    err = exits(2, capsys, train, "dqn", **flags)
    assert "this Slurm job's 0.1 GB" in err and advice in err


def test_a_later_flags_old_value_holds_only_for_the_scripts_that_got_it():
    assert "double_q" not in as_made({"gamma": 0.9}) and "auto_fire" not in as_made({"gamma": 0.9})
    assert as_made({"noisy_std": 0.5})["double_q"] and as_made({"screen_size": [84, 84]})["auto_fire"] is False
