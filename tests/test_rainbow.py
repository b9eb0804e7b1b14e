"""Rainbow's projection, loss and noise. Its buffer is in test_buffers.py."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from harness import PIXEL, RAINBOW, each, policy_env, record, resume, script, spy, tiny_args, train


def make_agent(name, **flags):
    torch.manual_seed(0)
    space = Box(0, 255, (4, 36, 36), np.uint8, seed=0) if name in PIXEL else Box(-1, 1, (3,), seed=0)
    return script(name).Agent(tiny_args(name, **flags), space, Discrete(4)), space


def slow_projection(probabilities, reward, discount, support):
    """Equation 7 of Bellemare et al. (2017), term by term."""
    moved = [min(max(reward + discount * atom, support[0]), support[-1]) for atom in support]
    gap = support[1] - support[0]
    return [
        sum(max(0, 1 - abs(z - atom) / gap) * p for z, p in zip(moved, probabilities, strict=True)) for atom in support
    ]


@each(RAINBOW)
def test_projection_by_hand(name):
    probabilities, support = torch.tensor([[0.2, 0.3, 0.5]] * 4), torch.tensor([-1.0, 0.0, 1.0])
    returns, discounts = torch.tensor([0.25, 0.0, 1.0, -7.0]), torch.tensor([0.5, 1.0, 0.0, 0.9])
    expected = [[0.05, 0.5, 0.45], [0.2, 0.3, 0.5], [0, 0, 1], [1, 0, 0]]
    torch.testing.assert_close(script(name).project(probabilities, returns, discounts, support), torch.tensor(expected))


@each(RAINBOW)
def test_projected_targets_sum_to_one_on_atoms_ends_and_beyond(name):
    rng = np.random.default_rng(0)
    for atoms in [2, 3, 51, 101, *rng.integers(4, 200, 40)]:
        low = rng.choice([-10, 0, rng.uniform(-500, 500)])
        support = torch.linspace(low, low + rng.choice([20, 0.3, rng.uniform(1, 500)]), atoms)
        returns = torch.cat([support, torch.tensor([0, -1e9, 1e9]), support[:2].mean()[None]]).repeat(3)
        discounts = torch.tensor([0, 0.97, 1]).repeat_interleave(len(returns) // 3)
        probabilities = torch.tensor(rng.dirichlet(np.ones(atoms), len(returns)), dtype=torch.float32)
        targets = script(name).project(probabilities, returns, discounts, support)
        assert targets.min() >= 0
        assert targets.sum(1).tolist() == pytest.approx([1] * len(returns), abs=1e-5)


@each(RAINBOW)
@pytest.mark.parametrize("double_q", [True, False])
def test_the_loss_is_a_cross_entropy_weighted_by_importance(name, double_q):
    agent, space = make_agent(name, double_q=double_q, noisy_std=0.0, n_atoms=11, v_min=-5.0, v_max=5.0)
    for parameter in agent.target.advantage.output.mean.parameters():
        parameter.mul_(-5)  # so that the target would choose other actions
    observations, following = (np.stack([space.sample() for _ in range(3)]) for _ in range(2))
    returns, discounts, weights = np.float32([[1, -0.3, 4], [0.9, 0, 0.5], [1, 0.5, 0.1]])
    with torch.no_grad():
        now, online, target = (
            network(torch.tensor(inputs, device=agent.device), 0).exp().numpy(force=True)
            for network, inputs in [(agent.policy, observations), (agent.policy, following), (agent.target, following)]
        )
    support, expected = np.arange(-5, 6), []
    assert ((online @ support).argmax(1) != (target @ support).argmax(1)).any()
    for row in range(3):
        chosen = target[row, ((online if double_q else target)[row] @ support).argmax()]
        expected.append(-np.log(now[row, row]) @ slow_projection(chosen, returns[row], discounts[row], support))
    losses, logged = agent.update(
        script(name).Batch(observations, np.arange(3), returns, following, discounts, weights)
    )
    assert losses == pytest.approx(expected, rel=1e-5)
    assert float(logged["td_loss"]) == pytest.approx(np.mean(weights * expected), rel=1e-5)


@each(RAINBOW)
def test_gradients_are_clipped(name):
    agent, space = make_agent(name, max_grad_norm=1e-3)
    observations, ones = space.sample()[None], np.ones(1, np.float32)
    agent.update(script(name).Batch(observations, np.zeros(1, int), ones, observations, ones, ones))
    gradients = [parameter.grad for parameter in agent.policy.parameters()]
    assert float(torch.nn.utils.get_total_norm(gradients)) == pytest.approx(1e-3, rel=1e-3)


@each(RAINBOW)
def test_dueling_ignores_what_all_advantages_share(name):
    agent, space = make_agent(name)
    network, observations = agent.policy.cpu().requires_grad_(False), torch.tensor(space.sample()[None])
    before, shift = network(observations, 0), torch.rand(len(network.support))
    network.advantage.output.mean.bias.add_(shift.repeat(4))
    torch.testing.assert_close(network(observations, 0), before)
    network.value.output.mean.bias.add_(shift)
    torch.testing.assert_close(network(observations, 0), (before + shift).log_softmax(2))


@each(RAINBOW)
def test_a_noisy_layer_equals_one_with_factorised_noisy_weights(name):
    layer, inputs = script(name).NoisyLinear(4, 3, std=0.5), torch.rand(2, 4)
    torch.manual_seed(1)
    outputs = layer(inputs, draws=2)
    torch.manual_seed(1)
    for row, noise in enumerate(torch.randn(2, 7)):
        noise = noise.sign() * noise.abs().sqrt()
        weight, bias = layer.mean.weight + 0.25 * torch.outer(noise[4:], noise[:4]), layer.mean.bias + 0.25 * noise[4:]
        torch.testing.assert_close(outputs[row], weight @ inputs[row] + bias)


@each(RAINBOW)
def test_envs_in_the_same_state_explore_differently(name):
    agent, space = make_agent(name)
    observations = np.stack([space.sample()] * 8)
    actions = np.stack([agent.act(observations) for _ in range(50)])
    assert np.mean([len(set(row)) > 1 for row in actions]) > 0.5  # with shared noise it would be 0
    assert all(len(set(column)) > 1 for column in actions.T)


@each(RAINBOW)
def test_a_loaded_policy_has_no_noise_and_takes_one_observation(name, cwd):
    toy = {"action": "offset"}
    env = policy_env(name, tiny_args(name, toy))
    policy = script(name).load_policy(train(name, toy, noisy_std=5.0), env)
    observations, actions = script(name).spaces_of(env)
    observation = observations.sample()
    assert actions.contains(policy(observation))
    assert len({int(policy(observation)) for _ in range(30)}) == 1


@each(RAINBOW)
def test_every_tensor_moves_with_the_network(name):
    agent, space = make_agent(name)
    observations = torch.tensor(space.sample()[None], device="meta")
    network = agent.policy.to("meta")
    assert network.support.is_meta
    assert network.q_values(observations, draws=1).is_meta
    assert not [value for part in network.modules() for value in vars(part).values() if torch.is_tensor(value)]


@each(RAINBOW)
def test_beta_rises_to_one(name):
    betas = [script(name).beta_at(tiny_args(name), step, 1000) for step in (0, 500, 1000, 3000)]
    assert betas == pytest.approx([0.4, 0.7, 1, 1])


@pytest.mark.parametrize(("v_max", "warnings"), [(10.0, 1), (100.0, 0)])
@each(RAINBOW)
def test_returns_outside_the_support_give_one_warning(name, v_max, warnings, capsys, cwd):
    train(name, v_max=v_max, **({"toy": {"lengths": [20]}} if name in PIXEL else {"env_id": "CartPole-v1"}))
    assert capsys.readouterr().err.count("does not fit the support") == warnings


@each(RAINBOW)
def test_learning_can_start_as_soon_as_one_window_is_complete(name, cwd):
    assert record(train(name, num_envs=8, learning_starts=24, train_frequency=1, total_timesteps=40))["updates"] == 16


@pytest.mark.parametrize(("architecture", "features", "hidden"), [("nature", 3136, 512), ("data-efficient", 576, 256)])
def test_the_architectures_have_their_published_sizes(architecture, features, hidden):
    module = script("rainbow_atari")
    network = module.make_network(
        module.Args(architecture=architecture), Box(0, 255, (4, 84, 84), np.uint8), Discrete(6)
    )
    assert network.value.hidden.mean.weight.shape == network.advantage.hidden.mean.weight.shape == (hidden, features)


@each(RAINBOW)
def test_without_dueling_and_noise_the_network_is_c51s(name):
    agent, space = make_agent(name, dueling=False, noisy=False)
    network, observations = agent.policy.cpu(), torch.tensor(space.sample()[None])
    assert not [key for key in network.state_dict() if "value" in key or "scale" in key]
    features = network.encoder(script(name).to_images(observations) if name in PIXEL else observations)
    logits = network.advantage.output.mean(network.advantage.hidden.mean(features).relu())
    torch.testing.assert_close(network(observations, draws=1), logits.view(1, 4, -1).log_softmax(2))


@each(RAINBOW)
def test_without_noise_epsilon_explores(name, monkeypatch, cwd):
    def ends(**flags):
        args = script(name).Args(noisy=False, learning_starts=0, **flags)
        return [script(name).epsilon_at(args, step, 100) for step in (0, 100)]

    assert ends() == [1, 0.01 if name in PIXEL else 0.05]
    assert (ends(end_e=0.2), ends(start_e=0.5)) == ([1, 0.2], [0.5, 0])
    folder, calls = train(name, noisy=False), spy(monkeypatch, script(name), "train")
    assert record(folder)["config"]["start_e"] == 1
    tuned = train(name, noisy=False, init_from=str(folder), keep_checkpoint=True)
    resume(name, tuned, noisy=False, total_timesteps=220)
    assert [args.start_e for args, *_ in calls] == [ends()[1]] * 2
