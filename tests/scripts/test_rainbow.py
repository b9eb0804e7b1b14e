"""Rainbow's projection, loss, noise and support. Its buffer is in test_buffers.py."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from harness import (
    PIXEL,
    RAINBOW,
    each,
    exits,
    only_run,
    policy_env,
    record,
    resume,
    same_weights,
    script,
    spy,
    tiny_args,
    train,
    weights,
)

pytestmark = pytest.mark.usefixtures("cwd")
QUICK = {"learning_rate": 1e-2, "train_frequency": 4, "batch_size": 32, "eval_episodes": 0}


class Prizes(gym.Env):
    """Each step is an episode. It shows 0 and pays `early` for `delay` steps, then shows 1 and pays `late`."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, early, late, delay):
        self.prizes, self.delay, self.steps = [early, late], delay, 0

    def reset(self, *, seed=None, options=None):
        self.phase = int(self.steps >= self.delay)
        return np.float32([self.phase]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.phase]), self.prizes[self.phase][action], True, False, {}


gym.register("Prizes-v0", Prizes, disable_env_checker=True)


def train_on_prizes(early, late=None, delay=10**6, **flags):
    prizes = json.dumps({"early": early, "late": late, "delay": delay})
    return train("rainbow", **QUICK | {"env_id": "Prizes-v0", "env_kwargs": prizes} | flags)


def q_values(folder, observations):
    """From the stored model, by a network that is told nothing of its support."""
    observations, stored = torch.tensor(observations, dtype=torch.float32), weights(folder)
    actions = Discrete(len(stored["advantage.output.mean.bias"]) // len(stored["support"]))
    network = script("rainbow").make_network(tiny_args("rainbow"), Box(0, 1, observations.shape[1:]), actions)
    network.load_state_dict({name: torch.tensor(stored[name]) for name in network.state_dict()})
    return network.q_values(observations).detach().numpy()


def ends(folder):
    return pytest.approx(weights(folder)["support"][[0, -1]].tolist(), rel=1e-6, abs=1e-6)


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
            network(torch.tensor(inputs, device=agent.device)).exp().numpy(force=True)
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
    assert losses.tolist() == pytest.approx(expected, rel=1e-5)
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
    before, shift = network(observations), torch.rand(len(network.support))
    network.advantage.output.mean.bias.add_(shift.repeat(4))
    torch.testing.assert_close(network(observations), before)
    network.value.output.mean.bias.add_(shift)
    torch.testing.assert_close(network(observations), (before + shift).log_softmax(2))


@each(RAINBOW)
def test_a_noisy_layer_equals_one_with_factorised_noisy_weights(name):
    layer, inputs = script(name).NoisyLinear(4, 3, std=0.5), torch.rand(2, 4)
    draws = layer.draw_noise(2)
    outputs = layer(inputs, draws)
    for row, noise in enumerate(draws):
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
def test_a_loaded_policy_has_no_noise_and_takes_one_observation(name):
    toy = {"action": "offset"}
    env = policy_env(name, tiny_args(name, toy))
    policy = script(name).load_policy(train(name, toy, noisy_std=5.0), env)
    observations = env.single_observation_space if name in PIXEL else env.observation_space
    actions = Discrete(3, start=-1)
    observation = observations.sample()
    assert actions.contains(policy(observation))
    assert len({int(policy(observation)) for _ in range(30)}) == 1


@each(RAINBOW)
def test_every_tensor_moves_with_the_network(name):
    agent, space = make_agent(name)
    observations = torch.tensor(space.sample()[None], device="meta")
    network = agent.policy.to("meta")
    assert network.support.is_meta
    assert network.q_values(observations, network.draw_noise(1)).is_meta
    assert not [value for part in network.modules() for value in vars(part).values() if torch.is_tensor(value)]


@each(RAINBOW)
def test_beta_rises_to_one(name):
    betas = [script(name).beta_at(tiny_args(name), step, 1000) for step in (0, 500, 1000, 3000)]
    assert betas == pytest.approx([0.4, 0.7, 1, 1])


@each(RAINBOW)
@pytest.mark.parametrize("double_q", [True, False])
def test_the_loss_is_one_graph_that_draws_nothing(name, double_q):
    graphs, module = [], script(name)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    agent, space = make_agent(name, double_q=double_q)
    agent.categorical_loss = torch.compile(module.categorical_loss, backend=backend, fullgraph=True)
    observations, ones = space.sample()[None], np.ones(1, np.float32)
    batch = module.Batch(observations, np.zeros(1, int), ones, observations, ones, ones)
    agent.update(batch)
    agent.policy.support.mul_(2)
    agent.update(batch)
    assert len(graphs) == 1 and "rand" not in graphs[0]


@each(RAINBOW)
def test_learning_can_start_as_soon_as_one_window_is_complete(name):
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
    torch.testing.assert_close(network(observations, network.draw_noise(1)), logits.view(1, 4, -1).log_softmax(2))


@each(RAINBOW)
def test_without_noise_epsilon_explores(name, monkeypatch):
    def epsilons(**flags):
        args = script(name).Args(noisy=False, learning_starts=0, **flags)
        return [script(name).epsilon_at(args, step, 100) for step in (0, 100)]

    assert epsilons() == pytest.approx([1, 0.01])
    assert (epsilons(end_e=0.2), epsilons(start_e=0.5)) == ([1, 0.2], [0.5, 0 if name in PIXEL else 0.01])
    folder, calls = train(name, noisy=False), spy(monkeypatch, script(name), "SupportFollower")
    assert record(folder)["config"]["start_e"] == 1
    tuned = train(name, noisy=False, init_from=str(folder), keep_checkpoint=True)
    resume(name, tuned, noisy=False, total_timesteps=220)
    assert [args.start_e for args, *_ in calls] == [epsilons()[1]] * 2


def test_the_larger_of_two_large_prizes_is_picked():
    folder = train_on_prizes([150, 300], total_timesteps=800)
    assert q_values(folder, [[0]])[0] == pytest.approx([150, 300], abs=15)


def test_acrobots_values_are_negative_before_any_episode_has_ended():
    folder = train("rainbow", env_id="Acrobot-v1", num_envs=1, total_timesteps=400, **QUICK)
    assert ends(folder) == [-100, 0]
    assert q_values(folder, [[1, 0, 1, 0, 0, 0]]).max() < -10


@pytest.mark.parametrize("prize", [500, -500])
def test_a_first_reward_after_learning_has_begun_is_learnt(prize):
    folder = train_on_prizes([0, 0], [prize, prize], delay=100, total_timesteps=1200, buffer_size=2000)
    early, late = q_values(folder, [[0], [1]])
    assert early == pytest.approx([0, 0], abs=25)
    assert late.max() == pytest.approx(prize, abs=50)


@each(RAINBOW)
def test_the_support_holds_values_that_bootstrap_past_a_truncation(name):
    assert ends(train(name, {"truncate": True, "lengths": [2]}, gamma=0.9)) == [0, 10]


def test_recent_returns_are_discounted_sums_up_to_a_termination():
    rng, args = np.random.default_rng(0), tiny_args("rainbow", buffer_size=40, gamma=0.9)
    buffer = script("rainbow").ReplayBuffer(args, Box(0, 1, (1,)), Discrete(2))
    rewards, ended = rng.normal(size=(27, 4)), rng.random((27, 4)) < 0.3
    terminated = ended & (rng.random((27, 4)) < 0.5)
    for row in range(27):
        buffer.add(0, 0, rewards[row], 0, terminated[row], ended[row])
    expected = np.zeros((27, 4))
    for first, env in np.ndindex(27, 4):
        for row in range(first, 27):
            expected[first, env] += 0.9 ** (row - first) * rewards[row, env]
            if terminated[row, env]:
                break
    assert script("rainbow").recent_returns(buffer, 3) == pytest.approx(expected[-3:], abs=1e-5)
    assert script("rainbow").recent_returns(buffer, 99) == pytest.approx(expected[-10:], abs=1e-5)


@each(RAINBOW)
@pytest.mark.parametrize(("gamma", "most_moves"), [(0.0, 32), (0.99, 10), (1.0, 10)])
def test_returns_that_creep_upwards_move_the_support_rarely(name, gamma, most_moves):
    seen = [0]
    for top in range(1, 1001):
        seen.append(script(name).raise_end(seen[-1], top, top, gamma))
        assert top <= seen[-1] <= 2 * top
    assert len(set(seen[1:])) <= most_moves


@pytest.mark.parametrize(("late", "moved"), [([1000, 1000], [0, 2000]), ([-1000, -1000], [-2000, 600])])
def test_a_move_keeps_the_values_that_were_learnt(late, moved):
    """The run ends with the step at which the support moves."""
    folder = train_on_prizes([150, 300], late, delay=249, total_timesteps=1000, target_network_frequency=10**6)
    assert ends(folder) == moved
    assert q_values(folder, [[0]])[0] == pytest.approx([150, 300], abs=25)
    assert record(folder)["updates"] == 225


@each(RAINBOW)
@pytest.mark.parametrize(
    ("reward", "given", "expected", "warnings"),
    [
        (3, {}, [0, 6], 0),
        (0, {}, [0, 0], 0),
        (3, {"v_min": -1.0, "v_max": 3.0}, [-1, 3], 0),
        (3, {"v_min": -1.0, "v_max": 2.0}, [-1, 2], 1),
        (3, {"v_min": -1.0}, [-1, 6], 0),
        (3, {"v_min": 4.0}, [4, 8], 1),
        (3, {"v_max": 0.0}, [0, 0], 1),
        (-3, {"v_max": -1.0}, [-6, -1], 0),
    ],
)
def test_given_ends_are_kept_with_one_warning_if_returns_do_not_fit(name, reward, given, expected, warnings, capsys):
    flags = {"buffer_size": 60, "train_frequency": 50, "eval_episodes": 0}  # three looks at the returns
    folder = train(name, {"reward": reward, "lengths": [1]}, **flags | given)
    assert ends(folder) == expected
    assert (np.diff(weights(folder)["support"]) > 0).all()
    assert capsys.readouterr().err.count("does not fit the support") == warnings


@each(RAINBOW)
@pytest.mark.parametrize("given", [{"v_min": 2.0, "v_max": 2.0}, {"v_min": np.inf}, {"v_max": np.nan}])
def test_ends_that_make_no_support_are_refused(name, given, capsys):
    assert "--v-m" in exits(2, capsys, train, name, **given)


def test_init_from_inherits_the_support_and_applies_given_ends():
    source = str(train_on_prizes([150, 300], total_timesteps=800))
    assert ends(train_on_prizes([1, 2], init_from=source)) == [0, 600]
    assert ends(train_on_prizes([2, -5], init_from=source)) == [-10, 600]
    folder = train_on_prizes([150, 300], init_from=source, v_max=350.0, total_timesteps=104)
    assert ends(folder) == [0, 350]
    assert q_values(folder, [[0]])[0] == pytest.approx([150, 300], abs=25)


@each(RAINBOW)
def test_under_init_from_the_support_is_settled_before_the_first_update(name):
    source = str(train(name, {"lengths": [1]}, eval_episodes=0))
    flags = {"init_from": source, "total_timesteps": 104, "eval_episodes": 0}
    assert ends(train(name, {"lengths": [1], "reward": 3}, v_min=-1.0, **flags)) == [-1, 6]


@each(RAINBOW)
def test_a_move_gives_every_complete_window_the_top_priority(name, monkeypatch):
    calls = spy(monkeypatch, script(name), "SupportFollower")
    train(name, eval_episodes=0, total_timesteps=208)
    args, agent, buffer = calls[0]
    before = buffer.tree.nodes[len(buffer.tree.nodes) // 2 :].copy()
    follower = script(name).SupportFollower(args, agent, buffer)
    follower.refits = 0
    follower.move(2 * agent.policy.support, SimpleNamespace(updates=1, global_step=208))
    assert len(set(before)) > 2
    assert buffer.tree[np.arange(len(before))] == pytest.approx((before > 0) * buffer.max_priority**0.5)


def test_the_support_survives_a_resume(capsys):
    toy = {"bandit": True, "lengths": [1], "fault": "SIGTERM", "fault_at": 35}
    exits(128 + signal.SIGTERM, capsys, train, "rainbow", toy)
    Path("cure").touch()
    folder = resume("rainbow", only_run())
    assert "the support is now" not in capsys.readouterr().out
    assert ends(folder) == [0, 2]
    assert same_weights(weights(folder), weights(train("rainbow", toy)), "rainbow")


def test_atari_keeps_the_papers_support():
    assert ends(train("rainbow_atari", env_id="MsPacman-v5", num_envs=1, eval_episodes=0)) == [-10, 10]


@pytest.mark.parametrize("cuts", [True, False])
def test_no_return_takes_in_the_reward_of_a_later_random_action(cuts, monkeypatch):
    updates = spy(monkeypatch, script("rainbow").Agent, "update")
    train("rainbow", {"lengths": [50]}, end_e=1.0, cut_returns=cuts, gamma=1.0, v_min=0.0, v_max=50.0)
    assert np.concatenate([call[1].returns for call in updates]).max() == (1 if cuts else 3)


def test_values_start_near_zero_and_not_in_the_middle_of_the_support(monkeypatch):
    loops = spy(monkeypatch, script("rainbow"), "train")
    train("rainbow", {"reward": -100}, total_timesteps=104, learning_rate=1e-2)
    network = loops[0][2].policy.cpu()
    assert network.support[0] < -900 and network.q_values(torch.ones(1, 2)).min() > -20
