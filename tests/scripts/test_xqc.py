"""XQC's maths against plain calculations, and the script under the runtime."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box
from harness import exits, only_run, record, resume, same_weights, spy, tiny_flags, weights
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from cleanrl_scripts import export_onnx
from cleanrl_scripts import xqc_continuous as xqc

pytestmark = pytest.mark.usefixtures("cwd")
NAME = "xqc_continuous"
FEATURES, ACTIONS, ROWS = 5, 2, 12


def make_agent(compile_loss=lambda loss: loss, **flags):
    torch.manual_seed(0)
    args = xqc.Args(**{"hidden_sizes": (16, 8), "actor_sizes": (8, 8), "gamma": 0.9, "cuda": False} | flags)
    return xqc.Agent(args, Box(-np.inf, np.inf, (FEATURES,)), Box(-1, 1, (ACTIONS,)), compile_loss)


def make_batch(seed=0, rows=ROWS):
    """s' lies apart from s, so that it matters which of them count in a batch's statistics."""
    rng = np.random.default_rng(seed)
    observations, next_observations = rng.normal([[[3]], [[1]]], 2, (2, rows, FEATURES)).astype(np.float32)
    actions = rng.uniform(-1, 1, (rows, ACTIONS)).astype(np.float32)
    rewards = rng.normal(0, 2, rows).astype(np.float32)
    return xqc.Batch(observations, actions, rewards, next_observations, np.arange(rows) % 4 == 0)


def linears(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)]


class PlainNetwork:
    """A copy of a network in float64, with batch norm and Adam written out."""

    def __init__(self, network):
        def copy(tensor):
            return tensor.detach().double()

        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d)]
        self.weights = {name: copy(weight).requires_grad_() for name, weight in network.named_parameters()}
        self.running = [(copy(norm.running_mean), copy(norm.running_var)) for norm in norms]
        self.adam = PlainAdam(list(self.weights.values()))

    def norm(self, index, values, training):
        mean, variance = self.running[index]
        if training:
            self.running[index] = (
                0.99 * mean + 0.01 * values.detach().mean(0),
                0.99 * variance + 0.01 * values.detach().var(0),
            )
            mean, variance = values.mean(0), values.var(0, correction=0)
        name = f"body.{max(3 * index - 1, 0)}"
        bias = self.weights[f"{name}.bias"] if index else 0
        return (values - mean) / (variance + 1e-3).sqrt() * self.weights[f"{name}.weight"] + bias

    def __call__(self, inputs, training):
        values = self.norm(0, inputs, training)
        for index in range(1, len(self.running)):
            values = self.norm(index, values @ self.weights[f"body.{3 * index - 2}.weight"].T, training).relu()
        return values @ self.weights["head.weight"].T + self.weights["head.bias"]

    def descend(self, loss, learning_rate):
        self.adam.descend(loss, learning_rate)
        for weight in self.weights.values():
            for incoming in weight.detach() if weight.ndim == 2 else []:
                incoming /= (incoming**2).sum().sqrt()

    def assert_equals(self, network, statistics=True):
        ours = PlainNetwork(network)
        torch.testing.assert_close(ours.weights, self.weights, atol=1e-4, rtol=0)
        if statistics:
            torch.testing.assert_close(ours.running, self.running, atol=1e-4, rtol=0)


class PlainAdam:
    def __init__(self, weights):
        self.weights, self.steps, self.moments = weights, 0, [(0, 0)] * len(weights)

    def descend(self, loss, learning_rate):
        self.steps += 1
        for index, gradient in enumerate(torch.autograd.grad(loss, self.weights)):
            first, second = self.moments[index]
            first, second = self.moments[index] = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            size = (second / (1 - 0.999**self.steps)).sqrt() + 1e-8
            self.weights[index].detach().sub_(learning_rate * first / (1 - 0.9**self.steps) / size)


SUPPORT = torch.linspace(-5, 5, 101, dtype=torch.float64)


def plain_sample(actor, observations, noise, training):
    mean, log_std = actor(observations, training).chunk(2, 1)
    gaussian, tanh = Normal(mean, log_std.clamp(-10, 2).exp()), TanhTransform(cache_size=1)
    actions = tanh(gaussian.mean + gaussian.stddev * noise)
    return actions, TransformedDistribution(gaussian, tanh).log_prob(actions).sum(1)


def plain_target(distributions, reward, discount, entropy_term):
    """For one transition. Each moved atom is shared out by a triangle that is one atom wide on each side."""
    lower = min(distributions, key=lambda probabilities: probabilities @ SUPPORT)
    moved = (reward + discount * (SUPPORT - entropy_term)).clamp(-5, 5)
    return lower @ (1 - (moved[:, None] - SUPPORT).abs() / 0.1).clamp(min=0)


class PlainAgent:
    def __init__(self, agent):
        self.actor, self.critics = PlainNetwork(agent.policy), list(map(PlainNetwork, agent.critics.twins))
        self.targets = list(map(PlainNetwork, agent.targets.twins))
        self.log_alpha = torch.tensor(agent.args.alpha, dtype=torch.float64).log().requires_grad_()
        self.alpha_adam, self.args = PlainAdam([self.log_alpha]), agent.args

    def update(self, batch, scale, delayed):
        observations, actions, rewards, next_observations, terminated = (torch.tensor(part).double() for part in batch)
        args, alpha = self.args, self.log_alpha.detach().exp()
        with torch.no_grad():
            next_actions, log_probs = plain_sample(self.actor, next_observations, torch.randn(ROWS, ACTIONS), False)
            both = torch.cat([torch.cat([observations, actions], 1), torch.cat([next_observations, next_actions], 1)])
            distributions = torch.stack([target(both, True)[ROWS:].softmax(1) for target in self.targets], 1)
            parts = distributions, rewards / scale, args.gamma * (1 - terminated), alpha * log_probs
            targets = torch.stack(list(map(plain_target, *parts)))
        metrics = {"edge_mass": targets[:, [0, 100]].sum() / ROWS}
        for number, critic in enumerate(self.critics, 1):
            logits = critic(both, True)[:ROWS]
            metrics[f"qf{number}_loss"] = nn.functional.cross_entropy(logits, targets)
            metrics[f"qf{number}_values"] = (logits.softmax(1) @ SUPPORT).mean()
            critic.descend(metrics[f"qf{number}_loss"], args.q_lr)
        for target, critic in zip(self.targets, self.critics, strict=True):
            for name, weight in critic.weights.items():
                target.weights[name] = (1 - args.tau) * target.weights[name] + args.tau * weight.detach()

        noise = torch.randn(ROWS, ACTIONS) if delayed else 0
        chosen, log_probs = plain_sample(self.actor, observations, noise, True)
        if delayed:
            inputs = torch.cat([observations, chosen], 1)
            q_values = torch.minimum(*(critic(inputs, False).softmax(1) @ SUPPORT for critic in self.critics))
            metrics["actor_loss"] = (alpha * log_probs - q_values).mean()
            self.actor.descend(metrics["actor_loss"], args.policy_lr)
            metrics["alpha_loss"] = self.log_alpha.exp() * (-log_probs.detach().mean() + ACTIONS / 2)
            self.alpha_adam.descend(metrics["alpha_loss"], args.policy_lr)
        return metrics


def test_six_updates_equal_a_plain_calculation():
    agent = make_agent(q_lr=1e-2, policy_lr=2e-2, tau=0.3, alpha=0.5)
    agent.reward_scaler.see(np.array([0.0]), np.array([True]), np.array([False]), 0.9)
    agent.reward_scaler.see(np.array([1.5]), np.array([True]), np.array([False]), 0.9)
    plain = PlainAgent(agent)
    for update in range(1, 7):
        batch, delayed = make_batch(update), update % 3 == 0
        agent.act(batch.observations)  # it must leave no trace
        torch.manual_seed(update)
        metrics = agent.update(batch, delayed, sync=True)
        torch.manual_seed(update)
        expected = plain.update(batch, 0.75, delayed)
        for name, value in expected.items():
            assert metrics[name].item() == pytest.approx(value.item(), abs=1e-4), name
        assert ("actor_loss" in metrics) == delayed
        plain.actor.assert_equals(agent.policy)
        for index in range(2):
            plain.critics[index].assert_equals(agent.critics.twins[index])
            plain.targets[index].assert_equals(agent.targets.twins[index], statistics=False)
        assert agent.alpha().item() == pytest.approx(plain.log_alpha.exp().item(), rel=1e-5)
    assert agent.alpha().item() < 0.49


def test_each_use_of_batch_norm_has_its_mode_and_its_rows():
    agent, uses = make_agent(), []
    networks = {"actor": agent.policy, "critic": agent.critics.twins[1], "target": agent.targets.twins[1]}
    for name, network in networks.items():
        network.body[2].register_forward_pre_hook(
            lambda layer, inputs, name=name: uses.append(
                (name, "batch" if layer.training else "running", len(inputs[0]))
            )
        )
    learning = [("actor", "running", ROWS), ("target", "batch", 2 * ROWS), ("critic", "batch", 2 * ROWS)]
    learning.append(("actor", "batch", ROWS))
    for delayed in (True, False, True):
        uses.clear()
        agent.update(make_batch(), delayed, sync=True)
        agent.act(make_batch().observations[:1])
        assert uses == [*learning, *[("critic", "running", ROWS)] * delayed, ("actor", "running", 1)]


def test_the_targets_running_statistics_change_nothing():
    agents = make_agent(), make_agent()
    for name, statistic in agents[1].targets.named_buffers():
        if "running" in name:
            statistic.fill_(7)
    for agent in agents:
        torch.manual_seed(1)
        agent.update(make_batch(), delayed=True, sync=False)
    torch.testing.assert_close(*(agent.critics.state_dict() for agent in agents), atol=0, rtol=0)


def test_weights_start_orthogonal_and_projection_changes_only_their_lengths():
    agent = make_agent()
    square, narrowing = agent.policy.body[4].weight, agent.critics.twins[0].body[4].weight
    for weight in (square, narrowing):
        torch.testing.assert_close(weight @ weight.T, torch.eye(8), atol=1e-5, rtol=0)
    assert not torch.equal(narrowing, agent.critics.twins[1].body[4].weight)
    for layer in linears(agent.policy) + linears(agent.critics) + linears(agent.targets):
        np.testing.assert_allclose(np.linalg.norm(layer.weight.detach().numpy(), axis=1), 1, rtol=1e-5)

    before = {name: weight.detach().normal_().numpy().copy() for name, weight in agent.critics.named_parameters()}
    xqc.project_weights(agent.critics)
    for name, weight in agent.critics.named_parameters():
        old = before[name]
        expected = [row / np.sqrt(sum(row**2)) for row in old] if old.ndim == 2 else old
        np.testing.assert_allclose(weight.detach().numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize(("reward", "discount"), [(0, 1), (0.33, 0.99), (-1.27, 0), (5, 0), (40, 0.9), (-40, 0.9)])
def test_the_categorical_target_equals_a_plain_projection(reward, discount):
    probabilities = torch.randn(101, generator=torch.Generator().manual_seed(0), dtype=torch.float64).softmax(0)
    parts = torch.tensor([[reward], [discount]], dtype=torch.float64)
    (target,) = xqc.project(probabilities[None], *parts, SUPPORT)
    torch.testing.assert_close(target, plain_target([probabilities], reward, discount, 0))
    assert target.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("num_envs", [1, 4])
def test_the_scale_is_the_spread_of_each_environments_own_discounted_returns(num_envs):
    rng = np.random.default_rng(0)
    rewards = rng.normal(np.arange(num_envs) * 10, 3, (60, num_envs))
    ended, idle = rng.random((2, 60, num_envs)) < 0.2
    idle[0] = False
    scaler, sums, seen = xqc.RewardScaler(num_envs), [0.0] * num_envs, []
    for step in range(60):
        scaler.see(rewards[step], ended[step], idle[step], 0.9)
        for env in range(num_envs):
            if not idle[step, env]:
                sums[env] = rewards[step, env] + (0 if ended[step, env] else 0.9 * sums[env])
                seen.append(sums[env])
        assert scaler.scale() == pytest.approx(np.std(seen) + 1e-8)


def test_the_size_of_rewards_changes_nothing():
    losses = []
    for size in (1e-3, 1e6):
        agent, batch = make_agent(), make_batch()
        for reward in batch.rewards:
            agent.reward_scaler.see(np.array([size * reward]), np.array([False]), np.array([False]), 0.9)
        losses.append(agent.update(batch._replace(rewards=size * batch.rewards), True, True)["qf_loss"].item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_bfloat16_stays_close_and_keeps_its_state_in_float32():
    results = []
    for bfloat16 in (False, True):
        agent, kinds = make_agent(hidden_sizes=(128,) * 4, actor_sizes=(32, 32), bfloat16=bfloat16), []
        for layer in linears(agent.critics.twins[0]):
            layer.register_forward_hook(lambda layer, inputs, output, kinds=kinds: kinds.append(output.dtype))
        metrics = agent.update(make_batch(rows=128), delayed=True, sync=True)
        assert kinds[:5] == [torch.bfloat16 if bfloat16 else torch.float32] * 4 + [torch.float32]
        assert {tensor.dtype for tensor in agent.critics.state_dict().values()} == {torch.float32, torch.int64}
        networks = agent.critics, agent.policy
        results.append((metrics, [torch.cat([w.grad.flatten() for w in net.parameters()]) for net in networks]))
    (exact, exact_gradients), (rounded, gradients) = results
    torch.testing.assert_close(rounded, exact, atol=5e-3, rtol=0)
    for pair in zip(exact_gradients, gradients, strict=True):
        assert torch.cosine_similarity(*pair, dim=0) > 0.99


@pytest.mark.parametrize(
    ("flags", "gamma"),
    [
        ({"env_id": "Hopper-v5"}, 0.995),
        ({"env_id": "Pendulum-v1"}, 0.975),
        ({"env_id": "Pendulum"}, 0.975),
        ({"env_id": "gymnasium.envs:phys2d/Pendulum-v0"}, 0.975),
        ({"env_id": "Reacher-v5"}, 0.95),
        ({"env_kwargs": '{"max_episode_steps": 500}'}, 0.99),
        ({"env_kwargs": '{"max_episode_steps": 5000}'}, 0.995),
        ({"env_kwargs": '{"max_episode_steps": -1}'}, 0.99),
        ({"env_id": "toy_envs:Toy-v0"}, 0.99),
        ({"env_id": "not_imported:Unknown-v0"}, 0.99),
        ({"gamma": 0.0}, 0.0),
    ],
)
def test_gamma_follows_the_time_limit(flags, gamma):
    assert xqc.choose_gamma(xqc.Args(**flags)) == pytest.approx(gamma)


def small_flags(toy=None, **flags):
    return tiny_flags(NAME, toy, **{"hidden_sizes": (8,), "actor_sizes": (8,), "train_frequency": 20} | flags)


def train(toy=None, **flags):
    return xqc.main(xqc.Args(**small_flags(toy, **flags)))


def learner(folder):
    with np.load(folder / "learner.npz") as saved:
        return {name: saved[name] for name in saved if name.startswith("agent/")}


@pytest.mark.parametrize(("num_envs", "total"), [(1, 112), (4, 112), (4, 124)])
def test_the_schedule_is_that_of_a_full_run_whatever_the_total(num_envs, total, monkeypatch):
    steps, descend = [], xqc.descend
    monkeypatch.setattr(
        xqc, "descend", lambda adam, loss: (steps.append((adam, adam.param_groups[0]["lr"])), descend(adam, loss))
    )
    calls = spy(monkeypatch, xqc, "train")
    train(num_envs=num_envs, total_timesteps=total, train_frequency=2, lr_decay_steps=20, q_lr=1e-3, eval_episodes=0)
    agent, updates = calls[0][2], total - 100
    shares = np.maximum(1 - 0.9 * np.arange(updates) / 20, 0.1)
    for optimizer, expected in [
        (agent.critic_optimizer, 1e-3 * shares),
        (agent.actor_optimizer, 3e-4 * shares[: updates // 3]),
        (agent.alpha_optimizer, 3e-4 * shares[: updates // 3]),
    ]:
        assert [rate for adam, rate in steps if adam is optimizer] == pytest.approx(expected)


def test_it_learns_a_bandit():
    flags = {"total_timesteps": 240, "train_frequency": 1, "batch_size": 32, "hidden_sizes": (32,), "gamma": 0.0}
    folder = train({"bandit": True, "lengths": [2]}, q_lr=2e-2, policy_lr=1e-2, **flags)
    assert record(folder)["eval_returns"][0] > -0.3  # the middle action gets -1.25


def test_stops_leave_the_run_as_if_unbroken(capsys):
    toy = {"bandit": True, "fault": "SIGTERM", "fault_at": 20}  # each start makes 80 steps, up to an episode's end
    flags = {"total_timesteps": 220, "learning_starts": 40, "lr_decay_steps": 200, "normalize_observations": True}
    exits(143, capsys, train, toy, **flags)
    folder = only_run()
    exits(143, capsys, resume, NAME, folder)
    resume(NAME, folder)
    Path("cure").touch()
    unbroken = train(toy, **flags)
    assert record(folder)["updates"] == record(unbroken)["updates"] == 18
    assert same_weights(weights(folder), weights(unbroken))
    assert same_weights(learner(folder), learner(unbroken))
    assert learner(folder)["agent/reward_scaler/moments"][0] == 220


def test_bfloat16_can_change_on_a_resume(monkeypatch):
    folder, calls = train(total_timesteps=120, keep_checkpoint=True), spy(monkeypatch, xqc.Critic, "forward")
    resume(NAME, folder, total_timesteps=140, bfloat16=True)
    assert {call[3] for call in calls} == {True}


def test_a_warm_start_takes_the_scale_with_the_critics():
    first = train({"bandit": True}, total_timesteps=120)
    second = train({"bandit": True}, init_from=str(first), num_envs=2, total_timesteps=10)
    assert learner(second)["agent/reward_scaler/moments"][0] == 130


@pytest.mark.parametrize("normalize", [False, True])
def test_the_saved_policy_plays_on_its_running_statistics(normalize, capsys):
    folder = train({"bandit": True}, normalize_observations=normalize)
    stored, env = weights(folder), gym.make("toy_envs:Toy-v0", action="box", bandit=True)
    actor = xqc.Actor(2, 8, 2)
    actor.load_state_dict({name: torch.tensor(stored[name]) for name in actor.state_dict()})
    assert stored["body.0.num_batches_tracked"] == record(folder)["updates"] == 10  # no evaluation has counted

    seen = observations = np.arange(5, dtype=np.float32).repeat(2).reshape(5, 2)  # an episode's
    if normalize:
        seen = (observations - stored["normalizer/mean"]) / np.sqrt(stored["normalizer/variance"])
    assert (stored["body.0.running_mean"] < 0.1).all() == normalize
    expected = PlainNetwork(actor)(torch.tensor(seen).double(), training=False)[:, :1].tanh().detach().numpy()
    policy = xqc.load_policy(folder, env)
    np.testing.assert_allclose([policy(observation) for observation in observations], expected, atol=1e-5)

    score = -10 * (((expected + 1) / 2 - 0.75) ** 2).sum()
    assert record(folder)["eval_returns"] == pytest.approx([score], abs=1e-4)
    capsys.readouterr()
    xqc.main(xqc.Args(eval=str(folder)), given={})
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean_return"] == pytest.approx(score, abs=1e-4)
    if normalize:
        assert export_onnx.main([str(folder), "--output", "policy.onnx"]) == 0
        (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": observations})
        np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_a_step_spent_on_a_reset_is_neither_learnt_from_nor_counted(monkeypatch):
    loops, updates = spy(monkeypatch, xqc, "train"), spy(monkeypatch, xqc.Agent, "update")
    settings = json.dumps({"action": "box", "lengths": [3]})  # it shows 1, 2, 3, 4, and pays 1 for a reset too
    train(env_id="vector_envs:Counter-v0", env_kwargs=settings, total_timesteps=240, gamma=0.5)
    assert loops[0][3].idle.any() and updates
    for _, batch, *_ in updates:
        assert (batch.next_observations == batch.observations + 1).all()
    returns = [1, 1.5, 1] + [1.5, 1.75, 1] * 19
    assert loops[0][2].reward_scaler.moments.tolist() == pytest.approx([240, np.mean(returns), np.var(returns)])


def test_the_losses_can_be_compiled_whole():
    eager, traced = make_agent(), make_agent(lambda loss: torch.compile(loss, backend="eager", fullgraph=True))
    for agent in (eager, traced):
        torch.manual_seed(1)
        agent.update(make_batch(), delayed=True, sync=True)
    torch.testing.assert_close(traced.policy.state_dict(), eager.policy.state_dict())


@pytest.mark.parametrize(("flag", "value"), [("batch_size", 1), ("alpha", 0.0), ("n_atoms", 1), ("gamma", 1.5)])
def test_a_bad_flag_is_named(flag, value, capsys):
    assert f"--{flag.replace('_', '-')} must be" in exits(2, capsys, train, **{flag: value})


def scales_on(steps, gamma):
    """The paper's scale and ours, after each hundred (reward, terminated, ended) steps."""
    paper, ours = xqc.RewardScaler(1), xqc.RewardScaler(1)
    for number, step in enumerate(steps, 1):
        rewards, terminated, ended = (np.array([part]) for part in step)
        for scaler in (paper, ours):
            scaler.see(rewards, ended, np.array([False]), gamma)
        ours.fit(rewards, terminated, gamma, 5.0)
        if number % 100 == 0:
            yield paper.scale(), ours.scale()


@pytest.mark.parametrize(
    ("steps", "value"),
    [
        ([(10.0, True, True), (9.0, True, True)] * 50, 10),
        ([(-1.0, False, step % 10 == 9) for step in range(100)], 100),
        ([(0.1, True, True)] * 99 + [(-1000.0, True, True)], 1000),
    ],
    ids=["large for their spread", "past truncations", "rare"],
)
def test_values_lie_within_the_support(steps, value):
    ((paper, ours),) = scales_on(steps, 0.99)
    assert value / paper > 5 >= value / ours


def test_the_scale_is_the_papers_on_hopper_from_random_play_to_a_policy_that_never_falls():
    env, steps = gym.make("Hopper-v5"), []
    env.reset(seed=0), env.action_space.seed(0)
    for _ in range(1000):
        _, reward, terminated, _, _ = env.step(env.action_space.sample())
        steps.append((reward, terminated, terminated))
        if terminated:
            env.reset()
    steps += [(3.5, False, step % 1000 == 999) for step in range(20_000)]
    assert all(paper == ours for paper, ours in scales_on(steps, 0.995))


def test_a_run_that_starts_from_another_has_the_support_of_its_own_flag(monkeypatch):
    loops = spy(monkeypatch, xqc, "train")
    source = xqc.main(xqc.Args(**tiny_flags(NAME)))
    xqc.main(xqc.Args(**tiny_flags(NAME, init_from=str(source), v_max=8.0)))
    agent = loops[1][2]
    assert agent.critics.support[-1] == agent.targets.support[-1] == 8 and agent.reward_scaler.least_scale > 0
