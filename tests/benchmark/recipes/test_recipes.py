"""The recipes launch valid commands, and their tables follow from the runs."""

import argparse
import importlib
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
from harness import loaded, record, script, tiny_flags
from made_up_runs import ROOT, add_group, add_run, call

from benchmark.recipes import (
    breakout,
    classic,
    fast,
    full_length,
    her,
    pixels,
    presets,
    rainbow,
    recurrent,
    sac,
    simulators,
    td3,
    tuned,
    vectorizing,
    xqc,
)
from benchmark.recipes.study import Study
from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.flags.ranges import check_flags

pytestmark = pytest.mark.usefixtures("cwd")
PARTS = [
    (vectorizing, ["--part", "jax"], 90),
    (vectorizing, ["--part", "torch"], 30),
    (tuned, [], 15),
    (tuned, ["--part", "peer"], 20),
    (presets, [], 30),
    (rainbow, [], 30),
    (sac, [], 6),
    (breakout, [], 2),
    (classic, ["--part", "pqn"], 10),
    (classic, ["--part", "c51"], 10),
    (td3, ["--part", "pendulum"], 10),
    (td3, ["--part", "cheetah"], 6),
    (simulators, [], 30),
    (her, [], 9),
    (pixels, [], 5),
    (recurrent, [], 30),
    (xqc, [], 6),
    (full_length, ["--part", "atari"], 27),
    (full_length, ["--part", "atari57"], 342),
    (full_length, ["--part", "mujoco"], 18),
]


def study(name):
    return Study(name, argparse.Namespace(trial=False, runs_dir="runs", output_dir="figures"))


def add_arm(name, arm, **options):
    add_group(study(name).runs_dir, study(name).tag_of(arm), name=arm.name, **options)


def table_rows(result):
    assert result.code == 0, result.err
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.out.splitlines() if line[:1] == "|"]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "part", "runs"), PARTS)
def test_each_script_accepts_its_commands(recipe, part, runs):
    commands = [shlex.split(line) for line in call(recipe.main, *part, "--workers", 0).out.splitlines()]
    assert len(commands) == runs
    for words in commands[: min(runs, 9)]:
        name, flags = (words[4], words[5:]) if words[1] == "-m" else (Path(words[1]).stem, words[2:])
        args = check_flags(parse_command_line(script(name).Args, flags)[0], script(name).runtime.algorithm().ranges)
        assert [args.env_id, str(args.seed)] == flags[-3::2]


def test_the_control_makes_an_eighth_of_the_updates():
    control = loaded(study("x").command(vectorizing.PARTS["jax"][2], "CartPole-v1").script, "control")
    flags = tiny_flags("dqn_jax", num_envs=8, learning_starts=80, total_timesteps=400, eval_episodes=0)
    updates = [record(module.main(module.Args(**flags)))["updates"] for module in (script("dqn_jax"), control)]
    assert updates == [32, 4]


def test_the_vectorizing_table_judges_each_task_by_its_own_tolerance():
    one, eight = vectorizing.PARTS["torch"]
    for env_id in vectorizing.TOLERANCES:
        add_arm("vectorizing-torch", one, env_id=env_id, scores=[400, 401, 399, 400, 400])
        last = [20] * 100 + [500] * 100 + [200] * 100 if env_id == "MountainCar-v0" else 380
        add_arm("vectorizing-torch", eight, env_id=env_id, scores=[380, 381, 379, 380, last], runtimes=[300] * 5)
    rows = table_rows(call(vectorizing.main, "--part", "torch", "--no-training"))
    cartpole, acrobot, mountain_car = rows[3], rows[5], rows[7]
    assert cartpole[:4] == ["CartPole-v1", "dqn-8", "380.0 ± 0.6", "0 of 5"]
    assert cartpole[4].startswith("no regression: -20.0") and acrobot[4].startswith("regression: -20.0")
    assert cartpole[5:] == ["300", "improvement: 0.50x (0.50x to 0.50x)"]
    assert mountain_car[3] == "1 of 5"


def test_no_table_is_made_with_a_seed_missing_or_from_another_version():
    arm = tuned.PARTS["zoo"][0]
    for env_id in tuned.SETTINGS:
        add_arm("tuned-zoo", arm, env_id=env_id, scores=[1, 2, 3, 4], eval_returns=[1])
        add_arm("tuned-zoo", arm._replace(module="cleanrl_scripts.dqn_jax"), env_id=env_id, eval_returns=[1])
    result = call(tuned.main, "--no-training")
    assert (result.code, "4 usable seeds, not 5" in result.err) == (2, True)


def test_the_tuned_tables_keep_their_seeds_and_models_apart(monkeypatch):
    monkeypatch.setattr(tuned, "fresh_score", lambda model, episodes: {"model": 15, "best_model": episodes}[model.stem])
    (five_seeds,), (peer, ours) = tuned.PARTS.values()
    for env_id in tuned.SETTINGS:
        add_arm("tuned-zoo", five_seeds, env_id=env_id, scores=[1, 2, 3, 4, 5], eval_returns=[10, 20])
    add_arm("tuned-peer", peer, env_id="CartPole-v1", scores=[6, 8] * 5, eval_returns=[30])
    add_arm("tuned-peer", ours, env_id="CartPole-v1", scores=[16, 18] * 5, eval_returns=[40])
    rows = table_rows(call(tuned.main, "--no-training"))
    assert rows[2] == [
        "CartPole-v1",
        "15.0 ± 0.0",
        "15, 15, 15, 15, 15",
        "100.0 ± 0.0",
        ", ".join(["100"] * 5),
        "500.0",
    ]
    rows = table_rows(call(tuned.main, "--part", "peer", "--no-training"))
    assert rows[2][:4] == ["sb3", "7.0 ± 1.0", "baseline", "30.0 ± 0.0"]
    assert rows[3][:4] == ["dqn", "17.0 ± 1.0", "improvement: +10.0 (+9.0 to +11.0)", "40.0 ± 0.0"]


def test_the_classic_table_has_training_and_evaluation_returns():
    for env_id in classic.PUBLISHED["c51"]:
        add_arm("classic-c51", *classic.PARTS["c51"], env_id=env_id, scores=[1, 2, 3, 4, 5], eval_returns=[10, 20])
    row = table_rows(call(classic.main, "--part", "c51", "--no-training"))[2]
    assert row == ["CartPole-v1", "3.0 ± 1.4", "1, 2, 3, 4, 5", "481 ± 21", "15.0 ± 0.0", "15, 15, 15, 15, 15"]


def test_the_race_counts_a_run_that_never_arrives_and_meets_the_better_peer_of_each_task():
    never = None
    seconds = {
        "fast": [[40, 50, 60, never, never], [100] * 5, [200] * 5],
        "sbx-sac": [[120] * 5, [400] * 5, [100, 100, never, never, never]],
        "sbx-ppo": [[never] * 5, [200] * 5, [never] * 5],
    }
    race = study("fast-race")
    for arm in fast.PARTS["race"]:
        for env_id, times in zip(fast.TASKS, seconds[arm.name], strict=True):
            for seed, time in enumerate(times, arm.start_seed):
                returns = [fast.TARGETS[env_id] if time else 7] * 100
                add_run(race.runs_dir, race.tag_of(arm), returns, seed, env_id, arm.name, runtime_s=time or 900)
    rows = table_rows(call(fast.main, "--no-training"))
    assert rows[2] == ["Hopper-v5", "2,310", "fast", "60", "40, 50, 60, never (at best 7), never (at best 7)"]
    assert rows[9][2:4] == ["sbx-sac", "over 900"]
    assert rows[-1] == ["the better peer", "2.00x", "2.00x", "4.50x", "2.62x"]


def test_the_ablation_counts_a_late_run_as_the_limit_and_gives_an_interval():
    ours = {"Hopper-v5": [50] * 4, "Walker2d-v5": [100] * 4}
    variants = {"late": {"Walker2d-v5": [400, math.inf] * 2}, "noisy": {"Hopper-v5": [25, 100] * 2}}
    assert fast.ablation_table(ours, variants).rows == [
        ["late", "Walker2d-v5", "2.40x", "2.40 to 2.40"],
        ["noisy", "Hopper-v5", "1.00x", "0.50 to 2.00"],
    ]


@pytest.mark.parametrize("part", fast.PARTS)
def test_each_agent_accepts_its_commands_in_the_race(part):
    for arm in fast.PARTS[part]:
        _, agent, *words, _, _ = shlex.split(next(iter(arm.flags.values())))
        agents = importlib.import_module("benchmark.racing." + ("sbx_agents" if "sbx" in agent else "our_agents"))
        assert agents.parse(agent, words).num_envs >= 16


def test_breakouts_games_are_averaged_by_window():
    steps, scores = np.array([1, 250_000, 250_001, 1_000_000]), np.array([1, 2, 7, 30])
    result = argparse.Namespace(curve=argparse.Namespace(steps=steps, values=scores))
    assert breakout.window_means(result) == ["1.5", "7.0", "", "30.0", "", "", "", ""]


def test_all_57_games_exist_and_normalise_by_hand():
    assert len({script("dqn_atari").atari_game(env_id) for env_id in full_length.ATARI_57} - {None}) == 57
    scores = {"Pong-v5": [14.6, 14.6], "Breakout-v5": [1.7, 1.7], "Boxing-v5": [60.1, 60.1], "Freeway-v5": [14.8, 14.8]}
    assert full_length.aggregate_table({"dqn": scores}).rows == [["dqn", "75% (75% to 75%)", "75%", "162%", "2 of 4"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "part"),
    [pytest.param(recipe, part, marks=[] if recipe is sac else pytest.mark.on_request) for recipe, part, _ in PARTS],
)
def test_a_trial_runs_to_its_table(recipe, part, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # a peer's process imports `benchmark`, and this folder is no clone
    assert len(table_rows(call(recipe.main, *part, "--trial", "--workers", 2, draw="svg"))) > 3
