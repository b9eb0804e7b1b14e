"""The speed tools give both sides the same work and report it truly. No test here depends on a time."""

from collections import Counter

import numpy as np
import pytest
import torch
from harness import ROOT, only_run, record, scalars, script, tiny_args

from benchmark.baselines import sb3_agents
from benchmark.common.cli import UsageError
from benchmark.timing import emulator_speed, scaling, speed_against_sb3, take_turns, timed_process


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """A trainer's process imports `benchmark`, wherever the tests were started."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def finished(library="ours", rates=(100, 100, 100), updates=100, one_core=False):
    seconds = Counter(dict(zip(take_turns.PARTS, [0.1, 0.7, 0.15, 0.05], strict=True)))
    return take_turns.Trainer(library, "dqn", {"env_id": "Toy"}, one_core, list(rates), seconds, 1000, updates, 0.5, 3)


def test_the_ratio_is_the_median_over_turns():
    peer = finished("SB3", [50, 100, 400], one_core=True)
    match = speed_against_sb3.Matchup(finished(rates=[150, 200, 400]), finished(rates=[1, 2, 3]), peer)
    (row,) = speed_against_sb3.speed_table([match]).rows
    assert row == ["dqn", "Toy", "200", "2", "SB3, one core", "100", "2.00x", "1.50 to 2.50"]
    assert speed_against_sb3.profile_table([match]).rows[1] == ["dqn", "100", "700", "150", "50", "0.50 GB", "3.0 s"]


def test_a_side_that_makes_fewer_updates_is_refused():
    with pytest.raises(UsageError, match="updates per step differ"):
        speed_against_sb3.check_same_work([finished(updates=90), finished("SB3")])


def test_a_nested_call_is_charged_to_its_own_part(monkeypatch):
    class Learner:
        def train(self):
            self.sample()

        def sample(self):
            pass

    monkeypatch.setattr(timed_process.time, "perf_counter", iter([0, 1, 3, 7, 15]).__next__)
    stopwatch, learner = timed_process.Stopwatch(), Learner()
    stopwatch.watch(timed_process.NETWORKS, learner, "train")
    stopwatch.watch(timed_process.BUFFER, learner, "sample")
    learner.train()
    monkeypatch.undo()
    assert stopwatch.seconds == {"Environments": 0, "Networks": 10, "Buffer": 4, "The rest": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [task for task in speed_against_sb3.TASKS if task.peer_script != "sac_pixels"],
    ids=lambda task: f"{task.peer}-{task.peer_script}",
)
def test_a_peer_gets_our_network_batch_and_updates(task):
    import jax

    module = script(task.peer_script)
    args = module.Args(**task.flags | {"num_envs": 2, "buffer_size": 80})
    if "hidden_sizes" in task.flags:
        args.hidden_sizes = tuple(args.hidden_sizes)
    peer, envs = sb3_agents.make_agent(task.peer, module, args), module.make_envs(args)
    agent = module.Agent(args, envs.single_observation_space, envs.single_action_space)
    has_critics = task.peer_script.startswith(("sac", "td3"))
    names = ["policy", "critics"] if has_critics else ["policy"]
    if task.peer == "SB3":
        size = sum(weight.numel() for name in names for weight in getattr(agent, name).parameters())
        networks = [peer.actor, peer.critic] if has_critics else [peer.q_net]
        peer_size = sum(weight.numel() for network in networks for weight in network.parameters())
    else:
        size = sum(leaf.size for name in names for leaf in jax.tree.leaves(getattr(agent.state, name)))
        states = [peer.policy.qf_state] + ([peer.policy.actor_state] if has_critics else [])
        peer_size = sum(leaf.size for state in states for leaf in jax.tree.leaves(state.params))
    assert (peer_size, peer.batch_size, peer.n_envs) == (size, args.batch_size, 2)
    assert peer.gradient_steps / (2 * peer.train_freq.frequency) == pytest.approx(1 / args.train_frequency)


@pytest.mark.slow
@pytest.mark.parametrize("parts", ["frames", "both"])
def test_the_pixel_peer_sees_our_frames_through_our_network(parts):
    module = script("sac_pixels")
    args = tiny_args("sac_pixels", env_id="goal_envs:Filmed-v0", env_kwargs=f'{{"parts": "{parts}"}}', channels=(4, 4))
    args.scale_vector = False  # the peer takes the vector as it is
    peer, env = sb3_agents.make_agent("SB3", module, args), module.make_eval_env(args)
    agent, extractor = module.Agent(args, env.observation_space, env.action_space), peer.actor.features_extractor
    extractor.encoder.load_state_dict(agent.policy.encoder.state_dict())
    extractor.trunk.load_state_dict(agent.policy.trunk.state_dict())
    env.reset(seed=1)
    views = env.step(env.action_space.sample())[0]
    batch = {key: agent.to_device(array)[None] for key, array in views.items()}
    theirs = peer.actor.extract_features(peer.policy.obs_to_tensor(sb3_agents.as_seen(module, views))[0], extractor)
    torch.testing.assert_close(theirs, agent.policy.trunk(agent.policy.encode(batch)))

    def size(*networks):
        return sum(weight.numel() for network in networks for weight in network.parameters())

    assert size(peer.actor) == size(agent.policy)
    assert size(peer.critic) == size(agent.critics, agent.policy.encoder)


@pytest.mark.slow
def test_a_race_runs_both_sides_and_counts_their_work():
    flags = {"num_envs": 8, "train_frequency": 4}
    trainers = [take_turns.Trainer("ours", "dqn", flags, one_core=True), take_turns.Trainer("SB3", "dqn", flags)]
    take_turns.race(trainers, turns=2, seconds=0)
    for trainer in trainers:
        assert (len(trainer.rates), trainer.steps, trainer.updates) == (2, 16, 4)
        assert all(trainer.seconds[part] > 0 for part in take_turns.PARTS)


@pytest.mark.slow
def test_a_rollout_is_timed_whole():
    trainer = take_turns.Trainer("ours", "pqn", {"num_envs": 2, "num_steps": 10})
    take_turns.race([trainer], turns=2, seconds=0)
    assert (trainer.steps, trainer.updates) == (2 * 18, 2 * 16)  # a turn's first vector step is not timed


@pytest.mark.slow
def test_a_trainer_that_dies_shows_its_output():
    with pytest.raises(UsageError, match="cannot make Nothing-v0"):
        take_turns.race([take_turns.Trainer("ours", "dqn_jax", {"env_id": "Nothing-v0"})], turns=2, seconds=0)


@pytest.mark.parametrize("name", scaling.BUFFERS)
def test_sampling_is_timed_on_a_full_buffer(name):
    buffer = scaling.full_buffer(script(name), 400, np.random.default_rng(0))
    assert getattr(buffer, "frames" if "atari" in name else "observations").reshape(400, -1).any(1).all()
    assert len(scaling.sampling_times(name, [200, 400], repeats=2)) == 2


def test_a_buffer_of_the_default_size_fills_though_its_many_environments_outnumber_the_warm_up():
    buffer = scaling.full_buffer(script("rainbow"), 1_000_000, np.random.default_rng(0))
    assert buffer.observations.any(-1).sum() == 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn_atari_jax", "rainbow_atari"])
def test_the_emulator_is_raced_by_a_loop_that_samples_and_never_learns(name, cwd):
    flags = {"num_envs": 1, "total_timesteps": 23, "learning_starts": 4, "train_frequency": 1, "eval_episodes": 0}
    args = tiny_args(name, env_id="Breakout-v5", **flags)
    assert len(emulator_speed.time_blocks(script(name), args, block=10)) == 2
    assert record(only_run())["updates"] == 19
    assert "losses/td_loss" not in scalars(only_run())
