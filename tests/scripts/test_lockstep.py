"""A whole run of dqn.py against Stable-Baselines3, which gets its first weights and its random numbers."""

import shlex
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import tyro
from harness import record, script, weights

from benchmark.baselines import sb3_agents
from benchmark.recipes import tuned
from cleanrl_scripts.runtime.frameworks.torch_backend import tune_for_cpu

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("cwd")]


def draw_from(rng, peer, monkeypatch):
    """The peer keeps its own epsilon, schedule, buffer and loss. Only the source of its random numbers changes."""
    choose, buffer = peer._sample_action, peer.replay_buffer

    def act(*args):
        action, chance = rng.integers(peer.action_space.n), rng.random()
        peer.action_space.sample, np.random.rand = lambda: action, lambda: chance
        return choose(*args)

    monkeypatch.setattr(np.random, "rand", np.random.rand)  # so that it is put back
    peer._sample_action = act
    buffer.sample = lambda size, env: buffer._get_samples(rng.integers(buffer.size(), size=size))


# Whole rounds only, since the peer runs on to the end of one.
@pytest.mark.parametrize("rounds", [7, pytest.param(195, marks=pytest.mark.on_request)])
def test_with_the_zoos_cartpole_settings_both_end_with_the_same_weights(rounds, monkeypatch):
    module, start = script("dqn"), []
    args = tyro.cli(module.Args, args=shlex.split(tuned.FLAGS["CartPole-v1"]))
    args = replace(args, total_timesteps=256 * rounds, eval_episodes=0)
    if rounds == 7:  # epsilon should still be falling when learning starts
        args = replace(args, exploration_fraction=0.8, gradient_steps=32)

    def train(args, envs, agent, buffer, run):
        start.extend(deepcopy([agent.policy.state_dict(), run.rng]))
        module.train(args, envs, agent, buffer, run)

    folder = module.main(args, train=train)

    first_weights, rng = start
    peer = sb3_agents.make_agent("SB3", module, args)
    peer.env.seed(int(rng.integers(2**30)))
    for network in (peer.q_net, peer.q_net_target):
        network.q_net.load_state_dict(first_weights)
    peer.policy.optimizer = torch.optim.Adam(peer.q_net.parameters(), fused=True)  # it rounds in its own way
    draw_from(rng, peer, monkeypatch)
    with ExitStack() as stack:
        tune_for_cpu(module.runtime.algorithm().one_thread(args), stack)
        peer.learn(args.total_timesteps)

    assert peer._n_updates == record(folder)["updates"] == (rounds - 3) * args.gradient_steps
    np.testing.assert_equal(weights(folder), {key: t.numpy() for key, t in peer.q_net.q_net.state_dict().items()})
