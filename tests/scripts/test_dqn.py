"""DQN's maths: by hand, torch against JAX, and against Stable-Baselines3."""

import gymnasium as gym
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Discrete
from harness import DQN, each, edited, script, spy, tiny_args, tiny_flags, train, weights
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples


def random_batch(module, space, actions, size=16):
    rng = np.random.default_rng(0)
    draw = lambda: (rng.random((size, *space.shape)) * (255 if space.dtype == np.uint8 else 1)).astype(space.dtype)  # noqa: E731
    rewards = rng.normal(0, 2, size).astype(np.float32)
    return module.Batch(draw(), rng.integers(actions, size=size), rewards, draw(), rng.random(size) < 0.3)


def to_flax(network):
    """A torch Q-network's weights in flax's names and layout."""
    params, channels = {}, None
    layers = [layer for layer in network.modules() if hasattr(layer, "weight")]
    for layer in layers:
        kernel, bias = layer.weight.numpy(force=True), layer.bias.numpy(force=True)
        if kernel.ndim == 4:
            kind, channels, kernel = "Conv", len(kernel), kernel.transpose(2, 3, 1, 0)
        else:
            if channels:  # torch flattens channels first, and flax last
                kernel = kernel.reshape(len(kernel), channels, -1).transpose(0, 2, 1).reshape(len(kernel), -1)
            kind, channels, kernel = "Dense", None, kernel.T
        index = sum(key.startswith(kind) for key in params)
        params[f"{kind}_{index}"] = {"kernel": jax.numpy.array(kernel), "bias": jax.numpy.array(bias)}
    if "Conv_0" in params:  # flax numbers layers as they are constructed, and there the output layer comes first
        params["Dense_0"], params["Dense_1"] = params["Dense_1"], params["Dense_0"]
    return {"params": params}


@each(DQN)
def test_td_target_by_hand(name):
    array = jax.numpy.array if "jax" in name else torch.tensor
    next_q_values, rewards, terminated = array([[1.0, 4.0], [-3.0, -2.0], [9.0, 9.0]]), [1.0, 0.0, 2.0], [0, 0, 1]
    targets = script(name).td_target(next_q_values, array(rewards), array(terminated) == 1, 0.5)
    assert targets.tolist() == [3, -1, 2]


@pytest.mark.parametrize("flags", [{}, {"loss": "huber", "max_grad_norm": 0.01}], ids=["mse", "huber-clipped"])
@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("dqn", Box(0, 1, (5,))),
        ("dqn_atari", Box(0, 255, (4, 44, 52), np.uint8)),
        ("dqn_atari", Box(0, 255, (2, 44, 36, 3), np.uint8)),
    ],
)
@pytest.mark.slow
def test_an_update_and_a_sync_agree_between_torch_and_jax(name, space, flags):
    torch.manual_seed(0)
    flags = flags | {"learning_rate": 1e-3, "tau": 0.3, "gamma": 0.9}
    ours, twin = (script(n).Agent(tiny_args(n, **flags), space, Discrete(3)) for n in (name, f"{name}_jax"))
    for parameter in ours.target.parameters():
        parameter.mul_(1.5)
    twin.state = twin.state._replace(policy=to_flax(ours.policy), target=to_flax(ours.target))
    batch = random_batch(script(name), space, 3)
    assert ours.act(batch.observations).tolist() == twin.act(batch.observations).tolist()

    losses, twin_losses = ours.update(batch), twin.update(batch)
    ours.sync_target(), twin.sync_target()
    for key in ("td_loss", "q_values"):
        assert float(losses[key]) == pytest.approx(float(twin_losses[key]), rel=1e-4)
    for network, params in [(ours.policy, twin.state.policy), (ours.target, twin.state.target)]:
        for mine, other in zip(jax.tree.leaves(to_flax(network)), jax.tree.leaves(params), strict=True):
            assert np.mean(np.abs(mine - other) < 1e-5) > 0.999  # Adam magnifies rounding in a gradient near 0
    # Adam's first step hides the gradient's size, so compare its first moment too.
    moments = torch.cat([state["exp_avg"].flatten() for state in ours.optimizer.state.values()]).cpu()
    twin_moments = np.concatenate(jax.tree.leaves(twin.state.optimizer[1][0].mu), axis=None)
    largest, twin_largest = (np.sort(np.abs(np.asarray(values)))[-100:] for values in (moments, twin_moments))
    assert largest == pytest.approx(twin_largest, rel=1e-3)
    assert float(moments.norm()) == pytest.approx(np.linalg.norm(twin_moments), rel=1e-3)


@pytest.mark.cpu
def test_jax_shares_out_a_batch_among_its_updates():
    module, space = script("dqn_jax"), Box(0, 1, (5,))
    together, apart = (module.Agent(tiny_args("dqn_jax"), space, Discrete(3)) for _ in range(2))
    batch = random_batch(module, space, 3, size=24)
    losses = together.update(batch, 3)
    for index in range(3):
        expected = apart.update(module.Batch(*(array[8 * index : 8 * index + 8] for array in batch)))
    np.testing.assert_allclose([*losses.values()], [*expected.values()], rtol=1e-6)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(agent.state)) for agent in (together, apart)))


def test_a_batch_norms_statistics_reach_the_target_only_at_a_sync(cwd):
    module = edited("dqn", "nn.ReLU(inplace=True)", "nn.BatchNorm1d(outputs), nn.ReLU()")
    space = Box(0, 1, (5,))
    agent = module.Agent(module.Args(tau=0.3), space, Discrete(3))
    agent.update(random_batch(module, space, 3))
    assert agent.policy[1].running_mean.all()
    assert not agent.target[1].running_mean.any()
    agent.sync_target()
    torch.testing.assert_close(dict(agent.target.named_buffers()), dict(agent.policy.named_buffers()))


@pytest.mark.cpu
def test_an_update_agrees_with_stable_baselines3(monkeypatch):
    module, env = script("dqn"), gym.make("CartPole-v1")
    args = tiny_args("dqn", loss="huber", max_grad_norm=10.0, learning_rate=1e-3, gamma=0.9)
    ours = module.Agent(args, env.observation_space, env.action_space)
    oracle = sb3.DQN("MlpPolicy", env, 1e-3, buffer_size=10, gamma=0.9, policy_kwargs={"net_arch": [16, 16]}, seed=0)
    oracle.set_logger(Logger(None, []))
    for parameter in ours.target.parameters():
        parameter.mul_(3)
    oracle.q_net.q_net.load_state_dict(ours.policy.state_dict())
    oracle.q_net_target.q_net.load_state_dict(ours.target.state_dict())
    batch = random_batch(module, env.observation_space, 2)
    observations, actions, rewards, following, terminated = map(torch.tensor, batch)
    samples = ReplayBufferSamples(
        observations, actions[:, None], following, terminated[:, None] * 1.0, rewards[:, None]
    )
    monkeypatch.setattr(oracle.replay_buffer, "sample", lambda *_, **__: samples)
    calls = spy(monkeypatch, torch.nn.functional, "smooth_l1_loss")

    oracle.train(gradient_steps=1)
    targets = module.td_target(ours.target(following), rewards, terminated, 0.9)
    torch.testing.assert_close(targets, calls[0][1][:, 0])
    assert float(ours.update(batch)["td_loss"]) == pytest.approx(oracle.logger.name_to_value["train/loss"])
    torch.testing.assert_close(ours.policy.state_dict(), oracle.q_net.q_net.state_dict())


@each(["dqn_atari", "dqn_atari_jax"])
@pytest.mark.slow
def test_frames_reach_the_agent_as_uint8(name, monkeypatch, cwd):
    acts, updates = (spy(monkeypatch, script(name).Agent, method) for method in ("act", "update"))
    train(name)
    frames = [acts[0][1], updates[0][1].observations, updates[0][1].next_observations]
    assert [array.dtype for array in frames] == [np.uint8] * 3


def test_a_second_head_trains_in_the_jax_network(cwd):
    mine = edited("dqn_atari_jax", "return q_head(features)", "return q_head(features) + nn.Dense(1)(features)")
    model = weights(mine.main(mine.Args(**tiny_flags("dqn_atari_jax", screen_size=(3, 3)))))
    assert [model[f"params/Dense_{number}/bias"].size for number in range(3)] == [2, 128, 1]
    assert model["params/Dense_2/bias"].any()
