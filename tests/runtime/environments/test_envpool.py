"""--vectorize envpool, with the real library."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from harness import PIXEL, each, exits, record, same_weights, scalars, script, spy, tiny_args, weights

from cleanrl_scripts.runtime.environments.sources.envpool import EnvPool

pytestmark = pytest.mark.usefixtures("cwd")
SHORT_GAMES = '{"max_episode_steps": 30}'


def pool_args(name, env_id, **flags):
    return tiny_args(name, env_id=env_id, vectorize="envpool", **flags)


@pytest.mark.parametrize(
    ("name", "env_id", "settings"),
    [
        ("dqn", "CartPole-v1", "{}"),
        ("sac_continuous", "Hopper-v5", "{}"),
        ("dqn_atari", "ALE/Breakout-v5", SHORT_GAMES),
    ],
)
def test_a_run_repeats_with_its_seed_and_its_model_plays_in_gymnasium(name, env_id, settings):
    module, flags = script(name), {"env_kwargs": settings, "num_envs": 2, "total_timesteps": 120}
    first, again = (module.main(pool_args(name, env_id, **flags)) for _ in range(2))
    assert same_weights(weights(first), weights(again))
    assert scalars(first)["charts/episodic_return"] == scalars(again)["charts/episodic_return"]
    assert record(first)["eval_returns"] == record(again)["eval_returns"]
    env = module.make_eval_env(tiny_args(name, env_id=env_id)) if name in PIXEL else gym.make(env_id)
    assert env.action_space.contains(module.load_policy(first, env)(env.reset(seed=0)[0]))


def test_each_seed_has_episodes_of_its_own():
    with closing(script("dqn").make_envs(pool_args("dqn", "CartPole-v1"))) as envs:
        first, other, again = (envs.reset(seed=seed)[0] for seed in (1, 100, 1))
    assert np.array_equal(first, again) and not np.isin(first, other).any()


def test_a_run_makes_its_large_pool_once(monkeypatch):
    pools = spy(monkeypatch, EnvPool, "made")
    script("dqn").main(pool_args("dqn", "CartPole-v1", num_envs=50))
    assert [count for _, count, _ in pools if count > 1] == [50]


def test_episodes_and_evaluations_have_no_reset_steps():
    folder = script("dqn").main(pool_args("dqn", "CartPole-v1", eval_frequency=100, eval_episodes=6))
    logs = scalars(folder)
    assert logs["charts/episodic_return"] == logs["charts/episodic_length"]
    assert len(logs["eval/mean_return"]) == 2 and len(record(folder)["eval_returns"]) == 6


@pytest.mark.parametrize("grayscale", [True, False])
def test_ataris_stacks_are_padded_with_zeros_and_each_life_opens_with_fire(grayscale):
    args = pool_args("dqn_atari", "Breakout-v5", num_envs=1, grayscale=grayscale, screen_size=(40, 36))
    with closing(script("dqn_atari").make_envs(args)) as envs:
        shown, info = envs.reset(seed=0)
        assert shown.shape == (1, 4, 40, 36, *[3] * (not grayscale)) and shown[0, 3].any() and not shown[0, :3].any()
        fired, terminated = [], False
        while not terminated:
            before, (shown, _, terminated, _, after) = shown, envs.step(np.array([0]))
            assert np.array_equal(before[:, 1:], shown[:, :-1])
            fired += [int(info["lives"][0])] * int(after["played_action"][0] == 1)
            info = after
        assert fired == [5, 4, 3, 2, 1]
        assert not envs.step(np.array([0]))[0][0, :3].any() and envs.statistics.idle[0]
        assert envs.step(np.array([0]))[4]["played_action"] == [1]


@each(["dqn_atari", "pqn_atari"])
def test_on_atari_rewards_are_clipped_and_a_lost_life_cuts_the_bootstrap(name, monkeypatch):
    module = script(name)
    added = spy(monkeypatch, module.Rollout if "pqn" in name else module.ReplayBuffer, "add")
    monkeypatch.setattr(module.Agent, "update", lambda *_: {})
    module.main(pool_args(name, "SpaceInvaders-v5", num_envs=1, total_timesteps=330, eval_episodes=0))
    steps = [(call[3], call[5], call[6]) if "pqn" in name else call[1][4:] for call in added]
    rewards, terminated, ended = np.array(steps)[..., 0].T
    assert set(rewards) == {0, 1} and terminated.sum() > ended.sum()


@pytest.mark.parametrize(
    ("name", "env_id", "flags", "words"),
    [
        ("dqn", "CartPole-v1", {"env_kwargs": '{"seed": 1}'}, "cannot set EnvPool's seed"),
        ("dqn", "CartPole-v1", {"env_kwargs": '{"colour": 1}'}, "check --env-kwargs"),
        ("dqn", "TicTacToe-v1", {}, "a game of several players"),
        ("dqn_atari", "Pong-v5", {"env_kwargs": '{"reward_clip": true}'}, "cannot set EnvPool's reward_clip"),
        ("dqn_atari", "Pong-v5", {"capture_video": True}, "--capture-video needs a single environment"),
    ],
)
def test_what_envpool_cannot_do_is_refused(name, env_id, flags, words, capsys):
    assert words in exits(2, capsys, script(name).main, pool_args(name, env_id, **flags))


def test_an_evaluation_steps_no_more_environments_than_it_has_episodes(monkeypatch, capsys):
    steps = spy(monkeypatch, EnvPool, "step")
    folder = script("dqn").main(pool_args("dqn", "CartPole-v1", num_envs=64, eval_episodes=10))
    assert len(steps[-1][1]) == len(record(folder)["eval_returns"]) == 10
    out, err = capsys.readouterr()
    assert "evaluating 10 episodes in 10 environments" in err
    assert "each environment takes 3 steps, and an episode may take 500" in out and "buffer 44.2 kB" in out
