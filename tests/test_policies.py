"""Evaluation, videos and load_policy."""

import json
import sys
from types import SimpleNamespace

import imageio.v2 as imageio
import numpy as np
import pytest
from harness import ALL, CONTINUOUS, PIXEL, VIEWS, each, policy_env, record, script, tiny_args, train

pytestmark = pytest.mark.usefixtures("cwd")


def evaluate(name, path, capsys, **flags):
    script(name).main(script(name).Args(eval=str(path), **flags))
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def frames(path):
    with imageio.get_reader(path) as reader:
        return np.array(list(reader.iter_data())).astype(int)


@each(VIEWS)
def test_evaluation_does_not_favour_short_episodes(name, capsys):
    folder = train(name, {"lengths": [1, 100]}, eval_episodes=10)
    assert record(folder)["eval_returns"] == [1, 100] * 5
    for path in (folder, folder / "model.safetensors"):
        assert evaluate(name, path, capsys) == {"mean_return": 50.5, "returns": [1, 100] * 5}
    assert evaluate(name, folder, capsys, eval_episodes=3)["returns"] == [1, 100, 1]


@each(ALL)
def test_evaluation_repeats_exactly(name, capsys):
    env_id = "SpaceInvaders-v5" if name in PIXEL else "Pendulum-v1" if name in CONTINUOUS else "CartPole-v1"
    short_games = {"env_kwargs": '{"max_num_frames_per_episode": 1200}'} if name in PIXEL else {}
    folder = train(name, env_id=env_id, num_envs=1, eval_episodes=1 if name in PIXEL else 3, **short_games)
    assert evaluate(name, folder, capsys)["returns"] == record(folder)["eval_returns"]


@each(PIXEL)
def test_atari_evaluation_keeps_a_small_epsilon(name, monkeypatch):
    env, played = script(name).make_eval_env(tiny_args(name, env_id="Breakout-v5")), []
    env.reset(seed=0)
    monkeypatch.setattr(env.emulators[0], "step", lambda actions: (played.append(actions[0]), [[0]] * 5)[1])
    for _ in range(20_000):
        env.step(0)
    assert np.mean(np.array(played) != 0) == pytest.approx(0.01 * 3 / 4, rel=0.25)


def test_an_endless_episode_is_stopped_with_a_warning(capsys):
    assert record(train("dqn", {"lengths": [0]}))["eval_returns"] == [27_000]
    assert "warning: stopped an evaluation episode after 27,000 steps" in capsys.readouterr().err


@each(VIEWS)
def test_videos_move_in_the_environments_own_colours_and_size(name):
    videos = sorted((train(name, capture_video=True, eval_episodes=2) / "videos").glob("*.mp4"))
    assert len(videos) == 2
    for video in map(frames, videos):
        assert video.shape == (6, 45, 63, 3)
        assert video[0, 20, 20] == pytest.approx([200, 0, 0], abs=10)
        assert video[5, 20, 20] == pytest.approx([200, 0, 255], abs=10)


@pytest.mark.parametrize(
    ("name", "flags", "size"),
    [
        ("dqn", {"env_id": "CartPole-v1"}, (400, 600)),
        ("dqn_atari", {"env_id": "ALE/AirRaid-v5", "env_kwargs": '{"max_num_frames_per_episode": 200}'}, (250, 160)),
        ("dqn_atari", {"env_id": "toy_envs:Unrenderable-v0", "toy": {"observation": [3, 40, 60]}}, (40, 60)),
    ],
)
def test_videos_on_a_headless_machine(name, flags, size, capsys, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    folder = train(name, num_envs=1, eval_episodes=2, **flags)
    assert evaluate(name, folder, capsys, capture_video=True)["returns"] == record(folder)["eval_returns"]
    videos = [frames(path) for path in (folder / "videos").iterdir()]
    assert [video.shape[1:] for video in videos] == [(*size, 3)] * 2
    assert all(np.abs(video[-1] - video[0]).max() > 3 for video in videos)


def test_the_atari_video_shows_the_game_that_is_played():
    env = script("dqn_atari").make_eval_env(tiny_args("dqn_atari", env_id="ALE/SpaceInvaders-v5", capture_video=True))
    env.reset(seed=3)
    total = 0
    for action in np.random.default_rng(0).integers(6, size=300):
        total += env.step(action)[1]
        played, filmed = env.outcomes
        assert (played[1], played[4]["lives"]) == (filmed[1], filmed[4]["lives"])
    assert total > 0


@each(ALL)
def test_load_policy_reads_only_spaces_and_rejects_other_ones(name, monkeypatch):
    folder, env = train(name), policy_env(name, tiny_args(name))
    observation, _ = env.reset(seed=0)
    other = policy_env(name, tiny_args(name, {"action": "six" if name in CONTINUOUS else "three"}))
    monkeypatch.delitem(sys.modules, "toy_envs")
    observations, actions = script(name).spaces_of(env)
    policy = script(name).load_policy(
        str(folder), SimpleNamespace(observation_space=observations, action_space=actions)
    )
    assert "toy_envs" not in sys.modules
    assert env.action_space.contains(policy(observation))
    assert np.array_equal(script(name).load_policy(folder, env)(observation), policy(observation))
    both = r"shape=\(1,\).*but.*shape=\(6,\)" if name in CONTINUOUS else "n=2.*but.*n=3"
    with pytest.raises(ValueError, match=both):
        script(name).load_policy(folder, other)


def test_dict_keys_in_another_order_are_another_space():
    folder = train("dqn", {"observation": "dict"})
    with pytest.raises(ValueError, match=r"Dict\(z: .*but.*Dict\(a: "):
        script("dqn").load_policy(folder, policy_env("dqn", tiny_args("dqn", {"observation": "dict-reordered"})))
