"""Wrappers: their arguments, and that none changes a logged return or takes statistics from the model."""

import json

import gymnasium as gym
import pytest
from harness import VIEWS, each, edited, exits, record, resume, scalars, script, tiny_args, tiny_flags, train
from tricky_envs import tricky

pytestmark = [pytest.mark.usefixtures("cwd"), pytest.mark.filterwarnings("ignore::UserWarning")]
NORMALIZE_REWARD = "gymnasium.wrappers:NormalizeReward"
NORMALIZE = "gymnasium.wrappers:NormalizeObservation"
MAKE = "gym.make(args.env_id, **json.loads(args.env_kwargs))"
JOINED = "    return envs\n"


def logged(folder, tag="charts/episodic_return"):
    return [value for _, value in scalars(folder)[tag]]


def all_returns(folder):
    return {*logged(folder), *record(folder)["eval_returns"]}


def train_edited(*changes, **flags):
    module = edited("dqn", *changes)
    return module.main(module.Args(**tiny_flags("dqn", **flags)))


@each(VIEWS)
@pytest.mark.parametrize(("flags", "score"), [({}, 5), ({"score_wrapped_rewards": True}, 20)])
def test_wrappers_apply_in_order_and_change_the_score_only_on_request(name, flags, score, capsys, monkeypatch):
    added, buffer = [], script(name).ReplayBuffer
    add = buffer.add
    monkeypatch.setattr(buffer, "add", lambda self, step, idle: (added.extend(step.rewards), add(self, step, idle)))
    folder = train(name, wrappers=("odd_envs:plus_one", "odd_envs:twice"), keep_checkpoint=True, **flags)
    resume(name, folder, total_timesteps=240)
    script(name).main(script(name).Args(eval=str(folder)))
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["returns"] == [score]
    assert all_returns(folder) == {score}
    assert added == [4] * 240


@pytest.mark.parametrize("flags", [{}, pytest.param({"async_envs": True, "num_envs": 2}, marks=pytest.mark.slow)])
def test_under_normalised_rewards_the_returns_of_cartpole_equal_its_lengths(flags):
    folder = train("dqn", env_id="CartPole-v1", wrappers=(NORMALIZE_REWARD,), eval_frequency=100, **flags)
    assert logged(folder) == logged(folder, "charts/episodic_length")
    evaluations = [*logged(folder, "eval/mean_return"), *record(folder)["eval_returns"]]
    assert len(evaluations) == 3 and all(score >= 8 and score % 1 == 0 for score in evaluations)


@pytest.mark.parametrize(
    "changes",
    [
        (MAKE, f"gym.wrappers.NormalizeReward({MAKE})"),
        (MAKE, f"gym.wrappers.TimeLimit(gym.wrappers.ClipReward({MAKE}, 0, 0.5), 99)"),
        (MAKE, "gym.wrappers.TimeLimit(gym.wrappers.ClipReward(__import__('tricky_envs').Endless(), 0, 0.5), 5)"),
        (JOINED, "    return gym.wrappers.vector.ClipReward(envs, 0, 0.5)\n"),
    ],
)
def test_a_wrapper_in_the_script_changes_no_return(changes):
    assert all_returns(train_edited(*changes, **tricky("Short"))) == {5}


@pytest.mark.parametrize(
    ("flags", "score"),
    [
        (tricky("Normalized"), 5),
        (tricky("Doubled") | {"wrappers": (NORMALIZE_REWARD,)}, 10),
        (tricky("Short") | {"wrappers": ("tricky_envs:replaced",)}, 3),
        (tricky("Short", info={"own_return": -1}), 5),
    ],
)
def test_the_score_is_that_of_the_task_as_it_is_registered(flags, score):
    assert all_returns(train("dqn", **flags)) == {score}


def test_a_wrapper_that_normalises_observations_is_refused_wherever_it_is(capsys):
    advice = "use --normalize-observations"
    assert advice in exits(2, capsys, train, "dqn", wrappers=(NORMALIZE,))
    assert advice in exits(2, capsys, train_edited, MAKE, f"gym.wrappers.NormalizeObservation({MAKE})")


def test_a_wrapper_that_hides_the_bounds_of_actions_is_named(capsys):
    assert "drop ClipAction" in exits(2, capsys, train, "sac_continuous", wrappers=("gymnasium.wrappers:ClipAction",))


def test_frozen_statistics_are_no_cause_for_a_refusal():
    assert all_returns(train("dqn", wrappers=("tricky_envs:frozen_normalizer",))) == {5}


def test_a_wrapper_takes_arguments_also_in_an_evaluation(capsys):
    stack = 'gymnasium.wrappers:FrameStackObservation={"stack_size": 3}'
    folder = train("dqn", wrappers=(stack, 'gymnasium.wrappers:TimeLimit={"max_episode_steps": 2}'))
    script("dqn").main(script("dqn").Args(eval=str(folder)))
    out = capsys.readouterr().out
    assert "observations (6,)" in out and json.loads(out.splitlines()[-1])["returns"] == [2]


def test_a_list_becomes_the_tuple_that_a_wrapper_asks_for():
    args = tiny_args("dqn", env_id="CartPole-v1", wrappers=('gymnasium.wrappers:ReshapeObservation={"shape": [2, 2]}',))
    env = script("dqn").make_env(args)
    assert env.reset()[0].shape == (2, 2) == gym.make(env.spec).observation_space.shape


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("twice", "MODULE:NAME"),
        ("nowhere:twice", "No module named 'nowhere'"),
        ("odd_envs:thrice", "does not exist"),
        ("odd_envs:ACTIONS", "cannot be called"),
        ("builtins:str", "returned str"),
        ("gymnasium.wrappers:FrameStackObservation", "'stack_size'"),
        ('odd_envs:twice={"factor": 3}', "'factor'"),
        ("odd_envs:twice=[3]", "MODULE:NAME"),
    ],
)
def test_a_wrapper_that_cannot_be_applied_is_refused(wrapper, words, capsys):
    err = exits(2, capsys, train, "dqn", wrappers=(wrapper,))
    assert "--wrappers" in err and words in err
