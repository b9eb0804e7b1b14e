"""What the manual's page on easy tasks shows to be solved is still solved."""

import csv

import gymnasium as gym
import pytest
from harness import FLAT, ROOT, record, script

from benchmark.recipes import easy, easy_tasks

pytestmark = pytest.mark.usefixtures("cwd")
with open(ROOT / "docs" / "seeds" / "easy-tasks.csv") as file:
    SCORES = {easy.Cell(*row[:3], int(row[3])): row[5:] for row in list(csv.reader(file))[1:]}
CLEARLY_SOLVED = [
    pytest.param(cell, easy.remedy_for(cell) if index else {}, id="-".join(map(str, cell)))
    for cell, scores in SCORES.items()
    for index, score in enumerate(scores)
    if float(score or 0) >= 0.95
]
BEST_POLICIES = {
    "Cue": lambda cue: cue,
    "Chain": lambda _: 1,
    "Aim": lambda target: target,
    "Slide": lambda place: (-4 * place).clip(-1, 1),
    "Goal": lambda shown: (2.5 * (shown["desired_goal"] - shown["achieved_goal"])).clip(-1, 1),
}


def test_every_flat_script_is_in_the_table():
    assert sorted(easy.SCRIPTS) == sorted(FLAT) and list(SCORES) == easy.cells()


@pytest.mark.parametrize("task", BEST_POLICIES)
@pytest.mark.parametrize("rewards", easy.REWARDS.values())
def test_the_best_policy_gets_the_best_return(task, rewards):
    env = gym.make(f"{easy_tasks.__name__}:Easy{task}-v0", **rewards).unwrapped
    (observation, _), total, ends = env.reset(seed=0), 0, [False]
    while not any(ends):
        observation, reward, *ends, _ = env.step(BEST_POLICIES[task](observation))
        total += reward
    assert total == pytest.approx(env.scale * env.best + env.shift * env.length)


@pytest.mark.on_request
@pytest.mark.parametrize(("cell", "flags"), CLEARLY_SOLVED)
def test_a_solved_task_stays_solved(cell, flags):
    assert easy.score(cell, **flags) >= easy.SOLVED


@pytest.mark.on_request
@pytest.mark.parametrize("settings", ['{"penalty": 1}', '{"penalty": 1000}', '{"penalty": 1000, "risk": 0.005}'])
def test_rainbows_defaults_follow_the_cue_and_take_no_risk(settings):
    module = script("rainbow")
    folder = module.main(module.Args(env_id=f"{easy_tasks.__name__}:EasyCue-v0", env_kwargs=settings, num_envs=8))
    assert record(folder)["eval_returns"] == [10] * 10
