"""Steps, updates, exploration and seeds mean the same for every --num-envs."""

import jax
import numpy as np
import pytest
from harness import (
    ALL,
    CONTINUOUS,
    DQN,
    RAINBOW,
    REPLAYING,
    SAC,
    each,
    record,
    same_weights,
    scalars,
    script,
    spy,
    tiny_args,
    trace_learner,
    train,
    weights,
)
from toy_envs import Toy

pytestmark = pytest.mark.usefixtures("cwd")


@each(DQN + RAINBOW + SAC)
def test_updates_and_syncs_come_in_the_same_order_for_any_num_envs(name, monkeypatch):
    calls = trace_learner(name, monkeypatch)
    monkeypatch.setattr(
        script(name).Agent, "act", lambda _, rows: np.zeros((len(rows), 1) if name in SAC else len(rows), int)
    )
    expected = []
    for step in range(701, 7001):
        if name in SAC and step % 10 == 0:
            count = (step - 700) // 10
            expected += [("update", 2 * (count % 2 == 0), count == 501)]  # the actor's steps, and whether to sync
        elif name not in SAC:
            expected += [("update",)] * (step % 10 == 0) + ["sync_target"] * (step % 501 == 0)
    for num_envs, last_step in [(1, 7000), (7, 7000), (64, 7040)]:
        calls.clear()
        flags = {"total_timesteps": 7000, "learning_starts": 700, "target_network_frequency": 501, "eval_episodes": 0}
        result = record(train(name, {"lengths": [50]}, num_envs=num_envs, **flags))
        assert (result["updates"], result["target_updates"]) == (630, 1 if name in SAC else 12)
        assert result["global_step"] == last_step
        assert calls == expected


@pytest.mark.cpu
@pytest.mark.slow
def test_one_call_for_many_updates_equals_one_for_each(monkeypatch):
    name, flags = "sac_continuous_jax", {"num_envs": 90, "tau": 0.3, "normalize_observations": True, "eval_episodes": 0}
    flags |= {"learning_starts": 90, "total_timesteps": 270}  # two vector steps of 9 updates
    calls, many = spy(monkeypatch, script(name), "train"), spy(monkeypatch, script(name).Agent, "update_many")
    together = train(name, **flags)
    assert [pattern for *_, pattern in many] == [[(0, False), (2, True)], [(2, True), (0, False)]]

    def learn(args, agent, buffer, due, run):
        for entry in due:
            run.losses |= agent.update(buffer.sample(args.batch_size, run.rng), *entry)

    monkeypatch.setattr(script(name), "learn", learn)
    apart = train(name, **flags)
    first, second = (jax.device_get(jax.tree.leaves(call[2].state)) for call in calls)
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    for tag in (tag for tag in scalars(apart) if "losses/" in tag):
        np.testing.assert_allclose(scalars(together)[tag], scalars(apart)[tag], rtol=1e-5)


def test_sacs_calls_have_one_size_however_many_updates_are_due(monkeypatch):
    name = "sac_continuous_jax"
    trace_learner(name, monkeypatch)
    many = spy(monkeypatch, script(name).Agent, "update_many")
    train(name, num_envs=137, total_timesteps=2000, train_frequency=7, eval_episodes=0)
    assert {len(batches.returns) for _, batches, _ in many} == {8 * 8}


@pytest.mark.cpu
def test_a_small_jax_dqn_makes_a_vector_steps_updates_in_few_calls_and_equals_one_for_each(monkeypatch):
    name, flags = "dqn_jax", {"num_envs": 50, "gradient_steps": 2, "target_network_frequency": 155, "tau": 0.3}
    calls = spy(monkeypatch, script(name).Agent, "update")
    together = train(name, **flags)
    assert [count for *_, count in calls] == [8, 2, 8, 2]

    def learn(args, agent, buffer, due, run):
        for _ in range(due):
            agent.update(buffer.sample(args.batch_size, run.rng))

    monkeypatch.setattr(script(name), "learn", learn)
    for key, apart in weights(train(name, **flags)).items():
        np.testing.assert_allclose(weights(together)[key], apart, rtol=1e-5, atol=1e-7)


@each(REPLAYING)
def test_gradient_steps_multiply_the_updates(name):
    assert record(train(name, gradient_steps=3))["updates"] == 30


@each(DQN + CONTINUOUS)
def test_learning_can_start_at_step_zero(name):
    assert (
        record(train(name, learning_starts=0, train_frequency=1, gradient_steps=1, total_timesteps=12))["updates"] == 12
    )


@each(REPLAYING)
def test_the_network_acts_only_after_learning_starts_and_once_for_all_envs(name, monkeypatch):
    calls = spy(monkeypatch, script(name).Agent, "act")
    train(name, eval_episodes=0, **({} if name in CONTINUOUS else {"start_e": 0.0, "end_e": 0.0}))
    ahead = 1 if "atari" in name else 0  # pixel scripts choose the next actions before they learn
    assert [len(rows["frames"] if name == "sac_pixels" else rows) for _, rows in calls] == [4] * (25 + ahead)


@each(["dqn", "dqn_atari", "rainbow"])
def test_epsilon_follows_its_line_and_each_env_draws_its_own(name, monkeypatch):
    module = script(name)
    args = tiny_args(name, start_e=1.0, end_e=0.1, exploration_fraction=0.5, learning_starts=200)
    epsilons = [module.epsilon_at(args, step, 1000) for step in (0, 199, 200, 250, 500, 900)]
    assert epsilons == pytest.approx([1, 1, 0.64, 0.55, 0.1, 0.1])
    assert module.epsilon_at(tiny_args(name, exploration_fraction=0, learning_starts=0, end_e=0.3), 0, 1000) == 0.3

    played = spy(monkeypatch, Toy, "step")
    monkeypatch.setattr(module.Agent, "act", lambda *_: np.zeros(1024, int))
    monkeypatch.setattr(module, "epsilon_at", lambda *_: 0.6)
    flags = {"num_envs": 1024, "total_timesteps": 3072, "learning_starts": 3072, "buffer_size": 12_000}
    train(name, {"action": "three"}, eval_episodes=0, **flags)
    for step in np.reshape([action for _, action in played[-3072:]], (3, 1024)):
        assert np.bincount(step) / 1024 == pytest.approx([0.6, 0.2, 0.2], abs=0.05)


@each(ALL)
def test_a_seed_fixes_the_weights_and_no_two_seeds_share_an_environment(name):
    runs, seeds = [], []
    for seed in (1, 1, 2):
        Toy.seeds.clear()
        runs.append(train(name, seed=seed))
        seeds.append(set(Toy.seeds))
    assert len(set(runs)) == 3
    assert same_weights(weights(runs[0]), weights(runs[1]), name)
    assert not same_weights(weights(runs[0]), weights(runs[2]), name)
    assert seeds[0] == seeds[1]
    assert len((seeds[0] | seeds[2]) - set(range(4))) == 10  # 4 to train and 1 to evaluate, twice; checks use 0 to 3
