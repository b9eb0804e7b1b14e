"""The spaces that the scripts accept, and how they run Atari. What twins share word for word is tested in one."""

import json

import gymnasium as gym
import numpy as np
import pytest
from harness import (
    ALL,
    CONTINUOUS,
    DQN,
    FLAT,
    PIXEL,
    PQN,
    RAINBOW,
    REPLAYING_ATARI,
    SAC,
    SOFT,
    TD3,
    XQC,
    each,
    policy_env,
    record,
    scalars,
    script,
    spy,
    tiny_args,
    train,
)

pytestmark = pytest.mark.usefixtures("cwd")


@each(DQN + RAINBOW + PQN)
def test_discrete_actions_may_start_below_zero(name):
    flags = {"total_timesteps": 400, "train_frequency": 2, "learning_rate": 3e-3, "gamma": 0.0}
    if name in PQN:
        flags["update_epochs"] = flags.pop("train_frequency") * 16
    folder = train(name, {"action": "offset", "bandit": True}, **flags)  # the environment rejects illegal actions
    assert record(folder)["eval_returns"] == [5]  # action 1, the last, at each of five steps


@each(["dqn", "dqn_jax"])
@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Blackjack-v1"])
def test_discrete_and_tuple_observations(name, env_id):
    env = gym.make(env_id)
    policy = script(name).load_policy(train(name, env_id=env_id), env)
    assert env.action_space.contains(policy(env.reset(seed=0)[0]))


@each(["dqn", "sac_continuous"])
@pytest.mark.parametrize(("observation", "features"), [("matrix", 6), ("multi", 7), ("dict", 6)])
def test_any_flattenable_observation(name, observation, features, capsys):
    toy = {"observation": observation} | ({"action": "box64"} if name in SAC else {})
    env = policy_env(name, tiny_args(name, toy))
    policy = script(name).load_policy(train(name, toy), env)
    assert env.step(policy(env.reset()[0]))[1] == 1
    assert f"observations ({features},)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ({"env_id": "ALE/Assault-v5", "screen_size": (84, 84), "eval_episodes": 0}, (4, 84, 84)),
        ({"toy": {"observation": [210, 160, 3]}}, (4, 36, 36)),
        ({"toy": {"observation": [3, 40, 60]}}, (4, 36, 36)),
        ({"env_id": "Pong-v5", "screen_size": (210, 160), "grayscale": False, "frame_stack": 1, "eval_episodes": 0},
         (1, 210, 160, 3)),
    ],
)  # fmt: skip
def test_images_of_any_size_train(flags, shape, capsys):
    """test_dqn.py holds the JAX network to this one, in colour and on oblong frames too."""
    assert record(train("dqn_atari", num_envs=2, total_timesteps=120, **flags))["updates"] == 2
    assert f", observations {shape}, buffer " in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["HWC", "CHW", "HW", "HW1", "5HW"])
@pytest.mark.parametrize("grayscale", [True, False])
def test_preprocessing_keeps_rows_columns_and_colours_apart(layout, grayscale):
    image = np.zeros((8, 12, 5), np.uint8)
    image[:4, :6, 0] = 200  # the top left quarter is red
    colour, plane = image[..., :3], image[..., 0]
    inputs = {"HWC": colour, "CHW": colour.transpose(2, 0, 1), "HW": plane, "HW1": image[..., :1]}
    observation = inputs.get(layout, image.transpose(2, 0, 1))
    args = tiny_args("dqn_atari", screen_size=(2, 4), grayscale=grayscale)
    frame = script("dqn_atari").to_frame(args, observation)
    expected = np.array([[200, 200, 0, 0], [0, 0, 0, 0]])
    if "C" in layout:
        expected = expected * 60 // 200 if grayscale else expected[..., None] * [1, 0, 0]
    elif layout == "5HW":
        expected = expected[..., None] * [1, 0, 0, 0, 0]
    assert frame.tolist() == expected.tolist()


@each(PIXEL)
def test_rewards_of_other_image_envs_are_not_clipped(name, monkeypatch):
    calls = spy(monkeypatch, script(name), "train")
    train(name, {"reward": 2.5})
    assert calls[0][3].rewards.max() == 2.5


@pytest.mark.parametrize(("env_id", "lives"), [("Breakout-v5", 5), ("BeamRider-v5", 3), ("ALE/Pong-v5", 0)])
def test_atari_logs_whole_unclipped_games_and_learns_from_clipped_lives(env_id, lives, monkeypatch):
    module, seen = script("dqn_atari"), []
    receive = module.AtariVectorEnv.recv
    monkeypatch.setattr(module.AtariVectorEnv, "recv", lambda envs: (seen.append(receive(envs)), seen[-1])[1])
    added = spy(monkeypatch, module.ReplayBuffer, "add")
    steps = {"Breakout-v5": 400, "BeamRider-v5": 1800, "ALE/Pong-v5": 1200}[env_id]
    flags = {"total_timesteps": steps, "learning_starts": steps + 1, "eval_episodes": 0}
    logs = scalars(train("dqn_atari", env_id=env_id, num_envs=1, **flags))

    length = int(logs["charts/episodic_length"][0][1])
    game, stored = seen[1 : length + 1], [call[1] for call in added[:length]]  # a trial step comes first
    assert [bool(terminated[0]) for _, _, terminated, _, _ in game] == [False] * (length - 1) + [True]
    assert set(np.diff([info["episode_frame_number"][0] for *_, info in game[:-1]])) == {4}
    scores = [int(rewards[0]) for _, rewards, *_ in game]
    assert logs["charts/episodic_return"][0] == (length, sum(scores))
    assert env_id != "BeamRider-v5" or max(scores) == 44
    assert [step.rewards[0] for step in stored] == np.sign(scores).tolist()
    assert sum(step.terminated[0] for step in stored) == max(lives, 1)


@each(REPLAYING_ATARI)
@pytest.mark.parametrize("flags", [{"env_id": "Breakout-v5"}, {"env_id": "Pong-v5", "grayscale": False}, {}])
def test_rebuilt_stacks_equal_what_the_environments_showed(name, flags):
    """The buffer relies on sliding, zero-padded stacks, and on final observations that slide too."""
    module, rng = script(name), np.random.default_rng(0)
    limit = {"env_kwargs": json.dumps({"max_num_frames_per_episode": 100})} if flags else {}
    args = tiny_args(name, num_envs=2, **flags, **limit)
    envs = module.make_envs(args)
    buffer, stepper = module.ReplayBuffer(args, envs.single_observation_space, None), module.Stepper(envs)
    observations, columns, ends = envs.reset(seed=1)[0], np.arange(2), 0
    buffer.begin_episodes(columns, observations)
    for _ in range(60):
        rows, actions = buffer.written - 1, rng.integers(2, size=2)
        stepper.send(actions)
        step = stepper.receive()
        buffer.add(step)
        assert np.array_equal(buffer.stack_frames(rows, columns), observations)
        assert np.array_equal(buffer.stack_frames(rows + 1, columns), step.next_observations)
        assert not (flags and (step.terminated & step.ended).any())  # the frame limit truncates
        observations, ends = step.observations, ends + step.ended.sum()
    assert ends >= 4


def test_only_the_ale_spelling_has_sticky_actions():
    def play(env_id):
        envs = script("dqn_atari").make_envs(tiny_args("dqn_atari", env_id=env_id, num_envs=1))
        envs.reset(seed=0)
        return np.array([envs.step(np.array([2 + step // 2 % 2]))[0] for step in range(60)]).tobytes()

    assert play("Breakout-v5") == play("BreakoutNoFrameskip-v4") != play("ALE/Breakout-v5")
    assert script("dqn_atari").atari_game("UpNDown-v5") == "up_n_down"


@each([name for name in ALL if name not in XQC])  # its values are of scaled rewards; test_xqc.py has its targets
def test_truncation_bootstraps_and_termination_does_not(name):
    flags = {"gamma": 0.9, "total_timesteps": 600, "train_frequency": 1, "target_network_frequency": 10, "tau": 1.0}
    if name in PQN:
        flags = {"gamma": 0.9, "num_steps": 1, "update_epochs": 4, "learning_rate": 2e-2}
    elif name in TD3:
        flags = {"gamma": 0.9, "train_frequency": 1, "tau": 0.2, "learning_rate": 1e-2}
    elif name in SOFT:
        flags |= {"q_lr": 1e-2, "autotune": False, "alpha": 0.0, "policy_lr": 0.0}
    else:
        flags |= {"learning_rate": 1e-2 if name in FLAT else 3e-3}
    flags |= {"v_min": 0.0, "v_max": 20.0, "n_atoms": 21} if name in RAINBOW else {}
    flags |= {"frame_stack": 1} if name in PIXEL else {}  # so that the final observation is one that is acted on
    flags |= {"screen_size": (3, 3)} if name in PIXEL else {}
    tag = "losses/qf1_values" if name in CONTINUOUS else "losses/q_values"
    for truncate, steps, expected in [(True, 600, 10), (False, 300, 1)]:
        toy = {"truncate": truncate, "blind": True, "lengths": [1]}
        folder = train(name, toy, **flags | {"total_timesteps": steps})
        assert scalars(folder)[tag][-1][1] == pytest.approx(expected, rel=0.1)


def test_a_wrapped_atari_still_clips_rewards_and_counts_lives():
    module, outcomes = script("dqn_atari"), []
    for wrap in (lambda envs: envs, gym.vector.VectorWrapper):
        envs = wrap(module.make_envs(module.Args(env_id="MsPacman-v5")))
        envs.reset(seed=0)
        stepper, steps = module.Stepper(envs), []
        for _ in range(300):
            stepper.send(np.zeros(1, int))
            step = stepper.receive()
            steps.append((step.scores[0], step.rewards[0], step.terminated[0] and not step.ended[0]))
        outcomes.append(steps)
    assert outcomes[0] == outcomes[1]
    assert np.max(outcomes[1], axis=0).tolist() == [10, 1, True]
